"""This module lets the ranks agree on which of them writes which piece of a save."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash
from msgspec.structs import replace

from paddle_resume.core.layout import Layout
from paddle_resume.core.listings import Bundle, Listing, bundle_pieces, decode_listings, encode_bundle
from paddle_resume.core.pieces import Piece
from paddle_resume.core.writes import Share, Site, copies_to_write, plan_writes
from paddle_resume.distributed.fleet import ranks
from paddle_resume.formats.tensor_file import Payload
from paddle_resume.log import logger
from paddle_resume.state.checksums import checksums
from paddle_resume.state.tensors import LiveTensor
from paddle_resume.storage.disks import Disk

SPARE_BYTES = 64 << 20  # the limit for copying all ranks' own values to every disk


class Plan(NamedTuple):
    """What one rank writes."""

    tensors: list[LiveTensor]
    values: list[Payload]
    piece_count: int = 0  # on several disks, the number of distinct pieces in the whole save
    has_all_weights: bool = True  # the rank's disk gets a copy of every weight


def gather_listings(listing: Listing) -> list[list[Bundle]]:
    """Return every rank's listing. Call on all ranks."""
    return decode_listings(ranks.gather_distinct(map(encode_bundle, listing)))


class Planner:
    """The planner keeps its plan for as long as no rank's pieces change."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._pieces: list[Piece] | None = None
        self._disk: Disk | None = None
        self._order: list[int] = []  # of the rank's tensors in its listing
        self._share = Share()
        self._warned = False

    def _may_drift(self, live: LiveTensor) -> bool:
        # Paddle clips gradients by a norm that includes each rank's own experts, so no replica is safe then.
        if live.may_drift or self._layout.expert_parallel > 1:
            return True
        # Nor does anything average the gradients of a weight that tensor parallel leaves whole.
        return self._layout.tensor_parallel > 1 and not live.piece.boxes

    def plan(self, lives: list[LiveTensor], blobs: dict[str, bytes], disk: Disk) -> Plan:
        """Plan so that each disk gets one copy of all that its ranks hold. Call on all ranks."""
        pieces = [live.piece for live in lives]
        if any(ranks.gather((pieces, disk) != (self._pieces, self._disk))):
            listing, order = bundle_pieces(pieces, list(map(self._may_drift, lives)))
            listings = gather_listings(listing)
            with ranks.together():
                share = plan_writes(listings, ranks.rank(), disk.members if disk.count > 1 else None)
            self._pieces, self._disk, self._order, self._share = pieces, disk, order, share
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
        payloads, value_count = _values(blobs, all_named, disk)
        if disk.count == 1:
            return Plan(tensors, payloads)
        own = sum(live.piece.rank is not None for live in tensors)
        weights = sum(live.piece.rank is None and live.piece.section == "model" for live in tensors)
        counts, totals = ranks.gather((own, weights)), self._share.totals
        total = totals.total() + sum(own for own, _ in counts) + value_count
        return Plan(tensors, payloads, total, sum(counts[rank][1] for rank in disk.members) == totals["model"])

    def _digests(self, lives: list[LiveTensor], blobs: dict[str, bytes]) -> tuple[Sequence[int], dict[str, int]]:
        digests = array("Q", [0]) * (max(self._share.compares, default=-1) + 1)
        compared = [lives[position].tensor for position in self._share.compares]
        for position, checksum in zip(self._share.compares, checksums(compared), strict=True):
            digests[position] = checksum
        return digests, {name: xxhash.xxh3_64_intdigest(blob) for name, blob in blobs.items()}

    def _warn_of_drift(self, tensors: list[LiveTensor]) -> None:
        trained = (live.piece for live in tensors if live.piece.section == "model" and not live.tensor.stop_gradient)
        if not self._warned and (piece := next((piece for piece in trained if piece.rank is not None), None)):
            self._warned = True
            logger.warning(
                f"{piece.name} is trained as a replica, but differs between ranks. Each rank's copy of such weights "
                "is saved, which takes more disk, and another layout gets the first rank's. With experts, the usual "
                "cause is --max_grad_norm, since each rank clips by another norm. With tensor parallel, "
                "--tensor_parallel_config sync_param keeps them equal."
            )


def _values(blobs: dict[str, bytes], digests: Sequence[dict[str, int]], disk: Disk) -> tuple[list[Payload], int]:
    """Return the values that this rank writes, and how many distinct ones the save has. Call on all ranks."""
    holders: dict[tuple[str, int | None], list[int]] = defaultdict(list)  # by name, and whose own copy it is
    common: dict[str, int] = {}
    for rank, held in enumerate(digests):
        for name, digest in held.items():
            holders[name, None if common.setdefault(name, digest) == digest else rank].append(rank)
    spares = _spares(blobs, digests) if disk.count > 1 else {}
    members, payloads = set(disk.members), []
    for (name, owner), ranks_with_it in holders.items():
        if (writer := next((rank for rank in ranks_with_it if rank in members), None)) is None:
            blob = spares.get(digests[ranks_with_it[0]][name]) if ranks.rank() == disk.members[0] else None
        else:
            blob = blobs[name] if writer == ranks.rank() else None
        if blob is not None:
            data = np.frombuffer(blob, np.uint8)
            payloads.append(Payload(Piece("state", name, "U8", data.shape, rank=owner), data.view))
    return payloads, len(holders)


def _spares(blobs: dict[str, bytes], digests: Sequence[dict[str, int]]) -> dict[int, bytes]:
    """Return by digest the values that differ between ranks, with which a node can stand in for a lost one."""
    own = digests[ranks.rank()]
    differing = {blob for name, blob in blobs.items() if any(held.get(name) != own[name] for held in digests)}
    if sum(ranks.gather(sum(map(len, differing)))) > SPARE_BYTES:
        return {}
    return {xxhash.xxh3_64_intdigest(blob): blob for blob in set().union(*ranks.gather(differing))}
