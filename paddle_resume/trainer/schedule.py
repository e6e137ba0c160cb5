"""The learning rate of a run set in epochs, when another batch size changes its number of steps.

The run keeps the schedule that it began with. The steps that are left are spread evenly over the rest of it.
"""

import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from paddle_resume.distributed import ranks
from paddle_resume.log import logger
from paddle_resume.trainer import host
from paddle_resume.trainer.flags import recorded
from paddle_resume.trainer.progress import Progress, Stretch

# The flags from which the hosts and their scripts make a scheduler.
FLAGS = re.compile(r"(.*_)?(learning_rate|lr|warmup)(_.*)?|decay_steps|num_cycles|power")
_Rates = Callable[[float], float]
_SHAPING = ("learning_rate", "num_train_epochs", "max_steps", "lr_scheduler_type", "warmup_steps", "warmup_ratio")


class _Stretched(functools.partial[float]):
    """The get_lr that we put on a scheduler."""


def reset(scheduler: Any) -> None:
    """Give the scheduler its own formula back, if an earlier call of train() replaced it."""
    if isinstance(getattr(scheduler, "get_lr", None), _Stretched):
        del scheduler.get_lr


def carry_on(trainer: Any, loop: host.Loop, saved: Progress, offset: int, flags: Mapping[str, Any]) -> Stretch | None:
    """Set up the restored scheduler. `offset` is this run's step offset, and `flags` are the saved ones."""
    args, scheduler = trainer.args, trainer.lr_scheduler
    stretch = None if args.max_steps > 0 else _stretch(trainer, loop, saved, offset, flags["max_steps"] <= 0)
    if stretch is None:
        return None
    rates = _rates(trainer, loop, int(stretch.steps_per_epoch * args.num_train_epochs))
    if rates is None or (stretch is not saved.stretch and _jumps(trainer, saved, flags, rates(stretch.position))):
        _warn(saved, scheduler, loop.max_steps + offset)
        return None
    epochs, max_steps = args.num_train_epochs, loop.max_steps + offset
    scheduler.get_lr = _Stretched(lambda: rates(stretch.position_at(scheduler.last_epoch, epochs, max_steps)))
    return stretch


def _stretch(trainer: Any, loop: host.Loop, saved: Progress, offset: int, was_in_epochs: bool) -> Stretch | None:
    args, count, per_epoch = trainer.args, trainer.lr_scheduler.last_epoch, loop.num_update_steps_per_epoch
    if not was_in_epochs:
        # The schedule is a new one. The run enters it at the share of the data that is done.
        return Stretch(per_epoch, max(count - offset, 0), count, saved.step) if offset else None
    if (saved.steps_per_epoch, saved.step_offset) == (per_epoch, offset):
        return saved.stretch
    if saved.stretch is None:
        is_other_data = args.ignore_data_skip and saved.batching.global_batch == host.batching(args).global_batch
        return None if is_other_data else Stretch(saved.steps_per_epoch, count, count, saved.step)
    position = saved.stretch.position_at(count, args.num_train_epochs, saved.steps_for(args.num_train_epochs))
    return Stretch(saved.stretch.steps_per_epoch, position, count, saved.step)


def _rates(trainer: Any, loop: host.Loop, steps: int) -> _Rates | None:
    """The rate at each position of the schedule that the trainer makes for `steps`. None if it makes none."""
    live, made = trainer.lr_scheduler, trainer._host_scheduler
    if made != (live, loop.max_steps) and not host.overrides(trainer, "create_scheduler"):
        return None
    trainer.lr_scheduler = None
    try:
        returned = trainer.create_scheduler(steps)
        twin = trainer.lr_scheduler or returned
        is_the_hosts = trainer._host_scheduler is not made and trainer._host_scheduler[0] is twin
    finally:
        trainer.lr_scheduler, trainer._host_scheduler = live, made
    if twin is live or type(twin) is not type(live):
        return None
    if is_the_hosts:
        return lambda position: float(twin.base_lr * twin.lr_lambda(position))

    def rate(position: float) -> float:
        # A script's formula may need whole steps, or build on the rate before.
        while twin.last_epoch < math.floor(position):
            twin.step()
        return float(twin())

    return rate


def _jumps(trainer: Any, saved: Progress, flags: Mapping[str, Any], rate: float) -> bool:
    """Whether a script's create_scheduler failed to make the saved schedule again, though no flag asks for another."""
    if saved.rate is None or not host.overrides(trainer, "create_scheduler"):
        return False
    now = recorded(trainer.args)
    return all(flags.get(name) == now[name] for name in _SHAPING) and not math.isclose(rate, saved.rate)


def _warn(saved: Progress, scheduler: Any, max_steps: int) -> None:
    if ranks.rank() == 0:
        before = "" if saved.rate is None else f" (it was {saved.rate:.3e})"
        logger.warning(
            f"The run now ends at step {max_steps:,}, and the script's own {type(scheduler).__name__} cannot be "
            f"fitted to that. It goes on from its step {scheduler.last_epoch:,} at a rate of {scheduler():.3e}"
            f"{before}, and may not reach its end with the data. Keep the global batch with --global_batch_size, or "
            "make the scheduler in create_scheduler, from num_training_steps."
        )
