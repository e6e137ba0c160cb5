"""Paddle tensors as bytes."""

import contextlib
import ctypes
import mmap
from collections.abc import Iterable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import paddle
import xxhash
from numpy.typing import NDArray

from paddle_resume.core.arrays import Bytes
from paddle_resume.core.pieces import Piece
from paddle_resume.core.values import RawTensor, encode
from paddle_resume.errors import SaveError, UnsupportedError

# Up to this many elements, a tensor is cheap enough to compare between ranks at every save.
SMALL = 1 << 16

# Paddle's name, the safetensors name, and the numpy type in which Paddle passes the bits.
_TYPES = (
    ("bool", "BOOL", "bool"),
    ("uint8", "U8", "uint8"),
    ("int8", "I8", "int8"),
    ("int16", "I16", "int16"),
    ("int32", "I32", "int32"),
    ("int64", "I64", "int64"),
    ("float8_e4m3fn", "F8_E4M3", "int8"),
    ("float8_e5m2", "F8_E5M2", "int8"),
    ("float16", "F16", "float16"),
    ("bfloat16", "BF16", "uint16"),
    ("float32", "F32", "float32"),
    ("float64", "F64", "float64"),
    ("complex64", "C64", "complex64"),
)
_CODES = {name: code for name, code, _ in _TYPES}
_NAMES = {code: name for name, code, _ in _TYPES}
_CARRIERS = {code: carrier for _, code, carrier in _TYPES}


class Live(NamedTuple):
    """A piece, and the tensor that holds it at this moment."""

    piece: Piece
    tensor: paddle.Tensor
    may_drift: bool


def is_small(piece: Piece) -> bool:
    return prod(piece.shape) <= SMALL


def elements(flat: paddle.Tensor, offset: int, piece: Piece) -> paddle.Tensor:
    """A view of `piece` in a flat tensor that holds other things too, or padding."""
    view = flat._slice(offset, offset + prod(piece.stored_shape))
    view.get_tensor()._set_dims(list(piece.stored_shape))
    view.stop_gradient = True
    return view


def code_of(tensor: paddle.Tensor, name: str) -> str:
    dtype = str(tensor.dtype).removeprefix("paddle.")
    if dtype not in _CODES:
        raise UnsupportedError(f"{name} has the type {dtype}, which safetensors files cannot hold.")
    return _CODES[dtype]


def on_host(tensor: paddle.Tensor) -> bool:
    return bool(tensor.place.is_cpu_place())


def memory_of(tensor: paddle.Tensor) -> Bytes:
    """The memory of a contiguous tensor on the host. Paddle's view("uint8") misplaces one that starts at an offset."""
    memory: Any = (ctypes.c_uint8 * (tensor.size * tensor.element_size())).from_address(tensor.data_ptr())
    # A slice shares the allocation, and keeps it alive even if the tensor is given another.
    memory.owner = tensor.get_tensor()._slice(0, tensor.shape[0]) if tensor.ndim else tensor
    return np.frombuffer(memory, np.uint8)


def is_large_on_host(tensor: paddle.Tensor) -> bool:
    return on_host(tensor) and tensor.size > SMALL


def writable_bytes(tensor: paddle.Tensor) -> Bytes | None:
    """The tensor's own memory, if it is large and a file can be read straight into it."""
    return memory_of(tensor) if is_large_on_host(tensor) and tensor.is_contiguous() else None


def host_bytes(tensor: paddle.Tensor) -> Bytes:
    """The tensor's bytes. For a tensor on the CPU this may be a view, which changes with it."""
    if not tensor.size:
        return np.empty(0, np.uint8)
    # Tensor.numpy() would copy all of a fused buffer for each tensor that lies in it.
    data = memory_of(tensor.detach().contiguous().cpu())
    return data if tensor.size > SMALL else data.copy()


def digest(tensors: Iterable[paddle.Tensor], *, sampled: bool = False) -> int:
    """Hash all bytes, or with `sampled` every 509th of a large tensor, which meets each row and each column."""
    hashed = xxhash.xxh3_64()
    for tensor in tensors:
        data = host_bytes(tensor)
        hashed.update(data[::509].tobytes() if sampled and tensor.size > SMALL else data.data)
    return hashed.intdigest()


def dtype_of(code: str) -> str:
    return _NAMES[code]


def zeros_for(piece: Piece) -> NDArray[Any]:
    return np.zeros(piece.stored_shape, _CARRIERS[piece.dtype])


def grow_to_zeros(tensor: paddle.Tensor, shape: Sequence[int]) -> paddle.Tensor:
    """Give a tensor on the CPU this shape, in huge pages that are zero without having been touched.

    Filling new memory in small pages takes longer than reading a checkpoint into it.
    """
    memory = mmap.mmap(-1, prod(shape) * tensor.element_size(), flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    array = _array(np.frombuffer(memory, np.uint8), code_of(tensor, tensor.name), tuple(shape))
    tensor.get_tensor().set(array, paddle.CPUPlace(), zero_copy=True)
    return tensor


def zeros_like(tensor: paddle.Tensor) -> paddle.Tensor:
    if is_large_on_host(tensor):
        return grow_to_zeros(paddle.zeros([1], tensor.dtype), tensor.shape)
    return paddle.zeros(tensor.shape, tensor.dtype)


def _array(data: Bytes, code: str, shape: tuple[int, ...]) -> NDArray[Any]:
    return data.view(_CARRIERS[code]).reshape(shape)


def assign(live: Live, data: Bytes) -> None:
    """Set the tensor in place, so that the optimizer and tied layers keep seeing it."""
    array = _array(data, live.piece.dtype, live.piece.stored_shape)
    with paddle.no_grad():
        if live.piece.dtype.startswith("F8"):
            live.tensor.copy_(paddle.to_tensor(array).view(_NAMES[live.piece.dtype]), True)
        elif on_host(live.tensor):
            # set_value would move what Paddle keeps on the CPU, such as Adam's beta powers, to the card.
            live.tensor.get_tensor().set(array, paddle.CPUPlace())
        elif live.tensor.place.is_cuda_pinned_place():
            # Likewise for offloaded state. Of a slice, only the view would move, and the state stay as it was.
            live.tensor.get_tensor().set(array, paddle.CUDAPinnedPlace())
        else:
            live.tensor.set_value(array)


def as_raw(value: object) -> RawTensor | None:
    if not isinstance(value, paddle.Tensor):
        return None
    return RawTensor(code_of(value, "A tensor in a saved state"), tuple(value.shape), host_bytes(value).tobytes())


def encoded(value: object) -> bytes | None:
    """Return `value` as a checkpoint holds it, or None if it has a type that cannot be saved."""
    with contextlib.suppress(SaveError):
        return encode(value, "a value", as_raw)
    return None


def from_raw(raw: RawTensor) -> paddle.Tensor:
    tensor = paddle.to_tensor(_array(np.frombuffer(raw.data, np.uint8).copy(), raw.dtype, raw.shape))
    return tensor.view(_NAMES[raw.dtype]) if raw.dtype.startswith("F8") else tensor
