"""Copying one checkpoint into the store.

From several disks, each node sends its share into one folder and leaves a receipt there. The lead joins those into the
manifest of an ordinary checkpoint.
"""

import contextlib
import itertools
import os
import shutil
from collections.abc import Callable, Container, Iterator
from pathlib import Path

from msgspec.structs import replace

from paddle_resume.errors import DamagedCheckpointError
from paddle_resume.mirror import rotation, shares
from paddle_resume.mirror.address import Address
from paddle_resume.mirror.bucket import Missing
from paddle_resume.mirror.shares import Share
from paddle_resume.mirror.shelf import UNFINISHED, Shelf, Survey
from paddle_resume.store import commit, manifest, names, nodes
from paddle_resume.store.checkpoint import Checkpoint
from paddle_resume.store.manifest import Manifest

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0  # between two looks for another node's work


class Upload:
    """An attempt after a failed one goes on with the first file that did not arrive.

    It raises DamagedCheckpointError if no further attempt can succeed. `pause` raises once the upload is not wanted.
    """

    def __init__(self, shelf: Shelf, path: Path, share: Share, pause: Callable[[float], None]) -> None:
        self._shelf = shelf
        self._bucket = shelf.bucket
        self._path = path
        self._share = share
        self._pause = pause
        self._content: Manifest | None = None
        self._folder: str | None = None
        self._sent: set[str] = set()
        self._receipts: dict[str, Manifest] = {}

    def lead(self, survey: Survey) -> Address:
        content = self._read()
        if twin := next((copy for copy in survey.copies if copy.is_sound and content.identity in copy.saves), None):
            return twin.address
        with self._pinned() as (source, files):
            folder = self._folder = self._folder or self._free_name(survey)
            self._bucket.write(UNFINISHED + folder, self._share.token.encode())
            self._send(source, files, folder, survey.folders.get(folder, {}))
        if self._share.count > 1:
            self._collect_receipts(folder)
        if content.node:
            content = self._joined(content)
        self._pause(0)
        # A run that started fresh, or while the store was away, may have given out numbers that are taken there.
        sequence = max(content.sequence, survey.highest_sequence + 1)
        self._bucket.write(f"{folder}/{names.MANIFEST}", manifest.encode(replace(content, sequence=sequence)))
        self._bucket.delete(UNFINISHED + folder)
        return self._bucket.address / folder

    def follow(self) -> Address:
        content = self._read()
        with self._pinned() as (source, files):
            folder, present = self._leads_folder()
            self._send(source, files, folder, present)
        receipt = manifest.encode(nodes.joined([content], usable=files))
        self._bucket.write(f"{folder}/{_receipt_name(self._share.index)}", receipt)
        return self._bucket.address / folder

    def _read(self) -> Manifest:
        self._content = self._content or nodes.held_in(self._path)
        return self._content

    @contextlib.contextmanager
    def _pinned(self) -> Iterator[tuple[Path, set[str]]]:
        """A folder that outlasts rotation, and the files to copy. Else a slow store might never get a checkpoint."""
        files = shares.files_in(self._path) if self._share.files is None else set(self._share.files)
        source = links = commit.new_staging(self._path.parent)
        try:
            try:
                # The manifest last: if it is still the same one then, so are the files.
                for name in (*files, names.MANIFEST):
                    (links / name).parent.mkdir(parents=True, exist_ok=True)
                    os.link(self._path / name, links / name)
            except OSError:
                source = self._path
            self._check_unchanged(source)
            yield source, files
        finally:
            shutil.rmtree(links, ignore_errors=True)

    def _check_unchanged(self, source: Path) -> None:
        if manifest.read(source / names.MANIFEST, pieces=False).identity != self._read().identity:
            raise DamagedCheckpointError(f"{self._path} was replaced during its upload.")

    def _send(self, source: Path, files: set[str], folder: str, present: Container[str]) -> None:
        self._sent = {name for name in self._sent if name in present}
        # With a state file first, not even a copy of the half-filled folder can pass for a stock checkpoint.
        for name in sorted(files - self._sent, key=lambda name: (not names.is_our_file(name), name)):
            self._pause(0)
            self._bucket.put(source / name, f"{folder}/{name}")
            self._sent.add(name)
        # Afterwards, because without hard links the folder may have been replaced at any time until now.
        content = self._read()
        Checkpoint(source, content).check_bytes(files & content.files.keys() if self._share.index else None)
        self._check_unchanged(source)

    def _free_name(self, survey: Survey) -> str:
        """An earlier save of this step stays whole until this one is, so this one needs another name."""
        taken = survey.folders.keys() - rotation.clear_leftovers(self._shelf, survey)
        choices = (f"{self._path.name}.{count}" if count else self._path.name for count in itertools.count())
        return next(name for name in choices if name not in taken)

    # Between nodes.

    def _look_again(self, pause: float) -> float:
        self._pause(pause)
        return min(pause * 1.25, _LONGEST_PAUSE)

    def _leads_folder(self) -> tuple[str, Container[str]]:
        pause = _FIRST_PAUSE
        while True:
            folders, marked = self._shelf.listing()
            for folder in marked:
                with contextlib.suppress(Missing):
                    if self._bucket.read(UNFINISHED + folder) == self._share.token.encode():
                        return folder, folders.get(folder, {})
            pause = self._look_again(pause)

    def _collect_receipts(self, folder: str) -> None:
        wanted, pause = [_receipt_name(index) for index in range(1, self._share.count)], _FIRST_PAUSE
        while True:
            folders, marked = self._shelf.listing()
            present = folders.get(folder, {})
            if folder not in marked or all(name in present or name in self._receipts for name in wanted):
                break
            pause = self._look_again(pause)
        gone = DamagedCheckpointError(f"Something else deleted from {self._bucket.address / folder} during its upload.")
        if folder not in marked:
            raise gone
        for name in wanted:
            if name not in self._receipts:
                self._receipts[name] = manifest.decode(self._bucket.read(f"{folder}/{name}"), Path(folder, name))
            self._bucket.delete(f"{folder}/{name}")
        if any(name not in present for each in (self._read(), *self._receipts.values()) for name in each.files):
            raise gone

    def _joined(self, own: Manifest) -> Manifest:
        parts = [own, *self._receipts.values()]
        if not nodes.is_whole(content := nodes.joined(parts), parts):
            raise DamagedCheckpointError(
                f"The sound folders of {self._path.name} on the nodes do not add up to all of it."
            )
        return replace(content, node=None, joined_from=own.identity)


def _receipt_name(index: int) -> str:
    return f".receipt-{index}"
