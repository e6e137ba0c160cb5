"""Which node uploads which file of a save that lies on several disks."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec

from paddle_resume.core import manifest, names
from paddle_resume.formats import nodes
from paddle_resume.mirror.address import stays_inside

NOT_COPIED = (names.MANIFEST, names.PENDING_MANIFEST, names.DAMAGE_NOTE, names.UNCONFIRMED)


class Holding(NamedTuple):
    """What one disk has of a save."""

    identity: str
    precedence: tuple[int, bool]
    files: dict[str, str]  # each with a key, which is the same for files that can stand in for each other
    side_files: frozenset[str]


@dataclass(frozen=True)
class Share:
    """One node's work in an upload. The first leads: it names the folder, and writes the manifest."""

    token: str = ""  # by which the others find that folder
    index: int = 0
    count: int = 1
    files: frozenset[str] | None = None  # None: all that the node has
    identity: str | None = None  # of the save, since a node's folder may be replaced before its upload begins


def files_in(path: Path) -> set[str]:
    found = (each.relative_to(path).as_posix() for each in path.rglob("*") if each.is_file() and not each.is_symlink())
    return {name for name in found if stays_inside(name) and name not in NOT_COPIED and names.node_of(name) is None}


def holding(path: Path) -> Holding:
    content = nodes.held_in(path)
    pieces = defaultdict(list)
    for stored in content.pieces:
        pieces[stored.file].append(msgspec.json.encode(stored.piece))
    # By the pieces and not by the bytes: two shards of zeros have the same.
    keys = {name: "/" + manifest.checksum(b"".join(sorted(encoded))) for name, encoded in pieces.items()}
    files = {name: keys.get(name, name) for name in files_in(path)}
    return Holding(content.identity, (content.sequence, content.node is None), files, frozenset(content.side_files))


def deal(holdings: Mapping[int, Holding], token: str) -> dict[int, Share]:
    """By rank, for the newest save that is held. A file goes to its first holder, and side files are the lead's."""
    newest = max(holdings.values(), key=lambda each: each.precedence)
    dealt: dict[int, frozenset[str]] = {}
    taken: set[str] = set()
    for rank, held in sorted(holdings.items()):
        if held.identity == newest.identity:
            offered = held.files.keys() - (held.side_files if dealt else ())
            if files := frozenset(name for name in offered if held.files[name] not in taken):
                dealt[rank] = files
            taken.update(held.files[name] for name in files)
    return {rank: Share(token, index, len(dealt), dealt[rank], newest.identity) for index, rank in enumerate(dealt)}
