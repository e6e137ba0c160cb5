"""Streams. Each worker reads its own copy of the stream, so each has a lane with its own position."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
import paddle

from paddle_resume.data import fetch
from paddle_resume.data.cursor import SKIP_ADVICE, Batches, Batching, Cursor, Source
from paddle_resume.data.lane import Position, Stream
from paddle_resume.data.samplers import iterates_like
from paddle_resume.data.stateful import Stateful, is_stateful
from paddle_resume.errors import CheckpointError, IncompatibleCheckpointError
from paddle_resume.state import rng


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
        sliced = iterates_like(shard, "IterableDatasetShard") and shard.batch_size == loader.batch_size
        if sliced:
            batching = Batching(shard.batch_size, shard.num_processes, shard.process_index, drop_last=shard.drop_last)
        else:
            batching = Batching(loader.batch_size, drop_last=loader.drop_last)
        dataset = shard.dataset if sliced else shard
        self._stream = Stream(Stateful(dataset) if is_stateful(dataset) else dataset, batching, sliced, flags.rank == 0)
        self._copies = 1 if sliced else flags.world_size  # how many different streams the ranks read
        # Where ranks read for themselves, their streams are alike just if the script seeded them alike.
        host = rng.HostState().plain()
        self._seed = seed if self._copies == 1 else rng.digest([host[name] for name in rng.OFTEN_SHARED])

    def start(self, epoch: int, previous: Cursor) -> Cursor:
        order = {"kind": self.kind, "seed": self._seed, "copies": self._copies, "past": (), "turn": 0, "initial": None}
        if previous.kind == self.kind:
            order["past"] = self._history(previous)
        if self._stream.is_stateful and not self._loader.num_workers:
            self._stream.dataset.remember_initial()
            order["initial"] = self._stream.dataset.initial
        return Cursor(epoch, order=order | {"lanes": ({},) * self._lanes})

    @staticmethod
    def _read(cursor: Cursor) -> int:
        return sum(lane.get("read", 0) for lane in cursor.order["lanes"])

    @staticmethod
    def _lane_seed(cursor: Cursor, lane: int) -> int:
        return rng.mix(cursor.order["seed"], cursor.epoch, lane)

    def _history(self, ended: Cursor) -> tuple[tuple[int, int | None], ...]:
        """For each epoch so far, its seed and how many items it took. None means all."""
        return (*ended.order["past"], (self._lane_seed(ended, 0), None if ended.exhausted else self._read(ended)))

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
        if self._stream.is_stateful:
            self._stream.dataset.initial = cursor.order["initial"]
        if not (self._stream.is_stateful and "state" in position):
            # A callback may have set the stream up differently for those epochs, so nothing is checked.
            for seed, count in self._history(cursor) if epoch_over else cursor.order["past"]:
                self._stream.pass_over({}, seed, count)
        elif epoch_over:
            self._stream.pass_over(position, self._lane_seed(cursor, 0), None if cursor.exhausted else 0)

    def read_lane(self, cursor: Cursor, lane: int) -> Iterator[tuple[Any, Position]]:
        position, seed = cursor.order["lanes"][lane], self._lane_seed(cursor, lane)
        for samples, collator_seed, changed in self._stream.lane(position, seed):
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


def after_batches(start: Cursor, batches: int, before: Batching, lanes: int) -> Cursor:
    """Where a run that kept no cursor stood. It had `lanes` workers, which took turns."""
    copies = before.world_size if start.order["copies"] > 1 else 1
    each = before.width // copies
    positions = tuple({"read": len(range(lane, batches, lanes)) * each, "about": True} for lane in range(lanes))
    order = start.order | {"copies": copies, "lanes": positions, "turn": batches % lanes}
    return replace(start, samples=batches * before.width, batches=batches, order=order)
