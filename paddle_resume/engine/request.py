"""What a save is asked for, and what it reports."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paddle_resume.core import names
from paddle_resume.core.manifest import Metric
from paddle_resume.errors import SaveError
from paddle_resume.manager.retention import Retention


@dataclass(frozen=True)
class Request:
    """The arguments of `ShardingIO.save`."""

    run: Path
    step: int
    extra: Mapping[str, Any]
    metadata: Mapping[str, Any]
    weights_only: bool
    background: bool
    defer_optimizer_copy: bool
    retention: Retention
    write_files: Callable[[Path], None] | None
    metric: tuple[str, float] | None = None
    greater_is_better: bool = False

    @property
    def target(self) -> Path:
        return self.run / names.checkpoint_name(self.step)

    def score(self) -> Metric | None:
        """A run that has diverged must still be saved, though JSON has no NaN."""
        if self.metric is None:
            return None
        try:
            name, value = self.metric
            return Metric(str(name), float(value), bool(self.greater_is_better)) if math.isfinite(value) else None
        except (TypeError, ValueError) as error:
            raise SaveError(f'metric must be a name and a number, like ("loss", 0.5), not {self.metric!r}.') from error


@dataclass(frozen=True)
class Saved:
    """A committed save."""

    path: Path
    step: int
    bytes: int
    pause_seconds: float  # for which the slowest rank's training stood still
    commit_seconds: float  # from the start of the save
