"""This module groups the folders that several disks hold by save, and tells which saves are committed."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from paddle_resume import formats
from paddle_resume.core import names
from paddle_resume.core.info import CheckpointInfo
from paddle_resume.core.order import newest_first
from paddle_resume.formats import nodes


def key_of(info: CheckpointInfo) -> str:
    """Return a key that all folders of one save share. Without a readable manifest, that can only be the name."""
    return info.identity or info.name


class Part(NamedTuple):
    """One disk's folder of a save."""

    info: CheckpointInfo
    nodes: frozenset[int | None] = frozenset()  # the nodes whose files it holds; people copy their folders into one
    is_unconfirmed: bool = False  # its node does not know yet whether the other nodes have committed
    needs_others: bool = False  # it is unconfirmed, and not whole by itself

    @classmethod
    def of(cls, info: CheckpointInfo) -> "Part":
        if info.node is None:
            return cls(info)
        path = Path(str(info.path))
        is_unconfirmed = os.path.lexists(path / names.UNCONFIRMED)
        held = frozenset([info.node.index, *map(names.node_of, formats.list_folder(path))])
        return cls(info, held, is_unconfirmed, is_unconfirmed and not nodes.stands_alone(path))


class Inventory:
    """The folders of all disks, grouped by save."""

    def __init__(self, parts: Iterable[Part]) -> None:
        self._saves: dict[str, list[Part]] = defaultdict(list)
        for part in parts:
            self._saves[key_of(part.info)].append(part)

    def is_committed(self, info: CheckpointInfo) -> bool:
        """Return True if all nodes committed this save, one node recorded that they did, or one folder holds it all."""
        parts = self._saves[key_of(info)]
        present = {index for part in parts for index in part.nodes}
        count = info.node.count if info.node else 1
        return not all(part.needs_others for part in parts) or present.issuperset(range(count))

    def non_finite(self, key: str) -> tuple[str, ...]:
        """Return tensors that are not finite in any part of a save."""
        return next(filter(None, (part.info.non_finite for part in self._saves[key])), ())

    def list_saves(self) -> list[CheckpointInfo]:
        """Return one folder of each save, committed or not, newest first."""
        saves = [
            replace(
                min((part.info for part in parts), key=lambda info: info.is_renamed), non_finite=self.non_finite(key)
            )
            for key, parts in self._saves.items()
        ]
        # A folder without a readable manifest is taken for a part of the save that has its name on another disk.
        known = {part.info.name for parts in self._saves.values() for part in parts if part.info.identity}
        return newest_first(info for info in saves if info.identity or not info.has_manifest or info.name not in known)


def find_unrelated_runs(ordered: Sequence[CheckpointInfo]) -> tuple[CheckpointInfo, CheckpointInfo] | None:
    """Return the newest save and one of a run that it never knew, whose sequence numbers cannot be compared."""
    native = [info for info in ordered if info.identity]
    return next(((native[0], info) for info in native if not set(info.origins) <= set(native[0].origins)), None)
