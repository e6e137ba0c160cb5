"""This module continues a run of the stock Trainer: it finds that run's data order, and its place in the data.

The order must be known before the host counts an epoch's steps, and so before the load. A stock checkpoint records
no cursor, so the place is worked out from its step and its flags.
"""

import contextlib
import math
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import paddle

from paddle_resume.core.batching import Batching
from paddle_resume.core.layout import Layout
from paddle_resume.core.sample_orders import ORDERS, DrawnOrder, Order, rebuild_order
from paddle_resume.data.cursor import Cursor
from paddle_resume.data.loader import ResumableLoader
from paddle_resume.data.samplers import StockSettings
from paddle_resume.data.streams import StreamSource, infer_cursor
from paddle_resume.distributed.fleet import ranks
from paddle_resume.errors import CheckpointError
from paddle_resume.formats.stock import values
from paddle_resume.formats.stock.description import Description, exported_order
from paddle_resume.log import logger
from paddle_resume.manager.selection import ResumeSelection
from paddle_resume.sharding_io import Restored
from paddle_resume.trainer import hosts
from paddle_resume.trainer.hosts.protocols import Arguments, Loop
from paddle_resume.trainer.progress import NOT_SAVED, Progress, StepStart


class _Metadata(msgspec.Struct, omit_defaults=True):
    """Our own checkpoints record the order in their metadata, if the run began under the stock Trainer."""

    stock_order: StockSettings | None = None


class OtherOrder(CheckpointError):
    """The load fell back to a checkpoint with another order than the one that the host has counted its steps in."""

    def __init__(self, order: StockSettings | None) -> None:
        super().__init__("Two loads in a row fell back to different checkpoints. Pass the one to resume from.")
        self.order = order


def find_order(args: Arguments, selection: ResumeSelection) -> StockSettings | None:
    """Return the stock data order of the checkpoint that the run expects to resume from."""
    if args.ignore_load_lr_and_optim or (info := selection.expected) is None:
        return None
    # The load comes next, and reports what is wrong with the metadata.
    with contextlib.suppress(msgspec.ValidationError):
        return _order_of(args, info.metadata, None if info.has_manifest else info.layout)
    return None


def confirm_order(args: Arguments, expected: StockSettings | None, restored: Restored) -> None:
    """Raise `OtherOrder` unless the checkpoint that was loaded has the expected order."""
    with contextlib.suppress(msgspec.ValidationError):
        if (order := _order_of(args, restored.metadata, restored.layout if restored.stock else None)) != expected:
            raise OtherOrder(order)


def describe_order(order: StockSettings | None) -> dict[str, Any]:
    """Return the entry for a checkpoint's metadata."""
    return dict(msgspec.to_builtins(_Metadata(order)))


def _order_of(args: Arguments, metadata: dict[str, Any], stock_layout: Layout | None) -> StockSettings | None:
    """Return the order that our checkpoint records, or that follows from a stock checkpoint's layout and flags."""
    if stock_layout is None:
        return msgspec.convert(metadata, _Metadata).stock_order
    return _read_settings(vars(args) | metadata["arguments"], stock_layout)


def _read_settings(flags: dict[str, Any], stock_layout: Layout) -> StockSettings:
    """Return what set a stock run's order. `flags` are the saved ones, or today's where one was not saved."""
    context = max(flags.get("context_parallel_size", 1), 1)  # PaddleFormers takes its ranks out of sharding's
    return StockSettings(
        ranks=max(stock_layout.data_parallel * stock_layout.sharding // context, 1),
        batch_size=flags["per_device_train_batch_size"],
        accumulation=flags["gradient_accumulation_steps"],
        seed=flags["seed"] % 2**32 if stock_layout.world_size == 1 else None,
        workers=flags["dataloader_num_workers"] > 0,
        by_host=values.is_paddleformers(flags),
    )


def _is_proven(order: DrawnOrder, folder: Path) -> bool:
    """Return True if the shuffles alone lead from the seed to numpy's saved state.

    A stock run in one process shuffles with numpy's global generator, from which other code may have drawn too.
    """
    saved = values.read_generators(folder, 1, "cpu")
    _, key, position, *_ = order.shuffled()[1].get_state()
    return bool(saved) and np.array_equal(saved[0]["numpy"][1], key) and saved[0]["numpy"][2] == position


class _Place(NamedTuple):
    epoch: int
    batches: int  # in that epoch, up to the last step
    doubt: str = ""  # why the place may be wrong


def infer_progress(found: Description, loader: ResumableLoader, loop: Loop) -> Progress:
    """Return the progress that we would have saved at a stock checkpoint's step. Call on all ranks."""
    flags, state = vars(loop.args) | found.arguments, found.trainer_state
    step, before = state["global_step"], _batching(found, flags, loader, loop.args)
    length = _batches_per_epoch(loader, before)
    # For a stream, the host takes the whole run for one epoch.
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
        sums=dict.fromkeys(hosts.SUMS, 0) | {"_skip_global_steps": step, "_globalstep_last_logged": step},
        loss=zero,
        mean_loss=0.0,
        tokens={},
        frozen={},
        mark=StepStart(cursor, {}, {}, zero) if redoes else None,
    )


def _batching(found: Description, flags: dict[str, Any], loader: ResumableLoader, args: Arguments) -> Batching:
    """Return the stock run's batching. If the script's sampler overrides a flag now, it did so then too."""
    assert found.layout is not None
    was, asked, now = _read_settings(vars(args) | found.arguments, found.layout), hosts.batching(args), loader.batching
    return Batching(
        batch_size=was.batch_size if now.batch_size == asked.batch_size else now.batch_size,
        world_size=was.ranks if now.world_size == asked.world_size else now.world_size,
        accumulation=was.accumulation,
        drop_last=bool(flags["dataloader_drop_last"]) if now.drop_last == asked.drop_last else now.drop_last,
        full_only=flags.get("pipeline_parallel_degree", 1) > 1,
    )


def _order(start: Cursor, before: Batching, loader: ResumableLoader) -> Order:
    order = replace(rebuild_order(start.order), whole_steps=False)
    return order.for_ranks(before.world_size, loader.dataset_length or order.size)


def _batches_per_epoch(loader: ResumableLoader, before: Batching) -> int | None:
    if (start := loader.epoch_start(0)).kind in ORDERS:
        return _order(start, before, loader).count(0, before)
    if loader.batches_per_epoch is None or before.width == loader.batching.width:
        return loader.batches_per_epoch
    samples = loader.dataset_length or loader.batches_per_epoch * loader.batching.width
    return samples // before.width if before.drop_last else -(-samples // before.width)


def _place(state: dict[str, Any], flags: dict[str, Any], before: Batching, length: int, steps: int | None) -> _Place:
    """Return the stock run's place: from its fractional epoch if that fits `length` batches, else from its step."""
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
    """Return the cursor that lies `batches` of the stock run's batches after the start of an epoch."""
    if start.kind in ORDERS:
        order = _order(start, before, loader)
        return Cursor(start.epoch, min(batches * before.width, order.size), batches, order=order.describe())
    if start.kind == StreamSource.kind:
        return infer_cursor(start, batches, before, max(flags["dataloader_num_workers"], 1))
    samples = batches * before.width
    if loader.dataset_length:
        samples = min(samples, -(-loader.dataset_length // before.world_size) * before.world_size)
    return Cursor(start.epoch, samples, batches, order=start.order | {"world": before.world_size})


def _report_order(found: Description, cursor: Cursor, place: _Place) -> None:
    """Tell the user how sure it is that the run goes on in the stock run's order."""
    lost = (
        "DATA ORDER CHANGED: the stock run's order cannot be rebuilt, since {}. This epoch may lose or repeat samples."
    )
    order = rebuild_order(cursor.order) if cursor.kind in ORDERS else None
    if place.doubt:
        logger.warning(lost.format(f"{place.doubt}: the data, or on an earlier resume the batch, has changed"))
    elif exported_order(found.path) == "default":
        logger.warning(lost.format("this is an export of a run in our default order, which only its source records"))
    elif isinstance(order, DrawnOrder) and not _is_proven(order, found.path):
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
