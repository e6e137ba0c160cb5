"""This module finds a run's snapshots, which lie outside its folder, on each node.

A file in the run's folder holds a random id, and the snapshots' folder is named after that id and the run's path.
So snapshots count for no other run, no copy of this run, and no run that takes its place.
"""

import contextlib
import re
import shutil
import uuid
from pathlib import Path

from paddle_resume.core import names
from paddle_resume.errors import SaveError
from paddle_resume.storage import commit, lock
from paddle_resume.storage.describing import folder_id
from paddle_resume.storage.folder import FolderStore
from paddle_resume.storage.node_folders import NodeStore

_ID = re.compile(rb"[0-9a-f]{32}")


def find(run: FolderStore, root: Path) -> NodeStore | None:
    """Return the store of the snapshots that the run's last job took, or None if it took none. Call on all ranks."""
    own = None
    with contextlib.suppress(OSError):
        if run.reads_own_folder and (path := run.location / names.SNAPSHOT_ID).is_file():
            with path.open("rb") as file:
                own = _ID.match(file.read(32))
    # A new node has no id, and one that sat out the last job has an older one.
    ids = set(filter(None, run.coordinator.gather(own and own[0].decode())))
    return NodeStore(root / f"{_prefix(run)}{ids.pop()}", run.coordinator) if len(ids) == 1 else None


def renew(run: FolderStore, root: Path) -> Path:
    """Delete the run's snapshots, and return the path for its new ones. Call on all ranks."""
    new = run.coordinator.gather(uuid.uuid4().hex)[0]
    with run.writing():
        if run.is_leader:
            commit.write_durably(run.location / names.SNAPSHOT_ID, f"{new}\n".encode())
    prefix = _prefix(run)
    with run.coordinator.together():
        for folder in root.glob(f"{prefix}*"):
            # Another container may have a live run of the same path.
            if not lock.is_held(folder):
                shutil.rmtree(folder, ignore_errors=True)
    return root / f"{prefix}{new}"


def make_private(run: FolderStore, folder: Path) -> None:
    """Make the snapshots' folder on each node that lacks it. Other users of the node may not read it."""
    with run.coordinator.together():
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise SaveError(f"Cannot write to --snapshot_dir: {error}. Pass another, such as /dev/shm.") from error


def forget(run: FolderStore) -> None:
    """Make the run's snapshots count no more. Call on all ranks."""
    with run.writing():
        if run.is_leader:
            (run.location / names.SNAPSHOT_ID).unlink(missing_ok=True)


def _prefix(run: FolderStore) -> str:
    return f"paddle_resume-{run.coordinator.gather(folder_id(run.location))[0]}-"
