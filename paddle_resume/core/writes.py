"""This module plans a save: which rank writes which piece.

Each rank lists what it holds as bundles, so that ranks which hold the same pieces send them only once. From all the
listings, each rank then works out its own share of the same plan.
"""

import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import msgspec
from msgspec import Struct

from paddle_resume.core.geometry import first_coverage_fault
from paddle_resume.core.pieces import Piece, Section, drop_expert_rank, find_ambiguous_experts, kind_of
from paddle_resume.errors import SaveError


class Bundle(Struct, frozen=True, eq=False):
    """A bundle is a rank's pieces of one kind, which tend to be held by the same ranks."""

    pieces: tuple[Piece, ...]
    nbytes: int
    may_drift: bool  # the pieces look replicated, but nothing keeps the replicas equal

    @property
    def of_experts(self) -> bool:
        return self.pieces[0].expert is not None


Listing = Sequence[Bundle]


def bundle_pieces(pieces: Sequence[Piece], may_drift: Sequence[bool]) -> tuple[list[Bundle], list[int]]:
    """Return a rank's listing, and the index in `pieces` of each piece in it. Pieces that may drift come first."""
    groups = defaultdict(list)
    for position, (piece, drifts) in enumerate(zip(pieces, may_drift, strict=True)):
        groups[not drifts, kind_of(piece)].append(position)
    ordered = sorted(groups.items())
    listing = []
    for (is_stable, _), positions in ordered:
        members = tuple(pieces[at] for at in positions)
        listing.append(Bundle(members, sum(piece.nbytes for piece in members), not is_stable))
    return listing, [at for _, positions in ordered for at in positions]


def encode_bundle(bundle: Bundle) -> bytes:
    # Compress it, since a gather pads every rank's message to the longest.
    return zlib.compress(msgspec.msgpack.encode(bundle), 1)


def decode_listings(encoded: Sequence[Sequence[bytes]]) -> list[list[Bundle]]:
    """Return every rank's listing, given its encoded bundles. Equal bundles become one object."""
    decoded = cache(lambda blob: msgspec.msgpack.decode(zlib.decompress(blob), type=Bundle))
    return [list(map(decoded, blobs)) for blobs in encoded]


def distinct_pieces(listings: Iterable[Listing]) -> list[Piece]:
    """Return each piece in the listings once."""
    bundles = dict.fromkeys(bundle for listing in listings for bundle in listing)
    return list(dict.fromkeys(piece for bundle in bundles for piece in bundle.pieces))


class Site(NamedTuple):
    """A site is a position in one rank's listing."""

    rank: int
    position: int


class Comparison(NamedTuple):
    """A comparison is for a replica that may have drifted. Each save decides anew who writes it."""

    piece: Piece
    first: Site  # the lowest rank's copy, which is the common one
    writer: Site  # writes the common copy, if its own copy equals that


@dataclass(frozen=True)
class Share:
    """A share is one rank's part of a plan: the pieces as they are stored, by their position in its listing."""

    writes: dict[int, Piece] = field(default_factory=dict)
    compares: dict[int, Comparison] = field(default_factory=dict)
    totals: Counter[Section] = field(default_factory=Counter)  # counts all distinct pieces, if there are several nodes


def plan_writes(listings: Sequence[Listing], rank: int, node: Collection[int] | None = None) -> Share:
    """Give each piece to one rank that holds it, with the bytes balanced, and return the share of `rank`.

    `node` lists the ranks that share this rank's disk. If it is given, those ranks write all that they hold, even what
    other nodes have too. Each rank checks the coverage of only some tensors, so all must stop if one raises.
    """
    starts: dict[Bundle, dict[int, int]] = defaultdict(dict)  # for each holder, where in its listing the bundle starts
    for holder, listing in enumerate(listings):
        start = 0
        for bundle in listing:
            starts[bundle][holder] = start
            start += len(bundle.pieces)
    stored = _as_stored(starts)
    _check_coverage(stored.values(), rank, len(listings))

    # With sharding, nearly all bundles have one holder, and other ranks need only their size.
    share, loads = Share(), [0] * len(listings)
    if node is not None:
        share.totals.update(piece.section for piece in {piece for pieces in stored.values() for piece in pieces})
    repeated = _repeated(stored.values())
    occurrences: dict[Piece, dict[Bundle, int]] = defaultdict(dict)  # a piece's index in each of its bundles
    for bundle, pieces in stored.items():
        if len(starts[bundle]) == 1 and repeated.isdisjoint(pieces):
            loads[next(iter(starts[bundle]))] += bundle.nbytes
            if rank in starts[bundle]:
                share.writes.update(enumerate(pieces, starts[bundle][rank]))
        else:
            for index, piece in enumerate(pieces):
                occurrences[piece][bundle] = index

    def site(piece: Piece, holder: int) -> Site:
        bundle = next(bundle for bundle in occurrences[piece] if holder in starts[bundle])
        return Site(holder, starts[bundle][holder] + occurrences[piece][bundle])

    replicas = []
    for piece, bundles in occurrences.items():
        holders = (
            starts[next(iter(bundles))] if len(bundles) == 1 else {at: 0 for each in bundles for at in starts[each]}
        )
        if len(holders) > 1:
            replicas.append((piece.nbytes, piece, holders))
            continue
        loads[next(iter(holders))] += piece.nbytes
        if rank in holders:
            share.writes[site(piece, rank).position] = piece
    # The large ones go first, so that the small ones even things out.
    for size, piece, holders in sorted(replicas, key=lambda replica: -replica[0]):
        if not (candidates := holders if node is None else [holder for holder in sorted(node) if holder in holders]):
            continue
        writer = min(candidates, key=loads.__getitem__)
        loads[writer] += size
        if rank in holders and all(bundle.may_drift for bundle in occurrences[piece]):
            share.compares[site(piece, rank).position] = Comparison(
                piece, site(piece, min(holders)), site(piece, writer)
            )
        elif rank == writer:
            share.writes[site(piece, rank).position] = piece
    return share


def _as_stored(bundles: Collection[Bundle]) -> dict[Bundle, Sequence[Piece]]:
    """Return each bundle's pieces as a checkpoint names them, without needless expert ranks."""
    ambiguous = find_ambiguous_experts(piece for bundle in bundles if bundle.of_experts for piece in bundle.pieces)
    return {
        bundle: [drop_expert_rank(piece, ambiguous) for piece in bundle.pieces] if bundle.of_experts else bundle.pieces
        for bundle in bundles
    }


def _repeated(groups: Iterable[Sequence[Piece]]) -> set[Piece]:
    """Return the pieces that occur in more than one group."""
    seen: set[Piece] = set()
    repeated: set[Piece] = set()
    for pieces in groups:
        repeated |= seen.intersection(pieces)
        seen.update(pieces)
    return repeated


def _check_coverage(groups: Collection[Sequence[Piece]], rank: int, world_size: int) -> None:
    """Raise SaveError if a tensor in this rank's portion of the names is not covered exactly once."""
    names = set(sorted({piece.name for pieces in groups for piece in pieces})[rank::world_size])
    if fault := first_coverage_fault({piece: None for pieces in groups for piece in pieces if piece.name in names}):
        raise SaveError(
            f"Cannot save: {fault}. Every rank must build the same model and optimizer, and pass them as Fleet "
            "wrapped them."
        )


def copies_to_write(rank: int, digest: int, first: tuple[int, int], writer: tuple[int, int]) -> list[int | None]:
    """Return which copies of a compared replica `rank` writes, as values for `Piece.rank`.

    `first` and `writer` are each a rank and the digest of its copy. The common copy (None) is written once, and a rank
    whose copy differs writes its own.
    """
    common = first[1]
    if digest != common:
        return [rank]
    return [None] if rank == (writer if writer[1] == common else first)[0] else []
