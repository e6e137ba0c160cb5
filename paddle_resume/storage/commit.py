"""This module adds and deletes checkpoint folders in steps that a kill at any instant leaves usable."""

import atexit
import contextlib
import errno
import os
import shutil
import threading
import time
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path

from paddle_resume.core import manifest, names
from paddle_resume.core.manifest import Manifest
from paddle_resume.errors import CheckpointError
from paddle_resume.formats import NATIVE, list_folder
from paddle_resume.log import logger

_DELETION_PATIENCE_SECONDS = 30.0

_deleting: set[threading.Thread] = set()
_in_use: dict[str, Path] = {}  # the scratch folders of this process, by name
os.register_at_fork(after_in_child=_in_use.clear)


def fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE file systems have no fsync for folders.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP) or not path.is_dir():
            raise
    finally:
        os.close(descriptor)


def write_durably(path: Path, data: bytes) -> None:
    path.write_bytes(data)
    fsync(path)


def new_staging(run: Path) -> Path:
    """Make a staging folder. Each attempt has its own, so that the receipts of a crashed one never count."""
    staging = run / f"{names.STAGING}{uuid.uuid4().hex}"
    staging.mkdir(parents=True)
    return staging


@contextlib.contextmanager
def scratch(run: Path) -> Iterator[Path]:
    """Lend a staging folder that `tidy` leaves alone for as long as this process lives."""
    folder = new_staging(run)
    _in_use[folder.name] = folder
    try:
        yield folder
    finally:
        _remove(folder)
        del _in_use[folder.name]


@atexit.register
def _remove_scratch() -> None:
    """Remove what daemon threads still use at exit, since hard links there would hold on to disk space."""
    for folder in list(_in_use.values()):
        _remove(folder)


def commit(
    staging: Path, target: Path, content: Manifest, *, stale: Collection[str] = (), keep_as: str | None = None
) -> None:
    """Make `staging`, whose files are on disk, the checkpoint `target`.

    `stale` names the files that `target` held before the save began. A checkpoint that is there already is deleted,
    unless `keep_as` gives a prefix to rename it with. On several disks, it stays until `retire_replaced`.
    """
    encoded = manifest.encode(content)
    if content.node:
        write_durably(staging / names.UNCONFIRMED, b"")
        write_durably(staging / content.node.manifest_name, encoded)
    write_durably(staging / names.MANIFEST, encoded)
    fsync(staging)
    old = None
    if keep_as:
        old = target.rename(target.with_name(f"{keep_as}{target.name}-{uuid.uuid4().hex[:8]}"))
    elif NATIVE.is_committed(target):
        old = target.rename(names.replaced(target))
    if not _rename(staging, target):
        _move_into(staging, target, content, stale)
    fsync(target.parent)
    if old and keep_as:
        logger.warning(f"{target.name} was saved anew. What was there before is now {old}.")
    elif old and not content.node:
        _retire(old, target)


def confirm(target: Path, non_finite: Collection[str] = ()) -> None:
    """Record that every node has committed its folder of this save, and what is `non_finite` only on other nodes."""
    if non_finite:
        write_durably(target / names.NOT_FINITE, "\n".join(non_finite).encode(errors="replace"))
    (target / names.UNCONFIRMED).unlink()
    fsync(target)


def retire_replaced(target: Path) -> None:
    if (old := names.replaced(target)).exists():
        _retire(old, target)


def take_back(target: Path) -> None:
    """Undo this node's commit, because another node will never make its own. What it replaced comes back."""
    (target / names.MANIFEST).rename(target / names.PENDING_MANIFEST)
    fsync(target)
    _clear_pending(target)
    if (old := names.replaced(target)).exists():
        _bring_back(old, target)
    else:
        with contextlib.suppress(OSError):
            target.rmdir()


def _rename(staging: Path, target: Path) -> bool:
    """Commit by one rename. If a script has made `target`, mark that folder as pending and return False."""
    while True:
        with contextlib.suppress(FileNotFoundError):
            (staging / names.MANIFEST).rename(target / names.PENDING_MANIFEST)
            return False
        try:
            staging.rename(target)
            return True
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise


def _move_into(staging: Path, target: Path, content: Manifest, stale: Collection[str]) -> None:
    fsync(target)
    for name in os.listdir(staging):
        source, destination = staging / name, target / name
        # What a script wrote during the save wins, as it would after a blocking save.
        if name in content.files or name in stale or not destination.exists():
            if source.is_dir() and destination.is_dir():
                shutil.rmtree(destination)
            source.replace(destination)
    fsync(target)
    (target / names.PENDING_MANIFEST).rename(target / names.MANIFEST)
    fsync(target)
    shutil.rmtree(staging, ignore_errors=True)


def _retire(old: Path, new: Path) -> None:
    """Delete a replaced checkpoint, after moving the files that scripts added to it into the new one."""
    with contextlib.suppress(CheckpointError):
        content = manifest.read(old / names.MANIFEST)
        for name in set(os.listdir(old)) - {*content.files, *content.side_files, *os.listdir(new)}:
            if not (content.node and names.is_of_a_node(name)):
                (old / name).rename(new / name)
    delete(old)


def delete(folder: Path) -> None:
    _remove(withdraw(folder))


def discard(staging: Path) -> None:
    """Delete a staging folder if it is still there. After the rename, an overdue writer can no longer commit it."""
    with contextlib.suppress(OSError):
        delete(staging)


def delete_in_background(folder: Path) -> None:
    """Unlist a checkpoint now, and remove its files while training goes on. `tidy` clears what an exit leaves."""
    doomed = withdraw(folder)

    def work() -> None:
        shutil.rmtree(doomed, ignore_errors=True)
        _deleting.discard(thread)

    # A daemon, so that a hung disk cannot keep the process from exiting.
    thread = threading.Thread(target=work, name="paddle_resume deletion", daemon=True)
    _deleting.add(thread)
    thread.start()


@atexit.register
def wait_for_deletions(seconds: float = _DELETION_PATIENCE_SECONDS) -> None:
    """Wait for the deletions in the background. One that outlasts `seconds` is not waited for again."""
    deadline = time.monotonic() + seconds
    for thread in _deleting.copy():
        _deleting.discard(thread)
        if thread.is_alive():
            thread.join(max(deadline - time.monotonic(), 0))


def withdraw(folder: Path) -> Path:
    """Rename a folder before its deletion, so that a kill leaves no half-deleted checkpoint."""
    doomed = folder.rename(folder.with_name(f"{names.DELETING}{uuid.uuid4().hex}"))
    fsync(folder.parent)
    return doomed


def _remove(folder: Path) -> None:
    if folder.is_symlink():
        folder.unlink()
    else:
        shutil.rmtree(folder, ignore_errors=True)


def tidy(run: Path) -> None:
    """Clear away what a killed save left in `run`."""
    for folder in (run / name for name in list_folder(run) if names.step_of(name) is not None):
        if names.PENDING_MANIFEST in list_folder(folder):
            _clear_pending(folder)
    for path in (run / name for name in list_folder(run)):
        if path.name.startswith((names.STAGING, names.DELETING)) and path.name not in _in_use:
            _remove(path)
        elif (original := names.original(path)) != path:
            if not NATIVE.is_committed(original):
                _bring_back(path, original)
            elif not os.path.lexists(original / names.UNCONFIRMED):
                _retire(path, original)


def _clear_pending(folder: Path) -> None:
    """Remove the files of a save that was not committed. Files that a script put there stay."""
    with contextlib.suppress(CheckpointError):
        content = manifest.read(folder / names.PENDING_MANIFEST)
        of_node = (names.UNCONFIRMED, names.NOT_FINITE, content.node.manifest_name) if content.node else ()
        for name in {*content.files, *content.side_files, *of_node}.intersection(os.listdir(folder)):
            (folder / name).unlink()
    (folder / names.PENDING_MANIFEST).unlink()


def _bring_back(old: Path, target: Path) -> None:
    if target.exists():
        delete(target)
    old.rename(target)
