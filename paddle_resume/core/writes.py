"""Who writes which piece."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from paddle_resume.core.geometry import coverage_fault
from paddle_resume.core.listings import Bundle, Listing, ambiguous_experts, identified
from paddle_resume.core.pieces import Piece, Section
from paddle_resume.errors import SaveError


class Site(NamedTuple):
    """A position in a rank's listing."""

    rank: int
    position: int


class Comparison(NamedTuple):
    """A replica that may have drifted. Who writes it is settled anew at each save."""

    piece: Piece
    first: Site  # the lowest rank's copy, which is the common one
    writer: Site  # writes that, if its own equals it


@dataclass(frozen=True)
class Share:
    """One rank's part of a plan, by position in its listing. Pieces are as they are stored."""

    writes: dict[int, Piece] = field(default_factory=dict)
    compares: dict[int, Comparison] = field(default_factory=dict)
    totals: Counter[Section] = field(default_factory=Counter)  # of distinct pieces on all nodes, if there are several


def plan_writes(listings: Sequence[Listing], rank: int, node: Collection[int] | None = None) -> Share:
    """Give each piece to one of its holders, with the bytes balanced over the ranks. Returns the share of `rank`.

    Each rank checks the coverage of some of the tensors, so all must stop if one raises. With `node`, the ranks that
    share this one's disk, those write all that they hold, whatever other nodes have too.
    """
    starts: dict[Bundle, dict[int, int]] = defaultdict(dict)  # for each holder, where in its listing the bundle starts
    for holder, listing in enumerate(listings):
        start = 0
        for bundle in listing:
            starts[bundle][holder] = start
            start += len(bundle.pieces)
    stored = _as_stored(starts)
    _check_coverage(stored.values(), rank, len(listings))

    # With sharding, nearly all bundles are private, and other ranks need only their size.
    share, loads = Share(), [0] * len(listings)
    if node is not None:
        share.totals.update(piece.section for piece in {piece for pieces in stored.values() for piece in pieces})
    repeated = _repeated(stored.values())
    homes: dict[Piece, dict[Bundle, int]] = defaultdict(dict)
    for bundle, pieces in stored.items():
        if len(starts[bundle]) == 1 and repeated.isdisjoint(pieces):
            loads[next(iter(starts[bundle]))] += bundle.nbytes
            if rank in starts[bundle]:
                share.writes.update(enumerate(pieces, starts[bundle][rank]))
        else:
            for index, piece in enumerate(pieces):
                homes[piece][bundle] = index

    def site(piece: Piece, holder: int) -> Site:
        bundle = next(bundle for bundle in homes[piece] if holder in starts[bundle])
        return Site(holder, starts[bundle][holder] + homes[piece][bundle])

    replicas = []
    for piece, bundles in homes.items():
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
        if not (near := holders if node is None else [holder for holder in sorted(node) if holder in holders]):
            continue
        writer = min(near, key=loads.__getitem__)
        loads[writer] += size
        if rank in holders and all(bundle.may_drift for bundle in homes[piece]):
            share.compares[site(piece, rank).position] = Comparison(
                piece, site(piece, min(holders)), site(piece, writer)
            )
        elif rank == writer:
            share.writes[site(piece, rank).position] = piece
    return share


def _as_stored(bundles: Collection[Bundle]) -> dict[Bundle, Sequence[Piece]]:
    ambiguous = ambiguous_experts(piece for bundle in bundles if bundle.of_experts for piece in bundle.pieces)
    return {
        bundle: [identified(piece, ambiguous) for piece in bundle.pieces] if bundle.of_experts else bundle.pieces
        for bundle in bundles
    }


def _repeated(groups: Iterable[Sequence[Piece]]) -> set[Piece]:
    seen: set[Piece] = set()
    repeated: set[Piece] = set()
    for pieces in groups:
        repeated |= seen.intersection(pieces)
        seen.update(pieces)
    return repeated


def _check_coverage(groups: Collection[Sequence[Piece]], rank: int, world_size: int) -> None:
    names = set(sorted({piece.name for pieces in groups for piece in pieces})[rank::world_size])
    if fault := first_coverage_fault({piece: None for pieces in groups for piece in pieces if piece.name in names}):
        raise SaveError(
            f"Cannot save: {fault}. Every rank must build the same model and optimizer, and pass them as Fleet "
            "wrapped them."
        )


def first_coverage_fault(pieces: Iterable[Piece]) -> str | None:
    tensors = defaultdict(list)
    for piece in pieces:
        tensors[piece.section, piece.name, piece.slot, piece.expert, piece.rank, piece.part].append(piece)
    return next(filter(None, map(coverage_fault, tensors.values())), None)


def copies_to_write(rank: int, digest: int, first: tuple[int, int], writer: tuple[int, int]) -> list[int | None]:
    """What `rank` writes of a thing that was compared, as values for `Piece.rank`.

    `first` and `writer` are each a rank and its digest. The common copy is written once, and a rank whose
    copy differs writes its own.
    """
    common = first[1]
    if digest != common:
        return [rank]
    return [None] if rank == (writer if writer[1] == common else first)[0] else []
