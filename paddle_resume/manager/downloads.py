"""This module brings checkpoints from an object store onto the disk before a resume. Call it on all ranks."""

import uuid
from collections.abc import Sequence
from pathlib import Path

from paddle_resume.core import order
from paddle_resume.core.history import ResumeNote
from paddle_resume.core.info import CheckpointInfo
from paddle_resume.core.manifest import now
from paddle_resume.core.user_input import Url
from paddle_resume.errors import DamagedCheckpointError, MirrorError
from paddle_resume.log import logger, warn_damaged
from paddle_resume.manager.manager import CheckpointManager
from paddle_resume.manager.selection import select_for_reading
from paddle_resume.storage.folder import FolderStore
from paddle_resume.storage.object_store import LocalDiskError, ObjectStore

DOWNLOADS = "downloaded"  # the folder in output_dir for a checkpoint that was asked for by its URL


def catch_up(local: FolderStore, mirror: ObjectStore) -> None:
    """Download the mirror's newest intact checkpoint, unless the disk has one that is as new."""
    local.tidy()
    held = CheckpointManager(local).list_checkpoints()
    try:
        _catch_up(local, held, mirror)
    except LocalDiskError:
        raise
    except DamagedCheckpointError:
        # The load reports what is wrong with the disk's own checkpoints.
        if not held:
            raise
    except MirrorError as error:
        # The disk is listed again, because the store may have gone away after a first download.
        if not any(map(local.is_whole, local.list_checkpoints())):
            raise MirrorError(
                f"{error} {local.location} holds no whole checkpoint, and the mirror may, so training does not start. "
                "Check the URL, the endpoint and the keys, or pass --resume_from_checkpoint false to start fresh."
            ) from None
        logger.warning(f"{error} Resuming from {local.location}, although the mirror may hold a newer checkpoint.")


def _catch_up(local: FolderStore, held: list[CheckpointInfo], mirror: ObjectStore) -> None:
    manager, remote = CheckpointManager(local, mirror), CheckpointManager(mirror).candidates(strict=not held)
    note, own_note = mirror.read_resume_note(), local.read_resume_note()
    is_new = note and not own_note and order.is_pending(note, remote) and order.is_pending(note, held)
    if note and is_new and any(info.key == note.source for info in remote):
        # A job went back on another disk. This one must follow, and not return to what that job abandoned.
        local.write_resume_note(own_note := note)
        held = [info for info in held if info.key == note.source]

    def take(info: CheckpointInfo) -> CheckpointInfo | None:
        if manager.store_of(info) is mirror:
            mirror.copy_to(info, local)
            mirror.note_damage(info, None)
            return info
        if local.is_whole(info):
            # Every byte is read now, because a load that finds damage can fall back only to what is on the disk.
            return manager.verify(info, thorough=True)
        if local.coordinator.rank() == 0 and info is held[0]:
            logger.warning(f"{info.name} is not whole on the disks of this job. Looking in the mirror.")
        return None

    candidates = _interleave([info for info in held if not info.non_finite], remote)
    if own_note and order.is_pending(own_note, [*remote, *held]):
        candidates = [info for info in [*held, *remote] if info.key == own_note.source] + candidates
    if chosen := manager.choose(take, candidates):
        _fetch_best(chosen, remote, mirror, local)
        if not (own_note and order.is_pending(own_note, held)):
            damaged = [info for info, _ in manager.passed_over]
            _note_abandoned(chosen, [info for info in remote if info not in damaged], local)


def _interleave(held: Sequence[CheckpointInfo], remote: Sequence[CheckpointInfo]) -> list[CheckpointInfo]:
    """Return the remote checkpoints, each after the local ones that are at least as new."""
    # The store may have raised an upload's sequence number. Local saves after that one rank at least as high.
    numbers = {save: info.sequence or 0 for info in reversed(remote) for save in (info.identity, info.joined_from)}
    waiting, number = [], 0
    for info in reversed(held):
        if info.identity:
            number = max(number, info.sequence or 0, numbers.get(info.identity, 0))
            waiting.append((number, info))
    ordered = []
    for info in remote:
        while waiting and info.sequence is not None and _is_as_new(*waiting[-1], info):
            ordered.append(waiting.pop()[1])
        ordered.append(info)
    return ordered


def _is_as_new(number: int, held: CheckpointInfo, remote: CheckpointInfo) -> bool:
    """Go by the histories. Without them, or where they do not tell, go by the numbers unless `held` is a copy."""
    if not held.lineage.start:
        return bool(set(held.origins) & set(remote.origins) or not held.origins) and number >= (remote.sequence or 0)
    if held.lineage.has_seen(remote.lineage):
        return True
    return held.saved_here and not remote.descends_from(held) and number >= (remote.sequence or 0)


def _note_abandoned(chosen: CheckpointInfo, remote: Sequence[CheckpointInfo], local: FolderStore) -> None:
    """If the mirror has later saves than the chosen one, make the run's next saves count as later than those too."""
    last = next((info for info in order.newest_first(remote) if info.history), None)
    if last and last.lineage.has_seen(chosen.lineage) and last.key != chosen.key:
        history = last.lineage.begin(uuid.uuid4().hex[:12], chosen.lineage)
        local.write_resume_note(ResumeNote(history, now(), chosen.key, str(chosen.path), last.key, is_optional=True))


def _fetch_best(
    chosen: CheckpointInfo, remote: Sequence[CheckpointInfo], store: ObjectStore, local: FolderStore
) -> None:
    """Download the chosen checkpoint's best one too. --load_best_model_at_end will want it."""
    earlier = (
        info for info in remote if info.history and info.key != chosen.key and chosen.lineage.has_seen(info.history)
    )
    best = next((info for info in earlier if info.name == chosen.best), None)
    if best and not ((held := local.get(best.name)) and local.is_whole(held)):
        try:
            store.copy_to(best, local)
        except DamagedCheckpointError as fault:
            warn_damaged(best.path, fault)


def download(store: ObjectStore, parent: ObjectStore, run: FolderStore, *, mirror: Url | None) -> Path:
    """Download the checkpoint that a URL stands for into the run's folder, and return its path.

    The store may be somebody else's, so nothing is written there. `mirror` is the one that this job uploads to.
    """
    selection = select_for_reading(store, parent)
    source, target = store if selection.is_run else parent, FolderStore(run.location / DOWNLOADS, run.coordinator)
    target.tidy()

    def take(info: CheckpointInfo) -> CheckpointInfo:
        source.copy_to(info, target)
        return info

    if (chosen := selection.choose(take)) is None:
        raise store.not_found()
    remote = source.list_checkpoints()
    _fetch_best(chosen, remote, source, target)
    if source.location == mirror:
        _note_abandoned(chosen, remote, run)
    # Other disks may hold an earlier job's download of the same name, which the load would mix with this one.
    fresh, own = {info.name for info in target.list_checkpoints()}, FolderStore(target.location)
    with run.writing():
        for info in own.list_checkpoints() if run.disk.index and run.is_leader else ():
            if info.name in fresh:
                own.delete(info)
    path = target.location / chosen.name
    return run.coordinator.broadcast(path, 0) if run.shares_disk else path
