"""This module records where an array lies in one of PaddleNLP's files, so that it is read only when asked for."""

import contextlib
import errno
import json
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paddle_resume.core.pieces import ITEM_SIZES, MAX_DIMENSIONS, Bytes, Shape
from paddle_resume.errors import CheckpointError, DamagedCheckpointError, read_failure

_MAX_HEADER_BYTES = 100 << 20  # as in the safetensors library


class Array(NamedTuple):
    """The type and the shape of an array, and the place of its bytes."""

    dtype: str  # a key of ITEM_SIZES
    shape: Shape
    file: str
    offset: int
    transposed: bool = False  # the first axis changes fastest
    inline: bytes | None = None  # pickles before protocol 3 hold bytes as text, which has no place to be read from

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * ITEM_SIZES[self.dtype]


def validate(array: Array, nbytes: int) -> Array:
    """Return `array` if it is well formed and takes exactly `nbytes`. Raise `ValueError` otherwise."""
    if len(array.shape) > MAX_DIMENSIONS or any(type(size) is not int or not 0 <= size < 2**62 for size in array.shape):
        raise ValueError("an array has no valid shape")
    if array.dtype not in ITEM_SIZES or array.nbytes != nbytes:
        raise ValueError(f"an array of {array.dtype}{list(array.shape)} has {nbytes} bytes")
    return array


@contextlib.contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Report a parser's error as damage to `path`, since no parser has a single exception for a bad file."""
    try:
        # Opening a pipe would block.
        if not path.is_file():
            raise DamagedCheckpointError(f"{path} is missing.")
        yield
    except CheckpointError:
        raise
    except Exception as error:
        # A seek to an offset that a bad file gives is the file's fault, and not the system's.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL, errno.EOVERFLOW):
            raise read_failure(path, error) from error
        reason = "it is cut short" if isinstance(error, EOFError) else f"{type(error).__name__}: {error!s:.300}"
        raise DamagedCheckpointError(f"{path} cannot be read: {reason}.") from error


def read_into(path: Path, offset: int, out: Bytes) -> None:
    """Fill `out` with the bytes of a file from `offset` on."""
    with parsing(path), path.open("rb") as file:
        file.seek(offset)
        if file.readinto(out.data) != out.size:
            raise EOFError


def read_array(folder: Path, array: Array) -> Bytes:
    """Return all the bytes of an array, with the last axis changing fastest."""
    with parsing(folder / array.file), (folder / array.file).open("rb") as file:
        file.seek(array.offset)
        data = file.read(array.nbytes) if array.inline is None else array.inline
        items = np.frombuffer(data, f"u{ITEM_SIZES[array.dtype]}")
        return items.reshape(array.shape, order="F" if array.transposed else "C").flatten().view(np.uint8)


def read_safetensors_header(path: Path) -> dict[str, Array]:
    """Return the arrays of a safetensors file. The library gives no offsets, and cannot say that a file is short."""
    with parsing(path), path.open("rb") as file:
        size, length = path.stat().st_size, int.from_bytes(file.read(8), "little")
        if 8 + length > size:
            raise EOFError
        if length > _MAX_HEADER_BYTES:
            raise ValueError("its header is too long")
        header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        arrays, end = {}, 0
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            start, stop = entry["data_offsets"]
            if start != end or type(stop) is not int:
                raise ValueError(f"{name} does not start where the tensor before it ends")
            # Paddle hands bfloat16 to numpy as uint16.
            dtype = "BF16" if entry["dtype"] == "U16" else entry["dtype"]
            arrays[name] = validate(Array(dtype, tuple(entry["shape"]), path.name, 8 + length + end), stop - end)
            end = stop
        if 8 + length + end > size:
            raise EOFError
        return arrays
