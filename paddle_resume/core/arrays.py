"""The bytes of pieces as arrays: moving elements between pieces, and between types."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from paddle_resume.core.geometry import Transfer, Window
from paddle_resume.core.pieces import ITEM_SIZES, Shape

Bytes = NDArray[np.uint8]

_FLOATS: dict[str, Any] = {"F16": np.float16, "BF16": ml_dtypes.bfloat16, "F32": np.float32, "F64": np.float64}


def converted(data: Bytes, dtype: str, wanted: str) -> Bytes:
    """Floats as another kind of float, rounded to the nearest."""
    if dtype == wanted:
        return data
    result: Bytes = data.view(_FLOATS[dtype]).astype(_FLOATS[wanted]).view(np.uint8)
    return result


def move(transfer: Transfer, source: Bytes, target: Bytes, dtype: str) -> None:
    width = ITEM_SIZES[dtype]
    _view(target, transfer.shape, transfer.target, width)[...] = _view(source, transfer.shape, transfer.source, width)


def far_apart(copy: NDArray[Any], first: NDArray[Any]) -> bool:
    """Whether two copies of a tied weight differ by more than the rounding of stages that each step their own."""
    return bool(np.abs(copy - first).max(initial=0) > 0.1 * np.abs(first).max(initial=0))


def _view(data: Bytes, shape: Shape, window: Window, width: int) -> NDArray[Any]:
    return as_strided(data.view(f"u{width}")[window.start :], shape, [stride * width for stride in window.strides])
