"""This module tells whether tensors differ, without copying them from the device.

The device cuts a tensor's bits into rows of integers, and multiplies each row by a fixed vector of random 64-bit
numbers. Only the products come to the CPU to be hashed. The chance that two different rows give the same product is at
most 2^-32. A checksum depends on where the tensor lies, so it is never saved.
"""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import paddle
import xxhash

from paddle_resume.core.pieces import Bytes
from paddle_resume.log import logger
from paddle_resume.state.tensors import SMALL, contiguous, cpu_bytes, numel, on_current_device, retyped, view_of

_ROW = 4096
_FACTORS = np.random.default_rng(0).integers(-(2**63), 2**63, _ROW, np.int64)
_INTEGERS = {1: "int8", 2: "int16", 4: "int32"}  # by their size
_WORKING_BYTES = 16 * _ROW  # a row takes this much as 64-bit integers and as their products
_MOST_ROWS = 4096


def checksums(tensors: Sequence[paddle.Tensor]) -> list[int]:
    """Return a checksum of each tensor. The device needs at most 4% of the tensors' size to work in."""
    size = sum(numel(tensor) * tensor.element_size() for tensor in tensors)
    rows = min(max(size // 25 // _WORKING_BYTES, 1), _MOST_ROWS)
    found = []
    for tensor in tensors:
        is_reduced = on_current_device(tensor) and numel(tensor) > SMALL and tensor.element_size() in _INTEGERS
        hashed = xxhash.xxh3_64()
        for part in _reduce(tensor, rows) if is_reduced and _device_can_reduce() else [cpu_bytes(tensor)]:
            hashed.update(part.data)
        found.append(hashed.intdigest())
    return found


def _reduce(tensor: paddle.Tensor, rows: int) -> Iterator[Bytes]:
    """Yield the products of the whole rows, for `rows` at a time, and then the elements that are left over."""
    tensor, factors = contiguous(tensor), paddle.to_tensor(_FACTORS)
    whole, left = divmod(numel(tensor), _ROW)
    for first in range(0, whole, rows):
        part = view_of(tensor, first * _ROW, (min(rows, whole - first), _ROW))
        bits = retyped(part, _INTEGERS[tensor.element_size()])
        yield cpu_bytes((bits.astype("int64") * factors).sum(axis=1))
    if left:
        yield cpu_bytes(view_of(tensor, whole * _ROW, (left,)))


@functools.cache
def _device_can_reduce() -> bool:
    """Return True if the device gives numpy's products. One that rounds 64-bit integers would miss a difference."""
    try:
        for floats, integers in ((np.float32, np.int32), (np.float16, np.int16)):
            sample = np.linspace(-1, 1, 2 * _ROW, dtype=floats)
            expected = np.dot(sample.view(integers).reshape(2, _ROW), _FACTORS)
            if np.concatenate(list(_reduce(paddle.to_tensor(sample), 1))).tobytes() != expected.tobytes():
                raise ValueError("it gave other sums")
    except Exception as error:  # whatever this build of Paddle lacks, hashing on the CPU still works
        logger.warning(f"Comparing tensors on the device does not work here ({error!r}). Saves pause for longer.")
        return False
    return True
