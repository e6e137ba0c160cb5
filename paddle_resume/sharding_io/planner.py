"""The ranks' agreement on who writes what in a save."""

from array import array
from collections.abc import Iterator, Sequence

import numpy as np
import xxhash
from msgspec.structs import replace

from paddle_resume.log import logger
from paddle_resume.plan import listings
from paddle_resume.plan.layout import Layout
from paddle_resume.plan.pieces import Piece
from paddle_resume.plan.writes import Share, Site, copies_to_write, plan_writes
from paddle_resume.state import ranks
from paddle_resume.state.tensors import Live, host_bytes
from paddle_resume.store.tensor_file import Payload


def exchanged(listing: listings.Listing) -> list[list[listings.Bundle]]:
    """Collective. Every rank's listing."""
    return listings.decode(ranks.gather_distinct(map(listings.encode, listing)))


class Planner:
    """Keeps its plan for as long as no rank's pieces change."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._pieces: list[Piece] | None = None
        self._order: list[int] = []  # of the rank's tensors in its listing
        self._share = Share()
        self._warned = False

    def _may_drift(self, live: Live) -> bool:
        # Paddle clips gradients by a norm that includes each rank's own experts, so no replica is safe then.
        if live.may_drift or self._layout.expert_parallel > 1:
            return True
        # Nor does anything average the gradients of a weight that tensor parallel leaves whole.
        return self._layout.tensor_parallel > 1 and not live.piece.boxes

    def share(self, lives: list[Live], blobs: dict[str, bytes]) -> tuple[list[Live], list[Payload]]:
        """The tensors and the encoded values that this rank writes."""
        pieces = [live.piece for live in lives]
        if any(ranks.gather(pieces != self._pieces)):
            listing, order = listings.bundled(pieces, list(map(self._may_drift, lives)))
            everyones = exchanged(listing)
            with ranks.together():
                share = plan_writes(everyones, ranks.rank())
            self._pieces, self._order, self._share = pieces, order, share
        lives = [lives[at] for at in self._order]

        all_digests, all_named = zip(*ranks.gathered(lambda: self._digests(lives, blobs)), strict=True)

        def found(site: Site) -> tuple[int, int]:
            return site.rank, all_digests[site.rank][site.position]

        chosen = list(self._share.writes.items())
        for position, (piece, first, writer) in self._share.compares.items():
            owners = copies_to_write(ranks.rank(), all_digests[ranks.rank()][position], found(first), found(writer))
            chosen += [(position, replace(piece, rank=owner)) for owner in owners]
        # In the model's order, so that neighbouring layers are neighbours on disk.
        chosen.sort(key=lambda choice: self._order[choice[0]])
        tensors = [lives[position]._replace(piece=piece) for position, piece in chosen]
        self._warn_of_drift(tensors)
        return tensors, list(_values(blobs, all_named))

    def _digests(self, lives: list[Live], blobs: dict[str, bytes]) -> tuple[Sequence[int], dict[str, int]]:
        digests = array("Q", [0]) * (max(self._share.compares, default=-1) + 1)
        for position in self._share.compares:
            digests[position] = xxhash.xxh3_64_intdigest(host_bytes(lives[position].tensor).data)
        return digests, {name: xxhash.xxh3_64_intdigest(blob) for name, blob in blobs.items()}

    def _warn_of_drift(self, tensors: list[Live]) -> None:
        trained = (live.piece for live in tensors if live.piece.section == "model" and not live.tensor.stop_gradient)
        if not self._warned and (piece := next((piece for piece in trained if piece.rank is not None), None)):
            self._warned = True
            logger.warning(
                f"{piece.name} is trained as a replica, but differs between ranks. Each rank's copy of such weights "
                "is saved, which takes more disk, and another layout gets the first rank's. With experts, the usual "
                "cause is --max_grad_norm, since each rank clips by another norm. With tensor parallel, "
                "--tensor_parallel_config sync_param keeps them equal."
            )


def _values(blobs: dict[str, bytes], digests: Sequence[dict[str, int]]) -> Iterator[Payload]:
    for name, blob in blobs.items():
        first = next((rank, held[name]) for rank, held in enumerate(digests) if name in held)
        for owner in copies_to_write(ranks.rank(), digests[ranks.rank()][name], first, first):
            data = np.frombuffer(blob, np.uint8)
            yield Payload(Piece("state", name, "U8", data.shape, rank=owner), data.view)
