"""Copying one checkpoint out of the store."""

import contextlib
from collections.abc import Container
from pathlib import Path, PurePosixPath

from paddle_resume.core import names
from paddle_resume.errors import DamagedCheckpointError, MirrorError
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.manager import catalog
from paddle_resume.mirror.bucket import Bucket, Missing
from paddle_resume.mirror.shares import NOT_COPIED
from paddle_resume.mirror.shelf import Copy
from paddle_resume.storage import commit


def fill(bucket: Bucket, copy: Copy, folder: Path, wanted: Container[str] | None = None) -> None:
    """The objects as they are, unchecked. One that is not `wanted` becomes a hole of its size."""
    folder.mkdir(exist_ok=True)
    for name, found in copy.objects.items():
        # In a store, a name can be both a file and a folder.
        above = {parent.as_posix() for parent in PurePosixPath(name).parents}
        if name in NOT_COPIED[1:] or above & {*copy.objects, *NOT_COPIED}:
            continue
        file = folder / name
        if wanted is None or name in wanted:
            try:
                bucket.get(f"{copy.address.name}/{name}", file)
            except Missing:
                file.unlink()
        else:
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("wb") as hole:
                hole.truncate(found.size)


def install(bucket: Bucket, copy: Copy, run: Path) -> Path:
    """Download, check every byte, and commit as a save does."""
    if copy.fault:
        raise copy.fault
    target = run / copy.name
    with commit.scratch(run) as staging:
        fill(bucket, copy, staging)
        try:
            checkpoint = Checkpoint(staging)
            checkpoint.check_bytes()
        except DamagedCheckpointError as fault:
            raise DamagedCheckpointError(str(fault).replace(str(staging), str(copy.address))) from None
        for path in staging.rglob("*"):
            commit.fsync(path)
        # A node's folder that was never confirmed still has the one before it beside it.
        commit.retire_replaced(target)
        keep_as = commit.kept_as(target, is_stock=catalog.is_stock(target))
        commit.commit(staging, target, checkpoint.manifest, stale=catalog.contents(target), keep_as=keep_as)
    return target


def note_damage(bucket: Bucket, copy: Copy, fault: DamagedCheckpointError | None) -> None:
    """So that it no longer counts towards the limit, or with None counts again. The keys may be for reading only."""
    note = f"{copy.address.name}/{names.DAMAGE_NOTE}"
    with contextlib.suppress(MirrorError):
        if fault:
            bucket.write(note, f"{fault}\n".encode(errors="replace"))
        elif names.DAMAGE_NOTE in copy.objects:
            bucket.delete(note)
