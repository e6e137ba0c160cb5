"""Where a stock run stood. Its checkpoints record no cursor, so that is worked out from its step and its flags."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import paddle

from paddle_resume.data.cursor import Batching, Cursor
from paddle_resume.data.loader import ResumableLoader
from paddle_resume.data.orders import ORDERS, DrawnOrder, Order, described
from paddle_resume.data.streams import StreamSource, after_batches
from paddle_resume.distributed import ranks
from paddle_resume.formats.stock.description import Description, exported_order
from paddle_resume.log import logger
from paddle_resume.trainer import host, stock_order
from paddle_resume.trainer.progress import Mark, Progress
from paddle_resume.trainer.tracker import NOT_SAVED


class _Place(NamedTuple):
    epoch: int
    batches: int  # in that epoch, up to the last step
    doubt: str = ""


def progress(found: Description, loader: ResumableLoader, loop: host.Loop) -> Progress:
    """Collective."""
    flags, state = vars(loop.args) | found.arguments, found.trainer_state
    step, before = state["global_step"], _batching(found, flags, loader, loop.args)
    length = _batches_per_epoch(loader, before)
    # The host's measure of an epoch of a stream.
    nominal = length or max(state.get("max_steps", 0), step, 1) * before.accumulation
    steps_per_epoch = max(nominal // before.accumulation, 1)
    place = _place(state, flags, before, nominal, steps_per_epoch if length else None)
    start = loader.epoch_start(place.epoch)
    cursor = _after(start, place.batches, before, loader, flags)

    # A save at an epoch's end comes after on_epoch_end, and after any batches that made no step.
    ended = flags["save_strategy"] == "epoch" and step > 0
    left = length - place.batches if length else None
    is_over = ended and (step < state.get("max_steps", 0) if left is None else left < before.accumulation)
    redoes = is_over and before.accumulation > 1 and left != 0
    zero = paddle.to_tensor(0.0)
    if ranks.rank() == 0 and not loop.args.ignore_data_skip:
        _report_order(found, cursor, place)
        if redoes or (before.full_only and place.epoch and length and length % before.accumulation):
            logger.warning(
                "The stock run carried batches over the end of an epoch, and did not save what it had made of them. "
                "The next step may differ from the one that it would have taken."
            )
    last = _after(start, length or place.batches, before, loader, flags)
    return Progress(
        cursor=replace(last, exhausted=True) if is_over else cursor,
        batching=before,
        dataset_length=None,
        epoch_ended=ended,
        epoch_over=is_over,
        epoch_at_begin=place.epoch and place.epoch - 1 + steps_per_epoch * before.accumulation / nominal,
        steps_per_epoch=steps_per_epoch if length else loop.num_update_steps_per_epoch,
        step_offset=step - place.epoch * steps_per_epoch - place.batches // before.accumulation if length else 0,
        trainer_state=_trainer_state(found, before, place.epoch + place.batches / nominal),
        # The losses so far were not saved, so the means leave those steps out.
        sums=dict.fromkeys(host.SUMS, 0) | {"_skip_global_steps": step, "_globalstep_last_logged": step},
        loss=zero,
        mean_loss=0.0,
        tokens={},
        frozen={},
        mark=Mark(cursor, {}, {}, zero) if redoes else None,
    )


def _batching(found: Description, flags: dict[str, Any], loader: ResumableLoader, args: Any) -> Batching:
    """Where the script's sampler sets the flags aside now, it did so then."""
    was, asked, now = stock_order.of_stock(args, found), host.batching(args), loader.batching
    return Batching(
        batch_size=was.batch_size if now.batch_size == asked.batch_size else now.batch_size,
        world_size=was.ranks if now.world_size == asked.world_size else now.world_size,
        accumulation=was.accumulation,
        drop_last=bool(flags["dataloader_drop_last"]) if now.drop_last == asked.drop_last else now.drop_last,
        full_only=flags.get("pipeline_parallel_degree", 1) > 1,
    )


def _order(start: Cursor, before: Batching, loader: ResumableLoader) -> Order:
    order = replace(described(start.order), whole_steps=False)
    return order.for_ranks(before.world_size, loader.dataset_length or order.size)


def _batches_per_epoch(loader: ResumableLoader, before: Batching) -> int | None:
    if (start := loader.epoch_start(0)).kind in ORDERS:
        return _order(start, before, loader).count(0, before)
    if loader.batches_per_epoch is None or before.width == loader.batching.width:
        return loader.batches_per_epoch
    samples = loader.dataset_length or loader.batches_per_epoch * loader.batching.width
    return samples // before.width if before.drop_last else -(-samples // before.width)


def _place(state: dict[str, Any], flags: dict[str, Any], before: Batching, length: int, steps: int | None) -> _Place:
    """The saved epoch is a fraction of `length` batches. It says more than the step, if it fits this data."""
    step, reached = state["global_step"], state.get("epoch") or 0.0
    epoch = max(math.ceil(reached) - 1, 0)
    batches = round(exact := (reached - epoch) * length)
    fits = abs(exact - batches) < 1e-3 and batches % before.accumulation == 0 and bool(batches) == bool(step)
    if steps is None:
        return _Place(epoch, batches) if fits else _Place(0, step * before.accumulation)
    by_step = max(step - 1, 0) // steps
    counted = _Place(by_step, (step - by_step * steps) * before.accumulation)
    epochs = flags["num_train_epochs"]
    if flags["max_steps"] <= 0 and isinstance(epochs, int | float) and state.get("max_steps"):
        fits = fits and 0 <= steps * epochs - state["max_steps"] < 1
    if fits and (epoch, batches) == counted[:2]:
        return counted
    doubt = f"step {step:,} at epoch {reached:.6g} does not fit an epoch of {length:,} batches"
    return _Place(epoch, batches, doubt) if fits else counted._replace(doubt=doubt)


def _after(start: Cursor, batches: int, before: Batching, loader: ResumableLoader, flags: dict[str, Any]) -> Cursor:
    if start.kind in ORDERS:
        order = _order(start, before, loader)
        return Cursor(start.epoch, min(batches * before.width, order.size), batches, order=order.describe())
    if start.kind == StreamSource.kind:
        return after_batches(start, batches, before, max(flags["dataloader_num_workers"], 1))
    samples = batches * before.width
    if loader.dataset_length:
        samples = min(samples, -(-loader.dataset_length // before.world_size) * before.world_size)
    return Cursor(start.epoch, samples, batches, order=start.order | {"world": before.world_size})


def _report_order(found: Description, cursor: Cursor, place: _Place) -> None:
    lost = (
        "DATA ORDER CHANGED: the stock run's order cannot be rebuilt, since {}. This epoch may lose or repeat samples."
    )
    order = described(cursor.order) if cursor.kind in ORDERS else None
    if place.doubt:
        logger.warning(lost.format(f"{place.doubt}: the data, or on an earlier resume the batch, has changed"))
    elif exported_order(found.path) == "default":
        logger.warning(lost.format("this is an export of a run in our default order, which only its source records"))
    elif isinstance(order, DrawnOrder) and not stock_order.is_proven(order, found.path):
        logger.warning(lost.format("it came from numpy's global generator, and other code drew from that too"))
    elif order is None:
        logger.warning(
            f"The stock run's data order cannot be confirmed. The run skips {cursor.samples:,} samples of the script's "
            f"{cursor.kind}, which are those that were consumed only if it repeats its order without the global "
            "random generators."
        )
    else:
        logger.info("The run goes on in the stock run's data order.")


def _trainer_state(found: Description, before: Batching, epoch: float) -> dict[str, Any]:
    state = {name: value for name, value in found.trainer_state.items() if name not in NOT_SAVED and value is not None}
    samples = found.consumed_samples or state["global_step"] * before.global_batch
    return {"epoch": epoch} | state | {"consumed_samples": samples}
