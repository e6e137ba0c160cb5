"""This module stages the tensors of a background save in CPU memory, which it allocates once and reuses."""

import functools
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle

from paddle_resume.core.pieces import OWN_VALUE, Bytes, Piece
from paddle_resume.distributed.fleet import ranks
from paddle_resume.formats.tensor_file import Payload, WriteFile, write_tensors
from paddle_resume.log import logger
from paddle_resume.state import devices
from paddle_resume.state.tensors import SMALL, LiveTensor, cpu_bytes, in_cpu_memory, memory_of, on_current_device


@dataclass
class Staged:
    """The tensors of one save. Some of the copies may still have to be made or awaited."""

    payloads: list[Payload] = field(default_factory=list)
    copies: list[Callable[[], object]] = field(default_factory=list)  # must run before the optimizer steps again
    transfer: devices.PendingCopy | None = None  # the optimizer's state, on its way from a device
    write_file: WriteFile = write_tensors
    _copied: threading.Event = field(default_factory=threading.Event)

    @classmethod
    def in_place(cls, lives: Sequence[LiveTensor]) -> "Staged":
        """Return the tensors without a copy, for a save during which training stands still."""
        return cls([_payload(live, functools.partial(cpu_bytes, live.tensor)) for live in lives])

    def complete(self) -> list[Payload]:
        """Finish the copies, and return the payloads. The writer calls this."""
        try:
            for copy in self.copies:
                copy()
        finally:
            self._copied.set()
        if self.transfer:
            self.transfer.wait()
        return self.payloads

    def wait_for_copy(self) -> float:
        """Block until the optimizer may step again, and return the seconds for which training stood still."""
        if self.transfer and not self.transfer.is_done():
            # Python runs ahead of the device, and training goes on for as long as the device has work.
            paddle.device.current_stream().synchronize()
        started = time.monotonic()
        if self.transfer:
            self.transfer.wait()
        self._copied.wait()
        return time.monotonic() - started


def _payload(live: LiveTensor, data: Callable[[], Bytes]) -> Payload:
    piece = live.piece
    return Payload(piece, data, piece.slot != OWN_VALUE if piece.section == "optimizer" else live.is_trained)


def _can_pin(live: LiveTensor) -> bool:
    # Paddle makes no float8 tensor from an array.
    return live.piece.nbytes > 0 and on_current_device(live.tensor) and not live.piece.dtype.startswith("F8")


class Buffers:
    """One buffer for each piece that this rank writes. A piece on the device gets pinned memory, if there is enough."""

    def __init__(self) -> None:
        self._plain: dict[Piece, Any] = {}
        self._pinned: dict[Piece, paddle.Tensor] = {}
        self._may_pin = devices.has_device()
        self._page_toucher: threading.Thread | None = None

    def reserve(self, lives: Sequence[LiveTensor]) -> None:
        """Allocate ahead of the first save. Copying into new pages takes ten times as long as into used ones."""
        new = self.allocate(lives)
        self._page_toucher = threading.Thread(target=lambda: [buffer.fill(0) for buffer in new], daemon=True)
        self._page_toucher.start()

    def allocate(self, lives: Sequence[LiveTensor]) -> list[Any]:
        """Keep buffers for just these tensors, and return the unpinned ones that are new. Call on all ranks."""
        if self._page_toucher is not None:
            self._page_toucher.join()
        # All ranks give up together, since they share a node's memory and training waits for the slowest anyway.
        if self._may_pin and (problem := next(filter(None, ranks.gather(self._pin(lives))), None)):
            self._may_pin, self._pinned = False, {}
            logger.warning(f"There is not enough pinned memory ({problem}). Saves use plain memory, and pause longer.")
        with ranks.together():
            return self._allocate_plain([live.piece for live in lives])

    def _allocate_plain(self, pieces: list[Piece]) -> list[Any]:
        plain = [piece for piece in pieces if piece not in self._pinned]
        new = {piece: np.empty(piece.nbytes, np.uint8) for piece in plain if piece not in self._plain}
        self._plain = {piece: self._plain[piece] for piece in plain if piece not in new} | new
        return list(new.values())

    def _pin(self, lives: Sequence[LiveTensor]) -> str | None:
        """Keep pinned buffers for just the tensors on the device. Return what went wrong, or None."""
        wanted = [live.piece for live in lives if _can_pin(live)] if devices.find_copier() else []
        self._pinned = {piece: self._pinned[piece] for piece in wanted if piece in self._pinned}
        try:
            self._pinned |= {piece: devices.allocate_pinned(piece) for piece in wanted if piece not in self._pinned}
        except Exception as error:  # its type depends on the device
            return f"rank {ranks.rank()}: {error!r}"
        return None

    def stage(self, lives: Sequence[LiveTensor], *, defer_optimizer: bool) -> Staged:
        """Copy the tensors into the buffers from `allocate`. With `defer_optimizer`, the optimizer's go on copying."""
        staged = Staged()
        from_device: dict[bool, list[Any]] = {False: [], True: []}
        for live in lives:
            piece, tensor = live.piece, live.tensor
            defer = defer_optimizer and piece.section == "optimizer" and piece.slot != OWN_VALUE
            if piece in self._pinned:
                from_device[defer].append((self._pinned[piece], tensor))
                staged.payloads.append(_payload(live, functools.partial(memory_of, self._pinned[piece])))
                continue
            buffer = self._plain[piece]
            # From a device the bytes have just been fetched, and holding on to them would double the memory.
            if defer and buffer.size > SMALL and in_cpu_memory(tensor):
                staged.copies.append(functools.partial(np.copyto, buffer, cpu_bytes(tensor)))
            else:
                buffer[:] = cpu_bytes(tensor)
            staged.payloads.append(_payload(live, buffer.view))

        if self._pinned and (copier := devices.find_copier()):
            weights = copier.start(from_device[False])
            staged.transfer = copier.start(from_device[True])
            # A callback may change the weights at once, from any stream.
            weights.wait()
        return staged
