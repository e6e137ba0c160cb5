"""Signals, request files and the clock, made into one decision that all ranks share."""

import math
import os
from collections.abc import Callable
from enum import IntEnum
from pathlib import Path
from typing import Any

import paddle
import paddle.distributed as dist

from paddle_resume.core import names
from paddle_resume.distributed import ranks
from paddle_resume.errors import CheckpointError
from paddle_resume.log import logger
from paddle_resume.trainer import choice
from paddle_resume.trainer.clock import Timetable
from paddle_resume.trainer.signals import Signals


class Cause(IntEnum):
    """The highest on any rank wins."""

    NONE = 0
    INTERVAL = 1
    SAVE_FILE = 2
    TIME_LIMIT = 3
    STOP_FILE = 4
    SIGNAL = 5

    @property
    def stops(self) -> bool:
        return self >= Cause.TIME_LIMIT

    def __str__(self) -> str:
        words = {Cause.INTERVAL: "--save_minutes", Cause.TIME_LIMIT: "--time_limit_minutes", Cause.SIGNAL: "a signal"}
        return f"the file {_FILES[self]}" if self in _FILES else words.get(self, "nothing")


_FILES = {Cause.SAVE_FILE: names.SAVE_REQUEST, Cause.STOP_FILE: names.STOP_REQUEST}


def check(args: Any) -> None:
    for flag in ("save_minutes", "time_limit_minutes"):
        value = getattr(args, flag, 0)
        if not (isinstance(value, int | float) and 0 <= value < math.inf):
            raise CheckpointError(f"--{flag} must be a positive number of minutes, or 0 for none, not {value!r}.")
    stopper = next((flag for flag in ("save_on_signal", "time_limit_minutes") if getattr(args, flag, 0)), None)
    if stopper and args.ignore_save_lr_and_optim:
        raise CheckpointError(
            f"--{stopper} would stop at a checkpoint that cannot be resumed. Leave out --ignore_save_lr_and_optim."
        )


def agree(own: Cause) -> Cause:
    """Collective. This runs at every step, so it is one number and no pickle."""
    if ranks.world_size() == 1:
        return own
    highest = paddle.full([1], int(own), "int32")
    dist.all_reduce(highest, dist.ReduceOp.MAX)
    return Cause(highest.item())


class Watch:
    """Any rank may get a signal. Only rank 0 looks at the clock, and on a shared disk at the files."""

    def __init__(self, args: Any, signals: Signals, clock: Callable[[], float]) -> None:
        self._signals = signals
        looks = choice.looks_at_disk(args)
        self._files = {cause: Path(args.output_dir, name) for cause, name in _FILES.items() if looks}
        minutes = getattr(args, "save_minutes", 0), getattr(args, "time_limit_minutes", 0)
        self.timetable = Timetable(clock, *(60 * each for each in minutes))

    def look(self) -> Cause:
        """Collective."""
        causes = {cause: os.path.lexists(path) for cause, path in self._files.items()}
        if ranks.rank() == 0:
            causes |= {Cause.INTERVAL: self.timetable.save_is_due(), Cause.TIME_LIMIT: self.timetable.stop_is_due()}
        causes[Cause.SIGNAL] = self._signals.pending is not None
        return agree(max((cause for cause, holds in causes.items() if holds), default=Cause.NONE))

    def answered(self, cause: Cause) -> None:
        """After the commit. A request must not outlive it, or the next start would stop at once."""
        self._signals.answered |= cause.stops
        for asked, path in list(self._files.items()):
            try:
                if asked <= cause:
                    path.unlink(missing_ok=True)
            except OSError as error:
                logger.warning(f"Cannot remove {path}: {error.strerror}. This run takes no more notice of it.")
                del self._files[asked]
