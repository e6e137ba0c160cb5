"""This module puts checkpoints in the order in which a resume prefers them, and rotation keeps them."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from paddle_resume.core.history import ResumeNote, length
from paddle_resume.core.info import IS_SNAPSHOT, CheckpointInfo
from paddle_resume.core.rollbacks import Rollback


def newest_first(found: Iterable[CheckpointInfo]) -> list[CheckpointInfo]:
    """Return the last save, then those that it was trained from, and then the abandoned and the unrelated ones."""
    found = list(found)
    stock = sorted((info for info in found if not info.has_manifest), key=_stock_order, reverse=True)
    ordered = []
    for info in _last_saved_first([info for info in found if info.has_manifest]):
        ordered += [other for other in stock if _came_after(other, info)]
        stock = [other for other in stock if not _came_after(other, info)]
        ordered.append(info)
    return _with_ancestors(ordered + stock)


def _came_after(stock: CheckpointInfo, native: CheckpointInfo) -> bool:
    """Return True if the user returned to the stock Trainer in this folder after our save, and got further."""
    is_later = (stock.step or 0) > (native.step or 0) and stock.fingerprint not in native.after_stock
    return is_later and (stock.saved_here or not native.saved_here)


def _stock_order(info: CheckpointInfo) -> tuple[int, bool]:
    return info.step or 0, not info.is_renamed


def _native_order(info: CheckpointInfo) -> tuple[int, bool, bool]:
    # A download is the same save as the nodes' folders that it stands in for, and needs none of them.
    return length(info.history.seen) if info.history else 0, not info.is_renamed, not info.node


def _last_saved_first(found: list[CheckpointInfo]) -> list[CheckpointInfo]:
    known = sorted((info for info in found if info.history), key=_native_order, reverse=True)
    last: list[CheckpointInfo] = []  # the saves that no other has seen
    for info in known:
        if not any(other.has_seen(info) for other in last):
            last.append(info)
    # Where the order is not known, a save into this very folder goes before a copy from elsewhere.
    last.sort(key=lambda info: (info.saved_here, info.saved_at or "", info.step or 0), reverse=True)
    known.sort(key=lambda info: next(at for at, other in enumerate(last) if other is info or other.has_seen(info)))
    return known + [info for info in found if not info.history]


def _with_ancestors(ordered: Sequence[CheckpointInfo]) -> list[CheckpointInfo]:
    """Move the ancestors of each checkpoint up, so that they follow it."""
    by_start: dict[str, list[int]] = defaultdict(list)
    for at, info in enumerate(ordered):
        by_start[info.lineage.start].append(at)
    placed: dict[int, CheckpointInfo] = {}
    for at, info in enumerate(ordered):
        if at not in placed:
            placed[at] = info
            # Checkpoints without a history have no start, so each of them may be an ancestor.
            related = sorted(other for start in {"", *info.lineage.ancestry} for other in by_start.get(start, ()))
            placed |= {other: ordered[other] for other in related if info.descends_from(ordered[other])}
    return list(placed.values())


def is_pending(note: ResumeNote, ordered: Sequence[CheckpointInfo]) -> bool:
    """Return True if nothing was saved after the note was written."""
    if any(_is_saved_after(note, info) for info in ordered):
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
    return _with_ancestors([source, *(info for info in ordered if info is not source)])


def _is_saved_after(note: ResumeNote, info: CheckpointInfo) -> bool:
    return bool(info.history and info.history.has_seen(note.history))


def is_abandoned(note: ResumeNote | None, info: CheckpointInfo) -> bool:
    """Return True if the checkpoint was trained on a step that one of the note's rollbacks has since skipped."""
    if note is None or not note.rollbacks or _is_saved_after(note, info):
        return False
    if info.fault and not info.history:  # nothing tells when it was saved
        return False
    own = set(info.rollbacks)
    return any(each.first <= info.last_step_begun and each not in own for each in note.rollbacks)


def rollbacks_for(note: ResumeNote | None, info: CheckpointInfo) -> tuple[Rollback, ...]:
    """Return the rollbacks of a run that goes on from this checkpoint. The note has those that came after its save."""
    if note is None or _is_saved_after(note, info) or is_abandoned(note, info):
        return info.rollbacks
    is_of_this_run = IS_SNAPSHOT in info.metadata or note.history.descends_from(info.lineage)
    return tuple(dict.fromkeys(info.rollbacks + note.rollbacks * is_of_this_run))


def find_unordered(ordered: Sequence[CheckpointInfo]) -> list[CheckpointInfo]:
    """Return the checkpoints whose order with the last save is not known, headed by that save if there are any."""
    native = list(itertools.dropwhile(lambda info: not info.history, ordered))
    unknown = [info for info in native if info.is_intact and not native[0].has_seen(info)]
    return [native[0], *unknown] if unknown else []
