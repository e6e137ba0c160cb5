"""Before a resume: bringing a folder on the disk up to the store's newest sound checkpoint."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from paddle_resume.errors import (
    CheckpointNotFoundError,
    DamagedCheckpointError,
    IncompatibleCheckpointError,
    MirrorError,
    listed,
)
from paddle_resume.log import logger
from paddle_resume.mirror import download, shelf
from paddle_resume.mirror.address import Address
from paddle_resume.mirror.bucket import Bucket
from paddle_resume.mirror.shelf import Copy, Shelf
from paddle_resume.store import catalog, commit, nodes
from paddle_resume.store.catalog import Entry
from paddle_resume.store.checkpoint import Checkpoint

# For how long a request is repeated when somebody waits for it.
PATIENCE_SECONDS = 30.0


class OnNodes(NamedTuple):
    """What the disks of several nodes hold between them."""

    saves: list[Entry]  # newest first
    whole: Entry | None  # the newest of them that can be loaded


def catch_up(bucket: Bucket, run: Path, on_nodes: OnNodes | None = None) -> None:
    """Afterwards, what "auto" takes in `run` is the newest sound checkpoint of both places."""
    commit.tidy(run)
    local = on_nodes.saves if on_nodes else catalog.scan(run)
    try:
        _catch_up(bucket, run, local, (lambda entry: entry is on_nodes.whole) if on_nodes else _reads_through)
    except MirrorError as error:
        if not (local or catalog.scan(run)):
            raise MirrorError(
                f"{error} {run} holds no checkpoint, and the mirror may, so training does not start. Check the URL, "
                "the endpoint and the keys, or pass --resume_from_checkpoint false to start fresh."
            ) from None
        logger.warning(f"{error} Resuming from {run}, although the mirror may hold a newer checkpoint.")


def _catch_up(bucket: Bucket, run: Path, local: list[Entry], can_be_loaded: Callable[[Entry], bool]) -> None:
    survey = Shelf(bucket).survey()
    if not local and not survey.copies and (others := sorted(survey.folders.keys() - set(survey.marked))):
        logger.warning(f"In {bucket.address}, {listed(others)} did not come from paddle_resume, and is not resumed.")
    faults, left = [], _ranked(local, survey.copies)
    for copy in survey.copies:
        while left and copy.manifest and left[0][0] >= copy.sequence:
            if can_be_loaded(left.pop(0)[1]):
                return
        if (fault := _fetch(bucket, copy, run, take_notes=True)) is None:
            _fetch_best(bucket, copy, survey.copies, run)
            return
        faults.append(fault)
    if faults and not local:
        raise catalog.all_damaged(bucket.address, faults)


def _ranked(local: list[Entry], copies: list[Copy]) -> list[tuple[int, Entry]]:
    """Our local checkpoints, newest first. One that was uploaded has its copy's number, and so have all after it."""
    numbers = {save: copy.sequence for copy in reversed(copies) for save in copy.saves}
    ranked, number = [], 0
    for entry in reversed(local):
        if entry.identity:
            number = max(number, entry.sequence or 0, numbers.get(entry.identity, 0))
            ranked.append((number, entry))
    return ranked[::-1]


def _reads_through(entry: Entry) -> bool:
    """A load that found the damage later could only fall back to what is on the disk."""
    if entry.node and not nodes.stands_alone(entry.path):
        return False
    try:
        Checkpoint(entry.path).check_bytes()
    except DamagedCheckpointError as fault:
        catalog.warn_damaged(entry.path, fault)
        catalog.note_damage(entry.path, fault)
        return False
    return True


def _fetch(bucket: Bucket, copy: Copy, run: Path, *, take_notes: bool) -> DamagedCheckpointError | None:
    if isinstance(copy.fault, IncompatibleCheckpointError):
        raise copy.fault
    if copy.fault is None:
        size = sum(found.size for found in copy.objects.values())
        logger.info(f"Downloading {copy.address} into {run}: {size / 1e6:,.1f} MB.")
    fault = None
    try:
        download.install(bucket, copy, run)
    except DamagedCheckpointError as found:
        catalog.warn_damaged(copy.address, fault := found)
    if take_notes and copy.fault is None:
        download.note_damage(bucket, copy, fault)
    return fault


def _fetch_best(bucket: Bucket, copy: Copy, beside: list[Copy], run: Path) -> None:
    """--load_best_model_at_end will want it, and retention protects only a best that it knows."""
    best = copy.manifest.metadata.get("best") if copy.manifest else None
    name = best.get("name") if isinstance(best, dict) else None
    found = next((each for each in beside if each.name == name and each.sequence < copy.sequence), None)
    if found and _is_lacking(run / found.name):
        try:
            download.install(bucket, found, run)
        except DamagedCheckpointError as fault:
            catalog.warn_damaged(found.address, fault)


def _is_lacking(path: Path) -> bool:
    """A node's folder may need a disk that is gone."""
    return not catalog.contents(path) or bool(catalog.examine(path, 0).node and not nodes.stands_alone(path))


def names_one(address: Address) -> bool:
    return shelf.is_folder_name(address.name)


def named(address: Address, patience: float) -> tuple[Bucket, list[Copy], list[Copy]]:
    """The store, all checkpoints of the run, and those that a URL stands for: a run's, or exactly one."""
    is_one = names_one(address)
    bucket = Bucket(address.parent if is_one else address, patience)
    copies = Shelf(bucket).survey().copies
    meant = [copy for copy in copies if not is_one or address.name in (copy.name, copy.address.name)]
    if not meant:
        advice = f"{bucket.address} holds {listed(copy.name for copy in copies)}." if copies else "Check the URL."
        raise CheckpointNotFoundError(f"{address} holds no checkpoint. {advice}")
    return bucket, copies, [max(meant, key=lambda copy: copy.sequence)] if is_one else meant


def bring(address: Address, folder: Path, patience: float, *, with_best: bool = True) -> Path:
    """Download what a URL stands for into `folder`. The store may be somebody else's, so nothing is written there."""
    bucket, copies, meant = named(address, patience)
    commit.tidy(folder)
    faults: list[DamagedCheckpointError] = []
    for copy in meant:
        if (fault := _fetch(bucket, copy, folder, take_notes=False)) is None:
            if with_best:
                _fetch_best(bucket, copy, copies, folder)
            return folder / copy.name
        faults.append(fault)
    raise faults[0] if names_one(address) else catalog.all_damaged(address, faults)
