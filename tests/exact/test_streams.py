"""A stream resumes exactly, whatever its state_dict leaves out, and quickly if that leaves out nothing."""

import itertools
import queue
import threading
import time
from functools import partial

import datasets
import pytest
from paddlenlp import trainer as stock

from paddle_resume import CheckpointError
from tests.kit import data, models, streams
from tests.kit.runs import assert_exact, assert_exact_from_every_checkpoint, run, warned

# Most of these streams have 15 batches in an epoch.
STEPS = {"model": models.Smooth, "max_steps": 34, "save_steps": 5}
CHANGED = "DATA ORDER CHANGED"


@pytest.mark.parametrize("kind", streams.HUGGING_FACE)
def test_the_streams_of_hugging_face(tmp_path, kind):
    assert_exact_from_every_checkpoint(tmp_path, silently=True, data=streams.HUGGING_FACE[kind], **STEPS)


def test_a_release_of_datasets_without_the_method_that_we_patch_is_named(tmp_path, monkeypatch):
    name = "_prepare_ex_iterable_for_iteration"
    begin = getattr(datasets.IterableDataset, name)
    monkeypatch.delattr(datasets.IterableDataset, name)

    def find(rows, wanted):
        """The library's own calls still reach the method, although the class no longer has it."""
        return partial(begin, rows) if wanted == name else object.__getattribute__(rows, wanted)

    monkeypatch.setattr(datasets.IterableDataset, "__getattr__", find, raising=False)
    options = STEPS | {"data": streams.HUGGING_FACE["loop"]}
    unbroken = run(tmp_path, **options)
    assert not unbroken.warnings
    assert warned(run(tmp_path / "a", tmp_path / "checkpoint-10", **options), name, "--data_resume replay")
    assert_exact(run(tmp_path / "b", tmp_path / "checkpoint-10", data_resume="replay", **options), unbroken, 10)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"save_strategy": "epoch"},
        {"save_strategy": "epoch", "gradient_accumulation_steps": 4, "max_steps": 9},
        {"dataloader_num_workers": 2, "save_steps": 15},
        {"data_resume": " Replay\r", "save_steps": 11},
    ],
    ids=str,
)
@pytest.mark.parametrize("stream", [streams.Packer, streams.Buffered])
def test_streams_that_hold_samples_back(tmp_path, stream, options):
    assert_exact_from_every_checkpoint(tmp_path, silently=True, data=stream, **STEPS | options)


def rare_source():
    rare = streams.table(40, first=1000).shuffle(seed=1, buffer_size=9)
    return streams.Rows(datasets.interleave_datasets([streams.table(900), rare], [0.98, 0.02], seed=3))


class KeepsItsIterator(streams.Packer):
    def __init__(self):
        super().__init__(900)
        self.items = super().__iter__()

    def __iter__(self):
        return self.items


class ReadsAhead(streams.Counted):
    def __iter__(self):
        ready = queue.Queue(5)
        items = super().__iter__()
        threading.Thread(target=lambda: [ready.put(item) for item in items], daemon=True).start()
        return iter(ready.get, None)


@pytest.mark.parametrize("stream", [rare_source, KeepsItsIterator, partial(ReadsAhead, 900)])
def test_streams_on_which_a_trial_proves_nothing_or_cannot_be_undone(tmp_path, stream):
    assert_exact_from_every_checkpoint(
        tmp_path, silently=True, data=stream, **STEPS | {"max_steps": 70, "save_steps": 13}
    )


class Document:
    def __init__(self, sample):
        self.sample = sample

    def __getitem__(self, key):
        return self.sample[key]

    def __iter__(self):
        return iter(self.sample)


@pytest.mark.parametrize("wrap", [Document, lambda sample: sample | {"id": 1 << 100}], ids=["object", "large number"])
def test_samples_of_any_kind_are_told_apart(tmp_path, wrap):
    class Wrapping(streams.Buffered):
        def __iter__(self):
            return map(wrap, super().__iter__())

    def collate(samples):
        return data.collate([{key: sample[key] for key in ("x", "labels", "index")} for sample in samples])

    assert_exact_from_every_checkpoint(tmp_path, every=2, silently=True, data=Wrapping, collate=collate, **STEPS)


def test_a_packer_resumes_again_and_again(tmp_path):
    options = STEPS | {"data": streams.Packer, "lr_scheduler_type": "constant", "save_steps": 1}
    unbroken = run(tmp_path / "unbroken", **options)
    run(tmp_path / "out", **options | {"max_steps": 9})
    for steps in (10, 12, 20):
        run(tmp_path / "out", "auto", **options | {"max_steps": steps})
    assert run(tmp_path / "out", "auto", **options).batches == unbroken.batches[20:]


class SetsEpoch(stock.TrainerCallback):
    epoch = 0

    def on_epoch_begin(self, args, state, control, train_dataloader, **kwargs):
        train_dataloader.dataset.rows.set_epoch(self.epoch)
        self.epoch += 1


class SetsEpochWithState(SetsEpoch):
    def state_dict(self):
        return self.epoch

    def load_state_dict(self, epoch):
        self.epoch = epoch


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
@pytest.mark.parametrize("callback", [SetsEpoch, SetsEpochWithState])
def test_a_stream_whose_epoch_a_callback_counts(tmp_path, callback, strategy):
    options = {"data": streams.HUGGING_FACE["shuffle"], "callbacks": [callback], "save_strategy": strategy}
    unbroken = assert_exact_from_every_checkpoint(tmp_path, silently=True, **options, **STEPS)
    assert unbroken.seen[:60] != unbroken.seen[60:120]


@pytest.mark.parametrize("options", [{}, {"dataloader_num_workers": 1, "save_steps": 12}], ids=str)
def test_a_stream_that_only_its_state_can_restore(tmp_path, options):
    assert_exact_from_every_checkpoint(tmp_path, silently=True, data=streams.Unseeded, **STEPS | options)


def test_a_stream_that_cannot_go_back_takes_its_last_state(tmp_path):
    class Expiring(streams.Counted):
        oldest = 0

        def __iter__(self):
            if self.position < self.oldest:
                raise LookupError("those samples are gone")
            return super().__iter__()

    options = STEPS | {"data": partial(Expiring, 200)}
    unbroken = run(tmp_path, **options)
    Expiring.oldest = 80
    assert_exact(run(tmp_path / "resumed", tmp_path / "checkpoint-20", **options), unbroken, 20)


class Timed(streams.Counted):
    def state_dict(self):
        return super().state_dict() | {"at": time.perf_counter_ns()}


class Stopwatch(streams.Counted):
    count = 0

    def indices(self):
        for index in super().indices():
            self.count += 1
            yield index

    def __iter__(self):
        self.began = time.perf_counter()
        return super().__iter__()

    def state_dict(self):
        return super().state_dict() | {"began": self.began}


@pytest.mark.parametrize(
    "stream",
    [partial(streams.Counted, 900), streams.Counted, Timed, Stopwatch, lambda: streams.Rows(streams.table(900))],
    ids=["one epoch", "many epochs", "with the time", "with statistics", "Hugging Face"],
)
def test_with_a_complete_state_a_later_resume_reads_no_more(tmp_path, stream):
    options = STEPS | {"data": stream, "max_steps": 200, "save_steps": 14, "logging_steps": 100}
    unbroken = run(tmp_path, **options)
    for step in (14, 182, 196):
        streams.READS.clear()
        resumed = run(tmp_path / "resumed", tmp_path / f"checkpoint-{step}", **options | {"max_steps": step + 1})
        assert resumed.batches == [unbroken.batches[step]]
        assert len(streams.READS) <= 32 + 4


def test_nor_does_it_with_a_large_state_of_which_few_copies_are_kept(tmp_path):
    class Large(streams.Counted):
        def state_dict(self):
            return super().state_dict() | {"buffer": bytes(1 << 20)}

    options = STEPS | {"data": partial(Large, 900), "save_steps": 16}
    unbroken = run(tmp_path, **options)
    streams.READS.clear()
    assert_exact(run(tmp_path, tmp_path / "checkpoint-32", **options), unbroken, 32)
    assert len(streams.READS) <= 64 + 8


def test_a_change_that_a_callback_makes_to_the_state_needs_no_replay(tmp_path):
    class Moves(stock.TrainerCallback):
        def on_step_begin(self, args, state, control, train_dataloader, **kwargs):
            train_dataloader.dataset.first += state.global_step % 3

    options = STEPS | {"data": partial(streams.Unseeded, 0), "callbacks": [Moves], "save_steps": 7}
    unbroken = run(tmp_path, **options)
    resumed = run(tmp_path / "resumed", tmp_path / "checkpoint-7", **options)
    assert_exact(resumed, unbroken, 7)
    assert not resumed.warnings


class Distinct(streams.Counted):
    """The first samples come again at the end, and are dropped then."""

    kind = set

    def __iter__(self):
        def unseen():
            seen = self.kind()
            for index in self.indices():
                if index % 56 not in seen:
                    seen.update({index % 56: None})
                    yield index % 56

        return map(data.sample, unseen())


class Sprinkled(streams.Counted):
    """Every 50th sample comes from a second source."""

    def __init__(self):
        super().__init__(900)
        self.second = 1000

    def __iter__(self):
        for index in self.indices():
            self.second += index % 50 == 0
            yield data.sample(index if index % 50 else self.second)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("stream", [Distinct, Sprinkled])
def test_memory_that_the_last_batches_do_not_show(tmp_path, stream, workers):
    options = STEPS | {"data": stream, "save_steps": 12, "dataloader_num_workers": workers}
    assert_exact_from_every_checkpoint(tmp_path, silently=True, **options)


def test_a_replay_can_be_forced_where_no_check_can_see_what_is_missing(tmp_path):
    options = STEPS | {"data": type("InADict", (Distinct,), {"kind": dict}), "save_steps": 12}
    unbroken = run(tmp_path, **options)
    assert_exact(run(tmp_path / "a", tmp_path / "checkpoint-12", data_resume="replay", **options), unbroken, 12)
    with pytest.raises(CheckpointError, match="auto, replay or state"):
        run(tmp_path, data_resume="always")


def test_a_state_that_cannot_be_saved_gives_way_to_a_replay(tmp_path):
    class Odd(streams.Counted):
        def state_dict(self):
            return {"handle": object()}

    unbroken = assert_exact_from_every_checkpoint(tmp_path, every=3, data=Odd, **STEPS)
    assert warned(unbroken, "cannot use the stream's state_dict", "type object")


class Stateless(data.Stream):
    def __init__(self, first=0):
        super().__init__(60)
        self.first = first

    def order(self):
        return itertools.chain(range(8), range(8 + self.first, 60))


@pytest.mark.parametrize(
    "options",
    [{"save_steps": 10}, {"save_steps": 10, "dataloader_num_workers": 1}, {"save_strategy": "epoch"}],
    ids=str,
)
@pytest.mark.parametrize("stream", [streams.Counted, Stateless])
def test_other_data_behind_the_same_position_is_named(tmp_path, stream, options):
    options = STEPS | options | {"max_steps": 17}
    run(tmp_path, data=stream, **options)
    first = min(tmp_path.glob("checkpoint-*"))
    assert warned(run(tmp_path / "other", first, data=partial(stream, first=1), **options), CHANGED)
    assert not run(tmp_path / "same", first, data=stream, **options).warnings
