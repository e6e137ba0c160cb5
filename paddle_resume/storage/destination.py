"""This module publishes an export: its folder appears whole or not at all, and never replaces a checkpoint.

`formats.export` writes the files.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from paddle_resume import formats
from paddle_resume.core import names
from paddle_resume.errors import SaveError
from paddle_resume.storage import commit, lock


def refuse_unsafe(target: Path, source: Path, *, overwrite: bool) -> None:
    """Raise if an export to `target` would destroy its source, a checkpoint, or files that `overwrite` spares."""
    real = Path(os.path.realpath(target))
    # The source may consist of links to files elsewhere.
    sources = [Path(os.path.realpath(path)) for path in (source, *source.iterdir())]
    if real.is_relative_to(sources[0]) or any(
        path.is_relative_to(real) or path.is_relative_to(_work_folder(real)) for path in sources
    ):
        raise SaveError(f"{target} and the checkpoint {source} overlap. Export to a folder of its own.")
    if not real.exists():
        return
    if not real.is_dir():
        raise SaveError(f"{target} is a file. Name a folder to export to.")
    if real.is_mount() or any(path.resolve().is_relative_to(real) for path in (Path.cwd(), Path.home())):
        raise SaveError(f"An export takes the place of its folder, and {target} is in use. Name a new folder in it.")
    if found := _find_checkpoint(real):
        raise SaveError(f"{found} is a checkpoint, which an export never replaces. Name another folder.")
    if any(real.iterdir()) and not overwrite:
        raise SaveError(
            f"{target} is not empty. Name another folder, or pass --overwrite to replace all that it holds."
        )


def _work_folder(real: Path) -> Path:
    return real.parent / f".{real.name}.exporting"


def _find_checkpoint(folder: Path) -> Path | None:
    for inner, _, _ in os.walk(folder):
        path = Path(inner)
        is_saved = any(each.is_committed(path) and not each.is_export(path) for each in formats.FORMATS)
        if is_saved or (path != folder and names.step_of(path.name) is not None):
            return path
    return None


@contextlib.contextmanager
def building(target: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield an empty folder, which becomes `target` if the block ends well."""
    real = Path(os.path.realpath(target))
    work = _work_folder(real)
    new, old = work / "new", work / "old"
    if work.is_symlink():
        raise SaveError(f"{work} is in the way. Remove that link.")
    try:
        with lock.locked(work, "Wait for that export, or name another folder."):
            _clear(work, real)
            try:
                new.mkdir()
                yield new
                for path in (*new.rglob("*"), new):
                    commit.fsync(path)
                if overwrite and real.exists():
                    real.rename(old)
                # This fails if the folder has been filled in the meantime.
                new.rename(real)
                commit.fsync(real.parent)
            finally:
                _clear(work, real)
    except OSError as error:
        raise SaveError(f"Cannot export to {target}: {error}. Mend that, or name another folder.") from error
    finally:
        with contextlib.suppress(OSError):
            work.rmdir()


def _clear(work: Path, target: Path) -> None:
    """Remove what this export, or a killed one, has left, and put back a folder that it had moved aside."""
    old = work / "old"
    if old.exists() and not target.exists():
        old.rename(target)
    elif old.exists():
        # This renames it first, so that a half-deleted folder is never put back.
        commit.delete(old)
    for path in work.iterdir():
        if path.name != names.LOCK:
            shutil.rmtree(path, ignore_errors=True)
