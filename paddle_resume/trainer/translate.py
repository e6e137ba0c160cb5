"""Translating saved progress to this run's ranks and batches."""

from dataclasses import replace
from typing import Any

from paddle_resume.data import tail
from paddle_resume.data.cursor import Cursor
from paddle_resume.data.loader import ResumableLoader
from paddle_resume.data.orders import ORDERS
from paddle_resume.distributed import ranks
from paddle_resume.log import logger
from paddle_resume.trainer import host
from paddle_resume.trainer.progress import Mark, Progress, Queue


def translated(saved: Progress, loader: ResumableLoader, loop: host.Loop, *, same_seats: bool) -> Progress:
    if not same_seats:
        saved = _on_these_ranks(saved, loop.args)
    if loop.args.ignore_data_skip:
        return _at_epoch_start(saved, loop)
    if loader.has_other_length(saved.dataset_length):
        return _in_other_steps(_in_resized_data(saved, loader), loader, loop)
    if saved.queue and not (same_seats and saved.batching == replace(loader.batching, rank=0)):
        return _in_other_steps(_before_queue(saved, saved.queue), loader, loop)
    if not _makes_the_same_steps(saved, loader, loop):
        return _in_other_steps(saved, loader, loop)
    if saved.batching.width == loader.batching.width:
        return saved
    cursor = saved.resume_cursor
    return _from(saved, cursor if loop.len_dataloader else tail.like_before(cursor, saved.batching), loader)


def _on_these_ranks(saved: Progress, args: Any) -> Progress:
    """All have got rank 0's values. Keep the averages and totals right."""
    rank, count = args.dataset_rank, args.dataset_world_size
    loss = saved.loss * 0 + saved.mean_loss
    tokens = {name: ((total + rank) // count, total) for name, (_, total) in saved.tokens.items()}
    mark = saved.mark and replace(saved.mark, generators={}, loss=saved.mark.loss * 0 + saved.mark.mean_loss)
    return replace(saved, loss=loss, tokens=tokens, mark=mark)


def _before_queue(saved: Progress, queue: Queue) -> Progress:
    """Queued batches fit only the pipeline that queued them. Any other run reads their samples again."""
    mark = saved.mark or Mark(queue.cursor, {}, {}, saved.loss, saved.mean_loss)
    epoch_over = saved.epoch_over and queue.cursor.epoch == saved.cursor.epoch
    return replace(saved, mark=replace(mark, cursor=queue.cursor), queue=None, epoch_over=epoch_over)


def _in_resized_data(saved: Progress, loader: ResumableLoader) -> Progress:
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
    return replace(_from(saved, cursor, loader), epoch_over=False)


def _at_epoch_start(saved: Progress, loop: host.Loop) -> Progress:
    """The stock meaning of --ignore_data_skip."""
    epoch = max(saved.step - saved.step_offset, 0) // loop.num_update_steps_per_epoch
    return replace(saved, cursor=Cursor(epoch), mark=None, queue=None, epoch_ended=True, epoch_over=False)


def _in_other_steps(saved: Progress, loader: ResumableLoader, loop: host.Loop) -> Progress:
    """The cursor counts samples. Work out the batches and steps that the rest of its epoch makes now."""
    cursor = tail.refitted(saved.resume_cursor, loader.batching)
    saved = _from(saved, cursor, loader)
    if loop.len_dataloader is None:
        return saved
    steps_left = 0 if saved.resumes_in_next_epoch else loader.steps_left(cursor, loader.batching)
    return replace(saved, step_offset=saved.step + steps_left - (cursor.epoch + 1) * loop.num_update_steps_per_epoch)


def _makes_the_same_steps(saved: Progress, loader: ResumableLoader, loop: host.Loop) -> bool:
    before, now, cursor = saved.batching, loader.batching, saved.resume_cursor
    if before.global_batch != now.global_batch:
        return False
    if loop.len_dataloader is None:
        return True
    same_rest = cursor.kind not in ORDERS or loader.steps_left(cursor, before) == loader.steps_left(cursor, now)
    return same_rest and saved.steps_per_epoch == loop.num_update_steps_per_epoch


def _from(saved: Progress, cursor: Cursor, loader: ResumableLoader) -> Progress:
    """`saved`, resuming from `cursor`."""
    if saved.mark is None:
        return replace(saved, cursor=loader.recounted(cursor))
    mark = replace(saved.mark, cursor=loader.recounted(cursor))
    return replace(saved, cursor=loader.recounted(saved.cursor), mark=mark)
