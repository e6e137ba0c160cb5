"""This module holds `open_checkpoint`, the public way to read a checkpoint without Paddle."""

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paddle_resume.core.user_input import parse_path
from paddle_resume.errors import listed
from paddle_resume.formats.checkpoint import DTYPES, Checkpoint
from paddle_resume.manager.selection import select_for_reading
from paddle_resume.storage import open_store


@dataclass(frozen=True)
class TensorInfo:
    """A whole tensor, as the manifest describes it."""

    section: str  # "model" or "optimizer"
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class CheckpointReader:
    """`open_checkpoint` returns this reader. It keeps no file open, so there is nothing to close."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._pieces = {str(key): piece for key, piece in checkpoint.whole_tensors().items()}
        self.path: Path = checkpoint.path
        self.step: int | None = checkpoint.step  # None for a folder of weights alone
        self.metadata: dict[str, Any] = checkpoint.manifest.metadata
        self.tensors: Mapping[str, TensorInfo] = MappingProxyType(
            {name: TensorInfo(piece.section, DTYPES[piece.dtype], piece.shape) for name, piece in self._pieces.items()}
        )

    def read(self, name: str) -> NDArray[Any]:
        """Return one of `tensors`, put together from the ranks' pieces. Bytes that have a checksum are checked."""
        if name not in self._pieces:
            close = difflib.get_close_matches(str(name), self._pieces)
            hint = f"The nearest names are {listed(close)}." if close else "Its names are in .tensors."
            raise KeyError(f"{self.path} has no tensor {name}. {hint}")
        piece = self._pieces[name]
        return self._checkpoint.read_array(piece).reshape(piece.shape)

    def __repr__(self) -> str:
        return f"<CheckpointReader of {self.path}: step {self.step}, {len(self.tensors)} tensors>"


def open_checkpoint(path: str | os.PathLike[str]) -> CheckpointReader:
    """Open a checkpoint's folder, or the newest intact checkpoint of a run's folder."""
    folder = parse_path(path)
    return CheckpointReader(select_for_reading(open_store(folder), open_store(folder.parent)).open())
