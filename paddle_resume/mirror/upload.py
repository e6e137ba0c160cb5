"""Copying one checkpoint into the store.

From several disks, each node sends its share into one folder and leaves a receipt there. The lead joins those into the
manifest of an ordinary checkpoint.
"""

import contextlib
import itertools
import os
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from paddle_resume.core import manifest, names
from paddle_resume.core.manifest import Manifest
from paddle_resume.errors import DamagedCheckpointError
from paddle_resume.formats import nodes
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.mirror import rotation, shares
from paddle_resume.mirror.address import Address
from paddle_resume.mirror.bucket import Missing
from paddle_resume.mirror.shares import Share
from paddle_resume.mirror.shelf import UNFINISHED, Shelf, Survey
from paddle_resume.storage import commit

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0  # between two looks for another node's work


class Source(NamedTuple):
    folder: Path
    content: Manifest
    files: frozenset[str]  # to copy


@contextlib.contextmanager
def pinned(path: Path, share: Share) -> Iterator[Source]:
    """The checkpoint in a folder that outlasts rotation. Else a slow store might never get one."""
    content = nodes.held_in(path)
    files = frozenset(shares.files_in(path)) if share.files is None else share.files
    with commit.scratch(path.parent) as folder:
        try:
            # The manifest last: if it is still the same one then, so are the files.
            for name in (*files, names.MANIFEST):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                os.link(path / name, folder / name)
        except OSError:
            folder = path
        if len({_identity_in(folder), content.identity, share.identity or content.identity}) > 1:
            raise _replaced(path)
        yield Source(folder, content, files)


def _identity_in(folder: Path) -> str:
    return manifest.read(folder / names.MANIFEST, pieces=False).identity


def _replaced(path: Path) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"{path} was replaced during its upload.")


class Upload:
    """An attempt after a failed one goes on with the first file that did not arrive.

    It raises DamagedCheckpointError if no further attempt can succeed. `pause` raises once the upload is not wanted.
    """

    def __init__(self, shelf: Shelf, path: Path, source: Source, share: Share, pause: Callable[[float], None]) -> None:
        self._shelf = shelf
        self._bucket = shelf.bucket
        self._path = path
        self._source = source
        self._share = share
        self._pause = pause
        self._folder: str | None = None
        self._sent: set[str] = set()
        self._receipts: dict[str, Manifest] = {}

    def lead(self, survey: Survey) -> Address:
        content = self._source.content
        if twin := survey.copy_of(content.identity):
            return twin.address
        self._pause(0)
        folder = self._folder = self._folder or self._free_name(survey)
        self._bucket.write(UNFINISHED + folder, self._share.token.encode())
        self._send(folder, survey.folders.get(folder, {}))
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
        pause = _FIRST_PAUSE
        while True:
            survey = self._shelf.survey(only=self._path.name)
            if twin := survey.copy_of(self._source.content.identity):
                return twin.address
            if folder := self._leads_folder(survey):
                break
            pause = self._look_again(pause)
        self._send(folder, survey.folders.get(folder, {}))
        self._pause(0)
        receipt = manifest.encode(nodes.joined([self._source.content], usable=self._source.files))
        self._bucket.write(f"{folder}/{_receipt_name(self._share.index)}", receipt)
        return self._bucket.address / folder

    def _send(self, folder: str, present: Container[str]) -> None:
        source, content, files = self._source
        self._sent = {name for name in self._sent if name in present}
        # With a state file first, not even a copy of the half-filled folder can pass for a stock checkpoint.
        for name in sorted(files - self._sent, key=lambda name: (not names.is_our_file(name), name)):
            self._pause(0)
            if not (source / name).exists():
                raise DamagedCheckpointError(f"{self._path / name} was deleted before its upload.")
            self._bucket.put(source / name, f"{folder}/{name}")
            self._sent.add(name)
        # Afterwards, because without hard links the folder may have been replaced at any time until now.
        Checkpoint(source, content).check_bytes(files & content.files.keys() if self._share.index else None)
        if _identity_in(source) != content.identity:
            raise _replaced(self._path)

    def _free_name(self, survey: Survey) -> str:
        """An earlier save of this step stays whole until this one is, so this one needs another name."""
        taken = survey.folders.keys() - rotation.clear_leftovers(self._shelf, survey)
        choices = (f"{self._path.name}.{count}" if count else self._path.name for count in itertools.count())
        return next(name for name in choices if name not in taken)

    # Between nodes.

    def _look_again(self, pause: float) -> float:
        self._pause(pause)
        return min(pause * 1.25, _LONGEST_PAUSE)

    def _leads_folder(self, survey: Survey) -> str | None:
        for folder in survey.marked:
            with contextlib.suppress(Missing):
                if self._bucket.read(UNFINISHED + folder) == self._share.token.encode():
                    return folder
        return None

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
        if any(name not in present for each in (self._source.content, *self._receipts.values()) for name in each.files):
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
