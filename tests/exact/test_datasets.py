"""What a map-style dataset or a collator remembers is restored, and other data is noticed."""

import itertools
import random
from functools import partial

import numpy as np
import pytest
from paddlenlp import trainer as stock

from paddle_resume import Trainer
from tests.kit import data, models, streams
from tests.kit.runs import assert_exact, assert_exact_from_every_checkpoint, run, warned

# An epoch has 6 steps.
STEPS = {"model": models.Smooth, "num_train_epochs": 3, "save_steps": 4}
WORKERS = {"dataloader_num_workers": 3}
CHANGED = "DATA ORDER CHANGED"


def shifted(sample, by):
    return sample | {"x": sample["x"] + np.float32(by)}


class Counting(data.Points):
    calls = 0

    def __getitem__(self, index):
        self.calls += 1
        return shifted(data.sample(index), self.calls / 100)


class CountingWithState(Counting):
    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Augmenting(data.Points):
    """It seldom changes a sample, so one batch does not show that it draws."""

    def __init__(self):
        super().__init__()
        generator = np.random.default_rng(1)
        self.transforms = [partial(lambda own, sample: shifted(sample, own.random() < 0.1), random.Random(2))]
        self.transforms.append(lambda sample: shifted(sample, generator.random() < 0.1))

    def __getitem__(self, index):
        return self.transforms[0](self.transforms[1](data.sample(index)))


class Lazy(data.Points):
    rng = None

    def __getitem__(self, index):
        self.rng = self.rng or np.random.RandomState(3)
        return shifted(data.sample(index), self.rng.rand())


class Iterating(data.Points):
    def __init__(self):
        super().__init__()
        self.indices = (index for index in itertools.count())

    def __getitem__(self, index):
        return data.sample(next(self.indices))


class Masking:
    def __init__(self):
        self.rng, self.calls = np.random.RandomState(4), 0

    def __call__(self, samples):
        self.calls += 1
        return shifted(data.collate(samples), self.rng.rand() + self.calls / 10)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"save_strategy": "epoch"},
        {"save_strategy": "epoch", "sampler": "unknown", "gradient_accumulation_steps": 4},
        WORKERS | {"save_steps": 7},
    ],
    ids=str,
)
@pytest.mark.parametrize("dataset", [CountingWithState, Augmenting])
def test_a_datasets_state_and_its_own_generators_are_restored(tmp_path, dataset, options):
    assert_exact_from_every_checkpoint(tmp_path, silently=True, data=dataset, **STEPS | options)


def test_the_batch_that_a_resume_reads_ahead_is_not_in_its_next_checkpoint(tmp_path):
    # The step after the first resume is the left-over one, which the second resume does again.
    options = STEPS | {"data": CountingWithState, "sampler": "paddle", "gradient_accumulation_steps": 4}
    unbroken = run(tmp_path / "a", **options | {"save_steps": 1})
    run(tmp_path / "b", tmp_path / "a/checkpoint-1", **options | {"save_strategy": "epoch"})
    assert_exact(run(tmp_path / "c", tmp_path / "b/checkpoint-1", **options), unbroken, 1)


@pytest.mark.parametrize("options", [{}, {"save_strategy": "epoch"}, WORKERS | {"save_steps": 8}], ids=str)
def test_a_large_state_is_not_taken_at_every_batch(tmp_path, options):
    class Large(CountingWithState):
        asked = 0

        def state_dict(self):
            self.asked += 1
            return super().state_dict() | {"order": np.zeros(200_000)}

    unbroken = assert_exact_from_every_checkpoint(tmp_path, silently=True, data=Large, **STEPS | options)
    assert unbroken.trainer.train_dataset.asked <= 3 + 4, "once for each epoch, and once for each save"


def test_what_a_callback_made_of_the_state_after_the_last_batch_is_restored(tmp_path):
    class Skips(stock.TrainerCallback):
        def on_step_end(self, args, state, control, train_dataloader, **kwargs):
            train_dataloader.dataset.calls += 10

    assert_exact_from_every_checkpoint(tmp_path, silently=True, data=CountingWithState, callbacks=[Skips], **STEPS)


@pytest.mark.parametrize("options", [{}, {"sampler": "unknown"}, {"data_resume": "replay"}], ids=str)
@pytest.mark.parametrize("dataset", [Counting, Lazy, Iterating])
def test_any_other_memory_is_rebuilt_by_a_replay_of_the_first_epoch(tmp_path, dataset, options):
    options = STEPS | options | {"data": dataset}
    unbroken = run(tmp_path, **options)
    resumed = run(tmp_path / "resumed", tmp_path / "checkpoint-4", **options)
    assert_exact(resumed, unbroken, 4)
    assert not resumed.warnings


def test_in_a_later_epoch_that_takes_workers_which_start_afresh(tmp_path):
    assert_exact_from_every_checkpoint(tmp_path, silently=True, data=Counting, **STEPS | WORKERS | {"save_steps": 5})
    run(tmp_path / "alone", data=Counting, **STEPS)
    assert warned(
        run(tmp_path / "alone", tmp_path / "alone/checkpoint-8", data=Counting, **STEPS), CHANGED, "state_dict"
    )


def test_a_collator_that_changes_the_samples_that_a_dataset_keeps(tmp_path):
    def doubling(samples):
        for sample in samples:
            sample["x"] *= 2
        return data.collate(samples)

    options = STEPS | {"data": lambda: list(map(data.sample, range(24))), "collate": doubling}
    unbroken = run(tmp_path, **options)
    assert_exact(run(tmp_path / "first", tmp_path / "checkpoint-4", **options), unbroken, 4)
    assert warned(run(tmp_path / "second", tmp_path / "checkpoint-8", **options), CHANGED)


def test_workers_states_cannot_be_dealt_out_anew(tmp_path):
    run(tmp_path, data=CountingWithState, **STEPS | WORKERS | {"max_steps": 4})
    assert warned(run(tmp_path, "auto", data=CountingWithState, **STEPS), "keep --dataloader_num_workers")


@pytest.mark.parametrize("event", ["on_step_begin", "on_step_end"])
def test_a_number_that_a_callback_sets_is_restored(tmp_path, event):
    class Shifting(data.Points):
        def __init__(self):
            super().__init__()
            self.shift = 0.0

        def __getitem__(self, index):
            return shifted(data.sample(index), self.shift)

    def anneal(self, args, state, control, train_dataloader, **kwargs):
        train_dataloader.dataset.shift = state.global_step // 4 / 10

    callback = type("Anneal", (stock.TrainerCallback,), {event: anneal})
    assert_exact_from_every_checkpoint(tmp_path, silently=True, data=Shifting, callbacks=[callback], **STEPS)


@pytest.mark.parametrize("reading", [{}, {"data": streams.Counted, "max_steps": 18}], ids=["map-style", "stream"])
def test_a_collators_generator_and_counter_are_restored(tmp_path, reading):
    options = STEPS | reading
    unbroken = run(tmp_path, collate=Masking(), **options)
    for step in (4, 16):
        resumed = run(tmp_path / "resumed", tmp_path / f"checkpoint-{step}", collate=Masking(), **options)
        assert_exact(resumed, unbroken, step)
        assert not resumed.warnings


def test_a_generator_that_only_the_sampler_draws_from_is_left_to_it(tmp_path):
    class Shuffling(data.Points):
        def __init__(self):
            super().__init__()
            self.rng = random.Random(1)

    class Drawing(data.InPlaceSampler):
        def __init__(self, dataset):
            super().__init__(dataset, 4, 0, 1)
            self.rng = dataset.rng

        def __iter__(self):
            return (self.rng.sample(self.indices, 4) for _ in range(len(self)))

    script = type("Script", (Trainer,), {"_get_train_sampler": lambda self: Drawing(self.train_dataset)})
    assert_exact_from_every_checkpoint(tmp_path, silently=True, data=Shuffling, trainer=script, **STEPS)


class Others(data.Points):
    def __getitem__(self, index):
        return shifted(data.sample(index), 1)


@pytest.mark.parametrize(
    ("options", "step"),
    [({}, 4), ({"sampler": "unknown"}, 8), ({}, 12), ({"save_strategy": "epoch"}, 6), (WORKERS, 4), (WORKERS, 12)],
    ids=str,
)
def test_another_dataset_of_the_same_length_is_named(tmp_path, options, step):
    options = STEPS | options
    unbroken = run(tmp_path, **options)
    resumed = run(tmp_path / "other", tmp_path / f"checkpoint-{step}", data=Others, **options)
    assert sum(CHANGED in warning for warning in resumed.warnings) == 1
    assert resumed.batches == unbroken.batches[step:]


def test_the_same_dataset_is_recognised_at_another_batch_size_and_seed(tmp_path):
    noisy = STEPS | {"data": partial(data.Points, noisy=True), "collate": data.noisy_collate}
    run(tmp_path, **noisy | {"max_steps": 4})
    assert not warned(run(tmp_path, "auto", per_device_train_batch_size=3, seed=9, **noisy), CHANGED)


def test_a_dataset_that_closes_its_file_in_the_check_can_still_be_read(tmp_path):
    class Sharded(data.Points):
        def __init__(self, shift):
            super().__init__()
            self.shift, self.file = shift, (tmp_path / "shard").open()

        def __getitem__(self, index):
            self.file.read()
            self.file.close()
            self.file = (tmp_path / "shard").open()
            return shifted(data.sample(index), self.shift)

    (tmp_path / "shard").touch()
    run(tmp_path, data=partial(Sharded, 0), **STEPS | {"max_steps": 4})
    assert warned(run(tmp_path, "auto", data=partial(Sharded, 1), **STEPS), CHANGED)
