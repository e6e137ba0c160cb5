"""This module records where the training loop stands, and translates that to other ranks and batch sizes."""

from dataclasses import dataclass, is_dataclass, replace
from typing import Any

import msgspec
import paddle

from paddle_resume.core.batching import Batching
from paddle_resume.core.sample_orders import ORDERS
from paddle_resume.data.cursor import Cursor
from paddle_resume.data.loader import ResumableLoader, keep_epoch_end, refit_epoch_end
from paddle_resume.distributed.fleet import ranks
from paddle_resume.log import logger
from paddle_resume.state import rng
from paddle_resume.trainer import log_history
from paddle_resume.trainer.hosts.protocols import Arguments, Loop

_LOOP, _CURSORS, _READERS = "trainer/loop", "trainer/cursors", "trainer/readers"
_HISTORY = "trainer/log_history"
# The host sets these fields of its state anew for each run and rank.
NOT_SAVED = (
    "max_steps",
    "num_train_epochs",
    "is_local_process_zero",
    "is_world_process_zero",
    "best_model_checkpoint",
)

# The field names of these records are keys on disk. Numbers typed `int | float` keep their type when they are read.


@dataclass(frozen=True)
class StepStart:
    """This is the state that forward passes change, as it was before the first batch of a step.

    Gradients are not saved, so a checkpoint from the middle of a step resumes from here and computes them again.
    """

    cursor: Cursor
    generators: rng.States
    running_values: dict[str, paddle.Tensor]
    loss: paddle.Tensor
    mean_loss: float = 0.0  # over all ranks; worked out only for a save


@dataclass(frozen=True)
class Queue:
    """These are the batches that the loop has consumed, and that a pipeline has yet to train on."""

    cursor: Cursor  # before the first of them
    batches: list[Any]  # this rank's


@dataclass(frozen=True)
class Stretch:
    """This maps the scheduler's steps onto the run's first schedule, after a change of the number of steps."""

    steps_per_epoch: int  # of that schedule
    position: int | float  # in that schedule, at the change
    count: int | float  # the scheduler's step at the change; it lags behind the global step after an overflow
    step: int  # the global step at the change

    def position_at(self, count: int, epochs: float, max_steps: int) -> float:
        """Return the position in the first schedule that the scheduler's step `count` stands for."""
        left = max(int(self.steps_per_epoch * epochs) - self.position, 0)
        return self.position + (count - self.count) * left / max(max_steps - self.step, 1)


@dataclass(frozen=True)
class PendingEvaluation:
    """An evaluation was broken off for this save, and a resume starts with it."""

    save: bool  # a scheduled save was to follow it


@dataclass(frozen=True)
class Progress:
    """This is all that a checkpoint holds about the training loop."""

    cursor: Cursor
    batching: Batching
    dataset_length: int | None
    epoch_ended: bool  # on_epoch_end has fired for the cursor's epoch
    epoch_over: bool  # the loop takes no more batches from that epoch
    epoch_at_begin: int | float  # state.epoch as on_epoch_begin saw it
    steps_per_epoch: int
    step_offset: int  # steps done, less the steps that this much data takes at the present batch size
    trainer_state: dict[str, Any]
    sums: dict[str, Any]  # the attributes in `hosts.SUMS`, and whether a log of them is due
    loss: paddle.Tensor  # this rank's sum since the last log
    mean_loss: float  # the mean of that over all ranks
    tokens: dict[str, tuple[int, int]]  # this rank's count, and that of all data ranks
    frozen: dict[str, bool]  # the parameters that were frozen or thawed during training, on any rank
    mark: StepStart | None  # set if the save came in the middle of a step
    rate: float | None = None  # the learning rate of the next step
    stretch: Stretch | None = None
    queue: Queue | None = None  # at `resume_cursor`
    owed: PendingEvaluation | None = None

    @property
    def step(self) -> int:
        return int(self.trainer_state["global_step"])

    def steps_for(self, epochs: float) -> int:
        """Return the step at which the saved run would have done that many epochs."""
        return int(self.steps_per_epoch * epochs) + self.step_offset

    @property
    def resume_cursor(self) -> Cursor:
        return self.mark.cursor if self.mark else self.cursor

    @property
    def resumes_in_next_epoch(self) -> bool:
        return self.epoch_over and self.mark is None

    def to_extra(self) -> dict[str, Any]:
        """Return the values to save. Cursors and readers are split off, so that what ranks share is written once."""
        loop = {name: dict(vars(value)) if is_dataclass(value) else value for name, value in vars(self).items()}
        cursors = [loop.pop("cursor"), *(dict(vars(loop[key].pop("cursor"))) for key in ("mark", "queue") if loop[key])]
        readers = [cursor.pop("readers") for cursor in cursors]
        loop["queue"] = self.queue and self.queue.batches
        if self.owed is None:
            del loop["owed"]
        extra: dict[str, Any] = {_LOOP: loop, _CURSORS: cursors, _READERS: readers}
        if history := log_history.pack(self.trainer_state.get("log_history")):
            loop["trainer_state"], extra[_HISTORY] = self.trainer_state | {"log_history": []}, history
        return extra

    @classmethod
    def from_extra(cls, extra: dict[str, Any]) -> "Progress | None":
        """Read what `to_extra` returned. Return None if the checkpoint was not saved by a Trainer."""
        if _LOOP not in extra:
            return None
        loop, shared = extra[_LOOP], extra[_CURSORS]
        readers = extra.get(_READERS, [{}] * len(shared))
        cursors = [cursor | {"readers": own} for cursor, own in zip(shared, readers, strict=True)]
        mark = loop["mark"] and loop["mark"] | {"cursor": cursors[1]}
        queue = {"cursor": cursors[-1], "batches": loop["queue"]} if loop.get("queue") else None
        saved = msgspec.convert(loop | {"cursor": cursors[0], "mark": mark, "queue": queue}, cls, strict=False)
        history = {"log_history": log_history.unpack(extra[_HISTORY])} if _HISTORY in extra else {}
        return replace(saved, trainer_state=saved.trainer_state | history)


def translate(saved: Progress, loader: ResumableLoader, loop: Loop, *, same_roles: bool) -> Progress:
    """Return `saved` in terms of this run. `same_roles` says that each rank got the values of its own predecessor."""
    if not same_roles:
        saved = _on_these_ranks(saved, loop.args)
    if loop.args.ignore_data_skip:
        return _at_epoch_start(saved, loop)
    if loader.has_other_length(saved.dataset_length):
        return _in_other_steps(_in_resized_data(saved, loader), loader, loop)
    if saved.queue and not (same_roles and saved.batching == replace(loader.batching, rank=0)):
        return _in_other_steps(_before_queue(saved, saved.queue), loader, loop)
    if not _makes_the_same_steps(saved, loader, loop):
        return _in_other_steps(saved, loader, loop)
    if saved.batching.width == loader.batching.width:
        return saved
    cursor = saved.resume_cursor
    return _resuming_at(saved, cursor if loop.len_dataloader else keep_epoch_end(cursor, saved.batching), loader)


def _on_these_ranks(saved: Progress, args: Arguments) -> Progress:
    """Replace rank 0's loss and token counts, which all ranks have got, so that means and totals stay right."""
    rank, count = args.dataset_rank, args.dataset_world_size
    loss = saved.loss * 0 + saved.mean_loss
    tokens = {name: ((total + rank) // count, total) for name, (_, total) in saved.tokens.items()}
    mark = saved.mark and replace(saved.mark, generators={}, loss=saved.mark.loss * 0 + saved.mark.mean_loss)
    return replace(saved, loss=loss, tokens=tokens, mark=mark)


def _before_queue(saved: Progress, queue: Queue) -> Progress:
    """Go back to before the queued batches, which fit only the pipeline that queued them."""
    mark = saved.mark or StepStart(queue.cursor, {}, {}, saved.loss, saved.mean_loss)
    epoch_over = saved.epoch_over and queue.cursor.epoch == saved.cursor.epoch
    return replace(saved, mark=replace(mark, cursor=queue.cursor), queue=None, epoch_over=epoch_over)


def _in_resized_data(saved: Progress, loader: ResumableLoader) -> Progress:
    """Keep the count of consumed samples in a dataset of another length."""
    saved = _before_queue(saved, saved.queue) if saved.queue else saved
    cursor = loader.resized(saved.resume_cursor)
    if cursor is None or saved.resumes_in_next_epoch:
        return saved
    if ranks.rank() == 0:
        logger.warning(
            f"The dataset had {saved.dataset_length:,} samples, and now has {loader.dataset_length:,}. As in the stock "
            f"Trainer, the run goes on after the first {cursor.samples:,}. If those are other samples than before, "
            "this epoch loses or repeats some."
        )
    return replace(_resuming_at(saved, cursor, loader), epoch_over=False)


def _at_epoch_start(saved: Progress, loop: Loop) -> Progress:
    """Go back to the start of the epoch, as the stock Trainer does with --ignore_data_skip."""
    epoch = max(saved.step - saved.step_offset, 0) // loop.num_update_steps_per_epoch
    return replace(saved, cursor=Cursor(epoch), mark=None, queue=None, epoch_ended=True, epoch_over=False)


def _in_other_steps(saved: Progress, loader: ResumableLoader, loop: Loop) -> Progress:
    """Work out the batches and steps that the remaining samples of the epoch make at this run's batch size."""
    cursor = refit_epoch_end(saved.resume_cursor, loader.batching)
    saved = _resuming_at(saved, cursor, loader)
    if loop.len_dataloader is None:
        return saved
    steps_left = 0 if saved.resumes_in_next_epoch else loader.steps_left(cursor, loader.batching)
    return replace(saved, step_offset=saved.step + steps_left - (cursor.epoch + 1) * loop.num_update_steps_per_epoch)


def _makes_the_same_steps(saved: Progress, loader: ResumableLoader, loop: Loop) -> bool:
    before, now, cursor = saved.batching, loader.batching, saved.resume_cursor
    if before.global_batch != now.global_batch:
        return False
    if loop.len_dataloader is None:
        return True
    same_rest = cursor.kind not in ORDERS or loader.steps_left(cursor, before) == loader.steps_left(cursor, now)
    return same_rest and saved.steps_per_epoch == loop.num_update_steps_per_epoch


def _resuming_at(saved: Progress, cursor: Cursor, loader: ResumableLoader) -> Progress:
    """Return `saved` so that it resumes from `cursor`, counted in this run's batches."""
    if saved.mark is None:
        return replace(saved, cursor=loader.recounted(cursor))
    mark = replace(saved.mark, cursor=loader.recounted(cursor))
    return replace(saved, cursor=loader.recounted(saved.cursor), mark=mark)
