"""Who writes which piece."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from msgspec.structs import replace

from paddle_resume.errors import SaveError
from paddle_resume.plan.geometry import coverage_fault
from paddle_resume.plan.pieces import Key, Piece

K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True)
class Listing:
    """The pieces that one rank holds."""

    pieces: tuple[Piece, ...]
    may_drift: frozenset[Key] = frozenset()  # these look replicated, but nothing keeps them equal


@dataclass(frozen=True)
class Share:
    """One rank's part of a plan. Positions are those in its listing, and pieces are as they are stored."""

    writes: dict[int, Piece] = field(default_factory=dict)
    compares: dict[int, Piece] = field(default_factory=dict)  # settled anew at each save, by `choose_copies`
    preferred: dict[Piece, int] = field(default_factory=dict)  # who writes each of those, if its copy is the common one


def ambiguous_experts(pieces: Iterable[Piece]) -> set[str]:
    """The names that stand for different experts on different ranks."""
    holders = defaultdict(set)
    for piece in pieces:
        if piece.expert is not None:
            holders[piece.name].add(piece.expert)
    return {name for name, experts in holders.items() if len(experts) > 1}


def identified(piece: Piece, ambiguous: set[str]) -> Piece:
    """Drop the expert rank where the name suffices, so that the piece loads at any degree."""
    return piece if piece.expert is None or piece.name in ambiguous else replace(piece, expert=None)


def plan_writes(listings: Sequence[Listing]) -> list[Share]:
    """Give each piece to one of its holders, with the bytes balanced over the ranks."""
    ambiguous = ambiguous_experts(piece for listing in listings for piece in listing.pieces)
    holders: dict[Piece, dict[int, int]] = defaultdict(dict)
    drifting = set()
    for rank, listing in enumerate(listings):
        for position, held in enumerate(listing.pieces):
            piece = identified(held, ambiguous)
            holders[piece][rank] = position
            if held.key in listing.may_drift:
                drifting.add(piece)

    if fault := first_coverage_fault(holders):
        raise SaveError(f"Cannot save: {fault}. Every rank must build the same model and optimizer.")

    shares = [Share() for _ in listings]
    loads = [0] * len(listings)
    # Pieces that leave no choice go first, then the large ones, so that the small ones even things out.
    for piece in sorted(holders, key=lambda piece: (len(holders[piece]) > 1, -piece.nbytes)):
        places = holders[piece]
        writer = min(places, key=loads.__getitem__)
        loads[writer] += piece.nbytes
        if piece in drifting and len(places) > 1:
            for rank, position in places.items():
                shares[rank].compares[position] = piece
                shares[rank].preferred[piece] = writer
        else:
            shares[writer].writes[places[writer]] = piece
    return shares


def first_coverage_fault(pieces: Iterable[Piece]) -> str | None:
    tensors = defaultdict(list)
    for piece in pieces:
        tensors[piece.key].append(piece)
    return next(filter(None, map(coverage_fault, tensors.values())), None)


def choose_copies(digests: Sequence[Mapping[K, int]], rank: int, preferred: Mapping[K, int]) -> dict[K, int | None]:
    """What `rank` writes of the things that were compared, each with its value for `Piece.rank`.

    The first holder's copy is the common one, and is written once. A rank whose copy differs writes its own.
    """
    chosen: dict[K, int | None] = {}
    for key, digest in digests[rank].items():
        first = next(holder for holder, held in enumerate(digests) if key in held)
        common, writer = digests[first][key], preferred.get(key, first)
        if digest != common:
            chosen[key] = rank
        elif rank == (writer if digests[writer][key] == common else first):
            chosen[key] = None
    return chosen
