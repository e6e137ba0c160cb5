"""This module keeps a run's checkpoints in a folder that all ranks share."""

import contextlib
import os
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from paddle_resume import formats
from paddle_resume.core import names, order
from paddle_resume.core.history import History, ResumeNote, length, merge
from paddle_resume.core.info import CheckpointInfo
from paddle_resume.core.manifest import Manifest, Node, now
from paddle_resume.distributed.coordinator import ALONE, Coordinator
from paddle_resume.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    DamagedCheckpointError,
    SaveError,
    listed,
    read_failure,
)
from paddle_resume.formats import nodes
from paddle_resume.formats.checkpoint import Checkpoint, check_link
from paddle_resume.formats.tensor_file import Payload, WriteFile, write_tensors
from paddle_resume.log import logger, warn_damaged
from paddle_resume.storage import commit, lock, receipts
from paddle_resume.storage.base import Staging, Store
from paddle_resume.storage.describing import (
    describe,
    folder_id,
    is_committed,
    is_dangling,
    numbered_folders,
    was_saved_in,
    write_damage_note,
)
from paddle_resume.storage.disks import Disk, find_own_disk, writing_to
from paddle_resume.storage.inventory import Inventory, Part, key_of

_LOCK_ADVICE = "Stop it, or use another output_dir."
READER_ADVICE = "Pass the folder of a checkpoint or of a run."

_claiming: "weakref.WeakSet[FolderStore]" = weakref.WeakSet()


class FolderStore(Store):
    """A run's folder on one file system. A job calls `claim`, `recover` and `start_from` before it saves."""

    location: Path
    shares_disk = True  # all ranks must see the same folder

    def __init__(self, path: Path, coordinator: Coordinator = ALONE, *, deletes_in_background: bool = False) -> None:
        super().__init__(path, coordinator)
        self.disk = Disk(tuple(range(coordinator.world_size())))
        self.sequence = 0  # the highest sequence number that is taken
        self.origins: tuple[str, ...] = ()
        self.history = History("", {}, {})  # of this job's last save
        self._lock: Path | None = None
        self._lock_was_lost = False
        self._deletes_in_background = deletes_in_background
        self._begun_by_stock: set[Path] = set()
        self._not_stock: set[str] = set()  # the names of folders that were seen to hold a checkpoint of ours
        self.unlisted: set[str] = set()  # the names of folders that a listing leaves out
        self.noted_elsewhere: set[str] = set()  # the names of checkpoints with a damage note on another disk

    def at(self, path: Path) -> "FolderStore":
        """Return the same kind of store for another folder."""
        return type(self)(path, self.coordinator)

    def own_folder(self) -> "FolderStore":
        """Return this rank's folder as a store that talks to no other rank, and so may be used in any thread."""
        own = FolderStore(self.location, deletes_in_background=True)
        own.noted_elsewhere = self.noted_elsewhere
        return own

    @property
    def reads_own_folder(self) -> bool:
        """Whether this rank must read the folder itself, and cannot leave that to rank 0."""
        return not self.shares_disk or self.coordinator.rank() == 0

    @property
    def is_leader(self) -> bool:
        return self.coordinator.rank() == self.disk.members[0]

    # Listing.

    def list_checkpoints(self, *, report: bool = False) -> list[CheckpointInfo]:
        found = self.coordinator.from_first(lambda: self._scan(report=report))
        return [replace(info, damage_noted=True) if info.name in self.noted_elsewhere else info for info in found]

    def get(self, name: str, *, report: bool = False) -> CheckpointInfo | None:
        """Return what the folder `name` holds, even if a run would not list it, such as plain weights."""
        info = self.coordinator.from_first(lambda: describe(self.location / name))
        return info if info.format or info.fault else None

    def list_unfinished(self) -> list[CheckpointInfo]:
        paths = (path for path in reversed(numbered_folders(self.location)) if path.is_dir())
        return [describe(path) for path in paths if not is_committed(path)]

    def _scan(self, *, report: bool = False) -> list[CheckpointInfo]:
        check_link(self.location)
        numbered = numbered_folders(self.location, but=self.unlisted)
        paths = [path for path in numbered if is_committed(path) or is_dangling(path)]
        for path in (self.location / name for name in formats.list_folder(self.location) if name not in self.unlisted):
            # After a kill in the middle of a replacement, the old checkpoint is still the committed one.
            if (
                (original := names.original(path)) != path
                and is_committed(path)
                and not formats.NATIVE.is_committed(original)
            ):
                paths.append(path)
        # A job may rotate a checkpoint away while this looks at it.
        found = order.newest_first(info for info in map(describe, paths) if os.path.lexists(self.open(info)))
        if report:
            self._report_unfinished(max((info.step or 0 for info in found), default=-1))
        return found

    def _report_unfinished(self, reached: int) -> None:
        for path, step in numbered_folders(self.location).items():
            if step <= reached or is_committed(path):
                continue
            if formats.STOCK.was_begun(path):
                warn_damaged(path, f"{path} has no trainer_state.json or .bin: its save did not finish.")
            elif (files := formats.list_folder(path)) and names.PENDING_MANIFEST not in files:
                logger.warning(f"{path} is passed over. It has no manifest, so its save or its copy did not finish.")

    def read_resume_note(self) -> ResumeNote | None:
        notes = self.coordinator.gathered(lambda: self._read_own_note() if self.reads_own_folder else None)
        return max(filter(None, notes), key=lambda note: (length(note.history.seen), note.written_at), default=None)

    def _read_own_note(self) -> ResumeNote | None:
        path = self.location / names.RESUME_NOTE
        try:
            return ResumeNote.decode(path.read_bytes(), path) if os.path.isfile(path) else None
        except OSError as error:
            raise read_failure(path, error) from error

    def exists(self) -> bool:
        return os.path.isdir(self.location)

    def explain_absence(self) -> str:
        """Return why no checkpoint is listed, as the rest of a sentence that starts with the folder."""
        if os.path.isfile(self.location):
            return "is a file"
        if names.PENDING_MANIFEST in formats.list_folder(self.location):
            return "is a save that was never committed"
        return "holds no checkpoint" if self.exists() else "does not exist"

    def not_found(self) -> CheckpointNotFoundError:
        path = self.location
        beside = [] if os.path.isfile(path) else [each.name for each in numbered_folders(path.parent) if each != path]
        advice = f"{path.parent} holds {listed(reversed(beside))}." if beside else READER_ADVICE
        return CheckpointNotFoundError(f"{path} {self.explain_absence()}. {advice}")

    # Reading.

    def open(self, info: CheckpointInfo, *, tensors: bool = True) -> Path:
        # On a shared disk, this is the path that rank 0 found, whatever path this rank was given.
        return Path(str(info.path))

    def is_whole(self, info: CheckpointInfo) -> bool:
        return not info.node or self.coordinator.from_first(lambda: nodes.stands_alone(self.open(info)))

    def check_visible(self, info: CheckpointInfo) -> None:
        """Raise unless every rank can read the checkpoint from its own folder. Call on all ranks."""
        seeing = self.coordinator.gather(os.path.isdir(path := self.open(info)))
        if seeing[0] and (blind := [rank for rank, sees in enumerate(seeing) if not sees]):
            raise CheckpointNotFoundError(
                f"Rank {listed(blind)} cannot see {path}. Put it on a disk that all ranks share, or pass "
                "--save_on_each_node true, with which ranks get it from each other."
            )

    def open_on_all_ranks(self, info: CheckpointInfo, *, check_bytes: bool) -> Checkpoint:
        """Open a checkpoint that has a manifest. With `check_bytes`, read it through first. Call on all ranks."""
        self.check_visible(info)
        with self.coordinator.together():
            checkpoint = Checkpoint(self.open(info))
            if self.coordinator.rank() == 0:
                checkpoint.check_sizes()
                if check_bytes:
                    checkpoint.check_bytes()
        return checkpoint

    def note_damage(self, info: CheckpointInfo, fault: DamagedCheckpointError | None) -> None:
        if self.coordinator.rank() == 0 and not info.weights_only:
            write_damage_note(self.open(info), fault)

    def note_passed_over(self, info: CheckpointInfo, fault: DamagedCheckpointError) -> None:
        """Record that a run has resumed from an older checkpoint than this one. Here, the damage note says it all."""

    # Saving.

    def locked(self, advice: str = _LOCK_ADVICE) -> contextlib.AbstractContextManager[Path]:
        return lock.locked(self.location, advice)

    def writing(self) -> contextlib.AbstractContextManager[None]:
        return writing_to(self.location, self.coordinator)

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Lock the folder on every disk, check that all ranks can write to it, and set `disk`. Call on all ranks."""
        with contextlib.ExitStack() as locks:

            def take_lock() -> None:
                self._lock = locks.enter_context(self.locked())
                locks.callback(setattr, self, "_lock", None)
                _claiming.add(self)

            self.disk = find_own_disk(self.location, self.coordinator, take_lock, must_share=self.shares_disk)
            yield

    def find_disk(self) -> None:
        """Set `disk` without keeping the lock. A job that may never save need not prove that it shares a folder."""
        if not self.shares_disk:
            with self.claim():
                pass

    def recover(self) -> None:
        """Finish or take back a save that a kill cut short, and clear away what it left. Call on all ranks."""
        ranks = self.coordinator
        with ranks.together():
            own = [Part.of(info) for info in self._scan() if info.has_manifest] if self.is_leader else []
        leaders = [rank for rank, leads in enumerate(ranks.gather(self.is_leader)) if leads]
        parts = [part for leader in leaders for part in ranks.broadcast(own if ranks.rank() == leader else [], leader)]
        # Saves that are taken back count too, because a disk that is away may still hold their numbers.
        self.sequence = max((part.info.sequence or 0 for part in parts), default=0)
        known = {origin for part in parts for origin in part.info.origins}
        self.origins = tuple(sorted(known)) or (ranks.gather(uuid.uuid4().hex[:16])[0],)
        inventory, note = Inventory(parts), self.read_resume_note()
        # Saves whose order with the last one is not known stay unseen, so that rotation never deletes them.
        seen = next((info.history.seen for info in inventory.list_saves() if info.history), {})
        self.history = History("", merge(seen, note.history.seen if note else {}), {}, folder_id(self.location))
        with self.writing():
            for info in (part.info for part in own if part.is_unconfirmed):
                if inventory.is_committed(info):
                    commit.confirm(self.open(info), () if info.non_finite else inventory.non_finite(key_of(info)))
                else:
                    logger.info(f"Removing {info.path}, which not every node committed.")
                    commit.take_back(self.open(info))
        with self.writing():
            if self.is_leader:
                commit.tidy(self.location)
                self._begun_by_stock.update(filter(formats.STOCK.was_begun, numbered_folders(self.location)))

    def start_from(self, lineage: History | None) -> None:
        """Make later saves descend from a loaded checkpoint, or from nothing. Call on all ranks, after `recover`."""
        self.history = self.history.begin(self.coordinator.gather(uuid.uuid4().hex[:12])[0], lineage)

    def note_resume(self, source: CheckpointInfo) -> None:
        """Leave a note for "auto" if the user chose `source` over the newest checkpoint. Call on all ranks."""
        newest = next((info.key for info in self.list_checkpoints()), "")
        if (earlier := self.read_resume_note()) or newest != source.key:
            path, rollbacks = os.path.abspath(self.open(source)), order.rollbacks_for(earlier, source)
            self.write_resume_note(ResumeNote(self.history, now(), source.key, path, newest, rollbacks=rollbacks))

    def write_resume_note(self, note: ResumeNote) -> None:
        """Put the note into the folder of every disk. Call on all ranks."""
        with self.writing():
            if self.is_leader:
                self._write_own_note(note)

    def _write_own_note(self, note: ResumeNote) -> None:
        with commit.scratch(self.location) as folder:
            commit.write_durably(folder / names.RESUME_NOTE, note.encode())
            (folder / names.RESUME_NOTE).replace(self.location / names.RESUME_NOTE)
        commit.fsync(self.location)

    def update_resume_note(self) -> None:
        """After a commit, remove this disk's note if it is obsolete, or else stop it from holding up a resume."""
        with contextlib.suppress(OSError, CheckpointError):
            if (note := self._read_own_note()) and order.is_obsolete(note, self._scan()):
                (self.location / names.RESUME_NOTE).unlink()
            elif note and not note.is_optional:
                self._write_own_note(msgspec.structs.replace(note, is_optional=True))

    def tidy(self) -> None:
        """Clear away what a killed save or download left on rank 0's disk. Call on all ranks."""
        with self.writing():
            if self.coordinator.rank() == 0:
                commit.tidy(self.location)

    def begin(self, name: str) -> Staging:
        target = self.location / name
        self._check_still_ours()
        if os.path.lexists(target) and not target.is_dir():
            raise SaveError(f"{target} is in the way, and is not a folder. Move it away.")
        return self.stage_in(commit.new_staging(self.location), name)

    def _check_still_ours(self) -> None:
        """Raise if the folder was moved away, or if it lost its lock and another job has used it since."""
        if self._lock is None:
            return
        if self._lock.parent != self.location.resolve() or lock.was_moved(self._lock):
            raise SaveError(
                f"{self.location} is no longer the folder that this job locked, which was moved. Nothing is saved or "
                'deleted there. To go on, resume with "auto" in the moved folder.'
            )
        advice = "This job's lock was deleted. Stop one of the two."
        self._lock_was_lost |= lock.renew(self._lock, advice)
        newest = next((info for info in self._scan() if info.history), None) if self._lock_was_lost else None
        if newest and not self.history.has_seen(newest.lineage):
            raise SaveError(f"Another job has saved {newest.path}. {advice}")

    def stage_in(self, folder: Path, name: str) -> Staging:
        """Return `folder` as the staging folder of the checkpoint `name`, with what is in that checkpoint's way."""
        target = self.location / name
        # An unfinished stock save counts only if it was there at the start. A later one is a script's save_model().
        is_stock = formats.STOCK.was_begun if target in self._begun_by_stock else formats.STOCK.is_committed
        over_stock = is_stock(target)
        stale = frozenset(formats.list_folder(target))
        return Staging(folder, name, stale, over_stock, replaces=over_stock or formats.NATIVE.is_committed(target))

    def count_save(self, taken: int = 0) -> None:
        """Give the next save its numbers, with a sequence number above `taken`. Every rank calls this for each save."""
        self.sequence = max(self.sequence, taken) + 1
        self.history = self.history.next_save()
        # Several savers in one process share the lock, and each must know of the others' saves.
        for other in [other for other in _claiming if other._lock == self._lock and other._lock]:
            other.sequence = max(other.sequence, self.sequence)
            other.history = other.history.including(self.history)

    def add_history(self, draft: Manifest, save: str, pieces: int) -> Manifest:
        """Return the manifest with its place in the run. On several disks, add the save's id and count of pieces."""
        folders = numbered_folders(self.location, but=self._not_stock)
        self._not_stock.update(folder.name for folder in folders if formats.NATIVE.is_committed(folder))
        stock = filter(formats.STOCK.is_committed, folders)
        return msgspec.structs.replace(
            draft,
            sequence=self.sequence,
            history=self.history,
            origins=self.origins,
            after_stock=tuple(map(formats.STOCK.fingerprint, stock)),
            node=None if self.commit_is_final else Node(save, self.disk.index, self.disk.count, pieces),
        )

    def adopt(self, manifest: Manifest) -> Manifest:
        """Return the manifest of a download as that of a save into this folder, so that it does not rank as a copy."""
        history = manifest.history and msgspec.structs.replace(manifest.history, folder=folder_id(self.location))
        return msgspec.structs.replace(manifest, history=history)

    def write(
        self,
        folder: Path,
        payloads: Sequence[Payload],
        rank: int,
        world_size: int,
        write_file: WriteFile = write_tensors,
    ) -> None:
        """Write one rank's pieces into a staging folder, and then a receipt for them."""
        receipts.deliver(folder, payloads, rank, world_size, write_file)

    def seal(
        self, staging: Staging, draft: Manifest, index_name: str | None, check_late: Callable[[list[int]], None]
    ) -> Manifest:
        """Wait for the receipts of this disk's ranks, and return the manifest of all that is staged."""
        delivered = receipts.collect(staging.folder, self.disk.members, check_late)
        return receipts.seal(staging.folder, draft, delivered, index_name)

    def commit(self, staging: Staging, manifest: Manifest) -> Path:
        target = self.location / staging.name
        keep_as = names.STOCK if staging.over_stock else _keep_as(target, manifest)
        commit.commit(staging.folder, target, manifest, stale=staging.stale, keep_as=keep_as)
        return target

    @property
    def commit_is_final(self) -> bool:
        """Whether a commit on this disk completes the save. If not, nothing may be rotated before `confirm`."""
        return self.disk.count == 1

    def confirm(self, name: str) -> bool:
        """Record that all disks have committed `name`. Return True if this rank may rotate. Call on all ranks."""
        return self.is_leader

    def abort(self, staging: Staging) -> None:
        commit.discard(staging.folder)

    def delete(self, info: CheckpointInfo) -> None:
        (commit.delete_in_background if self._deletes_in_background else commit.delete)(self.open(info))


def _keep_as(target: Path, manifest: Manifest) -> str | None:
    """Return the prefix with which a checkpoint of ours makes way for a new save, or None if it may be deleted."""
    if not formats.NATIVE.is_committed(target):
        return None
    old, new = describe(target), CheckpointInfo.from_manifest(target, target.name, manifest)
    new = replace(new, saved_here=was_saved_in(target.parent, new))
    if old.damage_noted or isinstance(old.fault, DamagedCheckpointError):
        return names.DAMAGED
    is_worse = new.non_finite and not old.non_finite
    return names.OTHER if old.fault or old.is_renamed or is_worse or not new.has_seen(old) else None
