"""This module plans the reads of a team: ranks that need different columns of the same saved rows.

Bytes are checked in whole blocks, so each of them would read all of those rows. Instead, one member reads them, and
cuts out what each member needs.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import gcd, prod
from typing import NamedTuple

from msgspec.structs import replace

from paddle_resume.core.pieces import Key, Piece
from paddle_resume.core.reads import assign_readers

_BATCHES = 40
_BATCH_BYTES = (16 << 20, 64 << 20)  # what a member reads for others passes through the device


class Need(NamedTuple):
    """A piece that a member needs, with the file and the offset at which its saved elements start."""

    position: tuple[str, int]
    piece: Piece


class Part(NamedTuple):
    """A range of the elements of a needed piece."""

    member: int
    need: int  # the index in that member's needs
    start: int  # the first element's index in the needed piece
    piece: Piece


def team_of(rank: int, degree: int, saved_degree: int) -> range:
    """Return the tensor-parallel ranks whose shards come from the same saved shards as those of `rank`."""
    size = degree // gcd(degree, saved_degree)
    return range(rank - rank % size, rank - rank % size + size)


def plan_team_reads(needs: Mapping[int, Sequence[Need]]) -> dict[int, list[list[Part]]]:
    """Return the batches that each member reads. Its tensors are neighbours on disk, and it reads all of each."""
    tensors: dict[Key, list[Part]] = defaultdict(list)
    for (_, piece), member, index in sorted(
        ((need, member, index) for member, own in needs.items() for index, need in enumerate(own)),
        key=lambda entry: entry[0].position,
    ):
        tensors[piece.key].append(Part(member, index, 0, piece))
    sizes = list(map(_size_of, tensors.values()))
    least, most = _BATCH_BYTES
    limit = min(max(sum(sizes) // len(needs) // _BATCHES, least), most)

    members = list(needs)
    batches: dict[int, list[list[Part]]] = {member: [] for member in members}
    room = dict.fromkeys(members, 0)
    for parts, size, reader in zip(tensors.values(), sizes, assign_readers(sizes, len(members)), strict=True):
        for rows in _split(parts, -(-size // limit)):
            if _size_of(rows) > room[members[reader]]:
                batches[members[reader]].append([])
                room[members[reader]] = limit
            batches[members[reader]][-1] += rows
            room[members[reader]] -= _size_of(rows)
    return batches


def _size_of(parts: Iterable[Part]) -> int:
    return sum(part.piece.nbytes for part in parts)


def _split(wholes: Sequence[Part], count: int) -> Iterator[list[Part]]:
    """Cut each member's piece into `count` ranges. The n-th ranges of all members lie in the same saved rows."""
    for step in range(count):
        rows = []
        for whole in wholes:
            size, first = prod(whole.piece.stored_shape), whole.piece.span[0] if whole.piece.span else 0
            if (start := size * step // count) < (stop := size * (step + 1) // count):
                piece = whole.piece if count == 1 else replace(whole.piece, span=(first + start, first + stop))
                rows.append(whole._replace(start=start, piece=piece))
        if rows:
            yield rows
