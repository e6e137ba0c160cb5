"""This module puts checkpoints in the order in which a resume prefers them, and rotation keeps them."""

from collections.abc import Iterable, Sequence

from paddle_resume.core.history import ResumeNote, length
from paddle_resume.core.info import CheckpointInfo


def newest_first(found: Iterable[CheckpointInfo]) -> list[CheckpointInfo]:
    """Return the last save, then those that it was trained from, and then the abandoned and the unrelated ones."""
    found = list(found)
    stock = sorted((info for info in found if not info.has_manifest), key=_stock_order, reverse=True)
    ordered = []
    for info in _last_saved_first([info for info in found if info.has_manifest]):
        ordered += [other for other in stock if not info.has_seen(other)]
        stock = list(filter(info.has_seen, stock))
        ordered.append(info)
    left, ordered = ordered + stock, []
    while left:
        line, left = _split_line(left[0], left)
        ordered += line
    return ordered


def _stock_order(info: CheckpointInfo) -> tuple[int, bool]:
    return info.step or 0, not info.is_renamed


def _native_order(info: CheckpointInfo) -> tuple[int, bool, bool]:
    # A download is the same save as the nodes' folders that it stands in for, and needs none of them.
    return length(info.history.seen) if info.history else 0, not info.is_renamed, not info.node


def _last_saved_first(found: list[CheckpointInfo]) -> list[CheckpointInfo]:
    left = sorted((info for info in found if info.history), key=_native_order, reverse=True)
    ordered: list[CheckpointInfo] = []
    while left:
        last: list[CheckpointInfo] = []
        for info in left:
            if not any(other.has_seen(info) for other in last):
                last.append(info)
        # Where the order is not known, a save into this very folder goes before a copy from elsewhere.
        first = max(last, key=lambda info: (info.saved_here, info.saved_at or "", info.step or 0))
        ordered += [first, *(info for info in left if info is not first and first.has_seen(info))]
        left = [info for info in left if info is not first and not first.has_seen(info)]
    return ordered + [info for info in found if not info.history]


def _split_line(
    first: CheckpointInfo, found: Sequence[CheckpointInfo]
) -> tuple[list[CheckpointInfo], list[CheckpointInfo]]:
    """Return `first` with its ancestors, and the rest."""
    others = [info for info in found if info is not first]
    line = [info for info in others if first.descends_from(info)]
    return [first, *line], [info for info in others if not first.descends_from(info)]


def is_pending(note: ResumeNote, ordered: Sequence[CheckpointInfo]) -> bool:
    """Return True if nothing was saved after the note was written."""
    if any(info.history and info.history.has_seen(note.history) for info in ordered):
        return False
    return all(
        info.key == note.passed
        or (info.history and note.history.has_seen(info.history))
        or (info.saved_at or "") <= note.written_at
        for info in ordered[:1]
    )


def is_obsolete(note: ResumeNote, ordered: Sequence[CheckpointInfo]) -> bool:
    """Return True if a later save exists, and no abandoned checkpoint is left that a fallback could reach."""
    return not is_pending(note, ordered) and all(map(ordered[0].descends_from, ordered))


def follow_note(note: ResumeNote | None, ordered: list[CheckpointInfo]) -> list[CheckpointInfo]:
    """Put the checkpoint that a job went back to first, for as long as that job has saved nothing."""
    source = next((info for info in ordered if note and info.key == note.source), None)
    if note is None or source is None or not is_pending(note, ordered):
        return ordered
    line, rest = _split_line(source, ordered)
    return line + rest


def find_unordered(ordered: Sequence[CheckpointInfo]) -> list[CheckpointInfo]:
    """Return the checkpoints whose order with the last save is not known, headed by that save if there are any."""
    native = [info for info in ordered if info.history]
    unknown = [info for info in native if not native[0].has_seen(info)]
    return [native[0], *unknown] if unknown else []
