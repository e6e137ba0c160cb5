"""This module wraps a script's loader in one that knows its place, and fits a saved place to this run's batches."""

import copy
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, cycle, islice
from typing import Any

import paddle

from paddle_resume import lineage
from paddle_resume.core.batching import Batching
from paddle_resume.core.sample_orders import ORDERS, PretrainingOrder, rebuild_order
from paddle_resume.data import samplers
from paddle_resume.data.cursor import SKIP_ADVICE, Batches, Cursor, DataResume, Source
from paddle_resume.data.indexed import IndexedSource
from paddle_resume.data.replay import ReplaySource
from paddle_resume.data.streams import StreamSource
from paddle_resume.errors import IncompatibleCheckpointError
from paddle_resume.log import logger
from paddle_resume.state import objects

# This key of `Cursor.order` is set after a change of batches, for data that we cannot index. An unfinished last step
# is filled if it has more samples than the key's value.
_FILL_OVER = "fill_over"


@dataclass(frozen=True)
class Sizes:
    """The batching and the lengths of a script's loader. A length is None if the data has none."""

    batching: Batching
    dataset_length: int | None
    batches_per_epoch: int | None


def inspect_loader(loader: Any, flags: Batching, seed: int, mode: DataResume = DataResume.AUTO) -> tuple[Source, Sizes]:
    """Return the source that can read a script's loader, and the loader's sizes."""
    batching = samplers.find_batching(getattr(loader, "batch_sampler", None), flags)
    batches = len(loader) if samplers.has_length(loader) else None
    # The host accumulates over no more than an epoch.
    batching = replace(batching, accumulation=min(batching.accumulation, batches or batching.accumulation))
    dataset: Any = getattr(loader, "dataset", None)
    dataset = dataset.dataset if lineage.is_a(dataset, "IterableDatasetShard") else dataset
    sizes = Sizes(batching, len(dataset) if samplers.has_length(dataset) else None, batches)
    if samplers.iterates_like(loader, paddle.io.DataLoader) and loader.auto_collate_batch:
        kind = StreamSource if isinstance(loader.dataset, paddle.io.IterableDataset) else IndexedSource
        return kind(loader, batching, seed, mode), sizes
    logger.warning(
        f"get_train_dataloader returned a {type(loader).__name__}, which paddle_resume cannot look into. A resume "
        "will read its batches again from the first epoch on, and random draws inside it may not repeat."
    )
    return ReplaySource(loader, batching, of_indices=False), sizes


class ResumableLoader:
    """A loader that keeps `cursor` at the last batch that it has handed out.

    Each epoch calls `begin_epoch`, iterates, and calls `end_epoch`. A resume first calls `check`, sets `cursor` to the
    saved one, and calls `catch_up` and `reopen`.
    """

    def __init__(self, original: Any, source: Source, sizes: Sizes) -> None:
        self.original = original
        self.batching = sizes.batching
        self.dataset_length = sizes.dataset_length
        self.batches_per_epoch = sizes.batches_per_epoch
        self.cursor = Cursor()
        self.began_at = Cursor()  # the place before the present iteration's first batch
        self._source = source
        self._epoch = 0
        self._open: tuple[Batches, tuple[Any, Cursor]] | None = None  # the open epoch's batches, and the first one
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
        """Return `cursor` moved to a dataset of this run's length, or None if it has no place there.

        Pretraining scripts size their dataset by --max_steps and the global batch. Only a cursor in the first epoch of
        their unshuffled order can be moved.
        """
        if cursor.kind != PretrainingOrder.kind or cursor.epoch or self.dataset_length is None:
            return None
        order = rebuild_order(cursor.order).for_ranks(self.batching.world_size, self.dataset_length)
        # The caller warns of the new length, so the record that would check the last batch is dropped.
        resized = replace(cursor, order=order.describe(), exhausted=False, readers={})
        return resized if cursor.samples <= order.size else None

    def recounted(self, cursor: Cursor) -> Cursor:
        """Return `cursor` with the number of this run's batches that its samples make.

        A known order is counted back from its end, so a filled last step can make the number negative.
        """
        if cursor.kind not in ORDERS or self.batches_per_epoch is None:
            return replace(cursor, batches=cursor.samples // self.batching.width)
        left = rebuild_order(cursor.order).count(cursor.samples, self.batching)
        return replace(cursor, batches=self.batches_per_epoch - left)

    def steps_left(self, cursor: Cursor, batching: Batching) -> int:
        """Return the number of optimizer steps in the rest of the epoch. The data must have a length."""
        if cursor.kind in ORDERS:
            return rebuild_order(cursor.order).count(cursor.samples, batching) // batching.accumulation
        if cursor.exhausted or (self.dataset_length and cursor.samples == self.dataset_length):
            return 0
        left = max((self.batches_per_epoch or 0) - cursor.samples // batching.width, 0)
        steps, rest = divmod(left, batching.accumulation)
        return steps + bool(rest and _fills_last_step(cursor, batching))

    def catch_up(self, *, epoch_over: bool) -> bool:
        """Call `Source.catch_up` with the saved cursor. This may draw from the global generators."""
        return self._source.catch_up(self.cursor, epoch_over=epoch_over)

    def undo_point(self) -> Callable[[], None]:
        """Return a function that undoes all later reading. `catch_up` expects the data as a new process has it."""

        def is_data(value: object) -> bool:
            return not lineage.is_a(value, "TrainingArguments", "TrainerState", "TrainerControl")

        return objects.snapshot(self._source, only=is_data)

    def place(self, *, large_too: bool = True) -> Cursor:
        """Return the cursor for a checkpoint. Without `large_too`, a resume may have to replay the data."""
        return self._source.completed(self.cursor, large_too=large_too) if self._is_at_cursor else self.cursor

    def begin_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        samplers.set_epoch(self.original, epoch)

    def epoch_start(self, epoch: int) -> Cursor:
        """Return the cursor at the start of an epoch, as if all earlier ones had been read whole. Read no data."""
        self.begin_epoch(epoch)
        if (cursor := self._source.start(epoch, Cursor())).kind in ORDERS:
            return cursor
        cursor = Cursor()
        for each in range(epoch + 1):
            cursor = self._source.start(each, replace(cursor, exhausted=True))
        return cursor

    def reopen(self) -> bool:
        """Enter the cursor's epoch, so that iteration goes on from there. Return False if nothing is left."""
        batches = self._source.batches(self.cursor)
        if _fills_last_step(self.cursor, self.batching):
            batches = _fill_last_step(batches, self.cursor, self.batching)
        first, self._is_at_cursor = next(batches, None), False
        if first is None:
            self.cursor = replace(self.cursor, exhausted=True)
        else:
            self._open = batches, first
        return first is not None

    def open(self) -> bool:
        """Enter the epoch that `begin_epoch` named, at its start. Return False if it is empty."""
        self.cursor = self._source.start(self._epoch, self.cursor)
        return self.reopen()

    def __iter__(self) -> Iterator[Any]:
        if self._open is None:
            self.open()
        if self._open is None:
            return
        self.began_at = self.cursor
        batches, first = self._open
        try:
            for batch, self.cursor in chain([first], batches):
                self._is_at_cursor = True
                yield batch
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


def refit_epoch_end(cursor: Cursor, batching: Batching) -> Cursor:
    """Return `cursor` with an epoch that ends in a whole step of another global batch, so that no sample is lost."""
    if cursor.kind in ORDERS:
        return replace(cursor, order=rebuild_order(cursor.order).refit(cursor.samples, batching).describe())
    return replace(cursor, order=cursor.order | {_FILL_OVER: 0}) if cursor.order else cursor


def keep_epoch_end(cursor: Cursor, before: Batching) -> Cursor:
    """Return `cursor` with a stream's end that makes a step only if it would have made one under `before`.

    This is for a resume that splits the same global batch in another way.
    """
    order = {_FILL_OVER: before.global_batch - before.width} | cursor.order
    return replace(cursor, order=order) if cursor.order else cursor


def _fills_last_step(cursor: Cursor, batching: Batching) -> bool:
    return _FILL_OVER in cursor.order and not batching.drop_last


def _fill_last_step(batches: Batches, cursor: Cursor, batching: Batching) -> Batches:
    """Yield `batches`, which begin at `cursor`. If they end inside a step, repeat that step's batches to fill it."""
    fill_over, step_began_at = cursor.order[_FILL_OVER], cursor.samples
    step: list[Any] = []
    with closing(batches):
        for batch, cursor in batches:
            step.append(copy.copy(batch))  # the training loop takes the labels out of the batch that it gets
            yield batch, cursor
            if len(step) == batching.accumulation:
                step, step_began_at = [], cursor.samples
    if cursor.samples - step_began_at > fill_over:
        for batch in islice(cycle(step), batching.accumulation - len(step)):
            yield copy.copy(batch), cursor
