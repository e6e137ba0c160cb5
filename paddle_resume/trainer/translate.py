"""Translating saved progress to this run's ranks and batches."""

from dataclasses import replace

from paddle_resume.data import tail
from paddle_resume.data.cursor import Cursor
from paddle_resume.data.loader import ResumableLoader
from paddle_resume.data.orders import ORDERS
from paddle_resume.sharding_io import Restored
from paddle_resume.state import ranks
from paddle_resume.trainer import host
from paddle_resume.trainer.progress import Progress


def on_these_ranks(saved: Progress, restored: Restored) -> Progress:
    """On another number of ranks, all have got rank 0's values. Keep the averages and totals right."""
    count = ranks.world_size()
    if restored.layout is None or restored.layout.world_size == count:
        return saved
    loss = saved.loss * 0 + saved.mean_loss
    tokens = {name: ((total + ranks.rank()) // count, total) for name, (_, total) in saved.tokens.items()}
    mark = saved.mark and replace(saved.mark, generators={}, loss=saved.mark.loss * 0 + saved.mark.mean_loss)
    return replace(saved, loss=loss, tokens=tokens, mark=mark)


def at_epoch_start(saved: Progress, loop: host.Loop) -> Progress:
    """The stock meaning of --ignore_data_skip."""
    epoch = max(saved.step - saved.step_offset, 0) // loop.num_update_steps_per_epoch
    return replace(saved, cursor=Cursor(epoch), mark=None, epoch_ended=True, epoch_over=False)


def in_these_batches(saved: Progress, loader: ResumableLoader, loop: host.Loop) -> Progress:
    """The cursor counts samples. Work out the batches and steps that this makes now."""
    before, now, cursor = saved.batching, loader.batching, saved.resume_cursor
    if _makes_the_same_steps(saved, loader, loop):
        if before.width == now.width:
            return saved
        cursor = cursor if loop.len_dataloader else tail.like_before(cursor, before)
        return _from(saved, cursor, loader)
    cursor = tail.refitted(cursor, now)
    saved = _from(saved, cursor, loader)
    if loop.len_dataloader is None:
        return saved
    steps_left = 0 if saved.resumes_in_next_epoch else loader.steps_left(cursor, now)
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
