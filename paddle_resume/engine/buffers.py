"""This module stages the tensors of a background save in CPU memory, which it allocates once and reuses."""

import functools
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from paddle_resume.core.pieces import OWN_VALUE, Bytes, Piece
from paddle_resume.formats.tensor_file import Payload
from paddle_resume.state.tensors import LiveTensor, PendingCopy, cpu_bytes, find_pinned_copier, memory_of, on_cpu


@dataclass
class Snapshot:
    """The tensors of one save. Some of the copies may still have to be made or awaited."""

    payloads: list[Payload] = field(default_factory=list)
    copies: list[Callable[[], object]] = field(default_factory=list)  # must run before the optimizer steps again
    waits: list[Callable[[], object]] = field(default_factory=list)  # must run before the payloads are read
    transfer: PendingCopy | None = None  # the optimizer's state, on its way from a device
    _copied: threading.Event = field(default_factory=threading.Event)

    @classmethod
    def in_place(cls, lives: Sequence[LiveTensor]) -> "Snapshot":
        """Return a snapshot that copies nothing, for a save during which training stands still."""
        return cls([_payload(live, functools.partial(cpu_bytes, live.tensor)) for live in lives])

    def complete(self) -> list[Payload]:
        """Finish the copies, and return the payloads. The writer calls this."""
        try:
            for copy in self.copies:
                copy()
        finally:
            self._copied.set()
        for wait in self.waits:
            wait()
        return self.payloads

    def wait_for_copy(self) -> float:
        """Block until the optimizer may step again, and return the seconds that this took."""
        if self.transfer:
            self.transfer.hold_back_compute()
            self.transfer = None
        started = time.monotonic()
        self._copied.wait()
        return time.monotonic() - started


def _payload(live: LiveTensor, data: Callable[[], Bytes]) -> Payload:
    piece = live.piece
    return Payload(piece, data, piece.slot != OWN_VALUE if piece.section == "optimizer" else live.is_trained)


def _can_pin(live: LiveTensor) -> bool:
    # Paddle makes no float8 tensor from an array.
    return not on_cpu(live.tensor) and live.piece.nbytes > 0 and not live.piece.dtype.startswith("F8")


class Buffers:
    """One buffer for each piece that this rank writes. A piece on a GPU gets pinned memory."""

    def __init__(self) -> None:
        self._plain: dict[Piece, Any] = {}
        self._pinned: dict[Piece, Any] = {}
        self._page_toucher: threading.Thread | None = None

    def reserve(self, lives: Sequence[LiveTensor]) -> None:
        """Allocate ahead of the first save. Copying into new pages takes ten times as long as into used ones."""
        new = self._allocate(lives)
        self._page_toucher = threading.Thread(target=lambda: [buffer.fill(0) for buffer in new], daemon=True)
        self._page_toucher.start()

    def _allocate(self, lives: Sequence[LiveTensor]) -> list[Any]:
        """Keep buffers for just these tensors, and return the unpinned ones that are new."""
        if self._page_toucher is not None:
            self._page_toucher.join()
        copier = find_pinned_copier()
        direct = {live.piece for live in lives if copier and _can_pin(live)}
        plain = [live.piece for live in lives if live.piece not in direct]
        new = {piece: np.empty(piece.nbytes, np.uint8) for piece in plain if piece not in self._plain}
        self._plain = {piece: self._plain[piece] for piece in plain if piece not in new} | new
        if copier:
            held = self._pinned
            self._pinned = {piece: held[piece] if piece in held else copier.allocate(piece) for piece in direct}
        return list(new.values())

    def snapshot(self, lives: Sequence[LiveTensor], *, defer_optimizer: bool) -> Snapshot:
        """Copy the tensors. With `defer_optimizer`, the optimizer's state is copied later, by `Snapshot.complete`."""
        self._allocate(lives)
        snapshot = Snapshot()
        from_device: dict[bool, list[Any]] = {False: [], True: []}
        for live in lives:
            piece, tensor = live.piece, live.tensor
            defer = defer_optimizer and piece.section == "optimizer" and piece.slot != OWN_VALUE
            if piece in self._pinned:
                from_device[defer].append((self._pinned[piece], tensor))
                snapshot.payloads.append(_payload(live, functools.partial(memory_of, self._pinned[piece])))
                continue
            copy = functools.partial(np.copyto, self._plain[piece], cpu_bytes(tensor))
            # From another device the bytes have just been fetched, and holding on to them would double the memory.
            if defer and on_cpu(tensor):
                snapshot.copies.append(copy)
            else:
                copy()
            snapshot.payloads.append(_payload(live, self._plain[piece].view))

        if copier := find_pinned_copier():
            weights, snapshot.transfer = copier.start(from_device[False]), copier.start(from_device[True])
            # A callback may change the weights at once.
            weights.hold_back_compute()
            snapshot.waits += [weights.wait, snapshot.transfer.wait]
        return snapshot
