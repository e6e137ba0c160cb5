"""What the nodes' disks hold between them: which saves count, and in which order."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from paddle_resume.store import catalog, names
from paddle_resume.store.catalog import Entry


def sighted(paths: Iterable[Path]) -> list[Entry]:
    """Each folder, and what it replaced if that may yet be needed."""
    entries = []
    for path in paths:
        step = names.step_of(path.name.removeprefix(names.REPLACED)) or 0
        entries.append(catalog.examine(path, step) if catalog.is_ours(path) else catalog.examine_stock(path, step))
        if entries[-1].unconfirmed and catalog.is_ours(old := path.with_name(names.REPLACED + path.name)):
            entries.append(catalog.examine(old, step))
    return entries


def key_of(entry: Entry) -> str:
    """The same for the folders of one save. Without a manifest, there is only the name to go by."""
    return entry.identity or entry.path.name


class Sightings:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self._saves: dict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            self._saves[key_of(entry)].append(entry)

    @property
    def highest_sequence(self) -> int:
        return max((entry.sequence or 0 for entries in self._saves.values() for entry in entries), default=0)

    def is_committed(self, entry: Entry) -> bool:
        """Whether every node got as far as its commit. One that has confirmed the save knew that."""
        entries = self._saves[key_of(entry)]
        return not all(each.unconfirmed for each in entries) or _has_every_node(entries)

    def is_doubtful(self, entry: Entry) -> bool:
        """Whether some node's folder of this save is damaged or gone."""
        return bool(entry.node) and not _has_every_node([each for each in self._saves[key_of(entry)] if each.is_sound])

    def newest_first(self) -> list[Entry]:
        """One entry for each save, committed or not. As on one disk, those with no manifest to read come first."""
        firsts = [min(entries, key=lambda entry: entry.renamed) for entries in self._saves.values()]
        known = {entry.path.name for entries in self._saves.values() for entry in entries if entry.identity}
        ours = [entry for entry in firsts if entry.identity]
        unreadable = [entry for entry in firsts if not (entry.identity or entry.stock or entry.path.name in known)]
        return unreadable + catalog.newest_first(ours, [entry for entry in firsts if entry.stock])


def _has_every_node(entries: Sequence[Entry]) -> bool:
    count = next((entry.node.count for entry in entries if entry.node), 1)
    return {index for entry in entries for index in entry.nodes}.issuperset(range(count))
