"""This module makes the host's loader resumable, also with --distributed_dataloader.

With that flag, one rank reads for all the tensor and pipeline ranks that work on the same samples. PaddleFormers
goes further with a stream, which rank 0 reads for all.
"""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from importlib import import_module
from itertools import islice
from typing import Any, TypeVar

import paddle
import paddle.distributed as dist

from paddle_resume import lineage
from paddle_resume.data.cursor import Batches, Cursor, Source
from paddle_resume.data.loader import ResumableLoader, Sizes, inspect_loader
from paddle_resume.data.samplers import iterates_like
from paddle_resume.distributed.fleet import ranks
from paddle_resume.errors import CheckpointError
from paddle_resume.trainer import arguments, hosts
from paddle_resume.trainer.hosts.protocols import Loop

T = TypeVar("T")

# The host works these out from the length of the data, which only the reading rank knows.
_COUNTS = ("len_dataloader", "num_train_epochs", "num_update_steps_per_epoch", "num_train_samples")


def make_resumable(loop: Loop) -> tuple[Loop, ResumableLoader]:
    """Return `loop` with the same counts on all ranks, and a resumable loader for it. Call on all ranks."""
    loader = loop.train_dataloader
    batching, settings = hosts.batching(loop.args), (loop.args.seed, arguments.data_resume(loop.args))
    stock = lineage.ancestor(type(loader), "DistDataLoader", "StreamDistDataLoader")
    if not (stock and iterates_like(loader, stock) and type(loader).__next__ is stock.__next__):
        return loop, ResumableLoader(loader, *inspect_loader(loader, batching, *settings))
    scatters = stock.__name__ == "StreamDistDataLoader"
    copy_to_place = import_module(f"{lineage.package_of(stock)}.utils.nested").nested_copy_place
    broadcast = (_ScatterSource if scatters else _BroadcastSource)(loader, copy_to_place)

    def look() -> Sizes:
        reading = replace(batching, world_size=1, rank=0) if scatters else batching
        broadcast.source, sizes = inspect_loader(loader._dataloader, reading, *settings)
        return sizes

    counts = broadcast.shared(lambda: {name: getattr(loop, name) for name in _COUNTS})
    sizes = broadcast.shared(look)
    sizes = replace(sizes, batching=batching) if scatters else sizes
    return replace(loop, **counts), ResumableLoader(loader, broadcast, sizes)


class _BroadcastSource(Source):
    """This source gives every rank of a group the batches and cursors of the rank that reads.

    It replaces DistDataLoader's own iteration, which takes any error for the end of the data, and never starts a
    second epoch.
    """

    source: Source  # only on the reading rank

    def __init__(self, loader: Any, copy_to_place: Callable[[Any, Any], Any]) -> None:
        self._copy_to_place = copy_to_place
        self._loader = loader
        self._reads = bool(loader._need_data)

    def shared(self, work: Callable[[], T]) -> T:
        """Return what `work` returns on the reading rank. If it raises there, the whole group raises."""
        if not self._reads:
            result, failure = self._broadcast(None)
            if failure:
                raise failure
            return result  # type: ignore[no-any-return]
        try:
            result = work()
        except Exception as error:
            kind = type(error) if isinstance(error, CheckpointError) else CheckpointError
            message = f"Rank {ranks.rank()}, which reads the data for this one, failed: {type(error).__name__}: {error}"
            self._broadcast((None, kind(message)))
            raise
        self._broadcast((result, None))
        return result

    def _broadcast(self, value: Any) -> Any:
        """Send the reading rank's value across the first stage, and from there down each pipeline."""
        loader, box = self._loader, [value]
        if loader.pp_rank == 0 and loader.mp_group.nranks > 1:
            dist.broadcast_object_list(box, loader.mp_src_rank, loader.mp_group)
        if loader._pp_group is not None:
            dist.broadcast_object_list(box, loader._pp_group.ranks[0], loader._pp_group)
        return box[0]

    def start(self, epoch: int, previous: Cursor) -> Cursor:
        return self.shared(lambda: self.source.start(epoch, previous))

    def batches(self, cursor: Cursor) -> Batches:
        # All ranks keep the whole cursor, so that a run without the flag can resume from each one's.
        ready: list[Any] = []

        def read() -> Cursor | None:
            for batch, after in items:
                ready.append(self._copy_to_place(batch, paddle.framework._current_expected_place()))
                return after
            return None

        with closing(self._read(cursor)) as items:
            while after := self.shared(read):
                yield self._send(ready.pop() if self._reads else None), after

    def _read(self, cursor: Cursor) -> Batches:
        """Yield what the reading rank sends. The other ranks never start this generator."""
        yield from self.source.batches(cursor)

    def _send(self, read: Any) -> Any:
        """Return this rank's batch. The ranks that do not read pass None."""
        return self._loader._broadcast_data(read)

    def check(self, cursor: Cursor) -> None:
        if self._reads:
            self.source.check(cursor)

    def catch_up(self, cursor: Cursor, *, epoch_over: bool) -> bool:
        return not self._reads or self.source.catch_up(cursor, epoch_over=epoch_over)

    def completed(self, cursor: Cursor, *, large_too: bool) -> Cursor:
        return self.source.completed(cursor, large_too=large_too) if self._reads else cursor

    def end_epoch(self) -> None:
        if self._reads:
            self.source.end_epoch()


class _ScatterSource(_BroadcastSource):
    """This source replaces StreamDistDataLoader's iteration, in which rank 0 reads a batch for each group in turn."""

    def __init__(self, loader: Any, copy_to_place: Callable[[Any, Any], Any]) -> None:
        super().__init__(loader, copy_to_place)
        self._reads = ranks.rank() == loader._stream_data_src

    def _broadcast(self, value: Any) -> Any:
        loader, box = self._loader, [value]
        if loader._need_data and loader._stream_data_group is not None:
            dist.broadcast_object_list(box, loader._stream_data_src, loader._stream_data_group)
        return super()._broadcast(box[0])

    def _read(self, cursor: Cursor) -> Batches:
        groups, done = self._loader._dataset_world_size, cursor.batches
        with closing(self.source.batches(cursor)) as items:
            # As in the host, the epoch ends when a group would get no batch.
            while len(turn := list(islice(items, groups))) == groups:
                done += 1
                yield [batch for batch, _ in turn], replace(turn[-1][1], batches=done)

    def _send(self, read: Any) -> Any:
        loader = self._loader
        loader._lazy_dataloader_iter = iter(read or ())
        return super()._send(loader._scatter_data() if loader._need_data else None)
