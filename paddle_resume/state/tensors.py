"""This module moves the bytes of Paddle tensors into CPU memory and back, from whatever device they are on."""

import contextlib
import ctypes
import functools
import mmap
import time
from collections.abc import Iterable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import paddle
import xxhash
from numpy.typing import NDArray

from paddle_resume.core.pieces import Bytes, Piece
from paddle_resume.core.values import RawTensor, check_size, encode
from paddle_resume.errors import SaveError, UnsupportedError
from paddle_resume.log import logger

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


def is_small(piece: Piece) -> bool:
    return prod(piece.shape) <= SMALL


def view_piece(flat: paddle.Tensor, offset: int, piece: Piece) -> paddle.Tensor:
    """Return a view of `piece` in a flat tensor that also holds other pieces or padding."""
    view = flat._slice(offset, offset + prod(piece.stored_shape))
    view.get_tensor()._set_dims(list(piece.stored_shape))
    view.stop_gradient = True
    return view


def code_of(tensor: paddle.Tensor, name: str) -> str:
    """Return the safetensors name of a tensor's type. `name` is for the error if there is none."""
    dtype = str(tensor.dtype).removeprefix("paddle.")
    if dtype not in _CODES:
        raise UnsupportedError(f"{name} has the type {dtype}, which safetensors files cannot hold.")
    return _CODES[dtype]


def on_cpu(tensor: paddle.Tensor) -> bool:
    return bool(tensor.place.is_cpu_place())


def memory_of(tensor: paddle.Tensor) -> Bytes:
    """Return the memory of a contiguous tensor in CPU memory, without a copy.

    Paddle's own view("uint8") gives the wrong bytes for a tensor that starts at an offset.
    """
    memory: Any = (ctypes.c_uint8 * (tensor.size * tensor.element_size())).from_address(tensor.data_ptr())
    # A slice shares the allocation, and keeps it alive even if the tensor is given another.
    memory.owner = tensor.get_tensor()._slice(0, tensor.shape[0]) if tensor.ndim else tensor
    return np.frombuffer(memory, np.uint8)


def is_large_on_cpu(tensor: paddle.Tensor) -> bool:
    return on_cpu(tensor) and tensor.size > SMALL


def writable_bytes(tensor: paddle.Tensor) -> Bytes | None:
    """Return the tensor's own memory if it is large and a file can be read straight into it, or else None."""
    return memory_of(tensor) if is_large_on_cpu(tensor) and tensor.is_contiguous() else None


def cpu_bytes(tensor: paddle.Tensor) -> Bytes:
    """Return the tensor's bytes. For a tensor on the CPU they may be a view, which changes with the tensor."""
    if not tensor.size:
        return np.empty(0, np.uint8)
    # Tensor.numpy() would copy all of a fused buffer for each tensor that lies in it.
    data = memory_of(tensor.detach().contiguous().cpu())
    return data if tensor.size > SMALL else data.copy()


def digest(tensors: Iterable[paddle.Tensor], *, sampled: bool = False) -> int:
    """Hash the tensors' bytes. `sampled` takes every 509th byte of a large tensor, to meet each row and column."""
    hashed = xxhash.xxh3_64()
    for tensor in tensors:
        data = cpu_bytes(tensor)
        hashed.update(data[::509].tobytes() if sampled and tensor.size > SMALL else data.data)
    return hashed.intdigest()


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
    array = _array(np.frombuffer(memory, np.uint8), code_of(tensor, tensor.name), tuple(shape))
    tensor.get_tensor().set(array, paddle.CPUPlace(), zero_copy=True)
    return tensor


def zeros_like(tensor: paddle.Tensor) -> paddle.Tensor:
    """Return zeros of a tensor's shape and type. Large ones on the CPU cost nothing until they are touched."""
    if is_large_on_cpu(tensor):
        return grow_to_zeros(paddle.zeros([1], tensor.dtype), tensor.shape)
    return paddle.zeros(tensor.shape, tensor.dtype)


def _array(data: Bytes, code: str, shape: tuple[int, ...]) -> NDArray[Any]:
    return data.view(_CARRIERS[code]).reshape(shape)


def assign(live: LiveTensor, data: Bytes) -> None:
    """Set the tensor in place, so that the optimizer and tied layers keep seeing it."""
    array = _array(data, live.piece.dtype, live.piece.stored_shape)
    with paddle.no_grad():
        if live.piece.dtype.startswith("F8"):
            live.tensor.copy_(paddle.to_tensor(array).view(_NAMES[live.piece.dtype]), True)
        elif on_cpu(live.tensor):
            # set_value would move what Paddle keeps on the CPU, such as Adam's beta powers, to the device.
            live.tensor.get_tensor().set(array, paddle.CPUPlace())
        elif live.tensor.place.is_cuda_pinned_place():
            # The same goes for offloaded state. For a slice, only the view would move, and the state stay stale.
            live.tensor.get_tensor().set(array, paddle.CUDAPinnedPlace())
        else:
            live.tensor.set_value(array)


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
    tensor = paddle.to_tensor(_array(np.frombuffer(raw.data, np.uint8).copy(), raw.dtype, raw.shape))
    return tensor.view(_NAMES[raw.dtype]) if raw.dtype.startswith("F8") else tensor


class PendingCopy:
    """A pending copy is a batch of copies from a GPU that may still be under way."""

    def __init__(self, event: Any, sources: list[paddle.Tensor]) -> None:
        self._event = event
        self._sources = sources  # offloading may drop them, and their memory must not be reused yet

    def hold_back_compute(self) -> None:
        """Make the kernels that are launched from now on wait for the copies. The caller does not wait."""
        paddle.device.current_stream().wait_event(self._event)

    def wait(self) -> None:
        """Block until the copies are done."""
        # Event.synchronize would hold the GIL, and so stall training.
        while not self._event.query():
            time.sleep(0.002)
        self._sources = []


class PinnedCopier:
    """This class copies tensors from a GPU into pinned CPU memory, on a stream of its own."""

    def __init__(self) -> None:
        self._stream = paddle.device.Stream()

    @staticmethod
    def allocate(piece: Piece) -> paddle.Tensor:
        """Return a buffer for the piece in pinned memory."""
        return paddle.to_tensor(np.zeros(piece.stored_shape, _CARRIERS[piece.dtype]), place=paddle.CUDAPinnedPlace())

    def start(self, pairs: Sequence[tuple[paddle.Tensor, paddle.Tensor]]) -> PendingCopy:
        """Start to copy each pair's tensor into its buffer, once the kernels launched so far have run."""
        sources = [tensor.detach().contiguous() for _, tensor in pairs]
        self._stream.wait_stream(paddle.device.current_stream())
        with paddle.device.stream_guard(self._stream):
            for (buffer, _), source in zip(pairs, sources, strict=True):
                buffer.copy_(source, False)
        return PendingCopy(self._stream.record_event(), sources)


@functools.cache
def find_pinned_copier() -> PinnedCopier | None:
    """Return a copier that has passed a trial on this machine, or None if there is no GPU or the trial fails."""
    if not paddle.device.get_device().startswith("gpu"):
        return None
    try:
        trial, tensor = PinnedCopier(), paddle.arange(1 << 16, dtype="float32")[1000:]
        buffer = trial.allocate(Piece("model", "trial", "F32", tuple(tensor.shape)))
        pending = trial.start([(buffer, tensor)])
        pending.hold_back_compute()
        pending.wait()
        if not buffer.place.is_gpu_place() and memory_of(buffer).tobytes() == tensor.numpy().tobytes():
            return trial
        problem = "it gave other bytes"
    except Exception as error:  # whatever this build of Paddle lacks, the plain copy still works
        problem = repr(error)
    logger.warning(f"Copying into pinned memory does not work here ({problem}). Saves will pause for longer.")
    return None
