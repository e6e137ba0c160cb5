"""This module tells what the folders in a run's folder hold, by their formats and by the file system."""

import contextlib
import os
from collections.abc import Container
from dataclasses import replace
from pathlib import Path, PurePath

from paddle_resume import formats
from paddle_resume.core import names
from paddle_resume.core.info import CheckpointInfo, lookup
from paddle_resume.core.manifest import checksum
from paddle_resume.errors import CheckpointError, DamagedCheckpointError, UnreadableCheckpointError
from paddle_resume.formats.checkpoint import check_link


def folder_id(path: Path) -> str:
    return checksum(os.fsencode(os.path.realpath(path)))


def was_saved_in(run: Path, info: CheckpointInfo) -> bool:
    if info.history:
        return info.history.folder == folder_id(run)
    # The stock Trainer records the path as it was typed, perhaps relative to another folder, so only the name counts.
    name = PurePath(lookup(info.metadata, str, "arguments", "output_dir") or "").name
    return name in ("", os.path.basename(os.path.abspath(run)), os.path.basename(os.path.realpath(run)))


def is_dangling(path: Path) -> bool:
    return os.path.islink(path) and not os.path.exists(path)


def numbered_folders(run: Path, but: Container[str | None] = ()) -> dict[Path, int]:
    """Return every checkpoint-N in `run` with its step, whoever wrote it, lowest first."""
    found = (name for name in formats.list_folder(run) if name not in but)
    steps = {run / name: step for name in found if (step := names.step_of(name)) is not None}
    return dict(sorted(steps.items(), key=lambda item: item[1]))


def is_committed(folder: Path) -> bool:
    return any(each.is_committed(folder) for each in formats.FORMATS)


def describe(folder: Path) -> CheckpointInfo:
    """Return what the folder's format says of it, with what only the file system knows."""
    try:
        check_link(folder)
        info = formats.describe(folder)
    except UnreadableCheckpointError as fault:
        info = CheckpointInfo(folder, folder.name, step=names.step_of(folder.name), fault=fault)
    with contextlib.suppress(OSError):
        if info.node and not info.non_finite and (folder / names.NOT_FINITE).is_file():
            info = replace(
                info, non_finite=tuple((folder / names.NOT_FINITE).read_text(errors="replace").split()) or ("a tensor",)
            )
    if info.format is None and names.PENDING_MANIFEST in formats.list_folder(folder):
        info = replace(info, fault=DamagedCheckpointError(f"{folder} is a save that was never committed."))
    # The stock Trainer writes the weights first, so under a checkpoint's name they are the start of a save.
    if (weights_only := formats.WEIGHTS.claims(folder)) and info.step is not None:
        info = replace(info, fault=DamagedCheckpointError(f"{folder} is a save that has not finished."))
    return replace(
        info,
        weights_only=weights_only,
        damage_noted=os.path.lexists(folder / names.DAMAGE_NOTE),
        is_link=os.path.islink(folder),
        saved_here=was_saved_in(folder.parent, info),
    )


def write_damage_note(folder: Path, fault: CheckpointError | None) -> None:
    """Leave a note of the fault in a checkpoint's folder, or with None remove it. The folder may be read-only."""
    note = folder / names.DAMAGE_NOTE
    with contextlib.suppress(OSError):
        note.unlink(missing_ok=True)
        if fault is not None:
            note.write_text(f"{fault}\n", errors="replace")
