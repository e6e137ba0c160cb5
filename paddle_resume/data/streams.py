"""Streams. Each worker reads its own copy of the stream, so each has a lane with its own position."""

import contextlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

import msgspec
import numpy as np
import paddle
import xxhash
from paddlenlp.trainer.trainer_utils import IterableDatasetShard

from paddle_resume.data import fetch
from paddle_resume.data.cursor import SKIP_ADVICE, Batches, Batching, Cursor, Source
from paddle_resume.data.replay import progress, too_short, warn_unrepeatable
from paddle_resume.data.samplers import iterates_like
from paddle_resume.errors import CheckpointError, IncompatibleCheckpointError, SaveError
from paddle_resume.state import rng
from paddle_resume.state.tensors import as_raw, from_raw
from paddle_resume.store import values

# A lane's position. The keys that are set:
#   read   how many items were consumed
#   state  the stream's state_dict and its generators after the last full batch, and `at`, how many items that was
#   head   the first batch, from which the last one is filled, where a resume would not read it again
#   first  a hash of the first item, to notice a stream that does not repeat itself
Position = dict[str, Any]


def _encoded(value: object) -> bytes | None:
    with contextlib.suppress(SaveError):
        return values.encode(value, "a sample", as_raw)
    return None


def _hash(item: object) -> str:
    return xxhash.xxh3_64_hexdigest(_encoded(item) or b"")


@dataclass(frozen=True)
class _Stream:
    """A stream, and how its items become this rank's batches."""

    dataset: Any
    batching: Batching  # with one rank, unless all ranks read the same items and take a slice each
    fills_last: bool
    shows_progress: bool

    @property
    def is_stateful(self) -> bool:
        return hasattr(self.dataset, "state_dict") and hasattr(self.dataset, "load_state_dict")

    def seek(self, position: Position, seed: int) -> tuple[Iterator[Any], rng.Private, list[Any]]:
        """The items after `position`, the generators to read them under, and the first batch."""
        private = rng.Private()
        head: list[Any] = []
        left = position.get("read", 0)
        with private:
            rng.seed_host(seed)
            if "state" in position and self.is_stateful:
                state, generators = values.decode(position["state"], "The stream's state", from_raw)
                self.dataset.load_state_dict(state)
                rng.HostState(generators).apply()
                head = values.decode(position["head"], "A sample", from_raw) if position.get("head") else []
                left -= position["at"]
                items = iter(self.dataset)
            else:
                items = iter(self.dataset)
                head = list(islice(items, min(left, self.batching.width)))
                left -= len(head)
                if head and position.get("first", _hash(head[0])) != _hash(head[0]):
                    warn_unrepeatable("stream")
            with progress(left, "the stream", shown=self.shows_progress and left > 0) as bar:
                for _ in islice(items, left):
                    left -= 1
                    bar.update()
        if left:
            raise too_short("stream", position["read"] - left, position["read"])
        return items, private, head

    def lane(self, position: Position, seed: int) -> Iterator[tuple[list[Any], int, Position]]:
        """This rank's samples for each batch, a seed for the collator, and what changed in the position."""
        items, private, head = self.seek(position, seed)
        read, width, size = position.get("read", 0), self.batching.width, self.batching.batch_size
        while True:
            with private:
                batch = list(islice(items, width))
            is_full = len(batch) == width
            if not batch or (not is_full and self.batching.drop_last):
                return
            changed: Position = {"read": read + len(batch)}
            if not read:
                changed["first"] = _hash(batch[0])
                changed["head"] = _encoded(batch) if self.is_stateful and self.fills_last else None
            # Once a stream has run out, its state may stand for either this epoch's end or the next one's start.
            if is_full and self.is_stateful:
                state = (self.dataset.state_dict(), private.state.plain())
                changed |= {"state": values.encode(state, "the stream's state_dict", as_raw), "at": read + width}
            head, read = head or list(batch), changed["read"]
            if self.fills_last:
                batch += islice(cycle(head), width - len(batch))
            rank = self.batching.rank
            yield batch[rank * size : (rank + 1) * size], rng.mix(seed, read, rank), changed
            if not is_full:
                return


class _Lanes(paddle.io.IterableDataset):
    """Runs in the workers. Yields a batch with a note on its lane, or a note alone."""

    def __init__(self, source: "StreamSource", cursor: Cursor) -> None:
        self._source = source
        self._cursor = cursor

    def __iter__(self) -> Iterator[list[Any]]:
        lane = paddle.io.get_worker_info().id

        def parcel(batch: Any, **note: Any) -> list[Any]:
            # Paddle takes a batch without any array for the end of the data.
            return [batch, msgspec.msgpack.encode({"lane": lane, **note}), np.zeros(1, np.int64)]

        # Paddle asks worker 0 first. Those that had their turn in the last round pass.
        if lane < self._cursor.order["turn"]:
            yield parcel(None)
        try:
            for batch, changed in self._source.read_lane(self._cursor, lane):
                yield parcel(batch, changed=changed)
        except CheckpointError as error:
            yield parcel(None, error=str(error))


class StreamSource(Source):
    kind = "stream"

    def __init__(self, loader: paddle.io.DataLoader, flags: Batching, seed: int) -> None:
        self._loader = loader
        self._lanes = max(loader.num_workers, 1)
        shard = loader.dataset
        sliced = iterates_like(shard, IterableDatasetShard) and shard.batch_size == loader.batch_size
        if sliced:
            batching = Batching(shard.batch_size, shard.num_processes, shard.process_index, drop_last=shard.drop_last)
        else:
            batching = Batching(loader.batch_size, drop_last=loader.drop_last)
        self._stream = _Stream(shard.dataset if sliced else shard, batching, sliced, flags.rank == 0)
        self._copies = 1 if sliced else flags.world_size  # how many different streams the ranks read
        # Where ranks read for themselves, their streams are alike just if the script seeded them alike.
        host = rng.HostState().plain()
        self._seed = seed if self._copies == 1 else rng.digest([host[name] for name in rng.OFTEN_SHARED])

    def start(self, epoch: int, previous: Cursor) -> Cursor:
        order = {"kind": self.kind, "seed": self._seed, "copies": self._copies, "past": (), "turn": 0}
        if previous.kind == self.kind:
            order["past"] = (*previous.order["past"], self._summary(previous, {"read": self._read(previous)}))
        return Cursor(epoch, order=order | {"lanes": ({},) * self._lanes})

    @staticmethod
    def _read(cursor: Cursor) -> int:
        return sum(lane.get("read", 0) for lane in cursor.order["lanes"])

    @staticmethod
    def _summary(cursor: Cursor, position: Position) -> tuple[int, Position, bool]:
        return rng.mix(cursor.order["seed"], cursor.epoch, 0), position, cursor.exhausted

    def _fits(self, cursor: Cursor) -> bool:
        return (len(cursor.order["lanes"]), cursor.order["copies"]) == (self._lanes, self._copies)

    def check(self, cursor: Cursor) -> None:
        super().check(cursor)
        if len(cursor.order["lanes"]) != self._lanes:
            raise IncompatibleCheckpointError(
                f"The stream was read by {len(cursor.order['lanes'])} worker(s) on each rank, and this run has "
                f"{self._lanes}. Keep --dataloader_num_workers until the epoch ends, or {SKIP_ADVICE}."
            )
        if cursor.order["copies"] != self._copies:
            raise IncompatibleCheckpointError(
                "The script gives each rank a stream of its own, so a place in them holds only for the same ranks. "
                f"Resume on the layout that saved it, or {SKIP_ADVICE}."
            )

    def catch_up(self, cursor: Cursor, *, epoch_over: bool) -> None:
        if cursor.kind != self.kind or not self._fits(cursor):
            return
        if self._copies > 1:
            self._seed = cursor.order["seed"]
        # Workers get a new copy of the stream in every epoch, so the script's object remembers none.
        if self._loader.num_workers:
            return
        position = cursor.order["lanes"][0]
        epochs = [] if "state" in position and self._stream.is_stateful else list(cursor.order["past"])
        for seed, reached, exhausted in epochs + [self._summary(cursor, position)] * epoch_over:
            items, private, _ = self._stream.seek(reached, seed)
            if exhausted:
                with private:
                    deque(items, maxlen=0)

    def read_lane(self, cursor: Cursor, lane: int) -> Iterator[tuple[Any, Position]]:
        seed = rng.mix(cursor.order["seed"], cursor.epoch, lane)
        for samples, collator_seed, changed in self._stream.lane(cursor.order["lanes"][lane], seed):
            with rng.Private():
                batch = fetch.collate(self._loader, samples, collator_seed)
            yield batch, changed

    def batches(self, cursor: Cursor) -> Batches:
        if not self._loader.num_workers:
            for batch, changed in self.read_lane(cursor, 0):
                cursor = self._advanced(cursor, 0, changed)
                yield fetch.to_tensors(batch, self._loader), cursor
            return
        with fetch.in_workers(self._loader, _Lanes(self, cursor)) as parcels:
            for batch, encoded, _ in parcels:
                note = msgspec.msgpack.decode(encoded)
                if "error" in note:
                    raise CheckpointError(note["error"])
                if "changed" in note:
                    cursor = self._advanced(cursor, note["lane"], note["changed"])
                    yield batch, cursor

    def _advanced(self, cursor: Cursor, lane: int, changed: Position) -> Cursor:
        lanes = tuple(old | changed if index == lane else old for index, old in enumerate(cursor.order["lanes"]))
        cursor = replace(cursor, order=cursor.order | {"lanes": lanes, "turn": (lane + 1) % self._lanes})
        return replace(cursor, samples=self._read(cursor) * self._copies, batches=cursor.batches + 1)
