"""A loader that knows its place, built on whatever loader the script made."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import paddle

from paddle_resume import lineage
from paddle_resume.data import samplers, tail
from paddle_resume.data.cursor import SKIP_ADVICE, Batches, Batching, Cursor, DataResume, Source
from paddle_resume.data.indexed import IndexedSource
from paddle_resume.data.orders import ORDERS, PretrainingOrder, described
from paddle_resume.data.replay import Replay
from paddle_resume.data.samplers import has_length
from paddle_resume.data.streams import StreamSource
from paddle_resume.errors import IncompatibleCheckpointError
from paddle_resume.log import logger


def _source(loader: Any, batching: Batching, seed: int, mode: DataResume) -> Source:
    if samplers.iterates_like(loader, paddle.io.DataLoader) and loader.auto_collate_batch:
        kind = StreamSource if isinstance(loader.dataset, paddle.io.IterableDataset) else IndexedSource
        return kind(loader, batching, seed, mode)
    logger.warning(
        f"get_train_dataloader returned a {type(loader).__name__}, which paddle_resume cannot look into. A resume "
        "will read its batches again from the first epoch on, and random draws inside it may not repeat."
    )
    return Replay(loader, batching, partial(samplers.set_epoch, loader), of_indices=False)


@dataclass(frozen=True)
class Sizes:
    batching: Batching
    dataset_length: int | None
    batches_per_epoch: int | None


def look_into(loader: Any, flags: Batching, seed: int, mode: DataResume = DataResume.AUTO) -> tuple[Source, Sizes]:
    batching = samplers.batching_of(getattr(loader, "batch_sampler", None), flags)
    batches = len(loader) if has_length(loader) else None
    # The host accumulates over no more than an epoch.
    batching = replace(batching, accumulation=min(batching.accumulation, batches or batching.accumulation))
    dataset: Any = getattr(loader, "dataset", None)
    dataset = dataset.dataset if lineage.is_a(dataset, "IterableDatasetShard") else dataset
    sizes = Sizes(batching, len(dataset) if has_length(dataset) else None, batches)
    return _source(loader, batching, seed, mode), sizes


class ResumableLoader:
    def __init__(self, original: Any, source: Source, sizes: Sizes) -> None:
        self.original = original
        self.batching = sizes.batching
        self.dataset_length = sizes.dataset_length
        self.batches_per_epoch = sizes.batches_per_epoch
        self.cursor = Cursor()
        self._source = source
        self._epoch = 0
        self._open: tuple[Batches, tuple[Any, Cursor]] | None = None  # an epoch that `reopen` has entered
        self._is_at_cursor = False  # the data stands right after the cursor's batch, and has not been read ahead

    def check(self, cursor: Cursor, dataset_length: int | None, *, epoch_over: bool) -> None:
        """Raise unless this data can go on from a saved cursor."""
        if self.has_other_length(dataset_length) and self.resized(cursor) is None:
            raise IncompatibleCheckpointError(
                f"The checkpoint was trained on a dataset of {dataset_length} samples, and this one has "
                f"{self.dataset_length}, so its place in the data means nothing here. "
                f"Use the same data, or {SKIP_ADVICE}."
            )
        if cursor.order and not epoch_over:
            self._source.check(cursor)

    def has_other_length(self, dataset_length: int | None) -> bool:
        return None not in (dataset_length, self.dataset_length) and dataset_length != self.dataset_length

    def resized(self, cursor: Cursor) -> Cursor | None:
        """`cursor` in a dataset of this run's length. Only the first epoch of an unshuffled order has a place there.

        Pretraining scripts size their dataset by --max_steps and the global batch.
        """
        if cursor.kind != PretrainingOrder.kind or cursor.epoch or self.dataset_length is None:
            return None
        order = described(cursor.order).for_ranks(self.batching.world_size, self.dataset_length)
        # The user is told of other data, so the last batch is not checked.
        resized = replace(cursor, order=order.describe(), exhausted=False, readers={})
        return resized if cursor.samples <= order.size else None

    def recounted(self, cursor: Cursor) -> Cursor:
        """`cursor` with the number of this run's batches that its samples make.

        A known order is counted back from its end, so a filled last step can make the number negative.
        """
        if cursor.kind not in ORDERS or self.batches_per_epoch is None:
            return replace(cursor, batches=cursor.samples // self.batching.width)
        left = described(cursor.order).count(cursor.samples, self.batching)
        return replace(cursor, batches=self.batches_per_epoch - left)

    def steps_left(self, cursor: Cursor, batching: Batching) -> int:
        """The optimizer steps in the rest of the epoch. For data with a length."""
        if cursor.kind in ORDERS:
            return described(cursor.order).count(cursor.samples, batching) // batching.accumulation
        if cursor.exhausted or (self.dataset_length and cursor.samples == self.dataset_length):
            return 0
        left = max((self.batches_per_epoch or 0) - cursor.samples // batching.width, 0)
        steps, rest = divmod(left, batching.accumulation)
        return steps + bool(rest and tail.fills(cursor, batching))

    def catch_up(self, *, epoch_over: bool) -> bool:
        """Call `Source.catch_up` once the cursor is set to a saved one. This may draw from the global generators."""
        return self._source.catch_up(self.cursor, epoch_over=epoch_over)

    def place(self, *, large_too: bool = True) -> Cursor:
        """Return the cursor as a checkpoint is to hold it. Without a large state, a resume may have to replay."""
        return self._source.completed(self.cursor, large_too=large_too) if self._is_at_cursor else self.cursor

    def begin_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        samplers.set_epoch(self.original, epoch)

    def epoch_start(self, epoch: int) -> Cursor:
        """The cursor at the start of an epoch, if all before it were read to their end. This reads nothing."""
        self.begin_epoch(epoch)
        if (cursor := self._source.start(epoch, Cursor())).kind in ORDERS:
            return cursor
        cursor = Cursor()
        for each in range(epoch + 1):
            cursor = self._source.start(each, replace(cursor, exhausted=True))
        return cursor

    def reopen(self) -> bool:
        """Enter the cursor's epoch, so that iteration goes on from there. False if nothing is left of it."""
        batches = self._source.batches(self.cursor)
        if tail.fills(self.cursor, self.batching):
            batches = tail.filled(batches, self.cursor, self.batching)
        first, self._is_at_cursor = next(batches, None), False
        if first is None:
            self.cursor = replace(self.cursor, exhausted=True)
        else:
            self._open = batches, first
        return first is not None

    def open(self) -> bool:
        """Enter the epoch that has begun. False if it is empty."""
        self.cursor = self._source.start(self._epoch, self.cursor)
        return self.reopen()

    def __iter__(self) -> Iterator[Any]:
        if self._open is None:
            self.open()
        if self._open is None:
            return
        batches, item = self._open
        try:
            while item:
                batch, self.cursor = item
                self._is_at_cursor = True
                yield batch
                item = next(batches, None)  # type: ignore[assignment]
            self.cursor = replace(self.cursor, exhausted=True)
        finally:
            self.close()

    def end_epoch(self) -> None:
        self.close()
        self._source.end_epoch()

    def close(self) -> None:
        """Stop any workers."""
        if self._open is not None:
            self._open[0].close()
            self._open = None
