"""This module copies one checkpoint into an object store.

From several disks, each node sends its share of the files into one folder and leaves a receipt there. The first node
leads: it names the folder, and joins the receipts into the manifest of an ordinary checkpoint.
"""

import contextlib
import itertools
from collections.abc import Callable, Container
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from paddle_resume.core import manifest, names
from paddle_resume.core.manifest import Manifest
from paddle_resume.core.user_input import Url, stays_inside
from paddle_resume.errors import DamagedCheckpointError, MirrorError, listed
from paddle_resume.formats import nodes
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.storage.base import Staging
from paddle_resume.storage.bucket import Archived, Missing

if TYPE_CHECKING:
    from paddle_resume.storage.object_store import Listing, ObjectStore

# An object with this prefix lies beside a folder that is being filled or emptied.
# It tells our leftovers from damage, and from the files of other tools.
UNFINISHED = ".unfinished-"
NOT_COPIED = (names.PENDING_MANIFEST, names.DAMAGE_NOTE, names.UNCONFIRMED)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0  # between two looks for another node's work


@dataclass(frozen=True)
class Share:
    """One node's work in an upload. The default is all of it."""

    token: str = ""  # the other nodes find the lead's folder by it
    index: int = 0
    count: int = 1
    files: frozenset[str] | None = None  # None stands for all that the node has
    identity: str | None = None  # of the save, since a node's folder may be replaced before its upload begins

    def files_in(self, folder: Path) -> frozenset[str]:
        """Return the names of the files to send. The manifest is not among them, because it goes last."""
        if self.files is not None:
            return self.files
        paths = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
        found = {path.relative_to(folder).as_posix() for path in paths} - {names.MANIFEST, *NOT_COPIED}
        return frozenset(name for name in found if stays_inside(name) and names.node_of(name) is None)


WHOLE = Share()


def check_unchanged(folder: Path, name: str, *identities: str | None) -> None:
    """Raise unless the folder still holds the save that is being uploaded."""
    if {manifest.read(folder / names.MANIFEST, pieces=False).identity} != set(filter(None, identities)):
        raise DamagedCheckpointError(f"{name} was replaced during its upload.")


class Upload:
    """The progress of one upload. After a failure, `run` goes on with the first file that did not arrive.

    It raises `DamagedCheckpointError` if no further attempt can succeed. `pause` raises once the upload is not wanted.
    """

    def __init__(
        self, store: "ObjectStore", staging: Staging, content: Manifest, share: Share, pause: Callable[[float], None]
    ) -> None:
        self.staging = staging
        self._store = store
        self._bucket = store.bucket
        self._content = content
        self._share = share
        self._files = share.files_in(staging.folder)
        self._pause = pause
        self._folder: str | None = None
        self._sent: set[str] = set()
        self._checked: set[str] = set()
        self._receipts: dict[str, Manifest] = {}

    def run(self) -> Url:
        return self._follow() if self._share.index else self._lead()

    def _lead(self) -> Url:
        content, listing = self._content, self._store.list_objects()
        if uploaded := self._find_uploaded(listing):
            return uploaded
        self._pause(0)
        folder = self._folder = self._folder or self._free_name(listing)
        self._bucket.write(UNFINISHED + folder, self._share.token.encode())
        self._send(folder, listing.folders.get(folder, {}))
        if self._share.count > 1:
            self._collect_receipts(folder)
        if content.node:
            content = self._joined(content)
        self._pause(0)
        # A run that started fresh, or while the store was away, may have given out numbers that are taken there.
        sequence = max(content.sequence, self._store.highest_sequence + 1)
        self._bucket.write(f"{folder}/{names.MANIFEST}", manifest.encode(replace(content, sequence=sequence)))
        if not (uploaded := self._find_uploaded(self._store.list_objects(), only=self.staging.name)):
            self._checked.clear()
            self._bucket.delete(f"{folder}/{names.MANIFEST}")
            raise self._not_as_sent(folder, "the checkpoint")
        self._bucket.delete(UNFINISHED + folder)
        return uploaded

    def _follow(self) -> Url:
        pause = _FIRST_PAUSE
        while True:
            listing = self._store.list_objects()
            if uploaded := self._find_uploaded(listing, only=self.staging.name):
                return uploaded
            if folder := self._find_leads_folder(listing):
                break
            pause = self._look_again(pause)
        self._send(folder, listing.folders.get(folder, {}))
        self._pause(0)
        receipt = manifest.encode(nodes.joined([self._content], usable=self._files))
        self._bucket.write(f"{folder}/{_receipt_name(self._share.index)}", receipt)
        return self._bucket.address / folder

    def _find_uploaded(self, listing: "Listing", only: str | None = None) -> Url | None:
        for info in self._store.describe_all(listing, only):
            if info.is_intact and self._content.identity in (info.identity, info.joined_from):
                return self._bucket.address / info.path.name
        return None

    def _send(self, folder: str, present: Container[str]) -> None:
        source, content = self.staging.folder, self._content
        self._sent = {name for name in self._sent if name in present}
        self._checked &= self._sent
        # With a state file first, not even a copy of the half-filled folder can pass for a stock checkpoint.
        for name in sorted(self._files - self._sent, key=lambda name: (not names.is_our_file(name), name)):
            self._pause(0)
            if not (source / name).exists():
                raise DamagedCheckpointError(f"{source / name} was deleted before its upload.")
            self._bucket.put(source / name, f"{folder}/{name}")
            self._sent.add(name)
        Checkpoint(source, content).check_bytes(self._files & content.files.keys() if self._share.index else None)
        # Without hard links, the source is the checkpoint's own folder, which a save may have replaced until now.
        if source.name == self.staging.name:
            check_unchanged(source, str(source), content.identity)
        self._check_arrived(folder)

    def _check_arrived(self, folder: str) -> None:
        """Compare the objects with the files. A store may answer that all is well, and keep other bytes."""
        present = self._store.list_objects().folders.get(folder, {})
        for name in sorted((self._files - self._checked) & present.keys()):
            self._pause(0)
            if self._bucket.matches(self.staging.folder / name, f"{folder}/{name}", present[name]):
                self._checked.add(name)
        if wrong := self._files - self._checked:
            self._sent -= wrong
            raise self._not_as_sent(folder, listed(sorted(wrong), most=3))

    def _not_as_sent(self, folder: str, what: str) -> MirrorError:
        return MirrorError(
            f"{self._bucket.address / folder} does not hold {what} as it was sent. "
            "Check the store, any proxy before it, and that AWS_REQUEST_CHECKSUM_CALCULATION is not set."
        )

    def _free_name(self, listing: "Listing") -> str:
        """Return an unused name, because an earlier save of this step must stay whole until this one is."""
        taken, name = listing.folders.keys() - self._store.clear_leftovers(listing), self.staging.name
        choices = (f"{name}.{count}" if count else name for count in itertools.count())
        return next(choice for choice in choices if choice not in taken)

    # Between nodes.

    def _look_again(self, pause: float) -> float:
        self._pause(pause)
        return min(pause * 1.25, _LONGEST_PAUSE)

    def _find_leads_folder(self, listing: "Listing") -> str | None:
        for folder in listing.marked:
            with contextlib.suppress(Missing, Archived):
                if self._bucket.read(UNFINISHED + folder) == self._share.token.encode():
                    return folder
        return None

    def _collect_receipts(self, folder: str) -> None:
        wanted, pause = [_receipt_name(index) for index in range(1, self._share.count)], _FIRST_PAUSE
        while True:
            folders, marked = self._store.list_objects()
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
        if any(name not in present for each in (self._content, *self._receipts.values()) for name in each.files):
            raise gone

    def _joined(self, own: Manifest) -> Manifest:
        parts = [own, *self._receipts.values()]
        if not nodes.is_whole(content := nodes.joined(parts), parts):
            raise DamagedCheckpointError(
                f"The intact folders of {self.staging.name} on the nodes do not add up to all of it."
            )
        return replace(content, node=None, joined_from=own.identity)


def _receipt_name(index: int) -> str:
    return f".receipt-{index}"
