"""This module defines what a load reads first from a checkpoint in any format, and what it returns."""

from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from paddle_resume.core.layout import Layout
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.formats.stock.description import Description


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
