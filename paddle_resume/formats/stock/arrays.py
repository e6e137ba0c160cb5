"""Where an array lies in a stock file. Nothing is read until it is asked for."""

import contextlib
import json
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import NamedTuple

from paddle_resume.core.pieces import ITEM_SIZES, MAX_DIMENSIONS, Shape
from paddle_resume.errors import CheckpointError, DamagedCheckpointError

_MAX_HEADER_BYTES = 100 << 20  # as in the safetensors library


class Array(NamedTuple):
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


def checked(array: Array, nbytes: int) -> Array:
    """`array`, if it is well formed and takes just `nbytes`."""
    if len(array.shape) > MAX_DIMENSIONS or any(type(size) is not int or not 0 <= size < 2**62 for size in array.shape):
        raise ValueError("an array has no valid shape")
    if array.dtype not in ITEM_SIZES or array.nbytes != nbytes:
        raise ValueError(f"an array of {array.dtype}{list(array.shape)} has {nbytes} bytes")
    return array


@contextlib.contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Whatever goes wrong in the block is damage to `path`. No parser has one exception for a bad file."""
    try:
        # Opening a pipe would block.
        if not path.is_file():
            raise DamagedCheckpointError(f"{path} is missing.")
        yield
    except CheckpointError:
        raise
    except Exception as error:
        reason = "it is cut short" if isinstance(error, EOFError) else f"{type(error).__name__}: {error!s:.300}"
        raise DamagedCheckpointError(f"{path} cannot be read: {reason}.") from error


def in_safetensors(path: Path) -> dict[str, Array]:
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
            arrays[name] = checked(Array(dtype, tuple(entry["shape"]), path.name, 8 + length + end), stop - end)
            end = stop
        if 8 + length + end > size:
            raise EOFError
        return arrays
