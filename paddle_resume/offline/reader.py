"""The public way to read a checkpoint without Paddle."""

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paddle_resume.errors import listed
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.formats.stock_checkpoint import StockCheckpoint
from paddle_resume.manager import catalog
from paddle_resume.offline import choosing, contents


@dataclass(frozen=True)
class TensorInfo:
    """A whole tensor, as the manifest describes it."""

    section: str  # "model" or "optimizer"
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class CheckpointReader:
    """What `open_checkpoint` returns. It keeps no file open, so there is nothing to close."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._pieces = {str(key): piece for key, piece in contents.whole_tensors(checkpoint).items()}
        self.path: Path = checkpoint.path
        self.step: int | None = checkpoint.manifest.global_step
        if isinstance(checkpoint, StockCheckpoint):
            self.step = checkpoint.description.global_step  # None for a folder of weights alone
        self.metadata: dict[str, Any] = checkpoint.manifest.metadata
        self.tensors: Mapping[str, TensorInfo] = MappingProxyType(
            {
                name: TensorInfo(piece.section, contents.DTYPES[piece.dtype], piece.shape)
                for name, piece in self._pieces.items()
            }
        )

    def read(self, name: str) -> NDArray[Any]:
        """One of `tensors`, put together from the ranks' pieces. Bytes that have a checksum are checked."""
        if name not in self._pieces:
            close = difflib.get_close_matches(str(name), self._pieces)
            hint = f"The nearest names are {listed(close)}." if close else "Its names are in .tensors."
            raise KeyError(f"{self.path} has no tensor {name}. {hint}")
        piece = self._pieces[name]
        return contents.elements(self._checkpoint, piece).reshape(piece.shape)

    def __repr__(self) -> str:
        return f"<CheckpointReader of {self.path}: step {self.step}, {len(self.tensors)} tensors>"


def open_checkpoint(path: str | os.PathLike[str]) -> CheckpointReader:
    """Open a checkpoint's folder, or the newest sound checkpoint of a run's folder."""
    return CheckpointReader(choosing.opened(catalog.clean_path(path)))
