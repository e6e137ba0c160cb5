"""This module reads iterable datasets, and notes after each batch what `seeking` needs to get back there.

Each worker reads its own copy of the stream, so the cursor has one position for each worker.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from typing import Any

import paddle

from paddle_resume.core import values
from paddle_resume.core.batching import Batching
from paddle_resume.data.cursor import SKIP_ADVICE, Batches, Cursor, DataResume, Source
from paddle_resume.data.dataset_state import DataState
from paddle_resume.data.fingerprints import fingerprint
from paddle_resume.data.samplers import iterates_like
from paddle_resume.data.seeking import Bookmark, Position, Stream, StreamReader, get_last_bookmark, replay_epochs, seek
from paddle_resume.data.workers import Result, collate, run_reader
from paddle_resume.errors import CheckpointError, IncompatibleCheckpointError
from paddle_resume.log import logger
from paddle_resume.state import rng
from paddle_resume.state.tensors import from_raw, try_encode

# A resume reads at least this many items again, to check the stream's state.
CHECKED_ITEMS = 32

# Checkpoints hold these keys in `Cursor.order`:
#   seed     the seed of the generators that the stream is read under
#   copies   how many different streams the ranks read
#   past     the `Past` epochs
#   turn     the worker that reads the next batch
#   initial  the stream's state when the run began
#   lanes    one `Position` for each worker, or one for the main process
_POSITIONS = "lanes"


class StreamSource(Source):
    """A source that makes batches from a stream, in this process or in workers."""

    kind = "stream"

    def __init__(self, loader: paddle.io.DataLoader, flags: Batching, seed: int, mode: DataResume) -> None:
        self._loader = loader
        self._workers = max(loader.num_workers, 1)  # without workers, the main process counts as one
        shard = loader.dataset
        # We slice the stream inside the host's IterableDatasetShard ourselves, so that a position fits any ranks.
        is_sliced = iterates_like(shard, "IterableDatasetShard") and shard.batch_size == loader.batch_size
        if is_sliced:
            batching = Batching(shard.batch_size, shard.num_processes, shard.process_index, drop_last=shard.drop_last)
        else:
            batching = Batching(loader.batch_size, drop_last=loader.drop_last)
        self._stream = Stream(shard.dataset if is_sliced else shard, batching, mode, shows_progress=flags.rank == 0)
        self._fills_last = is_sliced
        self._collator = DataState(flags.rank, collator=loader.collate_fn)
        self._copies = 1 if is_sliced else flags.world_size
        # Where each rank reads for itself, the streams must be alike only if the script seeded the ranks alike.
        generators = rng.GlobalState().plain()
        self._seed = seed if self._copies == 1 else rng.digest([generators[name] for name in rng.OFTEN_SHARED])

    def start(self, epoch: int, previous: Cursor) -> Cursor:
        order = {"kind": self.kind, "seed": self._seed, "copies": self._copies, "past": (), "turn": 0, "initial": None}
        if previous.kind == self.kind:
            count = None if previous.exhausted else _count_items(previous.order[_POSITIONS])
            order["past"] = (*previous.order["past"], (_derive_seed(previous, 0), count))
        if stateful := self._stream.stateful:
            order["initial"] = stateful.initial = stateful.initial or stateful.take(quietly=True)
        return Cursor(epoch, order=order | {_POSITIONS: ({},) * self._workers})

    def check(self, cursor: Cursor) -> None:
        super().check(cursor)
        if len(cursor.order[_POSITIONS]) != self._workers:
            raise IncompatibleCheckpointError(
                f"The stream was read by {len(cursor.order[_POSITIONS])} worker(s) on each rank, and this run has "
                f"{self._workers}. Keep --dataloader_num_workers until the epoch ends, or {SKIP_ADVICE}."
            )
        if cursor.order["copies"] != self._copies:
            raise IncompatibleCheckpointError(
                "The script gives each rank a stream of its own, so a place in them holds only for the same ranks. "
                f"Resume on the layout that saved it, or {SKIP_ADVICE}."
            )

    def catch_up(self, cursor: Cursor, *, epoch_over: bool) -> bool:
        stream, order = self._stream, cursor.order
        if cursor.kind != self.kind or (len(order[_POSITIONS]), order["copies"]) != (self._workers, self._copies):
            return True
        if self._copies > 1:
            self._seed = order["seed"]
        replays = not stream.uses_state(order[_POSITIONS][0])
        if stream.stateful:
            stream.stateful.initial = order["initial"]
            if self._loader.num_workers or replays:
                stream.stateful.rewind()
        # Workers get a new copy of the stream in every epoch, so the script's object remembers no epoch.
        if self._loader.num_workers:
            return True
        if replays:
            replay_epochs(stream, order["past"])
        if not epoch_over:
            return True
        # A callback may have given that epoch more samples than the stream has now.
        with contextlib.suppress(IncompatibleCheckpointError):
            reader, repeats = self._seek(cursor, 0)
            reader.skip_to(None if cursor.exhausted else 0)
            return repeats
        return False

    def batches(self, cursor: Cursor) -> Batches:
        with run_reader(self._loader, _Results(partial(self._read_results, cursor)), self.kind) as results:
            for batch, (worker, changes), *_ in results:
                old = cursor.order[_POSITIONS]
                positions = (*old[:worker], old[worker] | changes, *old[worker + 1 :])
                order = cursor.order | {_POSITIONS: positions, "turn": (worker + 1) % self._workers}
                samples = _count_items(positions) * self._copies
                cursor = replace(cursor, samples=samples, batches=cursor.batches + 1, order=order)
                yield batch, cursor

    def _seek(self, cursor: Cursor, worker: int) -> tuple[StreamReader, bool]:
        """Bring this process's copy of the collator and the stream to `cursor`, and return what `seek` does."""
        position, past = cursor.order[_POSITIONS][worker], () if self._loader.num_workers else cursor.order["past"]
        self._collator.find_variables()
        self._collator.load(position.get("collator"))
        return seek(self._stream, position, _derive_seed(cursor, worker), past)

    def _read_results(self, cursor: Cursor) -> Iterator[Result]:
        """Yield this process's batches from `cursor` on, each with its worker and the changes to its position."""
        worker = paddle.io.get_worker_info().id if self._loader.num_workers else 0
        seed, rank = _derive_seed(cursor, worker), self._stream.batching.rank
        try:
            reader, repeats = self._seek(cursor, worker)
            yield Result(repeats=repeats)
            # Paddle asks worker 0 first, so the workers that had their turn in the last round give up one turn.
            if worker < cursor.order["turn"]:
                yield Result()
            for samples, changes in self._take_samples(reader, cursor.order[_POSITIONS][worker]):
                make_batch = partial(collate, self._loader, samples, rng.mix(seed, reader.count, rank))
                with rng.undoing_draws():
                    batch, _, after = self._collator.track(make_batch)
                yield Result(batch, (worker, changes | {"collator": after}))
        except CheckpointError as error:
            if not self._loader.num_workers:
                raise
            yield Result(error=str(error))  # Paddle would not pass a worker's exception on as it is

    def _take_samples(self, reader: StreamReader, position: Position) -> Iterator[tuple[list[Any], Position]]:
        """Yield this rank's samples for each batch, with the changes to the position."""
        batching, recorder = self._stream.batching, _PositionRecorder(self._stream, reader, position)
        head = position.get("head") and values.decode(position["head"], "A sample", from_raw)
        is_head_lost = "head" in position and not (head or reader.head)
        while True:
            items = reader.take(batching.width)
            is_full = len(items) == batching.width
            if not items or (not is_full and batching.drop_last):
                return
            changes = recorder.record(items, is_full=is_full)
            if self._stream.stateful and self._fills_last and not head:
                head = reader.head or items[:]
                changes["head"] = try_encode(head)
            if self._fills_last and not is_full:
                if is_head_lost:
                    logger.warning(
                        "The epoch's first samples could not be saved, so its last batch is filled with others."
                    )
                items += islice(cycle(head or reader.head), batching.width - len(items))
            yield items[batching.rank * batching.batch_size : (batching.rank + 1) * batching.batch_size], changes
            if not is_full:
                return
            recorder.notice_callback_changes()


class _Results(paddle.io.IterableDataset):
    """A dataset that iterates what `read` returns. Paddle's workers take a stream only in this form."""

    def __init__(self, read: Callable[[], Iterator[Result]]) -> None:
        self._read = read

    def __iter__(self) -> Iterator[Result]:
        return self._read()


class _PositionRecorder:
    """A recorder of the bookmarks and fingerprints with which a resume checks its way back."""

    def __init__(self, stream: Stream, reader: StreamReader, position: Position) -> None:
        self._stream = stream
        self._reader = reader
        self._is_new = True
        self._seen = [tuple(batch) for batch in position.get("seen", ())]
        earlier = position.get("earlier") and Bookmark(*position["earlier"])
        last = get_last_bookmark(position) if reader.count else reader.began_at
        self._bookmarks = deque(filter(None, [earlier, last]))

    def notice_callback_changes(self) -> None:
        """Drop the earlier bookmarks if a callback has changed the stream, since reading on from them would differ."""
        is_comparable = self._bookmarks and not self._stream.dataset.is_large
        if is_comparable and (now := self._reader.take_bookmark()) and now != self._bookmarks[-1]:
            self._bookmarks = deque([now])

    def record(self, items: list[Any], *, is_full: bool) -> Position:
        """Return the keys of the position that change now that `items` have been read."""
        stop, bookmarks = self._reader.count, self._bookmarks
        start = stop - len(items)
        # The bookmark at 0 is dropped early: many streams report the last epoch's end until they are iterated again.
        while len(bookmarks) > 1 and (bookmarks[1].at <= stop - CHECKED_ITEMS or not bookmarks[0].at):
            bookmarks.popleft()
        since = bookmarks[0].at if bookmarks else stop - CHECKED_ITEMS
        # The fingerprints at powers of two are kept, so that a replay of other data can give up early.
        self._seen = [each for each in self._seen if each[1] > since or each[0].bit_length() < each[1].bit_length()]
        self._seen.append((start, stop, fingerprint(items)))
        changes: Position = {"read": stop, "seen": self._seen, "earlier": tuple(bookmarks[0]) if bookmarks else None}
        if self._stream.stateful:
            if self._is_new or start.bit_length() < stop.bit_length():  # the search is slow, so it gets ever rarer
                self._stream.traces.find_sets(self._reader.items)
            changes["traces"] = self._stream.traces.capture()
        self._is_new = False
        # Once a stream has run out, its state may stand for either this epoch's end or the next one's start.
        if is_full and (bookmark := self._reader.take_bookmark()):
            # Few copies of a large state are kept, so a resume reads up to twice as many items again.
            if not (self._stream.dataset.is_large and bookmarks and 0 < bookmarks[-1].at > stop - CHECKED_ITEMS):
                bookmarks.append(bookmark)
            changes |= bookmark._asdict()
        elif is_full:
            bookmarks.clear()
            changes["state"] = None
        return changes


def infer_cursor(start: Cursor, batches: int, before: Batching, workers: int) -> Cursor:
    """Return the cursor of a stock run, which saved none, after `batches` that its `workers` read in turn."""
    copies = before.world_size if start.order["copies"] > 1 else 1
    each = before.width // copies
    positions = tuple({"read": len(range(at, batches, workers)) * each, "about": True} for at in range(workers))
    order = start.order | {"copies": copies, _POSITIONS: positions, "turn": batches % workers}
    return replace(start, samples=batches * before.width, batches=batches, order=order)


def _count_items(positions: tuple[Position, ...]) -> int:
    return sum(position.get("read", 0) for position in positions)


def _derive_seed(cursor: Cursor, worker: int) -> int:
    return rng.mix(cursor.order["seed"], cursor.epoch, worker)
