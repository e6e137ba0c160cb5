"""This module defines what a load is asked for, what it reads first from a checkpoint, and what it returns."""

from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from paddle_resume.core.layout import Layout
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.formats.stock.description import Description


@dataclass(frozen=True)
class LoadOptions:
    """What to load, and how far the model may differ from the saved one. `ShardingIO.load` explains the fields."""

    weights_only: bool = False
    new_run: bool = False
    strict: bool = True
    allow_grown: bool = False

    @property
    def resumes(self) -> bool:
        """Whether the saved run goes on, so that all of its state is restored."""
        return not (self.weights_only or self.new_run)


@dataclass(frozen=True)
class Restored:
    """What `ShardingIO.load` loaded. A folder from another tool has no step and no layout."""

    path: Path
    step: int | None = None
    layout: Layout | None = None  # of the run that saved it
    metadata: dict[str, Any] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)  # this rank's own; on other ranks, rank 0's
    stock: Description | None = None  # set if the stock Trainer wrote it


class Opened(NamedTuple):
    """A checkpoint whose list of pieces and whose values have been read, and whose tensors have not."""

    checkpoint: Checkpoint
    restored: Restored
    values: dict[str, Any]  # as `TrainingState.values` names them, for this rank
    differed: Container[str] = ()  # the values that were not the same on all ranks
    omitted: Container[str] = ()  # the weights that the format never holds
    has_optimizer: bool = True  # False if the optimizer's state was not saved
