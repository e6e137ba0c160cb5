"""This module is `paddle-resume samples`, which names the samples that a step trained on."""

import contextlib

import msgspec

from paddle_resume.cli.output import Report
from paddle_resume.cli.sources import Source, shown_path
from paddle_resume.core import order, sample_log
from paddle_resume.core.info import lookup
from paddle_resume.core.rollbacks import last_trained
from paddle_resume.core.sample_log import UnknownSamplesError
from paddle_resume.manager.selection import Selection


def samples(source: Source, step: int) -> Report:
    selection = source.select()
    info, saved = selection.find(), []
    if info.has_manifest:
        # Choosing again would repeat the checks, and beside a job it could take a newer checkpoint.
        chosen = Selection(selection.manager, [info], is_run=False)
        saved = chosen.open(weights_only=True).read_value(f"extra/{sample_log.KEY}", [])
    segments, reached = sample_log.decode(saved, info.step or 0), info.step or 0
    try:
        batches = sample_log.find_batches(sample_log.continued(segments, step) if step > reached else segments, step)
    except UnknownSamplesError as error:
        raise UnknownSamplesError(f"{shown_path(info)} cannot tell the samples of step {step:,}: {error}.") from None

    skips = [(each.first, each.last) for each in order.rollbacks_for(selection.manager.store.read_resume_note(), info)]
    with contextlib.suppress(msgspec.ValidationError):
        skips += msgspec.convert(lookup(info.metadata, list, "arguments", "skip_data_intervals"), list[tuple[int, int]])
    is_skipped, indices = last_trained(step, skips) != step, [index for batch in batches for index in batch.indices]
    lines = [
        f"Step {step:,} has {len(indices):,} samples." + " It was skipped, so they were not trained on." * is_skipped
    ]
    if step > reached:
        lines.append(
            f"It comes after {shown_path(info)}, so this holds if the run went on with the same data, ranks and batch."
        )
    lines += [f"epoch {each.epoch + 1}, data rank {each.rank}: {' '.join(map(str, each.indices))}" for each in batches]
    data = {
        "step": step,
        "checkpoint": shown_path(info),
        "recorded": step <= reached,
        "skipped": is_skipped,
        "indices": indices,
        "batches": batches,
    }
    return Report(data, lines)
