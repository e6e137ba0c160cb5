"""The place in the data is counted in samples, and found again without a replay."""

import os
from collections import Counter
from functools import partial

import numpy as np
import paddle
import psutil
import pytest
from paddlenlp import trainer as stock

from paddle_resume import CheckpointError, IncompatibleCheckpointError, Trainer
from tests.kit import data, models
from tests.kit.runs import (
    assert_close_tensors,
    assert_exact,
    assert_exact_from_every_checkpoint,
    assert_same_tensors,
    build,
    run,
    run_stock,
    weights_of,
)

STREAMS = [data.Stream, data.Stateful, data.Restarting, data.HuggingFace]


@pytest.mark.parametrize("sampler", ["paddle", "pretraining", "random", "unknown"])
def test_samplers_resume_exactly(tmp_path, sampler):
    assert_exact_from_every_checkpoint(tmp_path, sampler=sampler, num_train_epochs=3, save_steps=2)


@pytest.mark.parametrize("sampler", ["random", "unknown"])
def test_samplers_resume_exactly_if_only_they_draw(tmp_path, sampler):
    assert_exact_from_every_checkpoint(tmp_path, sampler=sampler, model=models.Smooth, num_train_epochs=3, save_steps=3)


@pytest.mark.parametrize("length", [22, 20])
@pytest.mark.parametrize("stream", STREAMS)
def test_streams_resume_exactly(tmp_path, stream, length):
    assert_exact_from_every_checkpoint(tmp_path, data=partial(stream, length, noisy=True), max_steps=13)


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": "paddle", "gradient_accumulation_steps": 4},
        {"sampler": "paddle", "dataloader_num_workers": 1},
        {"sampler": "pretraining", "skip_data_intervals": [[2, 3]]},
        {"sampler": "random", "model": models.Smooth, "dataloader_num_workers": 1},
        {"sampler": "unknown", "model": models.Smooth, "dataloader_drop_last": True},
        {"data": data.Stream, "max_steps": 8},
        {"data": data.Stream, "max_steps": 8, "dataloader_num_workers": 2},
    ],
    ids=str,
)
def test_with_the_scripts_own_order_a_run_equals_the_stock_trainers(tmp_path, options, monkeypatch):
    # Paddle sleeps for a second whenever one of its iterators is shut down.
    monkeypatch.setattr("paddle.io.dataloader.dataloader_iter.time", type("Time", (), {"sleep": lambda _: None}))
    expected = run_stock(tmp_path / "stock", save_strategy="no", **options)
    assert_exact(run(tmp_path / "ours", use_async_save=True, **options), expected, 0)


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
@pytest.mark.parametrize("length", [22, 20])
def test_a_stream_that_is_read_once_stays_at_its_end(tmp_path, length, strategy):
    options = {"data": partial(data.ReadOnce, length), "max_steps": 9, "save_strategy": strategy}
    unbroken = run(tmp_path, **options)
    assert_exact(run(tmp_path, "auto", **options), unbroken, unbroken.steps[-1][0])


def test_a_stream_that_a_callback_sets_up_for_each_epoch(tmp_path):
    class Shrink(stock.TrainerCallback):
        length = 16

        def on_epoch_begin(self, args, state, control, train_dataloader, **kwargs):
            train_dataloader.dataset.length = self.length

        def on_epoch_end(self, args, state, control, train_dataloader, **kwargs):
            self.length -= 4

        def on_train_begin(self, args, state, control, train_dataloader, **kwargs):
            self.dataset = train_dataloader.dataset

        def state_dict(self):
            return self.length

        def load_state_dict(self, length):
            self.length = self.dataset.length = length

    assert_exact_from_every_checkpoint(tmp_path, data=data.Stream, callbacks=[Shrink], max_steps=9)


def test_the_default_order_trains_on_every_sample_in_whole_global_batches(tmp_path):
    result = run(tmp_path, gradient_accumulation_steps=2, save_strategy="no")
    first, second = result.seen[:24], result.seen[24:]
    assert sorted(first[:22]) == sorted(second[:22]) == list(range(22))
    assert first[22:] == first[:2]
    assert first != second
    assert run(tmp_path, seed=1, save_strategy="no").seen[:22] != first[:22]


@pytest.mark.parametrize(
    "options",
    [{}, {"sampler": "paddle"}, {"sampler": "pretraining"}, {"sampler": "unknown"}, {"data": data.Stateful}],
    ids=str,
)
def test_a_resume_at_step_500_reads_only_the_consumed_samples_that_it_checks(tmp_path, options):
    checked = 32 if "data" in options else 4
    dataset = partial(options.get("data", data.Points), 2100)
    options = options | {"data": dataset, "model": models.Smooth, "max_steps": 503, "save_steps": 500}
    unbroken = run(tmp_path, logging_steps=100, **options)
    for way, again in [("auto", checked), ("state", 0)]:
        resumed = run(tmp_path, tmp_path / "checkpoint-500", logging_steps=100, data_resume=way, **options)
        assert_exact(resumed, unbroken, 500)
        assert resumed.trainer.train_dataset.reads == unbroken.seen[2000 - again :]
        assert len(resumed.seen) == 12


NOISY = {"data": partial(data.Points, noisy=True), "collate": data.noisy_collate}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("sampler", [None, "unknown"])
def test_randomness_in_samples_and_collator_repeats(tmp_path, sampler, workers):
    options = NOISY | {"sampler": sampler, "dataloader_num_workers": workers, "save_steps": 3}
    unbroken = assert_exact_from_every_checkpoint(tmp_path, **options)
    noise = np.concatenate(unbroken.inputs)[:, 0] - [data.sample(index)["x"][0] for index in unbroken.seen]
    assert len(set(noise.round(6))) == len(noise), "every sample draws anew, in every epoch"


def test_randomness_in_the_data_does_not_depend_on_the_workers(tmp_path):
    unbroken = run(tmp_path / "a", model=models.Smooth, **NOISY)
    resumed = run(tmp_path / "b", tmp_path / "a/checkpoint-2", model=models.Smooth, dataloader_num_workers=2, **NOISY)
    assert_exact(resumed, unbroken, 2)


@pytest.mark.parametrize("stream", [data.Stream, data.Stateful])
def test_streams_in_workers_resume_exactly(tmp_path, stream):
    options = {"data": partial(stream, 26, noisy=True), "collate": data.noisy_collate, "max_steps": 11}
    assert_exact_from_every_checkpoint(tmp_path, every=2, dataloader_num_workers=3, **options)


def test_workers_see_the_scripts_dataset_and_are_stopped(tmp_path):
    def split(worker):
        paddle.io.get_worker_info().dataset.length = 4 * (worker + 1)

    class Script(Trainer):
        def get_train_dataloader(self):
            options = {"batch_size": 2, "num_workers": 2, "worker_init_fn": split}
            return paddle.io.DataLoader(self.train_dataset, collate_fn=self.data_collator, **options)

    before = set(psutil.Process(os.getpid()).children())
    result = run(tmp_path, trainer=Script, data=data.Stream, max_steps=2, save_strategy="no")
    assert max(result.seen) < 8
    assert set(psutil.Process(os.getpid()).children()) <= before


def test_a_loader_of_an_unknown_kind_is_replayed(tmp_path, log):
    class Batches:
        def __init__(self):
            self.order = list(range(20))

        def __len__(self):
            return 5

        def __iter__(self):
            np.random.shuffle(self.order)
            for start in range(0, 20, 4):
                batch = data.collate([data.sample(index) for index in self.order[start : start + 4]])
                yield {key: paddle.to_tensor(value) for key, value in batch.items()}

    class Script(Trainer):
        def get_train_dataloader(self):
            return Batches()

    assert_exact_from_every_checkpoint(tmp_path, trainer=Script)
    assert any("returned a Batches" in line for line in log)


def test_callbacks_get_the_scripts_loader(tmp_path):
    loaders = []

    class Looks(stock.TrainerCallback):
        def on_step_end(self, args, state, control, train_dataloader, **kwargs):
            loaders.append(train_dataloader)

    result = run(tmp_path, data=data.Stream, max_steps=1, callbacks=[Looks])
    assert type(loaders[0]) is paddle.io.DataLoader
    assert loaders[0].dataset is result.trainer.train_dataset


def test_ignore_data_skip_keeps_its_stock_meaning(tmp_path):
    options = {"sampler": "paddle", "model": models.Smooth, "save_steps": 8}
    # The stock Trainer finds its optimizer state only under the generated names of the first model.
    with paddle.utils.unique_name.guard():
        run_stock(tmp_path / "stock", **options)
    with paddle.utils.unique_name.guard():
        expected = run_stock(tmp_path / "stock", tmp_path / "stock/checkpoint-8", ignore_data_skip=True, **options)
    unbroken = run(tmp_path / "ours", **options)
    resumed = run(tmp_path / "ours", "auto", ignore_data_skip=True, **options)
    assert resumed.seen == expected.seen == unbroken.seen[22:38]
    assert resumed.steps == expected.steps
    assert_same_tensors(resumed.weights, expected.weights)


def test_a_dataset_of_another_length_is_refused_before_anything_changes(tmp_path):
    run(tmp_path, save_steps=8)
    trainer = build(tmp_path, data=partial(data.Points, 30), init_seed=5).trainer
    before = weights_of(trainer.model)
    with pytest.raises(IncompatibleCheckpointError, match=r"22 samples.* 30.*--ignore_data_skip"):
        trainer.train("auto")
    assert_same_tensors(weights_of(trainer.model), before)
    assert run(tmp_path, "auto", data=partial(data.Points, 30), ignore_data_skip=True).first_step == 8


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"sampler": "unknown"}, {}, '"sampler" order.*"default" order'),
        ({}, {"data": data.Stream}, '"default" order.*"stream" order'),
        ({"data": data.Stream}, {"data": data.Stream, "dataloader_num_workers": 2}, "dataloader_num_workers"),
        ({"data": data.Stream}, {"data": partial(data.Stream, 9)}, "ended after 9 samples.*consumed 12"),
    ],
)
def test_a_place_that_cannot_be_found_again_is_refused(tmp_path, first, second, message):
    run(tmp_path, max_steps=3, **first)
    with pytest.raises(IncompatibleCheckpointError, match=f"{message}.*--ignore_data_skip"):
        run(tmp_path, "auto", max_steps=6, **second)


def test_an_order_that_does_not_repeat_is_reported(tmp_path, log):
    class Unseeded(data.Stream):
        starts = iter([0, 5])

        def order(self):
            return range(next(self.starts), 30)

    run(tmp_path / "stream", data=Unseeded, max_steps=3)
    run(tmp_path / "stream", "auto", data=Unseeded, max_steps=4)
    for start in (0, 5):
        sampler = lambda self, start=start: paddle.io.BatchSampler(sampler=range(start, 22), batch_size=4)  # noqa: E731
        script = type("Script", (Trainer,), {"_get_train_sampler": sampler})
        run(tmp_path / "sampler", "auto", trainer=script, max_steps=3 + start)
    assert [line.split()[5] for line in log if "DATA ORDER CHANGED" in line] == ["stream", "sampler"]


def test_a_new_seed_applies_from_the_next_epoch(tmp_path):
    unbroken = run(tmp_path / "a")
    resumed = run(tmp_path / "b", tmp_path / "a/checkpoint-2", seed=7)
    assert resumed.seen[:16] == unbroken.seen[8:24]
    assert resumed.seen[16:] == run(tmp_path / "c", seed=7, save_strategy="no").seen[24:]


def test_the_same_global_batch_in_other_parts_gives_the_same_run(tmp_path):
    options = {"model": models.Smooth, "adam_epsilon": 1e-3}
    unbroken = run(tmp_path / "a", **options)
    split = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    resumed = run(tmp_path / "b", tmp_path / "a/checkpoint-4", **options, **split)
    assert (resumed.seen, resumed.steps) == (unbroken.seen[16:], unbroken.steps[4:])
    assert_close_tensors(resumed.weights, unbroken.weights)


@pytest.mark.parametrize("size", [2, 8])
@pytest.mark.parametrize("sampler", [None, "paddle", "pretraining", "random"])
def test_another_batch_size_loses_no_sample_and_the_schedule_ends_with_the_data(tmp_path, sampler, size):
    options = {"data": partial(data.Points, 48), "sampler": sampler, "warmup_steps": 0}
    unbroken = run(tmp_path / "a", save_steps=4, **options)
    options["per_device_train_batch_size"] = size
    resumed = run(tmp_path / "b", tmp_path / "a/checkpoint-4", save_steps=5, **options)
    assert Counter(unbroken.seen[:16] + resumed.seen) == dict.fromkeys(range(48), 2)
    for _, epoch, samples, rate in resumed.steps:
        assert (samples / 48, rate) == pytest.approx((epoch, 0.02 * (1 - epoch / 2)))
    assert_exact(run(tmp_path / "c", tmp_path / "b/checkpoint-10", **options), resumed, 10)


def test_an_epoch_without_a_batch_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="dataloader_drop_last"):
        run(tmp_path, gradient_accumulation_steps=8, dataloader_drop_last=True)
