"""This module keeps a run's checkpoints in an S3 bucket.

A bucket cannot rename. So a folder there is a checkpoint from when its manifest arrives until the manifest is deleted,
and nothing is overwritten in between.
"""

import contextlib
import functools
import re
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from paddle_resume import formats
from paddle_resume.core import manifest, names
from paddle_resume.core.history import ResumeNote
from paddle_resume.core.info import NATIVE, CheckpointInfo
from paddle_resume.core.manifest import Manifest
from paddle_resume.core.order import is_obsolete, newest_first
from paddle_resume.core.user_input import Url
from paddle_resume.distributed.coordinator import ALONE, Coordinator
from paddle_resume.errors import CheckpointError, CheckpointNotFoundError, DamagedCheckpointError, MirrorError, listed
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.log import logger
from paddle_resume.storage import commit
from paddle_resume.storage.base import Staging, Store
from paddle_resume.storage.bucket import Archived, Bucket, Missing, Object
from paddle_resume.storage.folder import FolderStore
from paddle_resume.storage.upload import NOT_COPIED, UNFINISHED, WHOLE, Share, Upload

_FOLDER = re.compile(r"checkpoint-[0-9]{1,18}(\.[0-9]{1,9})?")
_DESCRIPTIONS = (names.MANIFEST, *formats.TRAINER_STATES)  # the files that `open` fetches even without tensors


class LocalDiskError(MirrorError):
    """A download failed because of the local disk, and not because of the store."""


class Listing(NamedTuple):
    """The objects of a run."""

    folders: dict[str, dict[str, Object]]  # all that have a checkpoint's name, whoever wrote them
    marked: list[str]  # the folders that are marked as unfinished

    def is_checkpoint(self, folder: str) -> bool:
        """Return True if the folder has a manifest, or has lost it to something other than our own deletion."""
        objects = self.folders.get(folder, {})
        return names.MANIFEST in objects or (any(map(names.is_our_file, objects)) and folder not in self.marked)


class ObjectStore(Store):
    """A run's folder in a bucket. Only rank 0 makes requests, and repeats a failed one for `patience` seconds.

    An archived checkpoint is left out of every listing, with a warning, so nothing resumes, counts or deletes it.
    """

    location: Url
    keeps_later_steps = downloads = True

    def __init__(self, url: Url, coordinator: Coordinator = ALONE, *, patience: float = 0) -> None:
        super().__init__(url, coordinator)
        self.highest_sequence = 0  # that any listing has shown
        self._patience = patience
        self._listing = Listing({}, [])  # the last one
        self._has_note = False  # as of the last listing
        self._manifests: dict[tuple[str, Object], Manifest] = {}  # a run lists the same ones after every save
        self._archived: dict[str, dict[str, Object]] = {}  # the folders that the store would not serve, as they were
        self._told_of: set[str] = set()  # the archived folders that a warning has named
        self._upload: Upload | None = None
        self._temporary: tempfile.TemporaryDirectory[str] | None = None
        self._opened: dict[str, tuple[object, bool]] = {}  # by name: the path that was downloaded, and whether in full

    @functools.cached_property
    def bucket(self) -> Bucket:
        return Bucket(self.location, self._patience)

    # Listing.

    def list_checkpoints(self, *, report: bool = False) -> list[CheckpointInfo]:
        def look() -> list[CheckpointInfo]:
            found = self.describe_all(listing := self.list_objects())
            archived = self._list_archived()
            if report and archived and not found:
                raise Archived(self._explain_archived(archived))
            if new := [folder for folder in archived if folder not in self._told_of]:
                self._told_of.update(new)
                logger.warning(f"{self._explain_archived(new)} Until then, it is passed over and kept.")
            if report and not found and (others := sorted(listing.folders.keys() - set(listing.marked))):
                logger.warning(
                    f"In {self.location}, {listed(others)} did not come from paddle_resume, and is not resumed."
                )
            return found

        return self.coordinator.run_long_on_first(look)

    def get(self, name: str) -> CheckpointInfo | None:
        def look() -> CheckpointInfo | None:
            found = self.describe_all(self.list_objects())
            info = next((info for info in found if name in (info.name, info.path.name)), None)
            if not info and (archived := [each for each in self._list_archived() if name in (each, _name_of(each))]):
                raise Archived(self._explain_archived(archived))
            return info

        return self.coordinator.run_long_on_first(look) if _FOLDER.fullmatch(name) else None

    def read_resume_note(self) -> ResumeNote | None:
        def read() -> ResumeNote | None:
            with contextlib.suppress(Missing):
                if self._has_note:
                    return ResumeNote.decode(self.bucket.read(names.RESUME_NOTE), self.location / names.RESUME_NOTE)
            return None

        return self.coordinator.run_long_on_first(read)

    def _list_archived(self) -> list[str]:
        """Return the archived folders of the last listing, with the highest step first."""
        found = [folder for folder, objects in self._listing.folders.items() if self._archived.get(folder) == objects]
        return sorted(found, key=lambda folder: names.step_of(_name_of(folder)) or 0, reverse=True)

    def _explain_archived(self, folders: list[str]) -> str:
        return f"The store has archived {listed(folders)} in {self.location}. To use one, restore all of its objects."

    def not_found(self) -> CheckpointNotFoundError:
        if archived := self._list_archived():
            return CheckpointNotFoundError(self._explain_archived(archived))
        parent = ObjectStore(self.location.parent, self.coordinator, patience=self._patience)
        beside = parent.list_checkpoints() if _FOLDER.fullmatch(self.location.name) else []
        advice = f"{parent.location} holds {listed(info.name for info in beside)}." if beside else "Check the URL."
        return CheckpointNotFoundError(f"{self.location} holds no checkpoint. {advice}")

    def list_objects(self) -> Listing:
        folders: dict[str, dict[str, Object]] = defaultdict(dict)
        marked = []
        objects = self.bucket.objects()
        self._has_note = names.RESUME_NOTE in objects
        for path, found in objects.items():
            folder, _, name = path.partition("/")
            if name and _FOLDER.fullmatch(folder):
                folders[folder][name] = found
            elif path.startswith(UNFINISHED) and _FOLDER.fullmatch(path.removeprefix(UNFINISHED)):
                marked.append(path.removeprefix(UNFINISHED))
        self._listing = Listing(dict(folders), marked)
        return self._listing

    def describe_all(self, listing: Listing, only: str | None = None) -> list[CheckpointInfo]:
        """Return the checkpoints in a listing, newest first. With `only`, read just the manifests of that name."""
        found = []
        for folder, objects in listing.folders.items():
            is_wanted = only in (None, _name_of(folder)) and self._archived.get(folder) != objects
            if is_wanted and listing.is_checkpoint(folder):
                try:
                    info = self._describe(folder, objects)
                    self.highest_sequence = max(self.highest_sequence, info.sequence or 0)
                    self._probe_archive(folder, objects)
                    found.append(info)
                except Archived:
                    self._archived[folder] = objects
                except Missing:
                    continue  # A job has deleted it since the listing.
        return newest_first(sorted(found, key=lambda info: info.step or 0, reverse=True))

    def _probe_archive(self, folder: str, objects: dict[str, Object]) -> None:
        """Raise `Archived` if an object needs a restore. A lifecycle rule may take only the large files."""
        for name, found in objects.items():
            if found.in_archive and found.size:
                self.bucket.read(f"{folder}/{name}", 0, 1)

    def _describe(self, folder: str, objects: dict[str, Object]) -> CheckpointInfo:
        path, name = self.location / folder, _name_of(folder)
        content = self._read_manifest(folder, objects.get(names.MANIFEST))
        if isinstance(content, CheckpointError):
            return CheckpointInfo(path, name, NATIVE, has_manifest=True, step=names.step_of(name), fault=content)
        info = replace(CheckpointInfo.from_manifest(path, name, content), damage_noted=names.DAMAGE_NOTE in objects)
        for file, expected in content.files.items():
            if file not in objects:
                return replace(info, fault=DamagedCheckpointError(f"{path / file} is missing."))
            if (size := objects[file].size) != expected.size:
                problem = f"{path / file} has {size} bytes, and was saved with {expected.size}."
                return replace(info, fault=DamagedCheckpointError(problem))
        return info

    def _read_manifest(self, folder: str, found: Object | None) -> Manifest | CheckpointError:
        """Return the manifest or what is wrong with it. A failure of the store is raised instead."""
        url = self.location / folder / names.MANIFEST
        if found is None or found.size > manifest.MAX_MANIFEST_BYTES:
            return DamagedCheckpointError(f"{url} is {'too large' if found else 'missing'}.")
        if (folder, found) not in self._manifests:
            data = self.bucket.read(f"{folder}/{names.MANIFEST}")
            try:
                self._manifests[folder, found] = manifest.decode(data, url, pieces=False)
            except CheckpointError as fault:
                return fault
        return self._manifests[folder, found]

    def _objects_of(self, info: CheckpointInfo) -> dict[str, Object]:
        return self._listing.folders.get(info.path.name) or self.list_objects().folders.get(info.path.name, {})

    # Reading.

    def open(self, info: CheckpointInfo, *, tensors: bool = True) -> Path:
        folder = self._temporary_folder() / info.name
        if self._opened.get(info.name) not in ((info.path, True), (info.path, tensors)):
            self._opened.pop(info.name, None)
            shutil.rmtree(folder, ignore_errors=True)
            self._download(info, folder, tensors=tensors)
            self._opened[info.name] = info.path, tensors
        return folder

    def _temporary_folder(self) -> Path:
        self._temporary = self._temporary or tempfile.TemporaryDirectory(prefix="paddle-resume-")
        return Path(self._temporary.name)

    def show(self, text: str) -> str:
        return text.replace(self._temporary.name, str(self.location)) if self._temporary else text

    def close(self) -> None:
        if self._temporary:
            self._temporary.cleanup()
        self._temporary, self._opened = None, {}

    def _download(self, info: CheckpointInfo, folder: Path, *, tensors: bool = True) -> None:
        """Fetch the objects as they are, unchecked. A file that is not wanted becomes a hole of its size."""
        folder.mkdir(exist_ok=True)
        objects = self._objects_of(info)
        self._check_listed(info, self._listing)
        for name, found in objects.items():
            # In a bucket, a name can be both a file and a folder.
            above = {parent.as_posix() for parent in PurePosixPath(name).parents}
            if name in NOT_COPIED or above & {*objects, *NOT_COPIED, names.MANIFEST}:
                continue
            file = folder / name
            if tensors or name in _DESCRIPTIONS:
                try:
                    self.bucket.get(f"{info.path.name}/{name}", file)
                except Missing:
                    file.unlink()
                    self._check_listed(info, self.list_objects())
            else:
                file.parent.mkdir(parents=True, exist_ok=True)
                with file.open("wb") as hole:
                    hole.truncate(found.size)

    def _check_listed(self, info: CheckpointInfo, listing: Listing) -> None:
        """Raise if the checkpoint is gone. A job's rotation takes no lock against readers, and is no damage."""
        now = {(each.path, each.identity) for each in self.describe_all(listing, info.name)}
        if info.path.name in self._list_archived():
            raise Archived(self._explain_archived([info.path.name]))
        if (info.path, info.identity) not in now:
            raise CheckpointNotFoundError(f"{info.path} was deleted or replaced while it was being read.")

    def copy_to(self, info: CheckpointInfo, target: FolderStore) -> None:
        """Download a checkpoint to rank 0's folder, check every byte, and commit it there. Call on all ranks."""

        def copy() -> None:
            size = sum(found.size for found in self._objects_of(info).values())
            logger.info(f"Downloading {info.path} into {target.location}: {size / 1e6:,.1f} MB.")
            try:
                with commit.scratch(target.location) as folder:
                    content = self._download_checked(info, folder)
                    # A node's folder that was never confirmed still has the one that it replaced beside it.
                    commit.retire_replaced(target.location / info.name)
                    target.commit(target.stage_in(folder, info.name), target.adopt(content))
            except OSError as error:
                raise LocalDiskError(f"Cannot download the checkpoint: {error}.") from error

        if info.fault:
            raise info.fault
        self.coordinator.run_long_on_first(copy)

    def _download_checked(self, info: CheckpointInfo, folder: Path) -> Manifest:
        self._download(info, folder)
        try:
            checkpoint = Checkpoint(folder)
            checkpoint.check_bytes()
        except DamagedCheckpointError as fault:
            raise DamagedCheckpointError(str(fault).replace(str(folder), str(info.path))) from None
        for path in folder.rglob("*"):
            commit.fsync(path)
        return checkpoint.manifest

    def note_damage(self, info: CheckpointInfo, fault: DamagedCheckpointError | None) -> None:
        note = f"{info.path.name}/{names.DAMAGE_NOTE}"
        # A fault that the listing shows needs no note.
        if self.coordinator.rank() == 0 and info.fault is None:
            with contextlib.suppress(MirrorError):
                if fault:
                    self.bucket.write(note, f"{fault}\n".encode(errors="replace"))
                elif info.damage_noted:
                    self.bucket.delete(note)

    # Writing.

    def begin(self, name: str) -> Staging:
        return Staging(commit.new_staging(self._temporary_folder()), name)

    def commit(
        self, staging: Staging, manifest: Manifest, *, share: Share = WHOLE, pause: Callable[[float], None] = time.sleep
    ) -> Url:
        """Upload the files, and then the manifest. After a failure, the same call goes on where it stopped."""
        if self._upload is None or self._upload.staging is not staging:
            self._upload = Upload(self, staging, manifest, share, pause)
        return self._upload.run()

    def abort(self, staging: Staging) -> None:
        commit.discard(staging.folder)

    def delete(self, info: CheckpointInfo) -> None:
        self._remove(info.path.name, self._objects_of(info))

    def tidy(self) -> None:
        """Delete what a kill left, and each checkpoint that a later upload of the same step has replaced."""
        self.clear_leftovers(listing := self.list_objects())
        intact = [info for info in self.describe_all(listing) if info.is_intact]
        current = {info.name: info for info in reversed(intact)}
        for info in intact[::-1]:
            new = current[info.name]
            if new is not info and new.has_seen(info) and (info.non_finite or not new.non_finite):
                self.delete(info)
                logger.info(f"Deleted {info.path}, which was replaced.")

    def update_resume_note(self) -> None:
        """After rotation, remove the note if it is obsolete. If the store is away, the next upload tries again."""
        with contextlib.suppress(MirrorError):
            if note := self.read_resume_note():
                intact = [info for info in self.describe_all(self.list_objects()) if info.is_intact]
                if is_obsolete(note, intact):
                    self.bucket.delete(names.RESUME_NOTE)

    def clear_leftovers(self, listing: Listing) -> set[str]:
        """Delete the folders whose upload or deletion did not finish, and return their names."""
        cleared = {folder for folder in listing.marked if names.MANIFEST not in listing.folders.get(folder, {})}
        for folder in listing.marked:
            self._remove(folder, listing.folders.get(folder, {}) if folder in cleared else {})
        return cleared

    def _remove(self, folder: str, objects: dict[str, Object]) -> None:
        self.bucket.write(UNFINISHED + folder, b"")
        # The manifest goes first, so that a kill leaves no half-deleted checkpoint.
        for name in sorted(objects, key=lambda name: name != names.MANIFEST):
            self.bucket.delete(f"{folder}/{name}")
        self.bucket.delete(UNFINISHED + folder)
        self._manifests = {key: content for key, content in self._manifests.items() if key[0] != folder}


def _name_of(folder: str) -> str:
    return folder.partition(".")[0]
