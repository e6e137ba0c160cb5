"""Before a resume: bringing a folder on the disk up to the store's newest sound checkpoint."""

from pathlib import Path
from typing import NamedTuple

from paddle_resume.core import manifest, names
from paddle_resume.core.manifest import Manifest
from paddle_resume.errors import (
    CheckpointNotFoundError,
    DamagedCheckpointError,
    IncompatibleCheckpointError,
    MirrorError,
    listed,
)
from paddle_resume.formats import nodes
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.log import logger
from paddle_resume.manager import catalog
from paddle_resume.manager.catalog import Entry
from paddle_resume.mirror import download, shelf
from paddle_resume.mirror.address import Address
from paddle_resume.mirror.bucket import Bucket
from paddle_resume.mirror.shelf import Copy, Shelf
from paddle_resume.storage import commit

# For how long a request is repeated when somebody waits for it.
PATIENCE_SECONDS = 30.0


class OnNodes(NamedTuple):
    """What the disks of several nodes hold between them."""

    saves: list[Entry]  # newest first
    whole: Entry | None = None  # the newest of them that can be loaded
    lost_best: str | None = None  # the name of that one's best checkpoint, unless that can be loaded too


def catch_up(bucket: Bucket, run: Path, on_nodes: OnNodes | None = None) -> None:
    """Afterwards, what "auto" takes in `run` is the newest sound checkpoint of both places."""
    commit.tidy(run)
    local = on_nodes.saves if on_nodes else catalog.scan(run)
    try:
        _catch_up(bucket, run, local, on_nodes)
    except MirrorError as error:
        # The store may have gone away after the download, while the best checkpoint was being fetched.
        if not ((on_nodes and on_nodes.whole) or any(map(_needs_no_other, catalog.scan(run)))):
            raise MirrorError(
                f"{error} {run} holds no whole checkpoint, and the mirror may, so training does not start. Check the "
                "URL, the endpoint and the keys, or pass --resume_from_checkpoint false to start fresh."
            ) from None
        logger.warning(f"{error} Resuming from {run}, although the mirror may hold a newer checkpoint.")


def _catch_up(bucket: Bucket, run: Path, local: list[Entry], on_nodes: OnNodes | None) -> None:
    survey = Shelf(bucket).survey()
    if not local and not survey.copies and (others := sorted(survey.folders.keys() - set(survey.marked))):
        logger.warning(f"In {bucket.address}, {listed(others)} did not come from paddle_resume, and is not resumed.")
    faults, left = [], _ranked(local, survey.copies)
    for copy in survey.copies:
        while left and copy.manifest and left[0][0] >= copy.sequence:
            entry = left.pop(0)[1]
            if entry is on_nodes.whole if on_nodes else _reads_through(entry):
                best = (
                    on_nodes.lost_best
                    if on_nodes
                    else best_of(manifest.read(entry.path / names.MANIFEST, pieces=False))
                )
                _fetch_best(bucket, best, entry.sequence or 0, survey.copies, run)
                return
        if (fault := _fetch(bucket, copy, run, take_notes=True)) is None:
            _fetch_best(bucket, best_of(copy.manifest), copy.sequence, survey.copies, run)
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


def _needs_no_other(entry: Entry) -> bool:
    return not entry.node or nodes.stands_alone(entry.path)


def _reads_through(entry: Entry) -> bool:
    """A load that found the damage later could only fall back to what is on the disk."""
    if not _needs_no_other(entry):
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


def best_of(content: Manifest | None) -> str | None:
    best = content.metadata.get("best") if content else None
    name = best.get("name") if isinstance(best, dict) else None
    return name if isinstance(name, str) and names.step_of(name) is not None else None


def _fetch_best(bucket: Bucket, name: str | None, before: int, copies: list[Copy], run: Path) -> None:
    """--load_best_model_at_end will want it, and retention protects only a best that it knows."""
    found = next((each for each in copies if each.name == name and each.sequence < before), None)
    if found and _is_lacking(run / found.name):
        try:
            download.install(bucket, found, run)
        except DamagedCheckpointError as fault:
            catalog.warn_damaged(found.address, fault)


def _is_lacking(path: Path) -> bool:
    """A node's folder may need a disk that is gone."""
    return not catalog.contents(path) or not _needs_no_other(catalog.examine(path, 0))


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
                _fetch_best(bucket, best_of(copy.manifest), copy.sequence, copies, folder)
            return folder / copy.name
        faults.append(fault)
    raise faults[0] if names_one(address) else catalog.all_damaged(address, faults)
