"""The log history comes back as it was, and trainer_state.json reads as the host's own would."""

import json

import numpy as np
import pytest
from paddlenlp import trainer as stock

from tests.kit import runs

ENTRIES = {
    "plain": {"loss": 1 / 3, "tiny": 5e-324, "note": 'null "log_history": [] 中', "none": None, "flag": True},
    "not finite": {"loss": float("nan"), "ppl": float("inf")},
    "a huge integer": {"tokens": 2**70},
    "a numpy scalar": {"loss": np.float64(0.1)},
    "nested": {"sizes": (1, 2), "by class": {"a": [0.5]}},
    "a number as key": {"by step": {3: 0.5}},
}


@pytest.mark.parametrize("entry", ENTRIES.values(), ids=ENTRIES)
def test_any_entry_survives_a_resume(tmp_path, entry):
    history = []

    class Log(stock.TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            history.extend(state.log_history)

        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 1:
                state.log_history += [{"loss": 0.5, "step": 0}, dict(entry)]
                state.save_to_json(tmp_path / "expected.json")

    runs.run(tmp_path, max_steps=1, callbacks=[Log])
    ours, hosts = (
        json.loads((tmp_path / name).read_text()) for name in ("checkpoint-1/trainer_state.json", "expected.json")
    )
    assert json.dumps(ours, sort_keys=True) == json.dumps(hosts, sort_keys=True)
    runs.run(tmp_path, "auto", max_steps=2, callbacks=[Log])
    assert repr(history[1]) == repr(entry)
    assert list(map(type, history[1].values())) == list(map(type, entry.values()))
