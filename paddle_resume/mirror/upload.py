"""Copying one checkpoint into the store, and deleting what the retention rules no longer keep there."""

import contextlib
import itertools
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec.structs import replace

from paddle_resume.errors import DamagedCheckpointError
from paddle_resume.log import logger
from paddle_resume.mirror.address import Address, stays_inside
from paddle_resume.mirror.shelf import UNFINISHED, Shelf, Survey
from paddle_resume.store import commit, manifest, names
from paddle_resume.store.checkpoint import Checkpoint
from paddle_resume.store.manifest import Manifest
from paddle_resume.store.retention import Candidate, Retention

NOT_COPIED = (names.MANIFEST, names.PENDING_MANIFEST, names.DAMAGE_NOTE)


class Upload:
    """An attempt after a failed one goes on with the first file that did not arrive."""

    def __init__(self, shelf: Shelf, path: Path) -> None:
        self.path = path
        self._shelf = shelf
        self._content: Manifest | None = None
        self._folder: str | None = None
        self._sent: set[str] = set()

    def attempt(self, survey: Survey, check_wanted: Callable[[], None]) -> Address:
        """Raises DamagedCheckpointError if the local checkpoint is damaged, gone or replaced."""
        bucket = self._shelf.bucket
        content = self._content = self._content or manifest.read(self.path / names.MANIFEST)
        if twin := next((copy for copy in survey.copies if copy.is_sound and copy.identity == content.identity), None):
            return twin.address
        with _pinned(self.path) as (source, files):
            self._check_unchanged(source, content)
            folder = self._folder = self._folder or self._claim(survey)
            self._sent &= survey.folders.get(folder, {}).keys()
            # With a state file first, not even a copy of the half-filled folder can pass for a stock checkpoint.
            for name in sorted(files - self._sent, key=lambda name: (not names.is_our_file(name), name)):
                check_wanted()
                bucket.put(source / name, f"{folder}/{name}")
                self._sent.add(name)
            # Afterwards, because without hard links the folder may have been replaced at any time until now.
            Checkpoint(source, content).check_bytes()
            self._check_unchanged(source, content)
        check_wanted()
        # A run that started fresh, or while the store was away, may have given out numbers that are taken there.
        sequence = max(content.sequence, survey.highest_sequence + 1)
        bucket.write(f"{folder}/{names.MANIFEST}", manifest.encode(replace(content, sequence=sequence)))
        bucket.delete(UNFINISHED + folder)
        return bucket.address / folder

    def _check_unchanged(self, source: Path, content: Manifest) -> None:
        if manifest.read(source / names.MANIFEST, pieces=False).identity != content.identity:
            raise DamagedCheckpointError(f"{self.path} was replaced during its upload.")

    def _claim(self, survey: Survey) -> str:
        """An earlier save of this step stays whole until this one is, so this one needs another name."""
        taken = survey.folders.keys() - _clear_leftovers(self._shelf, survey)
        choices = (f"{self.path.name}.{count}" if count else self.path.name for count in itertools.count())
        folder = next(name for name in choices if name not in taken)
        self._shelf.bucket.write(UNFINISHED + folder, b"")
        return folder


@contextlib.contextmanager
def _pinned(path: Path) -> Iterator[tuple[Path, set[str]]]:
    """A folder that outlasts the rotation of `path`, and the files to copy. Else a slow store might never get one."""
    found = {each.relative_to(path).as_posix() for each in path.rglob("*") if each.is_file() and not each.is_symlink()}
    files = {name for name in found if stays_inside(name) and name not in NOT_COPIED}
    source = links = commit.new_staging(path.parent)
    try:
        try:
            # The manifest last: if it is still the same one then, so are the files.
            for name in (*files, names.MANIFEST):
                (links / name).parent.mkdir(parents=True, exist_ok=True)
                os.link(path / name, links / name)
        except OSError:
            source = path
        yield source, files
    finally:
        shutil.rmtree(links, ignore_errors=True)


def _clear_leftovers(shelf: Shelf, survey: Survey) -> set[str]:
    cleared = {folder for folder in survey.marked if names.MANIFEST not in survey.folders.get(folder, {})}
    for folder in survey.marked:
        shelf.remove(folder, survey.folders.get(folder, {}) if folder in cleared else {})
    return cleared


def rotate(shelf: Shelf, survey: Survey, retention: Retention) -> None:
    """Damaged checkpoints and other tools' folders neither count nor go."""
    _clear_leftovers(shelf, survey)
    sound = [copy for copy in survey.copies if copy.is_sound]
    current = {copy.name: copy for copy in reversed(sound)}
    # A restart that could not see the store may have gone back further than it had to. That must not cost the rest.
    counted = [copy for copy in sound if current[copy.name] is copy and copy.step <= sound[0].step]
    candidates = [Candidate(copy.name, copy.step, copy.manifest.metric if copy.manifest else None) for copy in counted]
    surplus = {each.name for each in retention.surplus(candidates)}
    for copy in reversed(sound):
        if copy.name in surplus or current[copy.name] is not copy:
            shelf.remove(copy.address.name, copy.objects)
            logger.info(f"Deleted {copy.address}, which {'no rule keeps' if copy.name in surplus else 'was replaced'}.")
