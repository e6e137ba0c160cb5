"""This module finds a run's snapshots, which lie outside its folder, on each node.

A note in the run's folder holds a random id, and the snapshots' folder is named after that id and the run's path.
So snapshots count for no other run, no copy of this run, and no run that takes its place.
"""

import contextlib
import os
import re
import shutil
import uuid
from pathlib import Path
from typing import NamedTuple

from paddle_resume.core import names
from paddle_resume.errors import SaveError
from paddle_resume.storage import lock
from paddle_resume.storage.describing import folder_id
from paddle_resume.storage.folder import FolderStore

_NOTE = re.compile(rb"([0-9a-f]{32}) +(-1|[0-9]{1,18})\n")
_NOTE_BYTES = 52


class Note(NamedTuple):
    """This is what a run's folder says of its snapshots."""

    id: str
    step: int = -1  # of the last checkpoint that the run committed there, or resumed from there


def read_note(run: FolderStore) -> Note | None:
    """Return the note of the run's last job, or None if that took no snapshots. Call on all ranks."""
    own = None
    with contextlib.suppress(OSError):
        if run.reads_own_folder and (path := run.location / names.SNAPSHOT_ID).is_file():
            with path.open("rb") as file:
                own = _NOTE.fullmatch(file.read(_NOTE_BYTES))
    # A new node has no note, and one that sat out the last job has an older id.
    notes = list(filter(None, run.coordinator.gather(own and Note(own[1].decode(), int(own[2])))))
    return max(notes) if len({note.id for note in notes}) == 1 else None


def write_note(run: FolderStore, note: Note) -> None:
    """Write the note to each disk. It has a fixed size, so one write replaces it whole. Call on all ranks."""
    with run.writing():
        if run.is_leader:
            file = os.open(run.location / names.SNAPSHOT_ID, os.O_WRONLY | os.O_CREAT, 0o666)
            with open(file, "wb") as stream:
                stream.write(f"{note.id} {note.step:18}\n".encode())


def folder_of(run: FolderStore, root: Path, note: Note) -> Path:
    """Return the folder of the snapshots on this node. Call on all ranks."""
    return root / f"{_prefix(run)}{note.id}"


def renew(run: FolderStore, root: Path, step: int) -> Note:
    """Delete the run's snapshots, and return the note for its new ones. Call on all ranks."""
    write_note(run, note := Note(run.coordinator.gather(uuid.uuid4().hex)[0], step))
    prefix = _prefix(run)
    with run.coordinator.together():
        for folder in root.glob(f"{prefix}*"):
            # Another container may have a live run of the same path.
            if not lock.is_held(folder):
                shutil.rmtree(folder, ignore_errors=True)
    return note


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
