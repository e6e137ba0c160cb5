"""From resume_from_checkpoint to the checkpoints to try, before anything slow happens."""

import contextlib
from pathlib import Path
from typing import Any

from paddle_resume.core import names
from paddle_resume.distributed import ranks
from paddle_resume.engine import disks, finding
from paddle_resume.errors import CheckpointError, listed
from paddle_resume.log import logger
from paddle_resume.manager import catalog
from paddle_resume.manager.locate import Located
from paddle_resume.redaction import redact
from paddle_resume.trainer import request
from paddle_resume.trainer.request import ResumeRequest


def choose(args: Any, value: object) -> Located:
    """Collective."""
    output_dir, each_node = Path(args.output_dir), args.save_on_each_node
    disks.check_flag(each_node)
    with ranks.together():
        asked = request.parse(value, output_dir)
    asked = _agreed(asked, output_dir, each_node)
    if asked.path is None or args.ignore_load_lr_and_optim:
        with ranks.together():
            if looks_at_disk(args):
                _warn_fresh(output_dir)
    if asked.path is None:
        return Located([])
    located = finding.find(
        asked.path,
        weights_only=bool(args.ignore_load_lr_and_optim),
        missing_ok=asked.missing_ok,
        each_node=each_node,
        hint=output_dir,
    )
    if not located.paths:
        logger.info(f"{output_dir} holds no checkpoint. Starting fresh.")
    return located


def warn_if_flag_is_ignored(args: Any, value: object, located: Located) -> None:
    """Warn if the script gave train() another `value` than --resume_from_checkpoint, to another effect."""
    typed = args.resume_from_checkpoint
    if typed is None or typed == value or ranks.rank() != 0:
        return
    wanted, chosen = request.parse(typed, args.output_dir).path, located.paths[0] if located.paths else None
    if wanted is None:
        is_ignored = chosen is not None and isinstance(typed, str) and request.word(typed) == "false"
    elif chosen is None:
        # Scripts turn "auto" into None themselves when they find no checkpoint.
        is_ignored = wanted != Path(args.output_dir).expanduser() or bool(catalog.numbered_folders(wanted))
    else:
        is_ignored = wanted.resolve() not in (chosen.resolve(), chosen.resolve().parent)
    if is_ignored:
        logger.warning(
            f"--resume_from_checkpoint {redact(typed)} is ignored, because the script gave train() {redact(value)!r}. "
            f"The run starts {f'from {chosen}' if chosen else 'fresh'}. To follow the flag, call train() without an "
            'argument, or with args.resume_from_checkpoint or "auto".'
        )


def looks_at_disk(args: Any) -> bool:
    """Whether this rank cannot leave output_dir to rank 0."""
    return ranks.rank() == 0 or bool(args.save_on_each_node)


def _agreed(asked: ResumeRequest, output_dir: Path, each_node: bool) -> ResumeRequest:
    own = asked._replace(path=asked.path and asked.path.absolute())
    asks = ranks.gather(own)
    # Each node may have its folder in another place.
    gists = [_gist(ask) for ask in asks] if each_node else asks
    if (other := next((rank for rank, gist in enumerate(gists) if gist != gists[0]), None)) is None:
        return asked
    if each_node and all(ranks.gather(_is_newest_here(own, output_dir))):
        return request.parse("auto", output_dir)
    raise CheckpointError(
        f"The ranks disagree on resume_from_checkpoint: rank 0 asks for {asks[0]}, and rank {other} for "
        f'{asks[other]}. Pass "auto", which is decided once for all.'
    )


def _gist(asked: ResumeRequest) -> object:
    return asked.path and (asked.missing_ok, names.step_of(asked.path.name))


def _is_newest_here(asked: ResumeRequest, output_dir: Path) -> bool:
    """Scripts call get_last_checkpoint themselves, which sees one disk. After a kill, its answers may differ."""
    with contextlib.suppress(CheckpointError):
        newest = catalog.get_last_checkpoint(output_dir)
        return asked.path == (newest and Path(newest).absolute())
    return False


def _warn_fresh(output_dir: Path) -> None:
    if found := [folder.name for folder in catalog.numbered_folders(output_dir)]:
        logger.warning(
            f"Starting fresh, although {output_dir} holds {listed(found)}. New saves may replace or rotate them. "
            "To resume, pass --resume_from_checkpoint auto, without --ignore_load_lr_and_optim."
        )
