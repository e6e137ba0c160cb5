"""Loading a checkpoint, and working out how the run goes on from it."""

import functools
from dataclasses import dataclass, replace
from typing import Annotated, Any

import msgspec

from paddle_resume.data.loader import ResumableLoader
from paddle_resume.distributed import ranks
from paddle_resume.errors import DamagedCheckpointError, IncompatibleCheckpointError
from paddle_resume.formats.stock.folders import WEIGHTS_ONLY_ADVICE
from paddle_resume.log import logger
from paddle_resume.manager.locate import Located
from paddle_resume.sharding_io import Restored
from paddle_resume.state import rng
from paddle_resume.state.rates import RateChange
from paddle_resume.trainer import (
    arguments,
    best,
    callbacks,
    flags,
    host,
    schedule,
    script_skip,
    stock_order,
    stock_progress,
    translate,
)
from paddle_resume.trainer.progress import Progress
from paddle_resume.trainer.trainer_io import TrainerIO


@dataclass(frozen=True)
class Resumed:
    progress: Progress  # translated to this run's ranks and batch size
    saved: Progress
    restored: Restored
    generators: rng.States
    max_steps: int
    epochs: int  # of the whole run

    @property
    def extra(self) -> dict[str, Any]:
        """The saved values, with the callbacks' state."""
        return self.restored.extra


class _Best(msgspec.Struct):
    name: str


class _Arguments(msgspec.Struct):
    max_steps: int | float


class _Metadata(msgspec.Struct):
    """What a resume reads of the manifest's metadata."""

    arguments: _Arguments
    best: _Best | None
    script_skip: Annotated[int, msgspec.Meta(ge=0, le=2**62)] = 0


def load(trainer: Any, io: TrainerIO, located: Located, loader: ResumableLoader, loop: host.Loop) -> Resumed | None:
    """Restore what need not wait for the loop. None if training starts at step 0."""
    args, strict = trainer.args, arguments.is_strict(trainer.args)
    if located.paths:
        host.before_load(trainer, loop)
    if args.ignore_load_lr_and_optim:
        if weights := io.load(located, weights_only=True, strict=strict):
            logger.info(f"Loaded only the weights of {weights.path}. Training starts at step 0.")
        return None
    restored = io.load(located, strict=strict, check=functools.partial(_check, args, loader))
    if restored is None:
        return None
    stock_order.confirm(args, trainer._stock_order, restored)
    generators = rng.capture()
    host.after_load(trainer)
    if restored.stock:
        saved = stock_progress.progress(restored.stock, loader, loop)
        with ranks.together():
            _check_data(args, loader, saved)
        arguments_then = flags.recorded(args) | flags.as_json(restored.stock.arguments)
        restored = replace(restored, metadata=restored.metadata | {"arguments": arguments_then})
    else:
        saved = _progress(restored)
    trainer._script_skip = script_skip.take_over(trainer, loader, saved, restored.metadata.get("script_skip", 0))
    known = set(vars(trainer.state))
    vars(trainer.state).update({name: value for name, value in saved.trainer_state.items() if name in known})
    trainer.state.best_model_checkpoint = best.find(restored, args)

    same_seats = restored.layout is None or restored.layout.seats == io.layout.seats
    progress = translate.translated(saved, loader, loop, same_seats=same_seats)
    offset = progress.step_offset
    max_steps, epochs = loop.max_steps, loop.num_train_epochs
    if args.max_steps <= 0:
        max_steps += offset
    elif loop.len_dataloader is not None:
        epochs = -((offset - max_steps) // loop.num_update_steps_per_epoch)
    stretch = schedule.carry_on(trainer, loop, saved, offset, restored.metadata["arguments"])

    if ranks.rank() == 0:
        callbacks.warn_unmatched(trainer, restored.extra)
    return Resumed(replace(progress, stretch=stretch), saved, restored, generators, max_steps, epochs)


def settle_rate(trainer: Any, io: TrainerIO, resumed: Resumed) -> RateChange:
    """Work out the rate of the next step, once the callbacks are restored. Call on all ranks."""
    changed = flags.changed(resumed.restored.metadata["arguments"], flags.recorded(trainer.args))
    is_new = any(map(schedule.FLAGS.fullmatch, changed)) or not changed.keys().isdisjoint(
        ("max_steps", "num_train_epochs")
    )
    with ranks.together():
        return io.rates.settle(has_new_flags=is_new or resumed.progress.stretch is not None)


def reload(trainer: Any, io: TrainerIO, resumed: Resumed) -> None:
    """Undo what a callback did to the tensors since the load. Call on all ranks."""
    io.load(resumed.restored.path, strict=arguments.is_strict(trainer.args))
    host.after_load(trainer)
    settle_rate(trainer, io, resumed)


def _progress(restored: Restored) -> Progress:
    try:
        progress = Progress.from_extra(restored.extra)
        if progress is not None:
            msgspec.convert(restored.metadata, _Metadata)
    except (LookupError, TypeError, ValueError, msgspec.ValidationError) as error:
        raise DamagedCheckpointError(f"The Trainer's progress in {restored.path} is not valid: {error!r}.") from error
    if progress is None:
        raise IncompatibleCheckpointError(
            f"{restored.path} was saved by ShardingIO alone, and has no Trainer's progress. {WEIGHTS_ONLY_ADVICE}"
        )
    return progress


def _check(args: Any, loader: ResumableLoader, restored: Restored) -> None:
    # The place of a stock run is worked out later, by all ranks together.
    if not restored.stock:
        _check_data(args, loader, _progress(restored))


def _check_data(args: Any, loader: ResumableLoader, progress: Progress) -> None:
    if not args.ignore_data_skip:
        loader.check(progress.resume_cursor, progress.dataset_length, epoch_over=progress.resumes_in_next_epoch)


def _new_total(trainer: Any, saved: Progress, max_steps: int, batch: int) -> list[str]:
    """What gives way to a new global batch: the steps of a run set in epochs, or the samples of one set in steps."""
    if saved.batching.global_batch == batch:
        return []
    if trainer.args.max_steps <= 0:
        return [f"steps in all: {saved.steps_for(trainer.args.num_train_epochs):,} -> {max_steps:,}"]
    done, left = trainer.state.consumed_samples, max(max_steps - saved.step, 0)
    before, now = done + left * saved.batching.global_batch, done + left * batch
    return [f"samples in all: {before:,} -> {now:,}, since --max_steps fixes the steps"]


def report(trainer: Any, io: TrainerIO, resumed: Resumed, batch: int, rate: RateChange) -> None:
    restored, saved, max_steps = resumed.restored, resumed.saved, resumed.max_steps
    cursor = saved.resume_cursor
    place = f"{cursor.samples:,} of them in epoch {cursor.epoch + 1}"
    if trainer.args.ignore_data_skip:
        place += "; with --ignore_data_skip, an epoch starts over"
    flagged = flags.changed(restored.metadata["arguments"], flags.recorded(trainer.args))
    changed = {name: line for name, line in flagged.items() if name not in trainer._reuse.stale}
    if not rate.is_new and rate.now == rate.saved and "learning_rate" in changed:
        logger.warning(
            f"{changed.pop('learning_rate')} has no effect, since the script does not pass it on to its own "
            f"optimizer or {type(trainer.lr_scheduler).__name__}. The rate stays {rate.now:.3e}."
        )
    lines = [
        f"Resuming from {restored.path}" + (", which the stock Trainer wrote" if restored.stock else ""),
        f"step: {restored.step:,} of {max_steps:,}",
        f"samples consumed: {trainer.state.consumed_samples:,} ({place})",
        f"layout: {restored.layout} -> {io.layout}",
        f"global batch: {saved.batching.global_batch} -> {batch}",
        *_new_total(trainer, saved, max_steps, batch),
        "changed flags, whose new values apply:" if changed else "changed flags: none",
        *(f"  {line}" for line in changed.values()),
    ]
    logger.info("\n  ".join(lines))
    if rate.now is not None:
        before = "not saved" if rate.saved is None else f"{rate.saved:.6g}"
        logger.info(f"The learning rate of the next step: {before} -> {rate.now:.6g}")
