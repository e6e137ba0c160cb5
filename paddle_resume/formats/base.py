"""This module defines `Format`, the interface to one way of laying a checkpoint out in a folder."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from paddle_resume.core.info import CheckpointInfo
from paddle_resume.core.pieces import Bytes, Shape
from paddle_resume.errors import CheckpointError
from paddle_resume.formats.checkpoint import DTYPES, Checkpoint

VERIFY_BYTES = 8 << 20  # are read at a time; a multiple of every element's size

# A meter shows the progress of long work. It is called with a label and the number of bytes to go through,
# and yields a function that takes the number of bytes just done.
Advance = Callable[[int], object]
Meter = Callable[[str, int], contextlib.AbstractContextManager[Advance]]


def silent(label: str, total: int) -> contextlib.AbstractContextManager[Advance]:
    """Show no progress. This is the default `Meter`."""
    return contextlib.nullcontext(lambda count: None)


@dataclass
class Fault:
    """One thing that is wrong with a checkpoint."""

    problem: str
    file: str | None = None
    tensors: list[str] = field(default_factory=list)  # those that cannot be read because of it
    stops_resume: bool = True


@dataclass
class Findings:
    """All that `Format.verify` found in one checkpoint."""

    faults: list[Fault] = field(default_factory=list)
    non_finite: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    bytes: int = 0
    has_checksums: bool = True

    def count_non_finite(self, name: str, dtype: str, data: Bytes) -> None:
        """Add the NaNs and infinities in `data` to the counts of the tensor `name`."""
        if DTYPES[dtype].kind not in "biu":
            numbers = data.view(DTYPES[dtype])
            if bad := numbers.size - int(np.count_nonzero(np.isfinite(numbers))):
                nan = int(np.count_nonzero(np.isnan(numbers)))
                self.non_finite[name].update(nan=nan, infinite=bad - nan)

    @property
    def obstacle(self) -> str | None:
        """The reason why a resume would pass the checkpoint over, if there is one."""
        return next((fault.problem for fault in self.faults if fault.stops_resume), None)


class TensorEntry(msgspec.Struct, omit_defaults=True):
    """One line of a checkpoint's list of tensors."""

    name: str
    section: str
    dtype: str  # numpy's name
    shape: Shape
    bytes: int
    file: str | None = None  # set if this is one rank's array, and not a whole tensor


@dataclass
class Contents:
    """What a folder holds, as `paddle-resume inspect` shows it. A format leaves unset what it does not record."""

    tensors: list[TensorEntry] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)  # in bytes, by section
    parameters: int | None = None  # the number of elements in the whole weights
    optimizer: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)


class Format(ABC):
    """A format recognises, describes, verifies and opens the folders that are laid out in one way.

    Callers go from the cheapest question to the dearest, and may stop at any point:

    1. `claims` and `is_committed` look at the names of files.
    2. `describe` reads small files and headers, and `list_contents` lists the tensors too.
    3. `open` lists the pieces, and the `Checkpoint` that it returns reads any range of a tensor.
    4. `verify` reads every byte.

    A format keeps no state, and never changes the folder.
    """

    @abstractmethod
    def claims(self, folder: Path) -> bool:
        """Return True if the folder holds this format's files, whether or not their save finished."""

    @abstractmethod
    def is_committed(self, folder: Path) -> bool:
        """Return True if a run lists this folder among its checkpoints. It may have been damaged since."""

    def is_export(self, folder: Path) -> bool:
        """Return True if `paddle-resume export` wrote this folder, so that another export may replace it."""
        return False

    @abstractmethod
    def describe(self, folder: Path) -> CheckpointInfo:
        """Return what is known without reading tensors. Damage sets the result's `fault`, and is not raised."""

    @abstractmethod
    def list_contents(self, folder: Path) -> Contents:
        """Return the tensors that this folder holds, even if they are only a part of a checkpoint."""

    @abstractmethod
    def open(self, folder: Path, *, weights_only: bool = False) -> Checkpoint:
        """Return the checkpoint, or raise if a tensor file is missing or cut short.

        With `weights_only`, optimizer state that could not be resumed is no reason to raise.
        """

    @abstractmethod
    def verify(self, folder: Path, meter: Meter = silent, *, finite: bool = False) -> Findings:
        """Read every byte, and return all that is wrong. With `finite`, count NaNs and infinities too."""


def list_folder(folder: Path) -> list[str]:
    """Return the names in a folder, or an empty list if there is no such folder."""
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{folder} cannot be listed: {error}.") from error


def folder_size(folder: Path) -> int:
    """Return the number of bytes in a folder's files, leaving out any that vanish or cannot be reached."""
    size = 0
    with contextlib.suppress(OSError):
        for file in folder.rglob("*"):
            with contextlib.suppress(OSError):
                size += file.stat().st_size if file.is_file() else 0
    return size
