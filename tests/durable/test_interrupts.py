"""After Ctrl-C anywhere in a save, the same Trainer resumes exactly."""

import contextlib
import sys

import pytest

import paddle_resume
from paddle_resume import Trainer
from tests.kit import models
from tests.kit.runs import assert_same_tensors, build, run, weights_of

PACKAGE = paddle_resume.__path__[0]


class Interrupted(Trainer):
    """Its second save gets a KeyboardInterrupt at the first call of each function in turn."""

    at, met = None, None

    def _save_checkpoint(self, model, metrics=None):
        if self.met is None and self.state.global_step == 4:
            self.met = set()
            sys.setprofile(self.count)
        try:
            super()._save_checkpoint(model, metrics)
        finally:
            sys.setprofile(None)

    def count(self, frame, event, argument):
        # Python drops an exception that it meets as it closes a generator.
        is_function = not frame.f_code.co_flags & 0x20
        if event == "call" and is_function and frame.f_code.co_filename.startswith(PACKAGE):
            self.met.add(frame.f_code)
            if len(self.met) == self.at:
                raise KeyboardInterrupt


@pytest.mark.parametrize("options", [{}, {"use_async_save": True, "skip_profile_timer": False}], ids=str)
def test_ctrl_c_in_a_save(tmp_path, options, monkeypatch):
    # The host keeps its timers for the whole process.
    monkeypatch.setattr("paddlenlp.trainer.plugins.timer._GLOBAL_TIMERS", None)
    options = options | {"model": models.Smooth, "max_steps": 6, "save_steps": 2, "trainer": Interrupted}
    unbroken = run(tmp_path / "unbroken", **options)
    stopped_at = []
    # How many functions a save calls depends on whether the save before has committed.
    for at in range(1, len(unbroken.trainer.met), 7):
        trainer = build(tmp_path / str(at), **options).trainer
        trainer.at = at
        with contextlib.suppress(KeyboardInterrupt):
            trainer.train()
        stopped_at.append(trainer.state.global_step)
        trainer.train("auto")
        assert_same_tensors(weights_of(trainer.model), unbroken.weights)
    assert stopped_at.count(4) > 10
