"""The ranks' agreement on who writes what in a save."""

from typing import Any

import numpy as np
import xxhash
from msgspec.structs import replace

from paddle_resume.log import logger
from paddle_resume.plan.layout import Layout
from paddle_resume.plan.pieces import Piece
from paddle_resume.plan.writes import Listing, Share, choose_copies, plan_writes
from paddle_resume.state import ranks
from paddle_resume.state.tensors import Live, host_bytes
from paddle_resume.store.tensor_file import Payload


class Planner:
    """Keeps its plan for as long as no rank's pieces change."""

    def __init__(self, layout: Layout) -> None:
        # Paddle clips gradients by a norm that includes each rank's own experts, so no replica is safe then.
        self._compares_all = layout.expert_parallel > 1
        self._listing: Listing | None = None
        self._share = Share()
        self._warned = False

    def share(self, lives: list[Live], blobs: dict[str, bytes]) -> tuple[list[Live], list[Payload]]:
        """The tensors and the encoded values that this rank writes."""
        suspects = frozenset(live.piece.key for live in lives if live.may_drift or self._compares_all)
        listing = Listing(tuple(live.piece for live in lives), suspects)
        if any(ranks.gather(listing != self._listing)):
            self._share = plan_writes(ranks.gather(listing))[ranks.rank()]
            self._listing = listing
        tensors = [lives[position]._replace(piece=piece) for position, piece in self._share.writes.items()]

        compared = {piece: lives[position] for position, piece in self._share.compares.items()}
        digests: dict[Any, int] = {name: xxhash.xxh3_64_intdigest(blob) for name, blob in blobs.items()}
        digests |= {piece: xxhash.xxh3_64_intdigest(host_bytes(live.tensor).data) for piece, live in compared.items()}
        values = []
        chosen: dict[Any, int | None] = choose_copies(ranks.gather(digests), ranks.rank(), self._share.preferred)
        for key, owner in chosen.items():
            if isinstance(key, str):
                data = np.frombuffer(blobs[key], np.uint8)
                values.append(Payload(Piece("state", key, "U8", data.shape, rank=owner), data.view))
            else:
                tensors.append(compared[key]._replace(piece=replace(key, rank=owner)))
        self._warn_of_drift(tensors)
        return tensors, values

    def _warn_of_drift(self, tensors: list[Live]) -> None:
        trained = (live.piece for live in tensors if live.piece.section == "model" and not live.tensor.stop_gradient)
        if not self._warned and (piece := next((piece for piece in trained if piece.rank is not None), None)):
            self._warned = True
            logger.warning(
                f"{piece.name} is trained as a replica, but differs between ranks. Each rank's copy of such weights "
                "is saved, which takes more disk. With experts, the usual cause is --max_grad_norm, since each rank "
                "clips by another norm."
            )
