"""This module plans a save: which rank writes which piece.

From the listings of all ranks, each rank works out its own share of the same plan.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np

from paddle_resume.core.geometry import first_coverage_fault
from paddle_resume.core.listings import Bundle, Census, Codes, Listing, checker_of
from paddle_resume.core.pieces import Piece, Section
from paddle_resume.errors import SaveError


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
    census = Census(listings)
    _check_coverage(census, rank, len(listings))
    starts: dict[Bundle, dict[int, int]] = defaultdict(dict)  # for each holder, where in its listing the bundle starts
    for holder, listing in enumerate(listings):
        start = 0
        for bundle in listing:
            starts[bundle][holder] = start
            start += census.count(bundle)
    share, loads = Share(), [0] * len(listings)
    sizes = np.array([form.nbytes for form in census.forms], np.int64)
    repeated = _find_repeated(census, None if node is None else share.totals)

    # With sharding, nearly all pieces have one holder, and other ranks need only their size.
    occurrences: dict[int, dict[Bundle, int]] = defaultdict(dict)  # by a piece's code, its index in each of its bundles
    for bundle, holders in starts.items():
        codes = census.codes(bundle)
        is_shared = (repeated[repeated.searchsorted(codes)] == codes) | (len(holders) > 1)
        for index, code in zip(np.flatnonzero(is_shared).tolist(), codes[is_shared].tolist(), strict=True):
            occurrences[code][bundle] = index
        loads[next(iter(holders))] += int(sizes[codes[~is_shared] % len(sizes)].sum())
        for index in np.flatnonzero(~is_shared).tolist() if rank in holders else ():
            share.writes[holders[rank] + index] = census.piece(int(codes[index]))

    def site(code: int, holder: int) -> Site:
        bundle = next(bundle for bundle in occurrences[code] if holder in starts[bundle])
        return Site(holder, starts[bundle][holder] + occurrences[code][bundle])

    @cache
    def holders_of(*bundles: Bundle) -> tuple[Collection[int], list[int]]:
        """Return the ranks that hold any of these bundles, and those of them that may write for this rank's disk."""
        holders = dict.fromkeys(holder for bundle in bundles for holder in starts[bundle])
        return holders, list(holders) if node is None else [holder for holder in sorted(node) if holder in holders]

    # The large ones go first, so that the small ones even things out.
    size_of = sizes.tolist()
    for code in sorted(occurrences, key=lambda code: -size_of[code % len(size_of)]):
        ranks, candidates = holders_of(*occurrences[code])
        if not candidates:
            continue
        writer = min(candidates, key=loads.__getitem__)
        loads[writer] += size_of[code % len(size_of)]
        if rank in ranks and len(ranks) > 1 and all(bundle.may_drift for bundle in occurrences[code]):
            comparison = Comparison(census.piece(code), site(code, min(ranks)), site(code, writer))
            share.compares[site(code, rank).position] = comparison
        elif rank == writer:
            share.writes[site(code, rank).position] = census.piece(code)
    return share


def _find_repeated(census: Census, totals: Counter[Section] | None) -> Codes:
    """Return the codes that are listed more than once, in order, and add the distinct pieces to `totals`."""
    codes = census.sorted_codes()
    repeats = codes[1:][codes[1:] == codes[:-1]]
    if totals is not None:
        forms = len(census.forms)
        listed, again = (np.bincount(each % max(forms, 1), minlength=forms) for each in (codes, repeats))
        for form, count in zip(census.forms, (listed - again).tolist(), strict=True):
            totals[form.section] += count
    # The last one is no piece's code. It keeps a search within the array.
    return np.append(repeats, np.iinfo(np.int64).max)


def _check_coverage(census: Census, rank: int, world_size: int) -> None:
    """Raise SaveError if a tensor that this rank checks is not covered exactly once."""
    if fault := first_coverage_fault(census.pieces(lambda name: checker_of(name, world_size) == rank)):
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
