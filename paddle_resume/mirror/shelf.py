"""Which checkpoints a store holds.

A store cannot rename, so a folder there is a checkpoint from when its manifest arrives until that is deleted, and
nothing is overwritten in between.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from paddle_resume.core import manifest, names
from paddle_resume.core.manifest import Manifest
from paddle_resume.errors import CheckpointError, DamagedCheckpointError
from paddle_resume.mirror.address import Address
from paddle_resume.mirror.bucket import Bucket, Missing, Object

# Beside a folder that is being filled or emptied. It tells our leftovers from damage, and from other tools' files.
UNFINISHED = ".unfinished-"
_FOLDER = re.compile(r"(checkpoint-[0-9]{1,18})(\.[0-9]{1,9})?")


@dataclass(frozen=True)
class Copy:
    """A checkpoint in the store, as its manifest and the sizes of its objects show it."""

    address: Address
    objects: dict[str, Object]
    manifest: Manifest | None = None  # without its pieces
    fault: CheckpointError | None = None

    @property
    def name(self) -> str:
        """On a disk. In the store, a step that was saved again has a suffix."""
        return self.address.name.partition(".")[0]

    @property
    def step(self) -> int:
        return names.step_of(self.name) or 0

    @property
    def sequence(self) -> int:
        return self.manifest.sequence if self.manifest else 0

    @property
    def saves(self) -> set[str]:
        """The identities that it has on disks."""
        return set(filter(None, (self.manifest.identity, self.manifest.joined_from))) if self.manifest else set()

    @property
    def is_sound(self) -> bool:
        """As far as is known without reading the tensors."""
        return self.fault is None and names.DAMAGE_NOTE not in self.objects


@dataclass(frozen=True)
class Survey:
    copies: list[Copy]  # the last uploaded first
    folders: dict[str, dict[str, Object]]  # all that have a checkpoint's name, whoever wrote them
    marked: list[str]  # as unfinished

    @property
    def highest_sequence(self) -> int:
        return max((copy.sequence for copy in self.copies), default=0)

    def copy_of(self, identity: str) -> Copy | None:
        return next((copy for copy in self.copies if copy.is_sound and identity in copy.saves), None)


def is_folder_name(name: str) -> bool:
    return bool(_FOLDER.fullmatch(name))


class Shelf:
    def __init__(self, bucket: Bucket) -> None:
        self.bucket = bucket
        self._read: dict[tuple[str, Object], Manifest] = {}  # a long run lists the same manifests after every save

    def listing(self) -> tuple[dict[str, dict[str, Object]], list[str]]:
        """A survey's folders and marks. It reads no manifest."""
        folders: dict[str, dict[str, Object]] = defaultdict(dict)
        marked = []
        for path, found in self.bucket.objects().items():
            folder, _, name = path.partition("/")
            if name and is_folder_name(folder):
                folders[folder][name] = found
            elif path.startswith(UNFINISHED) and is_folder_name(path.removeprefix(UNFINISHED)):
                marked.append(path.removeprefix(UNFINISHED))
        return dict(folders), marked

    def survey(self, only: str | None = None) -> Survey:
        """With the name of a checkpoint, `copies` has only those of its step."""
        folders, marked = self.listing()
        copies = [
            self._examine(folder, objects)
            for folder, objects in folders.items()
            if only in (None, folder.partition(".")[0])
            if any(map(names.is_our_file, objects)) or names.MANIFEST in objects
            if names.MANIFEST in objects or folder not in marked
        ]
        # One without a readable manifest may be the newest: trying it first gets it reported.
        copies.sort(key=lambda copy: (copy.manifest is None, copy.sequence, copy.step), reverse=True)
        return Survey(copies, folders, marked)

    def _examine(self, folder: str, objects: dict[str, Object]) -> Copy:
        copy = Copy(self.bucket.address / folder, objects)
        content = self._manifest(folder, objects.get(names.MANIFEST))
        if isinstance(content, CheckpointError):
            return replace(copy, fault=content)
        copy = replace(copy, manifest=content)
        for name, file in content.files.items():
            if name not in objects or objects[name].size != file.size:
                problem = f"does not have the {file.size} bytes that were saved" if name in objects else "is missing"
                return replace(copy, fault=DamagedCheckpointError(f"{copy.address / name} {problem}."))
        return copy

    def _manifest(self, folder: str, found: Object | None) -> Manifest | CheckpointError:
        """A fault of the manifest is returned, and one of the store is raised."""
        address = self.bucket.address / folder / names.MANIFEST
        if found is None or found.size > manifest.MAX_MANIFEST_BYTES:
            return DamagedCheckpointError(f"{address} is {'too large' if found else 'missing'}.")
        if (folder, found) not in self._read:
            try:
                data = self.bucket.read(f"{folder}/{names.MANIFEST}")
            except Missing:
                return DamagedCheckpointError(f"{address} is missing.")
            try:
                self._read[folder, found] = manifest.decode(data, Path(names.MANIFEST), pieces=False)
            except CheckpointError as fault:
                return type(fault)(f"{address.parent}/{fault}")
        return self._read[folder, found]

    def remove(self, folder: str, objects: dict[str, Object]) -> None:
        """The manifest goes first, so that a kill leaves no half-deleted checkpoint."""
        self.bucket.write(UNFINISHED + folder, b"")
        for name in sorted(objects, key=lambda name: name != names.MANIFEST):
            self.bucket.delete(f"{folder}/{name}")
        self.bucket.delete(UNFINISHED + folder)
        self._read = {key: content for key, content in self._read.items() if key[0] != folder}
