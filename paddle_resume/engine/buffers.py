"""Host memory for a background save, allocated once and reused."""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from paddle_resume.core.pieces import OWN_VALUE, Piece
from paddle_resume.formats.tensor_file import Payload
from paddle_resume.state import pinned
from paddle_resume.state.tensors import Live, host_bytes, memory_of, on_host


@dataclass
class Snapshot:
    payloads: list[Payload] = field(default_factory=list)
    copies: list[Callable[[], object]] = field(default_factory=list)  # for the writer, before the optimizer steps
    waits: list[Callable[[], object]] = field(default_factory=list)  # for the writer, before it writes
    transfer: pinned.Transfer | None = None  # the optimizer's state, on its way from a card


def _can_pin(live: Live) -> bool:
    # Paddle makes no float8 tensor from an array.
    return not on_host(live.tensor) and live.piece.nbytes > 0 and not live.piece.dtype.startswith("F8")


class Buffers:
    def __init__(self) -> None:
        self._plain: dict[Piece, Any] = {}
        self._pinned: dict[Piece, Any] = {}
        self._toucher: threading.Thread | None = None

    def reserve(self, lives: Sequence[Live]) -> None:
        """Allocate ahead of the first save. Copying into new pages takes ten times as long as into used ones."""
        new = self._allocate(lives)
        self._toucher = threading.Thread(target=lambda: [buffer.fill(0) for buffer in new], daemon=True)
        self._toucher.start()

    def _allocate(self, lives: Sequence[Live]) -> list[Any]:
        """Have buffers for just these tensors. Returns the plain ones that are new."""
        if self._toucher is not None:
            self._toucher.join()
        copier = pinned.copier()
        direct = {live.piece for live in lives if copier and _can_pin(live)}
        plain = [live.piece for live in lives if live.piece not in direct]
        new = {piece: np.empty(piece.nbytes, np.uint8) for piece in plain if piece not in self._plain}
        self._plain = {piece: self._plain[piece] for piece in plain if piece not in new} | new
        if copier:
            held = self._pinned
            self._pinned = {piece: held[piece] if piece in held else copier.allocate(piece) for piece in direct}
        return list(new.values())

    def snapshot(self, lives: Sequence[Live], *, defer_optimizer: bool) -> Snapshot:
        """Copy the tensors, or start to."""
        self._allocate(lives)
        snapshot = Snapshot()
        from_card: dict[bool, list[Any]] = {False: [], True: []}
        for piece, tensor, _ in lives:
            defer = defer_optimizer and piece.section == "optimizer" and piece.slot != OWN_VALUE
            if piece in self._pinned:
                from_card[defer].append((self._pinned[piece], tensor))
                snapshot.payloads.append(Payload(piece, functools.partial(memory_of, self._pinned[piece])))
                continue
            copy = functools.partial(np.copyto, self._plain[piece], host_bytes(tensor))
            # From another device the bytes have just been fetched, and holding on to them would double the memory.
            if defer and on_host(tensor):
                snapshot.copies.append(copy)
            else:
                copy()
            snapshot.payloads.append(Payload(piece, self._plain[piece].view))

        if copier := pinned.copier():
            weights, snapshot.transfer = copier.start(from_card[False]), copier.start(from_card[True])
            # A callback may change the weights at once.
            weights.hold_back_compute()
            snapshot.waits += [weights.wait, snapshot.transfer.wait]
        return snapshot
