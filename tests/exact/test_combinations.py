"""Whatever parts a script combines, saving changes nothing and a resume is exact."""

import random
import tempfile
from functools import partial
from pathlib import Path

import paddle
from hypothesis import given, settings
from hypothesis import strategies as st
from paddlenlp import trainer as stock

from tests.exact.test_datasets import Augmenting, CountingWithState
from tests.exact.test_rates import halving
from tests.exact.test_training import Steering
from tests.kit import data, models, streams
from tests.kit.runs import assert_exact, checkpoints, run
from tests.kit.schedulers import SCHEDULERS, Anchored, Averaging, scheduled


class Draws(stock.TrainerCallback):
    def on_save(self, args, state, control, **kwargs):
        random.random()

    on_step_end = on_epoch_end = on_save


class Shrinks(stock.TrainerCallback):
    def on_epoch_begin(self, args, state, control, model, **kwargs):
        model.first.weight.set_value(model.first.weight * 0.9)


def halve_base_rate(optimizer, scheduler):
    scheduler.base_lr /= 2


DATASETS = [data.Points, partial(data.Points, noisy=True), Augmenting, CountingWithState]
STREAMS = [partial(streams.Packer, 50), partial(streams.Buffered, 22), data.Stream, data.Stateful]
reading = st.fixed_dictionaries(
    {
        "data": st.sampled_from(DATASETS),
        "sampler": st.sampled_from([None, "paddle", "pretraining", "random", "unknown"]),
    }
) | st.fixed_dictionaries({"data": st.sampled_from([*STREAMS, *streams.HUGGING_FACE.values()])})
optimizers = st.none() | st.builds(
    scheduled, st.sampled_from(list(SCHEDULERS)), kind=st.sampled_from([paddle.optimizer.AdamW, Averaging, Anchored])
)
callbacks = st.lists(
    st.sampled_from([Steering, Draws, Shrinks, halving("on_step_end", halve_base_rate)]), unique=True, max_size=3
)
flags = st.fixed_dictionaries(
    {
        "gradient_accumulation_steps": st.sampled_from([1, 2, 4]),
        "collate": st.sampled_from([data.collate, data.noisy_collate]),
        "use_async_save": st.booleans(),
    }
)
saving = st.sampled_from([{"save_steps": 2}, {"save_steps": 3}, {"save_strategy": "epoch"}])


@settings(max_examples=40)
@given(reading, optimizers, callbacks, flags, saving, st.integers(0, 5))
def test_any_parts(reading, optimizers, callbacks, flags, saving, choice):
    options = reading | flags | {"model": models.Net, "optimizers": optimizers, "callbacks": callbacks, "max_steps": 10}
    with tempfile.TemporaryDirectory() as folder:
        unbroken = run(Path(folder, "unbroken"), **options | saving)
        assert_exact(unbroken, run(Path(folder, "unsaved"), save_strategy="no", **options), 0)
        saved = checkpoints(Path(folder, "unbroken"))
        checkpoint = saved[choice % len(saved)]
        resumed = run(Path(folder, "resumed"), checkpoint, save_strategy="no", **options)
    assert_exact(resumed, unbroken, int(checkpoint.name.partition("-")[2]))
    assert resumed.warnings == unbroken.warnings
