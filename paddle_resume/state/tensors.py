"""This module moves the bytes of Paddle tensors into CPU memory and back, from whatever device they are on."""

import contextlib
import ctypes
import functools
import mmap
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray

from paddle_resume.core.pieces import Bytes, Piece
from paddle_resume.core.values import RawTensor, check_size, encode
from paddle_resume.errors import SaveError, UnsupportedError, listed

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


class LiveTensor(NamedTuple):
    """A live tensor is a piece, with the Paddle tensor that holds it at this moment."""

    piece: Piece
    tensor: paddle.Tensor
    may_drift: bool  # replicas of it may come to differ, so each save compares them
    is_trained: bool = False  # it is a weight that the optimizer changes


def numel(tensor: paddle.Tensor) -> int:
    """Return the number of elements. Paddle's `size` takes ten times as long, and a save asks it of every tensor."""
    return prod(tensor.shape)


def is_small(piece: Piece) -> bool:
    return prod(piece.shape) <= SMALL


def _storage_of(tensor: paddle.Tensor) -> Any:
    """Return a handle that keeps the tensor's memory alive. A detached tensor would follow it to other memory."""
    storage = type(tensor.get_tensor())()
    storage._share_data_with(tensor.get_tensor())
    return storage


def contiguous(tensor: paddle.Tensor) -> paddle.Tensor:
    """Return the tensor, or a contiguous copy. Paddle's own method would cut a view off from its base."""
    if tensor.is_contiguous():
        return tensor.detach()
    return paddle.base.core.eager.Tensor(value=_storage_of(tensor), place=tensor.place).contiguous()


def view_of(tensor: paddle.Tensor, offset: int, shape: Sequence[int]) -> paddle.Tensor:
    """Return a view of a contiguous tensor's elements from `offset` on, wherever the tensor lies."""
    flat = _storage_of(tensor)
    flat._set_dims([numel(tensor)])
    # Tensor._slice leaves the place out, and so copies whatever is not on the current device.
    view = paddle.base.core.eager.Tensor(value=flat._slice(offset, offset + prod(shape)), place=tensor.place)
    view.get_tensor()._set_dims(list(shape))
    view.stop_gradient = True
    if view.data_ptr() != tensor.data_ptr() + offset * tensor.element_size():
        raise UnsupportedError(f"This Paddle copies {tensor.name} from {tensor.place} where a view of it is needed.")
    return view


def retyped(tensor: paddle.Tensor, dtype: str) -> paddle.Tensor:
    """Return a view of a contiguous tensor's bits as another type of the same size."""
    # Launch scripts for NPUs turn this flag off, and Paddle then has no such view.
    before = paddle.get_flags("FLAGS_use_stride_kernel")
    paddle.set_flags(dict.fromkeys(before, True))
    try:
        return tensor.view(dtype)
    finally:
        paddle.set_flags(before)


@functools.cache
def _name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("paddle.")


def code_of(tensor: paddle.Tensor, name: str) -> str:
    """Return the safetensors name of a tensor's type. `name` is for the error if there is none."""
    if (dtype := _name_of(tensor.dtype)) not in _CODES:
        raise UnsupportedError(f"{name} has the type {dtype}, which safetensors files cannot hold.")
    return _CODES[dtype]


def in_cpu_memory(tensor: paddle.Tensor) -> bool:
    """Return True if the tensor lies in the CPU's memory, pinned or not."""
    place = tensor.place
    return bool(place.is_cpu_place() or place.is_cuda_pinned_place() or getattr(place, "is_xpu_pinned_place", bool)())


def on_current_device(tensor: paddle.Tensor) -> bool:
    """Return True if the tensor lies on the accelerator that this rank computes on."""
    return not in_cpu_memory(tensor) and bool(tensor.place._equals(paddle.framework._current_expected_place_()))


def memory_of(tensor: paddle.Tensor) -> Bytes:
    """Return the memory of a contiguous tensor in CPU memory, without a copy.

    Paddle's own view("uint8") gives the wrong bytes for a tensor that starts at an offset.
    """
    memory: Any = (ctypes.c_uint8 * (numel(tensor) * tensor.element_size())).from_address(tensor.data_ptr())
    memory.owner = _storage_of(tensor)
    return np.frombuffer(memory, np.uint8)


def is_large_on_cpu(tensor: paddle.Tensor) -> bool:
    return bool(tensor.place.is_cpu_place() and numel(tensor) > SMALL)


def writable_bytes(tensor: paddle.Tensor) -> Bytes | None:
    """Return the tensor's own memory if it is large and a file can be read straight into it, or else None."""
    return memory_of(tensor) if in_cpu_memory(tensor) and numel(tensor) > SMALL and tensor.is_contiguous() else None


def cpu_bytes(tensor: paddle.Tensor) -> Bytes:
    """Return the tensor's bytes. For a tensor in CPU memory they may be a view, which changes with the tensor."""
    if not (count := numel(tensor)):
        return np.empty(0, np.uint8)
    if not (tensor.is_contiguous() and in_cpu_memory(tensor)):
        tensor = contiguous(tensor)
        tensor = tensor if in_cpu_memory(tensor) else tensor.cpu()
    # Tensor.numpy() would copy all of a fused buffer for each tensor that lies in it.
    if count > SMALL:
        return memory_of(tensor)
    return np.frombuffer(bytearray(ctypes.string_at(tensor.data_ptr(), count * tensor.element_size())), np.uint8)


def dtype_of(code: str) -> str:
    """Return Paddle's name for a safetensors type."""
    return _NAMES[code]


def grow_to_zeros(tensor: paddle.Tensor, shape: Sequence[int]) -> paddle.Tensor:
    """Give a tensor on the CPU this shape, in huge pages that are zero without having been touched.

    Filling new memory in small pages takes longer than reading a checkpoint into it.
    """
    memory = mmap.mmap(-1, prod(shape) * tensor.element_size(), flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    array = array_of(np.frombuffer(memory, np.uint8), code_of(tensor, tensor.name), tuple(shape))
    tensor.get_tensor().set(array, paddle.CPUPlace(), zero_copy=True)
    return tensor


def zeros_like(tensor: paddle.Tensor) -> paddle.Tensor:
    """Return zeros of a tensor's shape and type. Large ones on the CPU cost nothing until they are touched."""
    if is_large_on_cpu(tensor):
        return grow_to_zeros(paddle.zeros([1], tensor.dtype), tensor.shape)
    return paddle.zeros(tensor.shape, tensor.dtype)


def array_of(data: Bytes, code: str, shape: tuple[int, ...]) -> NDArray[Any]:
    return data.view(_CARRIERS[code]).reshape(shape)


def assign(live: LiveTensor, data: Bytes) -> None:
    """Set the tensor in its own memory. `set_value` would move it to the current device, and leave its views stale."""
    tensor, code = live.tensor, live.piece.dtype
    if not data.size:
        return
    if in_cpu_memory(tensor) and tensor.is_contiguous():
        memory_of(tensor)[:] = data
        return
    array = array_of(data, code, live.piece.stored_shape)
    source = paddle.base.core.eager.Tensor(value=array, place=paddle.CPUPlace(), zero_copy=True)
    source = retyped(source, _NAMES[code]) if code.startswith("F8") else source
    if paddle.__version__.startswith("2.") and not tensor.is_contiguous():
        tensor.detach()[...] = source  # its copy_ ignores strides
    else:
        tensor.copy_(source, True)


@contextlib.contextmanager
def written_in_place(lives: Sequence[LiveTensor]) -> Iterator[None]:
    """Raise if the block gives a tensor other memory, since the optimizer or a fused buffer would keep the old one."""
    addresses = [live.tensor.data_ptr() for live in lives]
    yield
    pairs = zip(lives, addresses, strict=True)
    if moved := [live.piece.key for live, address in pairs if live.tensor.data_ptr() != address]:
        raise UnsupportedError(
            f"This Paddle loaded {listed(moved)} into new memory, which training would not see. "
            "Resume without offloading, and report the device and the version of Paddle."
        )


def as_raw(value: object, what: str) -> RawTensor | None:
    """Return a Paddle tensor in the form that `values.encode` takes, or None for any other value."""
    if not isinstance(value, paddle.Tensor):
        return None
    check_size(prod(value.shape) * value.element_size(), what)
    return RawTensor(code_of(value, "A tensor in a saved state"), tuple(value.shape), cpu_bytes(value).tobytes())


def try_encode(value: object) -> bytes | None:
    """Return `value` as a checkpoint holds it, or None if it has a type that cannot be saved."""
    with contextlib.suppress(SaveError):
        return encode(value, "a value", as_raw)
    return None


def from_raw(raw: RawTensor) -> paddle.Tensor:
    """Return the Paddle tensor that `as_raw` was given."""
    tensor = paddle.to_tensor(array_of(np.frombuffer(raw.data, np.uint8).copy(), raw.dtype, raw.shape))
    return retyped(tensor, _NAMES[raw.dtype]) if raw.dtype.startswith("F8") else tensor
