"""This module turns a value of resume_from_checkpoint into the checkpoints to try, before anything slow happens."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from paddle_resume.core import names
from paddle_resume.core.user_input import parse_path, parse_word
from paddle_resume.distributed.fleet import ranks
from paddle_resume.errors import CheckpointError, listed
from paddle_resume.log import logger
from paddle_resume.manager.manager import CheckpointManager
from paddle_resume.manager.selection import ResumeSelection, get_last_checkpoint, select_for_resume
from paddle_resume.redaction import redact
from paddle_resume.storage.describing import numbered_folders
from paddle_resume.storage.folder import FolderStore
from paddle_resume.trainer.hosts.protocols import Arguments
from paddle_resume.trainer.snapshots import Snapshots


class ResumeRequest(NamedTuple):
    """What a value of resume_from_checkpoint asks for."""

    path: Path | None  # None asks for a fresh start
    missing_ok: bool = False

    def __str__(self) -> str:
        return "a fresh start" if self.path is None else f'"auto" in {self.path}' if self.missing_ok else str(self.path)


def parse(value: object, output_dir: str | os.PathLike[str]) -> ResumeRequest:
    if value is None or isinstance(value, bool | str):
        if (word := parse_word(value)) in ("", "false", "none"):
            return ResumeRequest(None)
        if word in ("auto", "true"):
            return ResumeRequest(Path(output_dir).expanduser(), missing_ok=word == "auto")
    if not isinstance(value, str | os.PathLike):
        raise CheckpointError(
            f"resume_from_checkpoint is {value!r}. Pass a checkpoint's or a run's folder, \"auto\", true or false."
        )
    return ResumeRequest(parse_path(value))


def choose(args: Arguments, run: FolderStore, value: object, snapshots: Snapshots | None = None) -> ResumeSelection:
    """Return the checkpoints that `value` stands for. `run` is the store of output_dir. Call on all ranks."""
    with ranks.together():
        asked = parse(value, run.location)
    asked = _agree(asked, run)
    weights_only = bool(args.ignore_load_lr_and_optim)
    if asked.path is None or weights_only:
        with ranks.together():
            if run.reads_own_folder and (found := [folder.name for folder in numbered_folders(run.location)]):
                logger.warning(
                    f"Starting fresh, although {run.location} holds {listed(found)}. New saves may replace or rotate "
                    "them. To resume, pass --resume_from_checkpoint auto, without --ignore_load_lr_and_optim."
                )
    if asked.path is None:
        return ResumeSelection(CheckpointManager(run), [], store=run)
    store = run.at(asked.path)
    chosen = select_for_resume(store, weights_only=weights_only, missing_ok=asked.missing_ok, hint=run.location)
    if snapshots and chosen.is_run and all(ranks.gather(_is_same(asked.path, run.location))) and not weights_only:
        chosen = snapshots.offer(chosen)
    if not chosen.candidates:
        logger.info(f"{run.location} holds no checkpoint. Starting fresh.")
    return chosen


def _is_same(path: Path, run: Path) -> bool:
    return path.resolve() == run.expanduser().resolve()


def warn_if_flag_is_ignored(args: Arguments, value: object, selection: ResumeSelection) -> None:
    """Warn if the script gave train() another `value` than --resume_from_checkpoint, to another effect."""
    typed = args.resume_from_checkpoint
    if typed is None or typed == value or ranks.rank() != 0:
        return
    wanted = parse(typed, args.output_dir).path
    chosen = next((selection.store.location / info.path.name for info in selection.candidates), None)
    if wanted is None:
        is_ignored = chosen is not None and isinstance(typed, str) and parse_word(typed) == "false"
    elif chosen is None:
        # Scripts turn "auto" into None themselves when they find no checkpoint.
        is_ignored = wanted != Path(args.output_dir).expanduser() or bool(numbered_folders(wanted))
    else:
        is_ignored = wanted.resolve() not in (chosen.resolve(), chosen.resolve().parent)
    if is_ignored:
        logger.warning(
            f"--resume_from_checkpoint {redact(typed)} is ignored, because the script gave train() {redact(value)!r}. "
            f"The run starts {f'from {chosen}' if chosen else 'fresh'}. To follow the flag, call train() without an "
            'argument, or with args.resume_from_checkpoint or "auto".'
        )


def _agree(asked: ResumeRequest, run: FolderStore) -> ResumeRequest:
    """Return the request that all ranks make, or raise if they make different ones."""
    own = asked._replace(path=asked.path and asked.path.absolute())
    requests = ranks.gather(own)
    # A node with a disk of its own may have its folder in another place.
    keys = [
        each if run.shares_disk else each.path and (each.missing_ok, names.step_of(each.path.name)) for each in requests
    ]
    if (other := next((rank for rank, key in enumerate(keys) if key != keys[0]), None)) is None:
        return asked
    # Scripts call get_last_checkpoint themselves, which sees one disk. After a kill, its answers may differ.
    if not run.shares_disk and all(ranks.gather(_is_newest_here(own, run.location))):
        return parse("auto", run.location)
    raise CheckpointError(
        f"The ranks disagree on resume_from_checkpoint: rank 0 asks for {requests[0]}, and rank {other} for "
        f'{requests[other]}. Pass "auto", which is decided once for all.'
    )


def _is_newest_here(asked: ResumeRequest, output_dir: Path) -> bool:
    with contextlib.suppress(CheckpointError):
        newest = get_last_checkpoint(output_dir)
        return asked.path == (newest and Path(newest).absolute())
    return False
