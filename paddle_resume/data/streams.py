"""Streams. Each worker reads its own copy of the stream, so each has a lane with its own position."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import paddle

from paddle_resume.data import fetch, lane, seeking
from paddle_resume.data.cursor import SKIP_ADVICE, Batches, Batching, Cursor, DataResume, Source
from paddle_resume.data.data_state import DataState
from paddle_resume.data.fingerprints import warn_unrepeatable
from paddle_resume.data.samplers import iterates_like
from paddle_resume.data.seeking import Position, Stream
from paddle_resume.data.stateful import Stateful
from paddle_resume.errors import CheckpointError, IncompatibleCheckpointError
from paddle_resume.state import rng
from paddle_resume.state.objects import has_state


class _Lanes(paddle.io.IterableDataset):
    """Runs in the workers. Yields a batch with a note on its lane, or a note alone."""

    def __init__(self, source: "StreamSource", cursor: Cursor) -> None:
        self._source = source
        self._cursor = cursor

    def __iter__(self) -> Iterator[list[Any]]:
        index = paddle.io.get_worker_info().id
        try:
            repeats, batches = self._source.read_lane(self._cursor, index)
            yield fetch.parcel(None, repeats=repeats)
            # Paddle asks worker 0 first. Those that had their turn in the last round pass.
            if index < self._cursor.order["turn"]:
                yield fetch.parcel(None)
            for batch, changed in batches:
                yield fetch.parcel(batch, lane=index, changed=changed)
        except CheckpointError as error:
            yield fetch.parcel(None, error=str(error))


class StreamSource(Source):
    kind = "stream"

    def __init__(self, loader: paddle.io.DataLoader, flags: Batching, seed: int, mode: DataResume) -> None:
        self._loader = loader
        self._lanes = max(loader.num_workers, 1)
        shard = loader.dataset
        sliced = iterates_like(shard, "IterableDatasetShard") and shard.batch_size == loader.batch_size
        if sliced:
            batching = Batching(shard.batch_size, shard.num_processes, shard.process_index, drop_last=shard.drop_last)
        else:
            batching = Batching(loader.batch_size, drop_last=loader.drop_last)
        dataset = shard.dataset if sliced else shard
        dataset = Stateful(dataset) if has_state(dataset) else dataset
        self._stream = Stream(dataset, batching, sliced, flags.rank == 0, mode)
        self._collator = DataState(flags.rank, collator=loader.collate_fn)
        self._copies = 1 if sliced else flags.world_size  # how many different streams the ranks read
        # Where ranks read for themselves, their streams are alike just if the script seeded them alike.
        host = rng.HostState().plain()
        self._seed = seed if self._copies == 1 else rng.digest([host[name] for name in rng.OFTEN_SHARED])

    def start(self, epoch: int, previous: Cursor) -> Cursor:
        order = {"kind": self.kind, "seed": self._seed, "copies": self._copies, "past": (), "turn": 0, "initial": None}
        if previous.kind == self.kind:
            order["past"] = self._history(previous)
        if self._stream.is_stateful:
            dataset = self._stream.dataset
            order["initial"] = dataset.initial = dataset.initial or dataset.state_if_any()
        return Cursor(epoch, order=order | {"lanes": ({},) * self._lanes})

    @staticmethod
    def _read(cursor: Cursor) -> int:
        return sum(position.get("read", 0) for position in cursor.order["lanes"])

    @staticmethod
    def _lane_seed(cursor: Cursor, index: int) -> int:
        return rng.mix(cursor.order["seed"], cursor.epoch, index)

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

    def catch_up(self, cursor: Cursor, *, epoch_over: bool) -> bool:
        if cursor.kind != self.kind or not self._fits(cursor):
            return True
        if self._copies > 1:
            self._seed = cursor.order["seed"]
        stream, position = self._stream, cursor.order["lanes"][0]
        if stream.is_stateful:
            stream.dataset.initial = cursor.order["initial"]
            if self._loader.num_workers or not stream.uses_state(position):
                stream.dataset.rewind()
        # Workers get a new copy of the stream in every epoch, so the script's object remembers none.
        if self._loader.num_workers:
            return True
        if not stream.uses_state(position):
            seeking.pass_over(stream, cursor.order["past"])
        if not epoch_over:
            return True
        # A callback may have given that epoch more samples than the stream has now.
        with contextlib.suppress(IncompatibleCheckpointError):
            reading = self._seek(cursor, 0)
            reading.skip_to(None if cursor.exhausted else 0)
            return reading.repeats
        return False

    def _seek(self, cursor: Cursor, index: int) -> seeking.Reading:
        position, past = cursor.order["lanes"][index], () if self._loader.num_workers else cursor.order["past"]
        self._collator.search()
        self._collator.load(position.get("collator", {}))
        return seeking.seek(self._stream, position, self._lane_seed(cursor, index), past)

    def read_lane(self, cursor: Cursor, index: int) -> tuple[bool, Iterator[tuple[Any, Position]]]:
        """Return whether the lane repeats what it gave before `cursor`, and its batches from there on."""
        reading = self._seek(cursor, index)

        def collated() -> Iterator[tuple[Any, Position]]:
            position = cursor.order["lanes"][index]
            for samples, seed, changed in lane.batches(self._stream, reading, position, self._lane_seed(cursor, index)):
                with rng.Private():
                    batch, _, after = self._collator.track(partial(fetch.collate, self._loader, samples, seed))
                yield batch, changed | {"collator": after}

        return reading.repeats, collated()

    def batches(self, cursor: Cursor) -> Batches:
        if not self._loader.num_workers:
            repeats, batches = self.read_lane(cursor, 0)
            if not repeats:
                warn_unrepeatable(self.kind)
            for batch, changed in batches:
                cursor = self._advanced(cursor, 0, changed)
                yield fetch.to_tensors(batch, self._loader), cursor
            return
        has_warned = False
        with fetch.in_workers(self._loader, _Lanes(self, cursor)) as parcels:
            for batch, note in map(fetch.unpacked, parcels):
                if "error" in note:
                    raise CheckpointError(note["error"])
                if not (note.get("repeats", True) or has_warned):
                    has_warned = True
                    warn_unrepeatable(self.kind)
                if "changed" in note:
                    cursor = self._advanced(cursor, note["lane"], note["changed"])
                    yield batch, cursor

    def _advanced(self, cursor: Cursor, index: int, changed: Position) -> Cursor:
        lanes = tuple(old | changed if at == index else old for at, old in enumerate(cursor.order["lanes"]))
        cursor = replace(cursor, order=cursor.order | {"lanes": lanes, "turn": (index + 1) % self._lanes})
        return replace(cursor, samples=self._read(cursor) * self._copies, batches=cursor.batches + 1)


def after_batches(start: Cursor, batches: int, before: Batching, lanes: int) -> Cursor:
    """Where a run that kept no cursor stood. It had `lanes` workers, which took turns."""
    copies = before.world_size if start.order["copies"] > 1 else 1
    each = before.width // copies
    positions = tuple({"read": len(range(at, batches, lanes)) * each, "about": True} for at in range(lanes))
    order = start.order | {"copies": copies, "lanes": positions, "turn": batches % lanes}
    return replace(start, samples=batches * before.width, batches=batches, order=order)
