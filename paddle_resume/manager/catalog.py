"""Which checkpoints a run's folder holds, and which of them is the newest."""

import contextlib
import os
from dataclasses import dataclass, replace
from pathlib import Path

from paddle_resume.core import manifest, names
from paddle_resume.errors import CheckpointError, DamagedCheckpointError, IncompatibleCheckpointError, listed
from paddle_resume.formats import nodes
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.formats.stock import description, folders
from paddle_resume.formats.stock.description import Description
from paddle_resume.formats.stock.file_names import TRAINER_STATE, TRAINING_ARGS
from paddle_resume.formats.stock_checkpoint import check_stock
from paddle_resume.log import logger


@dataclass(frozen=True)
class Entry:
    """A checkpoint, as its manifest and its file sizes show it. One of the stock Trainer has a description instead."""

    path: Path
    step: int  # by the folder's name
    sequence: int | None = None  # None if the manifest cannot be read
    renamed: bool = False  # the folder does not have the name that its save gave it
    fault: CheckpointError | None = None
    stock: Description | None = None  # set if the stock Trainer wrote it; it then has no sequence number
    after_stock: tuple[str, ...] = ()  # as in the manifest
    metric: manifest.Metric | None = None
    identity: str | None = None  # of the save
    node: manifest.Node | None = None
    nodes: frozenset[int | None] = frozenset()  # whose folders this one is, or was put together from
    saved_at: str = ""
    origins: tuple[str, ...] = ()  # as in the manifest
    unconfirmed: bool = False  # its node does not know whether the others committed too
    needs_others: bool = False  # it is unconfirmed, and not whole by itself
    damage_noted: bool = False

    @property
    def is_sound(self) -> bool:
        """As far as is known without reading the tensors."""
        return self.fault is None and not self.damage_noted


def clean_path(path: str | os.PathLike[str]) -> Path:
    """A path as people type it. Stray spaces count only if the folder's name really has them."""
    text = os.fspath(path)
    if not os.path.lexists(os.path.expanduser(text)):
        text = text.strip().removeprefix("\ufeff").strip()
    return Path(os.path.expanduser(text))


def contents(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{folder} cannot be listed: {error}.") from error


def is_ours(folder: Path) -> bool:
    """Whether a commit of ours finished here. The checkpoint may have been damaged since."""
    found = contents(folder)
    if names.PENDING_MANIFEST in found:
        return False
    return any(map(names.is_our_file, found)) or manifest.looks_like_one(folder / names.MANIFEST)


def is_stock(folder: Path) -> bool:
    """Whether the stock Trainer saved here. Weights alone may be a script's, beside a save that never committed."""
    found = contents(folder)
    has_more = folders.has_weights(folder) or folders.has_more_than_weights(folder)
    return TRAINER_STATE in found and has_more and names.PENDING_MANIFEST not in found and not is_ours(folder)


def was_begun_by_stock(folder: Path) -> bool:
    """Also if that save did not finish. The stock Trainer writes its flags before any tensor."""
    found = contents(folder)
    return is_stock(folder) or (TRAINING_ARGS in found and names.PENDING_MANIFEST not in found and not is_ours(folder))


def numbered_folders(run: Path) -> dict[Path, int]:
    """Every checkpoint-N, whoever wrote it, with its step, lowest first."""
    steps = {run / name: step for name in contents(run) if (step := names.step_of(name)) is not None}
    return dict(sorted(steps.items(), key=lambda item: item[1]))


def scan(run: Path) -> list[Entry]:
    """The checkpoints in `run`, ours and the stock Trainer's, the last saved first."""
    stock = [examine_stock(path, step) for path, step in reversed(numbered_folders(run).items()) if is_stock(path)]
    return newest_first(_scan_ours(run), stock)


def newest_first(ours: list[Entry], stock: list[Entry]) -> list[Entry]:
    stock = sorted(stock, key=lambda entry: (_step_reached(entry), not entry.renamed), reverse=True)
    entries = []
    # A download has the number of the nodes' folders that it stands in for.
    for entry in sorted(ours, key=lambda entry: (entry.sequence or 0, not entry.renamed, not entry.node), reverse=True):
        entries += [other for other in stock if _came_after(other, entry)]
        stock = [other for other in stock if not _came_after(other, entry)]
        entries.append(entry)
    return entries + stock


def _step_reached(entry: Entry) -> int:
    return entry.stock.global_step or entry.step if entry.stock else entry.step


def _came_after(stock: Entry, ours: Entry) -> bool:
    """Stock saves have no sequence number. One that ours did not know and that got further is from a later run.

    A higher step alone proves nothing after a roll-back, and a new folder alone may be an old one from a backup.
    """
    return _step_reached(stock) > ours.step and not (stock.stock and stock.stock.fingerprint in ours.after_stock)


def stock_fingerprints(run: Path) -> tuple[str, ...]:
    return tuple(description.fingerprint(path) for path in numbered_folders(run) if is_stock(path))


def examine_stock(path: Path, step: int) -> Entry:
    found = description.describe(path)
    renamed = found.global_step not in (None, step)
    return Entry(path, step, renamed=renamed, fault=found.fault, stock=found, damage_noted=has_damage_note(path))


def _scan_ours(run: Path) -> list[Entry]:
    found = {path: step for path, step in numbered_folders(run).items() if is_ours(path)}
    for path in (run / name for name in contents(run)):
        # After a kill in the middle of a replacement, the old checkpoint is still the committed one.
        if (original := names.original(path)) != path and original not in found:
            found[path] = names.step_of(original.name) or 0
    return [examine(path, step) for path, step in found.items()]


def examine(path: Path, step: int) -> Entry:
    entry = Entry(path, step, damage_noted=has_damage_note(path))
    try:
        content = manifest.read(path / names.MANIFEST, pieces=False)
        unconfirmed = bool(content.node) and os.path.lexists(path / names.UNCONFIRMED)
        entry = replace(
            entry,
            sequence=content.sequence,
            renamed=path.name != names.checkpoint_name(content.global_step),
            after_stock=content.after_stock,
            metric=content.metric,
            identity=content.identity,
            node=content.node,
            nodes=frozenset([content.node.index, *map(names.node_of, contents(path))] if content.node else []),
            saved_at=content.saved_at,
            origins=content.origins,
            unconfirmed=unconfirmed,
            needs_others=unconfirmed and not nodes.stands_alone(path),
        )
        Checkpoint(path, content).check_sizes()
    except CheckpointError as fault:
        return replace(entry, fault=fault)
    return entry


def candidates(run: Path) -> list[Path]:
    """The checkpoints to try, in order. Empty only if `run` holds none at all."""
    entries = scan(run)
    for entry in entries:
        if isinstance(entry.fault, IncompatibleCheckpointError):
            raise entry.fault
    _warn_unfinished(run, entries)
    if renamed := [entry.path.name for entry in entries if entry.renamed and not entry.path.name.startswith(".")]:
        logger.warning(f"In {run}, the manifest of {listed(renamed)} is that of another step: a copy, or a mix-up.")
    # One without a readable manifest may be the newest: trying it first gets it reported.
    return [entry.path for entry in sorted(entries, key=lambda entry: bool(entry.stock) or entry.sequence is not None)]


def _warn_unfinished(run: Path, entries: list[Entry]) -> None:
    """The stock Trainer writes the weights first. A script may write as much, so such a folder is no entry."""
    known, reached = {entry.path for entry in entries}, max((entry.step for entry in entries), default=-1)
    for path, step in numbered_folders(run).items():
        if path not in known and step > reached and was_begun_by_stock(path):
            folders.refuse_paddleformers(path)
            warn_damaged(path, DamagedCheckpointError(f"{path} has no trainer_state.json: its save did not finish."))


def has_damage_note(path: Path) -> bool:
    return os.path.lexists(path / names.DAMAGE_NOTE)


def note_damage(path: Path, fault: CheckpointError | None) -> None:
    """Tell later rotations that a load found `path` damaged, or with None that it is sound again."""
    note = path / names.DAMAGE_NOTE
    # The folder may be somebody else's, and read-only.
    with contextlib.suppress(OSError):
        note.unlink(missing_ok=True)
        if fault is not None:
            note.write_text(f"{fault}\n", errors="replace")


def warn_damaged(path: object, fault: CheckpointError) -> None:
    logger.warning(f"DAMAGED CHECKPOINT: {fault} {path} is passed over, and is kept for you to look at.")


def all_damaged(run: object, faults: list[DamagedCheckpointError]) -> DamagedCheckpointError:
    return DamagedCheckpointError(
        f"Every checkpoint in {run} is damaged. {' '.join(map(str, faults))} "
        "Restore one from a backup, or move them away to start fresh."
    )


def _check(path: Path, *, thoroughly: bool) -> None:
    if not is_ours(path):
        check_stock(path, thoroughly=thoroughly)
        return
    checkpoint = Checkpoint(path, nodes.held_in(path))
    checkpoint.check_sizes()
    if thoroughly:
        checkpoint.check_bytes()


def get_last_checkpoint(
    folder: str | os.PathLike[str], signal_folder: object = None, uc_async_save: bool = False, *, verify: bool = False
) -> str | None:
    """The path of the newest sound checkpoint in a run's folder, or None if there is none at all.

    It checks the manifest and the size of every tensor file; with `verify`, or where damage was found
    before, every byte of them. Of a stock checkpoint, it checks that the save finished, or that every file parses.
    `signal_folder` and `uc_async_save` are accepted as by PaddleNLP's function, and not needed.
    """
    run = clean_path(folder)
    faults = []
    for path in candidates(run):
        try:
            _check(path, thoroughly=verify or has_damage_note(path))
            return str(path)
        except DamagedCheckpointError as fault:
            warn_damaged(path, fault)
            note_damage(path, fault)
            faults.append(fault)
    if faults:
        raise all_damaged(run, faults)
    return None
