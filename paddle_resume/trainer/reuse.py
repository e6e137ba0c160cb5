"""A Trainer that trains again. The host keeps its optimizer and its scheduler, whatever the arguments are now."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from paddle_resume.errors import listed
from paddle_resume.log import logger
from paddle_resume.state.wrappers import cores, optimizer_chain
from paddle_resume.trainer import flags, schedule

_OF_THE_OPTIMIZER = re.compile(r"optim|weight_decay|max_grad_norm|adam_.*|bf16|fp16(_opt_level)?|amp_master_grad")


@dataclass(frozen=True)
class _Made:
    instance: Any
    flags: Mapping[str, Any]  # with which it was made


class Reuse:
    """Remembers with which flags the optimizer and the scheduler were made."""

    def __init__(self) -> None:
        self._optimizer: _Made | None = None
        self._scheduler: _Made | None = None
        self._steps: int | None = None  # for which the Trainer made the scheduler; None if the script gave it
        self.stale: list[str] = []  # the changed flags that have no effect

    def create(self, trainer: Any, create: Callable[..., Any], num_training_steps: int) -> Any:
        """Stand in for create_optimizer_and_scheduler: make the scheduler anew if its flags have changed."""
        now, old = flags.recorded(trainer.args), trainer.lr_scheduler
        is_the_trainers = self._scheduler is not None and self._scheduler.instance is old and self._steps is not None
        if is_the_trainers and (
            self._steps != num_training_steps or self._changed(self._scheduler, schedule.FLAGS, now)
        ):
            trainer.lr_scheduler = None
        result = create(num_training_steps=num_training_steps)
        if trainer.lr_scheduler is None and old is not None:
            # The script makes a scheduler only together with an optimizer.
            trainer.lr_scheduler = old
            logger.warning(f"This Trainer keeps the schedule that its first train() made for {self._steps} steps.")
        if trainer.lr_scheduler is not old:
            self._scheduler, self._steps = _Made(trainer.lr_scheduler, now), num_training_steps
            for core in cores(trainer.optimizer).values():
                if old is not None and core._learning_rate is old:
                    core._learning_rate = trainer.lr_scheduler
        elif self._scheduler is None or self._scheduler.instance is not old:
            self._scheduler, self._steps = _Made(old, now), None
        optimizer = trainer.optimizer and optimizer_chain(trainer.optimizer)[-1]
        if self._optimizer is None or self._optimizer.instance is not optimizer:
            self._optimizer = _Made(optimizer, now)

        self.stale = self._changed(self._optimizer, _OF_THE_OPTIMIZER, now)
        self.stale += self._changed(self._scheduler, schedule.FLAGS, now)
        if self.stale:
            logger.warning(
                f"The new value of {listed(f'--{name}' for name in self.stale)} has no effect, since this Trainer "
                "keeps the optimizer of its first train(), and the script's own scheduler. Make a new Trainer."
            )
        return result

    @staticmethod
    def _changed(made: _Made | None, pattern: re.Pattern[str], now: Mapping[str, Any]) -> list[str]:
        return [name for name in flags.changed(made.flags if made else now, now) if pattern.fullmatch(name)]
