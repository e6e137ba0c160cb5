"""Map-style data. A resume goes straight to its place, and reads one consumed batch again to check the data."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

import paddle

from paddle_resume.data import fetch, samplers
from paddle_resume.data.cursor import Batches, Batching, Cursor, DataResume, Source
from paddle_resume.data.fingerprints import warn_unrepeatable
from paddle_resume.data.orders import ORDERS, described
from paddle_resume.data.reader import Job, Reader, Record
from paddle_resume.data.replay import Replay
from paddle_resume.log import logger
from paddle_resume.state import rng

# The keys of `Cursor.readers`:
#   start    the `DataState` of the script's own objects when the epoch began
#   now      the same at the cursor; set only if workers read from copies of them
#   records  a `Record` for each worker, or for the main process
#   turn     the worker that reads the next batch

_WHAT = "dataset or its collator"


class _InWorker(paddle.io.Dataset):
    """Reads a job. A worker's first job is None, and makes it restore its copy of the dataset."""

    def __init__(self, reader: Reader, restore: Callable[[int], bool]) -> None:
        self._reader = reader
        self._restore: Callable[[int], bool] | None = restore

    def __getitem__(self, job: Job | None) -> list[Any]:
        restore, self._restore, repeats = self._restore, None, True
        if restore:
            self._reader.state.search()  # worker_init_fn may have made generators
            repeats = restore(paddle.io.get_worker_info().id)
        batch, record = self._reader.read(job) if job else (None, None)
        return fetch.parcel(batch, record=record, repeats=repeats)


class IndexedSource(Source):
    kind = "sampler"

    def __init__(self, loader: paddle.io.DataLoader, batching: Batching, seed: int, mode: DataResume) -> None:
        self._loader = loader
        self._batching = batching
        self._seed = seed
        self._mode = mode
        self._reader = Reader(loader, batching.rank)
        self._lanes = max(loader.num_workers, 1)
        self._unknown = Replay(
            loader.batch_sampler,
            batching,
            partial(samplers.set_epoch, loader),
            of_indices=True,
            forgets_epochs=samplers.forgets_epochs(loader.batch_sampler),
        )

    def _is_known(self) -> bool:
        return samplers.known_order(self._loader.batch_sampler) is not None

    def start(self, epoch: int, previous: Cursor) -> Cursor:
        if order := samplers.known_order(self._loader.batch_sampler):
            return Cursor(epoch, order=order.describe())
        return self._unknown.start(epoch, previous)

    def check(self, cursor: Cursor) -> None:
        # A known order is finished as it was saved, whatever the sampler, the seed or the ranks are now.
        if cursor.kind not in ORDERS:
            order = samplers.known_order(self._loader.batch_sampler)
            cursor.require(order.kind if order else self.kind)

    def catch_up(self, cursor: Cursor, *, epoch_over: bool) -> bool:
        if not self._is_known():
            self._unknown.catch_up(cursor, epoch_over=epoch_over)
        if not (epoch_over and cursor.readers):
            return True
        self._reader.state.search()
        self._reader.state.load(cursor.readers["start"])
        records, repeats = cursor.readers["records"], True
        if "now" not in cursor.readers and not self._loader.num_workers:
            repeats = self._reader.restore(records[0], self._mode, None)
        self._reader.state.load(cursor.readers.get("now", records[0].get("after")))
        return repeats

    def completed(self, cursor: Cursor, *, large_too: bool) -> Cursor:
        if not cursor.readers:
            return cursor
        state = self._reader.state.capture(large_too=large_too)
        if self._loader.num_workers:
            return replace(cursor, readers=cursor.readers | {"now": state})
        first, *others = cursor.readers["records"]
        first = first | {"before": self._reader.state.with_late_changes(first["before"]), "after": state}
        return replace(cursor, readers=cursor.readers | {"records": [first, *others]})

    def end_epoch(self) -> None:
        self._unknown.end_epoch()

    # The order.

    def _jobs(self, cursor: Cursor) -> Iterator[tuple[Job, Cursor]]:
        if cursor.kind in ORDERS:
            order, width = described(cursor.order), self._batching.width
            for batch in range(order.count(cursor.samples, self._batching)):
                start = cursor.samples + batch * width
                positions = order.positions(start, self._batching)
                after = replace(cursor, samples=min(start + width, order.size), batches=cursor.batches + batch + 1)
                seeds = [rng.mix(self._seed, cursor.epoch, position) for position in positions]
                yield Job([order.index(position) for position in positions], seeds), after
        else:
            for indices, after in self._unknown.batches(cursor):
                yield self._drawn_job(cursor.epoch, indices, after.samples // self._batching.world_size), after

    def _drawn_job(self, epoch: int, indices: Any, stop: int) -> Job:
        rank = self._batching.rank
        return Job(indices, [rng.mix(self._seed, epoch, rank, count) for count in range(stop - len(indices), stop)])

    def _history(self, cursor: Cursor) -> Iterator[Job]:
        """Yield the jobs of the epoch that lie before `cursor`, once `_jobs` has passed them."""
        if cursor.kind in ORDERS:
            for job, after in self._jobs(replace(cursor, samples=0)):
                if after.samples > cursor.samples:
                    return
                yield job
        else:
            stop = 0
            for indices in self._unknown.skipped:
                stop += len(indices)
                yield self._drawn_job(cursor.epoch, indices, stop)

    # Reading.

    def batches(self, cursor: Cursor) -> Batches:
        state, jobs = self._reader.state, self._jobs(cursor)
        state.search()
        readers: dict[str, Any] = {"start": state.capture(), "records": [{}] * self._lanes, "turn": 0}
        if self._loader.num_workers:
            readers["now"] = readers["start"]
        if saved := cursor.readers:
            state.load(saved["start"])
            # An unknown sampler is replayed now, so that the readers can be given its history.
            jobs = chain(list(islice(jobs, 1)), jobs)
            if self._has_same_readers(saved):
                readers = saved
            elif any(record and record["after"] != record["before"] for record in saved["records"]):
                logger.warning(
                    "Each worker's copy of the dataset and the collator has a state of its own, which another number "
                    "of workers cannot take over. For an exact resume, keep --dataloader_num_workers."
                )
        read = self._read_in_workers if self._loader.num_workers else self._read_here
        for batch, record, after in read(cursor, jobs, readers["turn"]):
            turn, records = readers["turn"], list(readers["records"])
            records[turn] = record | {"first": records[turn].get("first", record["fingerprint"])}
            readers = readers | {"records": records, "turn": (turn + 1) % self._lanes}
            yield batch, replace(after, readers=readers)

    def _has_same_readers(self, saved: dict[str, Any]) -> bool:
        return len(saved["records"]) == self._lanes and ("now" in saved) == bool(self._loader.num_workers)

    def _restore(self, cursor: Cursor, lane: int) -> bool:
        if not (saved := cursor.readers):
            return True
        if not self._has_same_readers(saved):
            return self._reader.restore(saved["records"][saved["turn"] - 1], self._mode, None)
        history = islice(self._history(cursor), lane, None, self._lanes)
        return not saved["records"][lane] or self._reader.restore(saved["records"][lane], self._mode, history)

    def _read_here(
        self, cursor: Cursor, jobs: Iterable[tuple[Job, Cursor]], turn: int
    ) -> Iterator[tuple[Any, Record, Cursor]]:
        with rng.Private():
            if not self._restore(cursor, 0):
                warn_unrepeatable(_WHAT)
        for job, after in jobs:
            with rng.Private():
                batch, record = self._reader.read(job)
            yield fetch.to_tensors(batch, self._loader), record, after

    def _read_in_workers(
        self, cursor: Cursor, jobs: Iterable[tuple[Job, Cursor]], turn: int
    ) -> Iterator[tuple[Any, Record, Cursor]]:
        ahead: deque[Cursor] = deque()

        def hand_out() -> Iterator[list[Job | None]]:
            # Paddle asks the workers in turn, from the first on.
            for _ in range(self._lanes + turn if cursor.readers else 0):
                yield [None]
            for job, after in jobs:
                ahead.append(after)
                yield [job]

        has_warned = False
        with fetch.in_workers(
            self._loader, _InWorker(self._reader, partial(self._restore, cursor)), hand_out()
        ) as read:
            self._reader.state.load(cursor.readers.get("now", {}))
            for batch, note in map(fetch.unpacked, read):
                if not (note["repeats"] or has_warned):
                    has_warned = True
                    warn_unrepeatable(_WHAT)
                if note["record"]:
                    yield batch, note["record"], ahead.popleft()
