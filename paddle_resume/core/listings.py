"""This module lets the ranks tell each other which pieces they hold, without making an object for every piece.

A piece is a name and a form, which is all of the piece but its name. A large job has millions of pieces, and only
thousands of names and forms. So a rank sends its pieces as columns of numbers, and others look at only a few of them.
"""

import zlib
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from functools import cache

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from paddle_resume.core.pieces import Numbering, Piece, form_of, kind_of

Codes = NDArray[np.int64]


class Bundle(Struct, frozen=True, eq=False):
    """A bundle is a rank's pieces of one kind, which tend to be held by the same ranks."""

    names: bytes  # of each piece, packed by themselves, since the ranks of a sharding group have the same ones
    forms: tuple[Piece, ...]  # the distinct ones
    form_numbers: bytes  # for each piece, its index in `forms`, packed
    may_drift: bool  # the pieces look replicated, but nothing keeps the replicas equal


Listing = Sequence[Bundle]


def _pack(value: object) -> bytes:
    # Compress it, since a gather pads every rank's message to the longest.
    return zlib.compress(msgspec.msgpack.encode(value), 1)


def bundle_pieces(pieces: Sequence[Piece], may_drift: Sequence[bool]) -> tuple[list[Bundle], list[int]]:
    """Return a rank's listing, and the index in `pieces` of each piece in it. Pieces that may drift come first."""
    groups = defaultdict(list)
    for position, (piece, drifts) in enumerate(zip(pieces, may_drift, strict=True)):
        groups[not drifts, kind_of(piece)].append(position)
    ordered = sorted(groups.items())
    listing = []
    for (is_stable, _), positions in ordered:
        forms = Numbering[Piece]()
        numbers = _pack([forms[form_of(pieces[at])] for at in positions])
        listing.append(Bundle(_pack([pieces[at].name for at in positions]), tuple(forms), numbers, not is_stable))
    return listing, [at for _, positions in ordered for at in positions]


def encode_bundle(bundle: Bundle) -> bytes:
    return _pack(bundle)


def decode_listings(encoded: Sequence[Sequence[bytes]]) -> list[list[Bundle]]:
    """Return every rank's listing, given its encoded bundles. Equal bundles, forms and columns become one object."""
    known: dict[object, object] = {}

    @cache
    def decode(blob: bytes) -> Bundle:
        bundle = msgspec.msgpack.decode(zlib.decompress(blob), type=Bundle)
        forms = tuple(map(known.setdefault, bundle.forms, bundle.forms))
        return replace(bundle, names=known.setdefault(bundle.names, bundle.names), forms=forms)

    return [list(map(decode, blobs)) for blobs in encoded]


class Census:
    """A census gives each distinct piece of all ranks a number, its code. All ranks get the same codes.

    Pieces are named as a checkpoint names them, so an expert keeps its rank only where its name is not enough.
    `ambiguous` holds names of which that is known already.
    """

    def __init__(self, listings: Sequence[Listing], ambiguous: Container[str] = ()) -> None:
        names, forms = Numbering[str](), Numbering[Piece]()

        @cache
        def column(packed: bytes, of_names: bool) -> NDArray[np.int32]:
            values = msgspec.msgpack.decode(zlib.decompress(packed))
            return np.array([names[name] for name in values] if of_names else values, np.int32)

        # For each bundle, the numbers of its pieces' names and forms.
        self._columns: dict[Bundle, tuple[NDArray[np.int32], NDArray[np.int32]]] = {}
        for bundle in dict.fromkeys(bundle for listing in listings for bundle in listing):
            numbers = np.array([forms[form] for form in bundle.forms], np.int32)
            self._columns[bundle] = column(bundle.names, True), numbers[column(bundle.form_numbers, False)]
        self.names = list(names)
        self.ambiguous = self._drop_expert_ranks(forms, ambiguous)
        self.forms = list(forms)

    def _drop_expert_ranks(self, forms: Numbering[Piece], known: Container[str]) -> set[str]:
        """Drop the needless ones, and return the names that stand for different experts on different ranks."""
        of_experts = {bundle: each for bundle, each in self._columns.items() if bundle.forms[0].expert is not None}
        if not of_experts:
            return set()
        experts = np.array([form.expert or 0 for form in forms])
        dropped = np.array([forms[replace(form, expert=None)] for form in list(forms)], np.int32)
        some_expert, is_ambiguous = np.zeros(len(self.names), int), np.array([name in known for name in self.names])
        for names, numbers in of_experts.values():
            some_expert[names] = experts[numbers]
        for names, numbers in of_experts.values():
            is_ambiguous[names[some_expert[names] != experts[numbers]]] = True
        for names, numbers in of_experts.values():
            numbers[:] = np.where(is_ambiguous[names], numbers, dropped[numbers])
        return {self.names[number] for number in np.flatnonzero(is_ambiguous)}

    def count(self, bundle: Bundle) -> int:
        return len(self._columns[bundle][0])

    def codes(self, bundle: Bundle) -> Codes:
        """Return the code of each of a bundle's pieces. A code modulo the number of forms is its index in `forms`."""
        names, numbers = self._columns[bundle]
        return names.astype(np.int64) * len(self.forms) + numbers

    def sorted_codes(self) -> Codes:
        """Return the codes of all distinct bundles together."""
        codes, end = np.empty(sum(map(self.count, self._columns)), np.int64), 0
        for bundle in self._columns:
            start, end = end, end + self.count(bundle)
            codes[start:end] = self.codes(bundle)
        codes.sort()
        return codes

    def piece(self, code: int) -> Piece:
        name, form = divmod(code, len(self.forms))
        return replace(self.forms[form], name=self.names[name])

    def pieces(self, is_wanted: Callable[[str], bool]) -> Iterator[Piece]:
        """Yield each distinct piece of the wanted names once."""
        wanted = np.array([is_wanted(name) for name in self.names], bool)
        found = (self.codes(bundle)[wanted[names]].tolist() for bundle, (names, _) in self._columns.items())
        return map(self.piece, dict.fromkeys(code for codes in found for code in codes))


def checker_of(name: str, world_size: int) -> int:
    """Return the rank that checks the tensors of this name on behalf of all."""
    return zlib.crc32(name.encode()) % world_size
