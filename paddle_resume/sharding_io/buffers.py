"""Host memory for a background save, allocated once and reused."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from paddle_resume.plan.pieces import Piece
from paddle_resume.state.tensors import Live, host_bytes, on_host
from paddle_resume.store.tensor_file import Bytes, Payload


class Buffers:
    def __init__(self) -> None:
        self._held: dict[Piece, Bytes] = {}

    def snapshot(
        self, lives: Sequence[Live], *, defer_optimizer: bool
    ) -> tuple[list[Payload], list[Callable[[], object]]]:
        """Copy the tensors. Returns what to write, and the copies that are left for the writer to make."""
        self._held = {live.piece: self._held[live.piece] for live in lives if live.piece in self._held}
        payloads = []
        deferred: list[Callable[[], object]] = []
        for piece, tensor, _ in lives:
            if piece not in self._held:
                self._held[piece] = np.empty(piece.nbytes, np.uint8)
            buffer = self._held[piece]
            copy = functools.partial(np.copyto, buffer, host_bytes(tensor))
            # From an accelerator the bytes have just been fetched, and holding on to them would double the memory.
            if defer_optimizer and piece.section == "optimizer" and on_host(tensor):
                deferred.append(copy)
            else:
                copy()
            payloads.append(Payload(piece, buffer.view))
        return payloads, deferred
