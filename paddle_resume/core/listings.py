"""What each rank holds, in a form in which ranks that hold the same say it only once."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from paddle_resume.core.pieces import Piece


class Bundle(Struct, frozen=True, eq=False):
    """Pieces of one kind, which tend to have the same holders."""

    pieces: tuple[Piece, ...]
    nbytes: int
    may_drift: bool  # they look replicated, but nothing keeps them equal

    @property
    def of_experts(self) -> bool:
        return self.pieces[0].expert is not None


Listing = Sequence[Bundle]


def kind_of(piece: Piece) -> tuple[object, ...]:
    """Each layout spreads the pieces of one kind in one way."""
    return piece.section, piece.expert is None, piece.span is None, not piece.boxes


def bundled(pieces: Sequence[Piece], may_drift: Sequence[bool]) -> tuple[list[Bundle], list[int]]:
    """A rank's listing, with what may drift first, and for each of its pieces the position in `pieces`."""
    groups = defaultdict(list)
    for position, (piece, drifts) in enumerate(zip(pieces, may_drift, strict=True)):
        groups[not drifts, kind_of(piece)].append(position)
    ordered = sorted(groups.items())
    listing = []
    for (steady, _), positions in ordered:
        members = tuple(pieces[at] for at in positions)
        listing.append(Bundle(members, sum(piece.nbytes for piece in members), not steady))
    return listing, [at for _, positions in ordered for at in positions]


def encode(bundle: Bundle) -> bytes:
    # A gather pads every rank's message to the longest.
    return zlib.compress(msgspec.msgpack.encode(bundle), 1)


def decode(encoded: Sequence[Sequence[bytes]]) -> list[list[Bundle]]:
    """Every rank's listing. Equal bundles become one object."""
    decoded = cache(lambda blob: msgspec.msgpack.decode(zlib.decompress(blob), type=Bundle))
    return [list(map(decoded, blobs)) for blobs in encoded]


def distinct_pieces(listings: Iterable[Listing]) -> list[Piece]:
    bundles = dict.fromkeys(bundle for listing in listings for bundle in listing)
    return list(dict.fromkeys(piece for bundle in bundles for piece in bundle.pieces))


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
