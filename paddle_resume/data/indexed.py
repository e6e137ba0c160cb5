"""This module reads map-style datasets.

A resume goes straight to its place, and reads one consumed batch again to check that the data is the same.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, islice, repeat, takewhile
from typing import Any, NamedTuple

import paddle

from paddle_resume.core import values
from paddle_resume.core.batching import Batching
from paddle_resume.core.sample_orders import ORDERS, rebuild_order
from paddle_resume.data import samplers
from paddle_resume.data.cursor import Batches, Cursor, DataResume, Source
from paddle_resume.data.dataset_state import DataState
from paddle_resume.data.fingerprints import fingerprint
from paddle_resume.data.replay import ReplaySource, show_progress
from paddle_resume.data.workers import Result, collate, run_reader
from paddle_resume.log import logger
from paddle_resume.state import objects, rng
from paddle_resume.state.tensors import from_raw, try_encode

# A record describes the last batch of one worker, or of the main process. Checkpoints hold these keys:
#   job            the batch's `Job`, encoded, or None if its indices cannot be encoded
#   fingerprint    the fingerprint of the collated batch
#   before, after  the `DataState` around that read
#   first          the fingerprint of the worker's first batch in the epoch
Record = dict[str, Any]

# Checkpoints hold these keys in `Cursor.readers`:
#   start    the `DataState` of the script's own objects when the epoch began
#   now      the same at the cursor; set only if workers read from copies of those objects
#   records  one `Record` for each worker, or one for the main process
#   turn     the worker that reads the next batch


class Job(NamedTuple):
    """One batch to read. Each sample has a seed, so that what it draws depends on no layout and no worker."""

    indices: Sequence[Any]
    seeds: Sequence[int]


class IndexedSource(Source):
    """A source that turns a sampler's order into jobs, and has them read in this process or in workers."""

    kind = "sampler"

    def __init__(self, loader: paddle.io.DataLoader, batching: Batching, seed: int, mode: DataResume) -> None:
        self._loader = loader
        self._batching = batching
        self._seed = seed
        self._state = DataState(batching.rank, dataset=loader.dataset, collator=loader.collate_fn)
        self._reader = _Reader(loader, self._state, mode)
        self._workers = max(loader.num_workers, 1)  # without workers, the main process counts as one
        self._unknown = ReplaySource(loader, batching, of_indices=True)  # for a sampler whose order we cannot compute

    def start(self, epoch: int, previous: Cursor) -> Cursor:
        order = samplers.find_order(self._loader.batch_sampler)
        return Cursor(epoch, order=order.describe()) if order else self._unknown.start(epoch, previous)

    def check(self, cursor: Cursor) -> None:
        # A known order is finished as it was saved, whatever the sampler, the seed or the ranks are now.
        if cursor.kind not in ORDERS:
            cursor.require((samplers.find_order(self._loader.batch_sampler) or self).kind)

    def catch_up(self, cursor: Cursor, *, epoch_over: bool) -> bool:
        if not samplers.find_order(self._loader.batch_sampler):
            self._unknown.catch_up(cursor, epoch_over=epoch_over)
        if not (epoch_over and (saved := cursor.readers)):
            return True
        self._state.find_variables()
        self._state.load(saved["start"])
        uses_workers = "now" in saved or bool(self._loader.num_workers)
        repeats = uses_workers or self._reader.restore(saved["records"][0], None)
        self._state.load(saved.get("now", saved["records"][0].get("after")))
        return repeats

    def completed(self, cursor: Cursor, *, large_too: bool) -> Cursor:
        if not cursor.readers:
            return cursor
        state = self._state.capture(large_too=large_too)
        if self._loader.num_workers:
            return replace(cursor, readers=cursor.readers | {"now": state})
        first, *others = cursor.readers["records"]
        first = first | {"before": self._state.add_late_changes(first["before"]), "after": state}
        return replace(cursor, readers=cursor.readers | {"records": [first, *others]})

    def end_epoch(self) -> None:
        self._unknown.end_epoch()

    def batches(self, cursor: Cursor) -> Batches:
        jobs, readers = self._make_jobs(cursor), self._begin_records(cursor.readers)
        if cursor.readers:
            # An unknown sampler is replayed now, so that the workers inherit its history.
            jobs = chain(list(islice(jobs, 1)), jobs)
        ahead: deque[Cursor] = deque()  # the cursor after each job that has been handed out

        def hand_out(empty_jobs: int) -> Iterator[Job | None]:
            yield from repeat(None, empty_jobs)
            for job, after in jobs:
                ahead.append(after)
                yield job

        # Paddle asks the workers in turn. One round of empty jobs restores them, and the rest lead to the saved turn.
        handed_out = hand_out(self._workers + readers["turn"] if cursor.readers else 0)
        self._reader.prepare = partial(self._restore_worker, cursor)
        with run_reader(self._loader, self._reader, "dataset or its collator", handed_out) as read:
            if self._loader.num_workers:  # they have their copies by now
                self._state.load(cursor.readers.get("now"))
            for batch, record, *_ in read:
                turn, records = readers["turn"], list(readers["records"])
                records[turn] = record | {"first": records[turn].get("first", record["fingerprint"])}
                readers = readers | {"records": records, "turn": (turn + 1) % self._workers}
                yield batch, replace(ahead.popleft(), readers=readers)

    def _begin_records(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Put the script's objects at the epoch's start, and return the `Cursor.readers` to go on from."""
        self._state.find_variables()
        fresh: dict[str, Any] = {"start": self._state.capture(), "records": [{}] * self._workers, "turn": 0}
        if saved:
            self._state.load(saved["start"])
            if self._has_same_workers(saved):
                return saved
            if any(record and record["after"] != record["before"] for record in saved["records"]):
                logger.warning(
                    "Each worker's copy of the dataset and the collator has a state of its own, which another number "
                    "of workers cannot take over. For an exact resume, keep --dataloader_num_workers."
                )
        return fresh | {"now": fresh["start"]} if self._loader.num_workers else fresh

    def _has_same_workers(self, saved: dict[str, Any]) -> bool:
        return len(saved["records"]) == self._workers and ("now" in saved) == bool(self._loader.num_workers)

    def _restore_worker(self, cursor: Cursor) -> bool:
        """Bring this process's copy of the data to `cursor`. Return False if it gives other batches than before."""
        if info := paddle.io.get_worker_info():
            self._state.find_variables()  # worker_init_fn may have made generators
        if not (saved := cursor.readers):
            return True
        if not self._has_same_workers(saved):
            return self._reader.restore(saved["records"][saved["turn"] - 1], None)
        worker = info.id if info else 0
        history = islice(self._make_past_jobs(cursor), worker, None, self._workers)
        return not saved["records"][worker] or self._reader.restore(saved["records"][worker], history)

    def _make_jobs(self, cursor: Cursor) -> Iterator[tuple[Job, Cursor]]:
        """Yield the jobs of the rest of the epoch, each with the cursor after it."""
        if cursor.kind in ORDERS:
            order, width = rebuild_order(cursor.order), self._batching.width
            for batch in range(order.count(cursor.samples, self._batching)):
                start = cursor.samples + batch * width
                positions = order.positions(start, self._batching)
                after = replace(cursor, samples=min(start + width, order.size), batches=cursor.batches + batch + 1)
                seeds = rng.mix_each(self._seed, cursor.epoch, last=positions)
                yield Job(order.indices(positions), seeds), after
        else:
            for indices, after in self._unknown.batches(cursor):
                yield self._seed_job(cursor.epoch, indices, after.samples // self._batching.world_size), after

    def _make_past_jobs(self, cursor: Cursor) -> Iterator[Job]:
        """Yield the epoch's jobs before `cursor`. `_make_jobs` must already have replayed an unknown sampler."""
        if cursor.kind in ORDERS:
            jobs = self._make_jobs(replace(cursor, samples=0))
            yield from (job for job, _ in takewhile(lambda each: each[1].samples <= cursor.samples, jobs))
        else:
            skipped = self._unknown.skipped
            yield from map(partial(self._seed_job, cursor.epoch), skipped, accumulate(map(len, skipped)))

    def _seed_job(self, epoch: int, indices: Any, stop: int) -> Job:
        """Make a job of an unknown sampler's indices. `stop` counts this rank's samples up to the end of them."""
        rank = self._batching.rank
        return Job(indices, rng.mix_each(self._seed, epoch, rank, last=range(stop - len(indices), stop)))


class _Reader(paddle.io.Dataset):
    """A dataset that is indexed by jobs, and reads each from the script's dataset. Each worker has its own copy."""

    def __init__(self, loader: paddle.io.DataLoader, state: DataState, mode: DataResume) -> None:
        self._loader = loader
        self._state = state
        self._mode = mode
        self.prepare: Callable[[], bool] | None = None  # runs once, before the next job; False means other data

    def __getitem__(self, job: Job | None) -> Result:
        prepare, self.prepare = self.prepare, None
        # Only the main process shares its generators with the model.
        with contextlib.nullcontext() if self._loader.num_workers else rng.undoing_draws():
            repeats = prepare is None or prepare()
            if job is None:
                return Result(repeats=repeats)
            batch, before, after = self._state.track(partial(self._read_batch, job))
            record = {"job": try_encode(job), "fingerprint": fingerprint(batch), "before": before, "after": after}
        return Result(batch, record, repeats)

    def restore(self, record: Record, history: Iterable[Job] | None) -> bool:
        """Bring the dataset and the collator to where `record` left them. Return False if they give other batches.

        `history` holds the jobs that this reader has done in the epoch, if those are known.
        """
        repeats, rank = True, self._state.rank
        # A large state was not taken before the last batch, so only a replay can lead up to that batch.
        can_check = record["job"] is not None and (history is not None or not self._state.is_large)
        if can_check and self._mode is not DataResume.STATE:
            undo = objects.snapshot(self._loader.dataset, self._loader.collate_fn)
            repeats = self._repeat_last_batch(record, history, undo)
            # After a change of layout, the record may be another rank's, whose generators this rank must not keep.
            if not repeats or record["after"].get("rank", rank) != rank:
                undo()
        self._state.find_variables()
        self._state.load(record["after"])
        return repeats

    def _repeat_last_batch(self, record: Record, history: Iterable[Job] | None, undo: Callable[[], None]) -> bool:
        """Read the last batch again. If it differs, the data may remember more than was saved, so replay `history`."""
        first, last = record["first"], record["fingerprint"]
        if self._mode is DataResume.REPLAY and history is not None:
            return self._replay(history, first, last)
        self._state.load(record["before"], any_rank=True)
        found, alters_dataset = self._probe(Job(*values.decode(record["job"], "A batch's indices", from_raw)))
        if alters_dataset and found == last and history is not None:
            # The next epoch must find the samples of the earlier batches altered too.
            self._replay(list(history)[:-1], first, last)
        if found == last or history is None:
            return bool(found == last)
        if found == first:
            # The dataset ignores the index and reads from an iterator, which cannot be put back.
            return self._replay(islice(history, 1, None), None, last)
        undo()
        return self._replay(history, first, last)

    def _probe(self, job: Job) -> tuple[int | None, bool]:
        """Return the batch's fingerprint, and whether the collator has altered the samples that the dataset keeps."""
        with contextlib.suppress(Exception):
            before = fingerprint(samples := self._read_samples(job))
            found = fingerprint(collate(self._loader, samples, sum(job.seeds)))
            return found, before != (after := fingerprint(samples)) and fingerprint(self._read_samples(job)) == after
        return None, False

    def _replay(self, jobs: Iterable[Job], first: int | None, last: int) -> bool:
        """Read `jobs`, and return True if their first and last batch have the given fingerprints."""
        found = None
        with show_progress(None, "the dataset", shown=self._state.rank == 0) as bar:
            for count, job in enumerate(jobs):
                try:
                    found = fingerprint(self._read_batch(job))
                except Exception:  # other data may lack this index; if training meets the error, it is raised then
                    found = None
                if count == 0 and first not in (None, found):
                    return False
                bar.update(len(job.indices))
        if found == last:
            logger.info("The epoch's batches were read again. A complete state_dict on the dataset would spare that.")
        return found == last

    def _read_batch(self, job: Job) -> Any:
        return collate(self._loader, self._read_samples(job), sum(job.seeds))

    def _read_samples(self, job: Job) -> list[Any]:
        # No seeding can be skipped: only a read shows whether a sample draws, and a second read may have side effects.
        dataset = self._loader.dataset
        return [dataset[index] for index, _ in zip(job.indices, rng.seed_in_turn(job.seeds), strict=True)]
