"""This module begins a new run from another run's weights and optimizer state, for --init_from."""

import os
import re
from pathlib import Path

from paddle_resume.core import names
from paddle_resume.core.info import IS_SNAPSHOT, lookup
from paddle_resume.core.user_input import is_url, parse_path, parse_word
from paddle_resume.data.samplers import has_length
from paddle_resume.distributed.fleet import ranks
from paddle_resume.errors import CheckpointError, CheckpointNotFoundError
from paddle_resume.log import logger
from paddle_resume.manager.selection import ResumeSelection, select_for_resume
from paddle_resume.storage import FolderStore
from paddle_resume.trainer import arguments, hosts
from paddle_resume.trainer.hosts.protocols import Arguments, Trainer
from paddle_resume.trainer.resume import Resumed, TrainerIO

_ADVICE_ON_AUTO = re.compile(r', or (pass )?"auto".*')  # it ends the errors of a resume, and is wrong for this flag


def choose(args: Arguments, run: FolderStore, own: ResumeSelection) -> ResumeSelection | None:
    """Return what --init_from names, unless the run goes on from its `own` checkpoints. Call on all ranks."""
    with ranks.together():
        path = _parse(getattr(args, "init_from", None))
        if path is not None:
            _check(args, path, run.location)
    _check_agreement(path, run)
    if path is None:
        return None
    if own.candidates:
        if ranks.rank() == 0:
            _report_unused(path, own)
        return None
    try:
        source = select_for_resume(run.at(path), weights_only=True)
    except CheckpointNotFoundError as error:
        raise CheckpointNotFoundError(f"--init_from: {_ADVICE_ON_AUTO.sub('.', str(error))}") from None
    fault = source.candidates[0].fault
    # With a disk on each node, another node may make up for a fault.
    if fault and all(info.fault for info in source.candidates) and not source.store.has_replicas:
        raise type(fault)(f"--init_from: {fault} Pass another checkpoint.")
    return source


def _parse(value: object) -> Path | None:
    if parse_word(value) in ("", "none", "false"):
        return None
    if is_url(value):
        raise CheckpointError(
            "--init_from must be a folder, and not a URL. Copy the checkpoint to a disk that all ranks can read, as "
            "with aws s3 sync, and pass that folder."
        )
    if not isinstance(value, str | os.PathLike):
        raise CheckpointError(f"--init_from is {value!r}. Pass a checkpoint's or a run's folder.")
    return parse_path(value)


def _check(args: Arguments, path: Path, output_dir: Path) -> None:
    if args.ignore_load_lr_and_optim:
        raise CheckpointError(
            "--init_from loads the optimizer's state, and --ignore_load_lr_and_optim forbids that. Leave one out. To "
            "begin with only the weights, give --init_from a folder that paddle-resume export wrote."
        )
    # A link in output_dir is resumed too, wherever it leads.
    places = path.resolve(), Path(os.path.abspath(path)).parent.resolve()
    if any(place.is_relative_to(output_dir.expanduser().resolve()) for place in places):
        raise CheckpointError(
            f'--init_from {path} lies in --output_dir {output_dir}, where "auto" would resume it and rotation would '
            "delete it. Give the new run an output_dir of its own."
        )


def _check_agreement(path: Path | None, run: FolderStore) -> None:
    paths = ranks.gather(path and path.absolute())
    # A node with a disk of its own may have its folder in another place.
    keys = [each if run.shares_disk else each and (names.step_of(each.name),) for each in paths]
    if (other := next((rank for rank, key in enumerate(keys) if key != keys[0]), None)) is not None:
        raise CheckpointError(
            f"The ranks disagree on --init_from: rank 0 has {paths[0]}, and rank {other} has {paths[other]}. "
            "Pass the same folder to all."
        )


def _report_unused(path: Path, own: ResumeSelection) -> None:
    """Say that the flag has no effect, and warn if the run that goes on was not begun with it."""
    info = own.expected or own.candidates[0]
    began_with = lookup(info.metadata, str, "arguments", "init_from")
    if began_with and parse_path(began_with).resolve() == path.resolve():
        logger.info(f"The run has begun already, so --init_from {path} is not read.")
    else:
        logger.warning(
            f"--init_from {path} is not read, because the run resumes from {info.path}, which was saved without that "
            'flag or with another path. To begin a new run, pass an empty output_dir, and resume with "auto".'
        )


def load(trainer: Trainer, io: TrainerIO, source: ResumeSelection) -> None:
    """Load the weights and the optimizer's state, and nothing of the other run's progress. Call on all ranks."""
    restored = io.load(source, new_run=True, **arguments.fit_options(trainer.args))
    hosts.after_load(trainer)
    if restored and ranks.rank() == 0:
        logger.info(f"Initialised from {restored.path}. A new run starts at step 0, with its own data and schedule.")


def warn_of_ignored_data(trainer: Trainer, resumed: Resumed) -> None:
    """Warn of what goes wrong when --ignore_data_skip stands in for --init_from."""
    args, saved, restored = trainer.args, resumed.saved, resumed.restored
    if not args.ignore_data_skip:  # it is cleared by now if the script had skipped the samples itself
        return
    dataset = trainer.train_dataset
    length = len(dataset) if dataset is not None and has_length(dataset) else None
    is_resized = None not in (length, saved.dataset_length) and length != saved.dataset_length
    is_own = IS_SNAPSHOT in restored.metadata or restored.path.parent.resolve() == parse_path(args.output_dir).resolve()
    is_new_stage, left = is_resized or not is_own, max(resumed.max_steps - saved.step, 0)

    lines = []
    if saved.step and (is_new_stage or not left):
        asked = args.max_steps if args.max_steps > 0 else resumed.max_steps - resumed.progress.step_offset
        flag = "--max_steps" if args.max_steps > 0 else "--num_train_epochs"
        lines.append(f"its {saved.step:,} steps count towards {flag}, so this run trains {left:,} of {asked:,} steps")
    if left and not is_resized and not saved.resumes_in_next_epoch and (samples := saved.resume_cursor.samples):
        lines.append(
            f"the epoch starts over at each restart, so {samples:,} samples are repeated if the data is the same"
        )
    if is_new_stage and args.load_best_model_at_end and (best := trainer.state.best_model_checkpoint):
        lines.append(f"its best score still counts, so --load_best_model_at_end may end on the weights of {best}")
    if lines:
        start = f"With --ignore_data_skip, the run of {restored.path} goes on:"
        advice = "To train on other data, use --init_from and a new output_dir. To resume exactly, leave the flag out."
        logger.warning("\n  ".join([start, *lines, advice]))
