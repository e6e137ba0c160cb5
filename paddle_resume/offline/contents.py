"""A checkpoint's whole tensors and values, whatever layout saved them."""

import re
from collections.abc import Iterator
from math import prod
from typing import Any

import ml_dtypes
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from paddle_resume.core import values
from paddle_resume.core.pieces import Key, Piece
from paddle_resume.formats.checkpoint import Checkpoint

CHUNK = 2 << 20  # elements

DTYPES: dict[str, np.dtype[Any]] = {
    code: np.dtype(kind)
    for code, kind in {
        "BOOL": "bool",
        "U8": "uint8",
        "I8": "int8",
        "I16": "int16",
        "I32": "int32",
        "I64": "int64",
        "F8_E4M3": ml_dtypes.float8_e4m3fn,
        "F8_E5M2": ml_dtypes.float8_e5m2,
        "BF16": ml_dtypes.bfloat16,
        "F16": "float16",
        "F32": "float32",
        "F64": "float64",
        "C64": "complex64",
    }.items()
}


def natural(name: object) -> list[str]:
    """A sort key that puts layers.2 before layers.10."""
    return [word.zfill(20) if index % 2 else word for index, word in enumerate(re.split("([0-9]+)", str(name)))]


def whole_tensors(checkpoint: Checkpoint) -> dict[Key, Piece]:
    """Weights and then optimizer state, by name. Copies that ranks or pipeline stages keep are left out."""
    pieces = checkpoint.pieces("model") + checkpoint.pieces("optimizer")
    found = {piece.key: piece for piece in pieces if piece.rank is None and not piece.key.is_tied_copy}
    return {key: found[key].whole() for key in sorted(found, key=lambda key: (key.section, natural(key)))}


def chunks(piece: Piece) -> Iterator[Piece]:
    """The piece's elements in their order, in parts that take little memory."""
    start, stop = piece.span or (0, prod(piece.local_shape))
    for at in range(start, stop, CHUNK):
        yield piece if stop - start <= CHUNK else replace(piece, span=(at, min(at + CHUNK, stop)))


def elements(checkpoint: Checkpoint, piece: Piece) -> NDArray[Any]:
    return checkpoint.read(piece).view(DTYPES[piece.dtype])


def _array(raw: values.RawTensor) -> NDArray[Any]:
    return np.frombuffer(raw.data, DTYPES[raw.dtype]).reshape(raw.shape)


def decoded(checkpoint: Checkpoint, piece: Piece) -> Any:
    return values.decode(checkpoint.read(piece).data, f"{piece.name} in {checkpoint.path}", _array)


def value_pieces(checkpoint: Checkpoint, rank: int = 0) -> dict[str, Piece]:
    """Where each encoded value of one rank is."""
    pieces = checkpoint.pieces("state")
    return {piece.name: piece for owner in (None, rank) for piece in pieces if piece.rank == owner}


def value(checkpoint: Checkpoint, name: str, default: object = None) -> Any:
    """Rank 0's."""
    piece = value_pieces(checkpoint).get(name)
    return default if piece is None else decoded(checkpoint, piece)
