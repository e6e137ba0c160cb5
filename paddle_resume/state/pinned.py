"""Copying from a GPU into pinned memory, on a stream of its own."""

import functools
import time
from collections.abc import Sequence
from typing import Any

import paddle

from paddle_resume.core.pieces import Piece
from paddle_resume.log import logger
from paddle_resume.state.tensors import memory_of, zeros_for


class Transfer:
    """Copies that are under way."""

    def __init__(self, event: Any, sources: list[paddle.Tensor]) -> None:
        self._event = event
        self._sources = sources  # offloading may drop them, and their memory must not be reused yet

    def hold_back_compute(self) -> None:
        """Kernels that are launched from now on wait for the copies. The host does not."""
        paddle.device.current_stream().wait_event(self._event)

    def wait(self) -> None:
        # Event.synchronize would hold the GIL, and so stall training.
        while not self._event.query():
            time.sleep(0.002)
        self._sources = []


class Copier:
    def __init__(self) -> None:
        self._stream = paddle.device.Stream()

    @staticmethod
    def allocate(piece: Piece) -> paddle.Tensor:
        return paddle.to_tensor(zeros_for(piece), place=paddle.CUDAPinnedPlace())

    def start(self, pairs: Sequence[tuple[paddle.Tensor, paddle.Tensor]]) -> Transfer:
        """Copy each tensor, as it is once the work launched so far is done, into its buffer."""
        sources = [tensor.detach().contiguous() for _, tensor in pairs]
        self._stream.wait_stream(paddle.device.current_stream())
        with paddle.device.stream_guard(self._stream):
            for (buffer, _), source in zip(pairs, sources, strict=True):
                buffer.copy_(source, False)
        return Transfer(self._stream.record_event(), sources)


@functools.cache
def copier() -> Copier | None:
    """A copier that has passed a trial on this machine, or None."""
    if not paddle.device.get_device().startswith("gpu"):
        return None
    try:
        trial, tensor = Copier(), paddle.arange(1 << 16, dtype="float32")[1000:]
        buffer = trial.allocate(Piece("model", "trial", "F32", tuple(tensor.shape)))
        transfer = trial.start([(buffer, tensor)])
        transfer.hold_back_compute()
        transfer.wait()
        if not buffer.place.is_gpu_place() and memory_of(buffer).tobytes() == tensor.numpy().tobytes():
            return trial
        problem = "it gave other bytes"
    except Exception as error:  # whatever this build of Paddle lacks, the plain copy still works
        problem = repr(error)
    logger.warning(f"Copying into pinned memory does not work here ({problem}). Saves will pause for longer.")
    return None
