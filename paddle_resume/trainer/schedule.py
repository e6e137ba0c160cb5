"""This module keeps the learning-rate schedule right when the flags change between two calls of train().

The host keeps its scheduler and its optimizer for a second train(), whatever the flags are then: `SchedulerHistory`
notices that. And another batch size changes the number of steps of a run that is set in epochs. That run keeps the
schedule that it began with, and `carry_on` spreads the remaining steps evenly over the rest of it.
"""

import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from paddle_resume.distributed.fleet import ranks
from paddle_resume.errors import listed
from paddle_resume.log import logger
from paddle_resume.state.wrappers import core_optimizers, optimizer_chain
from paddle_resume.trainer import flags, hosts
from paddle_resume.trainer.hosts.protocols import Arguments, Loop, Trainer
from paddle_resume.trainer.progress import Progress, Stretch

# The flags from which the hosts and their scripts make a scheduler.
_SCHEDULER_FLAGS = re.compile(r"(.*_)?(learning_rate|lr|warmup)(_.*)?|decay_steps|num_cycles|power")
_OPTIMIZER_FLAGS = re.compile(r"optim|weight_decay|max_grad_norm|adam_.*|bf16|fp16(_opt_level)?|amp_master_grad")
_Rates = Callable[[float], float]


def has_new_flags(saved_flags: Mapping[str, Any], args: Arguments) -> bool:
    """Return True if a flag that shapes the schedule differs from the saved one."""
    changed = flags.changed(saved_flags, flags.recorded(args))
    return any(_SCHEDULER_FLAGS.fullmatch(name) or name in ("max_steps", "num_train_epochs") for name in changed)


class _Made(NamedTuple):
    """This is an optimizer or a scheduler, with the flags under which it was made."""

    instance: object
    made_with: Mapping[str, Any]

    def changed(self, pattern: re.Pattern[str], now: Mapping[str, Any]) -> list[str]:
        return [name for name in flags.changed(self.made_with, now) if pattern.fullmatch(name)]


class SchedulerHistory:
    """This remembers how a Trainer's scheduler and optimizer were made. It passes from one session to the next."""

    def __init__(self) -> None:
        self._optimizer = self._scheduler = _Made(object(), {})
        self._steps: int | None = None  # for which the Trainer made the scheduler; None if the script gave it
        self.made_by_host: tuple[Any, int] = None, 0  # the last scheduler from the host's own code, and its steps
        self.stale_flags: list[str] = []  # changed flags that have no effect

    def create(self, trainer: Trainer, create: Callable[..., Any], num_training_steps: int) -> Any:
        """Call create_optimizer_and_scheduler, so that it makes the scheduler anew if its flags have changed."""
        now, old = flags.recorded(trainer.args), trainer.lr_scheduler
        is_the_trainers = self._scheduler.instance is old and self._steps is not None
        if is_the_trainers and (self._steps != num_training_steps or self._scheduler.changed(_SCHEDULER_FLAGS, now)):
            trainer.lr_scheduler = None
        result = create(num_training_steps=num_training_steps)
        if trainer.lr_scheduler is None and old is not None:
            # The script makes a scheduler only together with an optimizer.
            trainer.lr_scheduler = old
            logger.warning(f"This Trainer keeps the schedule that its first train() made for {self._steps} steps.")
        if trainer.lr_scheduler is not old:
            self._scheduler, self._steps = _Made(trainer.lr_scheduler, now), num_training_steps
            for core in core_optimizers(trainer.optimizer).values():
                if old is not None and core._learning_rate is old:
                    core._learning_rate = trainer.lr_scheduler
        elif self._scheduler.instance is not old:
            self._scheduler, self._steps = _Made(old, now), None
        optimizer = trainer.optimizer and optimizer_chain(trainer.optimizer)[-1]
        if self._optimizer.instance is not optimizer:
            self._optimizer = _Made(optimizer, now)

        self.stale_flags = self._optimizer.changed(_OPTIMIZER_FLAGS, now)
        self.stale_flags += self._scheduler.changed(_SCHEDULER_FLAGS, now)
        if self.stale_flags:
            logger.warning(
                f"The new value of {listed(f'--{name}' for name in self.stale_flags)} has no effect, since this "
                "Trainer keeps the optimizer of its first train(), and the script's own scheduler. Make a new Trainer."
            )
        return result


class _Stretched(functools.partial[float]):
    """This type marks a get_lr that we put on a scheduler."""


def reset(scheduler: Any) -> None:
    """Give the scheduler its own formula back, if an earlier resume replaced it."""
    if isinstance(getattr(scheduler, "get_lr", None), _Stretched):
        del scheduler.get_lr


def carry_on(
    trainer: Trainer,
    history: SchedulerHistory,
    loop: Loop,
    saved: Progress,
    offset: int,
    saved_flags: Mapping[str, Any],
) -> Stretch | None:
    """Fit the restored scheduler to this run's steps, if those differ. `offset` is this run's `step_offset`."""
    args, scheduler = trainer.args, trainer.lr_scheduler
    stretch = None if args.max_steps > 0 else _stretch(trainer, loop, saved, offset, saved_flags["max_steps"] <= 0)
    if stretch is None:
        return None
    rates = _rates(trainer, history, loop, int(stretch.steps_per_epoch * args.num_train_epochs))
    if rates is None or (stretch is not saved.stretch and _jumps(trainer, saved, saved_flags, rates(stretch.position))):
        _warn(saved, scheduler, loop.max_steps + offset)
        return None
    epochs, max_steps = args.num_train_epochs, loop.max_steps + offset
    scheduler.get_lr = _Stretched(lambda: rates(stretch.position_at(scheduler.last_epoch, epochs, max_steps)))
    return stretch


def _stretch(trainer: Trainer, loop: Loop, saved: Progress, offset: int, was_in_epochs: bool) -> Stretch | None:
    """Return how this run's steps map onto the first schedule, or None if they are the same."""
    args, count, per_epoch = trainer.args, trainer.lr_scheduler.last_epoch, loop.num_update_steps_per_epoch
    if not was_in_epochs:
        # The schedule is a new one. The run enters it at the share of the data that is done.
        return Stretch(per_epoch, max(count - offset, 0), count, saved.step) if offset else None
    if (saved.steps_per_epoch, saved.step_offset) == (per_epoch, offset):
        return saved.stretch
    if saved.stretch is None:
        is_other_data = args.ignore_data_skip and saved.batching.global_batch == hosts.batching(args).global_batch
        return None if is_other_data else Stretch(saved.steps_per_epoch, count, count, saved.step)
    position = saved.stretch.position_at(count, args.num_train_epochs, saved.steps_for(args.num_train_epochs))
    return Stretch(saved.stretch.steps_per_epoch, position, count, saved.step)


def _rates(trainer: Trainer, history: SchedulerHistory, loop: Loop, steps: int) -> _Rates | None:
    """Return the rate at each position of the schedule that the Trainer makes for `steps`, if it makes one."""
    live, made = trainer.lr_scheduler, history.made_by_host
    if made != (live, loop.max_steps) and not hosts.overrides(trainer, "create_scheduler"):
        return None
    trainer.lr_scheduler = None
    try:
        returned = trainer.create_scheduler(steps)
        twin = trainer.lr_scheduler or returned
        is_the_hosts = history.made_by_host is not made and history.made_by_host[0] is twin
    finally:
        trainer.lr_scheduler, history.made_by_host = live, made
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


def _jumps(trainer: Trainer, saved: Progress, saved_flags: Mapping[str, Any], rate: float) -> bool:
    """Return True if a script's create_scheduler made another schedule than the saved one, from the same flags."""
    if saved.rate is None or not hosts.overrides(trainer, "create_scheduler"):
        return False
    return not (has_new_flags(saved_flags, trainer.args) or math.isclose(rate, saved.rate))


def _warn(saved: Progress, scheduler: Any, max_steps: int) -> None:
    if ranks.rank() == 0:
        before = "" if saved.rate is None else f" (it was {saved.rate:.3e})"
        logger.warning(
            f"The run now ends at step {max_steps:,}, and the script's own {type(scheduler).__name__} cannot be "
            f"fitted to that. It goes on from its step {scheduler.last_epoch:,} at a rate of {scheduler():.3e}"
            f"{before}, and may not reach its end with the data. Keep the global batch with --global_batch_size, or "
            "make the scheduler in create_scheduler, from num_training_steps."
        )
