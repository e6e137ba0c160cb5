"""Which checkpoint a path stands for. Unlike a resume, this leaves no note in a damaged one."""

import os
from pathlib import Path

from paddle_resume.core import names
from paddle_resume.errors import CheckpointNotFoundError, DamagedCheckpointError, listed
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.formats.stock import folders
from paddle_resume.formats.stock_checkpoint import open_stock
from paddle_resume.manager import catalog
from paddle_resume.offline import checking
from paddle_resume.offline.meter import Meter, silent


def is_checkpoint(path: Path) -> bool:
    """As opposed to a run's folder, which may also hold the weights of its final save_model()."""
    if catalog.is_ours(path):
        return True
    is_a_save = names.PENDING_MANIFEST in catalog.contents(path) or folders.has_weights(path) or catalog.is_stock(path)
    return is_a_save and not catalog.numbered_folders(path)


def nothing_at(path: Path) -> CheckpointNotFoundError:
    if os.path.isfile(path):
        return CheckpointNotFoundError(f"{path} is a file. Pass the folder of a checkpoint or of a run.")
    problem = "holds no checkpoint" if os.path.isdir(path) else "does not exist"
    beside = [folder.name for folder in reversed(catalog.numbered_folders(path.parent)) if folder != path]
    advice = f"{path.parent} holds {listed(beside)}." if beside else "Pass the folder of a checkpoint or of a run."
    return CheckpointNotFoundError(f"{path} {problem}. {advice}")


def obstacle(path: Path, meter: Meter = silent, *, thorough: bool) -> DamagedCheckpointError | None:
    """Why a resume would pass `path` over. Without `thorough`, bytes are read only where a load found damage."""
    fault = (catalog.examine if catalog.is_ours(path) else catalog.examine_stock)(path, 0).fault
    if isinstance(fault, DamagedCheckpointError):
        return fault
    if fault:
        raise fault
    must_read = thorough or catalog.has_damage_note(path)
    return DamagedCheckpointError(problem) if must_read and (problem := checking.check(path, meter).obstacle) else None


def newest_sound(run: Path, meter: Meter = silent, *, thorough: bool = False) -> Path:
    """What "auto" takes."""
    faults = []
    for path in catalog.candidates(run):
        if (fault := obstacle(path, meter, thorough=thorough)) is None:
            return path
        catalog.warn_damaged(path, fault)
        faults.append(fault)
    raise catalog.all_damaged(run, faults) if faults else nothing_at(run)


def chosen(path: Path, meter: Meter = silent) -> Path:
    return path if is_checkpoint(path) else newest_sound(path, meter)


def opened(path: Path, meter: Meter = silent, *, weights_only: bool = False) -> Checkpoint:
    """With all its tensor files in place. `weights_only` spares a stock checkpoint's optimizer from being refused."""
    path = chosen(path, meter)
    if names.PENDING_MANIFEST in catalog.contents(path):
        raise DamagedCheckpointError(f"{path} is a save that was never committed. Pass another checkpoint.")
    if not catalog.is_ours(path):
        return open_stock(path, weights_only=weights_only)
    checkpoint = Checkpoint(path)
    checkpoint.check_sizes()
    return checkpoint
