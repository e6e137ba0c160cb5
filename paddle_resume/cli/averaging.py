"""This module is `paddle-resume average`, which exports the mean of several checkpoints' weights."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import click

from paddle_resume.cli import exporting, output
from paddle_resume.cli.output import Report
from paddle_resume.cli.sources import Source, shown_path
from paddle_resume.core.info import CheckpointInfo
from paddle_resume.errors import (
    CheckpointNotFoundError,
    DamagedCheckpointError,
    IncompatibleCheckpointError,
    UnsupportedError,
    listed,
)
from paddle_resume.formats.average.matching import check_same_model
from paddle_resume.formats.average.mean import Mean
from paddle_resume.formats.average.members import list_members
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.manager.selection import Selection
from paddle_resume.storage.destination import refuse_unsafe


class _Chosen(NamedTuple):
    """A checkpoint to average, and the source in which it was found."""

    source: Source
    info: CheckpointInfo


def average(
    sources: Sequence[Source],
    last: int | None,
    weights: Sequence[float] | None,
    target: Path,
    options: exporting.Options,
) -> Report:
    """Export the mean of the sources, or of the `last` checkpoints of one run. Without `weights`, all count alike."""
    notes: list[str] = []
    chosen = _choose_last(sources[0], last, notes) if last else [_Chosen(each, _newest(each)) for each in sources]
    _refuse_unfit([each.info for each in chosen])
    checkpoints = [_open(each, notes) for each in chosen]
    for checkpoint in checkpoints:
        refuse_unsafe(target, checkpoint.path, overwrite=options.overwrite)
    # Dividing by the largest first keeps the sum from overflowing.
    scaled = [weight / max(weights) for weight in weights] if weights else [1.0] * len(chosen)
    members = list_members(checkpoints, [each / sum(scaled) for each in scaled])
    notes += check_same_model(members)
    mean = Mean(members)
    try:
        sizes, written = exporting.write(mean, target, options, lambda _, total: output.meter("Averaging", total))
    except DamagedCheckpointError as fault:
        for each in chosen:
            each.source.manager.check_still_there(each.info)
        advice = "Run paddle-resume verify --record, so that --last passes it over." if last else "Leave it out."
        raise DamagedCheckpointError(f"{fault} {advice}") from fault
    notes += written + mean.list_notes()

    found = [
        {
            "path": each.checkpoint.path,
            "global_step": each.checkpoint.step,
            "weight": each.share,
            "masters": each.masters,
        }
        for each in members
    ]
    rows = [(each.checkpoint.path, output.number(each.share), output.number(each.masters)) for each in members]
    lines = output.table([("CHECKPOINT", "WEIGHT", "MASTER WEIGHTS"), *rows], right=(1, 2))
    lines += ["", f"Averaged {len(members)} checkpoints to {target}: {exporting.describe_files(sizes)}."]
    data = {
        "sources": found,
        "path": target,
        "format": options.format,
        "bytes": sum(sizes.values()),
        "files": sorted(sizes),
        "notes": notes,
    }
    return Report(data, lines + [f"Note: {note}" for note in notes])


def _newest(source: Source, selection: Selection | None = None) -> CheckpointInfo:
    """Return the checkpoint that a source stands for. One with a damage note is read through, even if it was named."""
    return (selection or source.select()).newest(thorough=source.store.downloads)


def _choose_last(run: Source, count: int, notes: list[str]) -> list[_Chosen]:
    """Return the run's newest checkpoint and those that it was trained from, `count` in all, the oldest first."""
    if run.named:
        raise CheckpointNotFoundError(f"{run.location} is one checkpoint. With --last, pass the folder of its run.")
    selection = run.select()
    found = [newest := _newest(run, selection)]
    unfit: list[CheckpointInfo] = []
    # The candidates have those that are not finite at the end, where a gap that they leave would go unnoticed.
    for info in sorted(selection.candidates, key=lambda info: info.step or 0, reverse=True):
        is_new = not info.is_renamed and all(info.step != each.step for each in found)
        # A save whose manifest is damaged has only its step to tell by.
        is_unknown = info.fault is not None and (info.step or 0) < (newest.step or 0)
        if len(found) < count and is_new and (newest.descends_from(info) or is_unknown):
            (found if info.is_intact and not info.non_finite else unfit).append(info)
    if unfit:
        notes.append(f"Passed over, as damaged or not finite: {listed(info.name for info in unfit)}.")
    if len(found) < count:
        raise CheckpointNotFoundError(
            f"--last {count} needs {count} checkpoints, and {run.location} has only "
            f"{listed(info.name for info in reversed(found))} to average. Only the newest and the intact, finite "
            "checkpoints that it was trained from count. Pass a lower number, or name the checkpoints."
        )
    return [_Chosen(run, info) for info in reversed(found)]


def _refuse_unfit(found: Sequence[CheckpointInfo]) -> None:
    seen = set()
    for info in found:
        if info.non_finite:
            raise UnsupportedError(
                f"In {shown_path(info)}, {listed(info.non_finite)} holds NaN or infinity. Leave that checkpoint out."
            )
        place = os.path.realpath(info.path) if isinstance(info.path, Path) else str(info.path)
        if place in seen:
            raise click.UsageError(f"{shown_path(info)} is named twice. To give it a larger share, use --weights.")
        seen.add(place)


def _open(chosen: _Chosen, notes: list[str]) -> Checkpoint:
    selection = Selection(chosen.source.manager, [chosen.info], is_run=False)
    try:
        # A stock checkpoint shows its master weights only together with the rest of the optimizer's state.
        return selection.open()
    except IncompatibleCheckpointError:
        checkpoint = selection.open(weights_only=True)
    notes.append(
        f"The optimizer's files of {checkpoint.path} cannot be read without the model, so any master weights in them "
        "were not used."
    )
    return checkpoint
