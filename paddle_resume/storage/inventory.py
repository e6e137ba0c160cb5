"""What the nodes' disks hold between them: which saves count, and in which order."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from paddle_resume.core import names
from paddle_resume.manager import catalog
from paddle_resume.manager.catalog import Entry


def sighted(paths: Iterable[Path]) -> list[Entry]:
    """Each folder, and what it replaced if that may yet be needed."""
    entries = []
    for path in paths:
        step = names.step_of(names.original(path).name) or 0
        entries.append(catalog.examine(path, step) if catalog.is_ours(path) else catalog.examine_stock(path, step))
        if entries[-1].unconfirmed and catalog.is_ours(old := names.replaced(path)):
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
    def entries(self) -> list[Entry]:
        return [entry for entries in self._saves.values() for entry in entries]

    def is_committed(self, entry: Entry) -> bool:
        """Whether every node got as far as its commit, or need not have. One that has confirmed the save knew that."""
        entries = self._saves[key_of(entry)]
        count = entry.node.count if entry.node else 1
        present = {index for each in entries for index in each.nodes}
        return not all(each.needs_others for each in entries) or present.issuperset(range(count))

    def newest_first(self) -> list[Entry]:
        """One entry for each save, committed or not. As on one disk, those with no manifest to read come first."""
        firsts = [min(entries, key=lambda entry: entry.renamed) for entries in self._saves.values()]
        known = {entry.path.name for entry in self.entries if entry.identity}
        ours = [entry for entry in firsts if entry.identity]
        unreadable = [entry for entry in firsts if not (entry.identity or entry.stock or entry.path.name in known)]
        return unreadable + catalog.newest_first(ours, [entry for entry in firsts if entry.stock])


def strangers(newest_first: Sequence[Entry]) -> tuple[Entry, Entry] | None:
    """The newest save, and one of a run that it never knew. Their sequence numbers say nothing of each other."""
    ours = [entry for entry in newest_first if entry.identity]
    return next(((ours[0], entry) for entry in ours if not set(entry.origins) <= set(ours[0].origins)), None)
