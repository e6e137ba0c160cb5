"""This module copies tensors from a device in the background, with the same streams and events on every kind."""

import functools
import time
from collections.abc import Sequence

import numpy as np
import paddle

from paddle_resume.core.pieces import Piece
from paddle_resume.log import logger
from paddle_resume.state.tensors import array_of, contiguous, in_cpu_memory, memory_of, view_of


def has_device() -> bool:
    return bool(paddle.device.get_device() != "cpu")


def synchronize() -> None:
    """Wait for all of the device's streams, since offloading and overlapped collectives use streams of their own."""
    if has_device():
        paddle.device.synchronize()


def use_in_this_thread() -> None:
    """Put a new thread on the current device. It starts on device 0, where asking an event would take memory."""
    if has_device():
        paddle.empty([0])  # an operator sets the thread's device, which paddle.set_device does not


def allocate_pinned(piece: Piece) -> paddle.Tensor:
    """Return a buffer for the piece in pinned memory. Paddle has such memory only for GPUs and XPUs."""
    kind = paddle.device.get_device().partition(":")[0]
    place = getattr(paddle, {"gpu": "CUDAPinnedPlace", "xpu": "XPUPinnedPlace"}.get(kind, ""), paddle.CPUPlace)()
    return paddle.to_tensor(array_of(np.zeros(piece.nbytes, np.uint8), piece.dtype, piece.stored_shape), place=place)


class PendingCopy:
    """A pending copy is a batch of copies from a device that may still be under way."""

    def __init__(self, event: paddle.device.Event, sources: list[paddle.Tensor]) -> None:
        self._event = event
        self._sources = sources  # offloading may drop them, and their memory must not be reused yet

    def is_done(self) -> bool:
        return bool(self._event.query())

    def wait(self) -> None:
        """Block until the copies are done."""
        # Event.synchronize would hold the GIL, and so stall the other thread.
        while not self.is_done():
            time.sleep(0.001)
        self._sources = []


class Copier:
    """The copier copies tensors from the current device into buffers, on a stream of its own."""

    def __init__(self) -> None:
        self._stream = paddle.device.Stream()

    def start(self, pairs: Sequence[tuple[paddle.Tensor, paddle.Tensor]]) -> PendingCopy:
        """Start to copy each pair's tensor into its buffer, once the kernels launched so far have run."""
        sources = [view_of(contiguous(tensor), 0, tensor.shape) for _, tensor in pairs]
        self._stream.wait_stream(paddle.device.current_stream())
        with paddle.device.stream_guard(self._stream):
            for (buffer, _), source in zip(pairs, sources, strict=True):
                buffer.copy_(source, False)
        return PendingCopy(self._stream.record_event(), sources)


def find_copier() -> Copier | None:
    """Return a copier for the current device, or None if there is no device or the copier has failed its trial."""
    return _try_copier(paddle.device.get_device()) if has_device() else None


@functools.cache
def _try_copier(device: str) -> Copier | None:
    try:
        expected = np.arange(1 << 16, dtype=np.float32)
        tensor, trial = paddle.to_tensor(expected)[1000:], Copier()
        buffer = allocate_pinned(Piece("model", "trial", "F32", tuple(tensor.shape)))
        trial.start([(buffer, tensor)]).wait()
        has_arrived = in_cpu_memory(buffer) and memory_of(buffer).tobytes() == expected[1000:].tobytes()
        synchronize()  # a copy that is late must not outlive its buffer
        if has_arrived:
            return trial
        problem = "it gave other bytes"
    except Exception as error:  # whatever this build of Paddle lacks, the blocking copy still works
        problem = repr(error)
    logger.warning(f"Copying from {device} in the background does not work here ({problem}). Saves pause for longer.")
    return None
