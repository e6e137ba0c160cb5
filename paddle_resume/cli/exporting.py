"""This module is `paddle-resume export`, which writes a checkpoint out in a format that other programs read."""

from pathlib import Path
from typing import NamedTuple

from paddle_resume.cli import output
from paddle_resume.cli.output import Report
from paddle_resume.cli.sources import Source
from paddle_resume.errors import UnsupportedError
from paddle_resume.formats.base import Meter
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.formats.export import flex, hugging_face, unified, weights
from paddle_resume.storage.destination import building, refuse_unsafe

# These formats hold the optimizer too. Each has its writer, and says how the stock Trainer resumes it.
RESUMABLE = {
    "unified": (unified.write, "Run the stock Trainer with --unified_checkpoint true --resume_from_checkpoint {path}"),
    # The stock DPO job ignores resume_from_checkpoint.
    "flex": (flex.write, "Keep it as the newest checkpoint-N in its folder, and run the job with output_dir={run}"),
}


class Options(NamedTuple):
    format: str
    dtype: str | None
    shard_size: int
    visible_devices: int | None
    overwrite: bool


def export(source: Source, target: Path, options: Options) -> Report:
    checkpoint = source.select().open(weights_only=True)
    if not checkpoint.has_manifest:
        raise UnsupportedError(
            f"{checkpoint.path} is in a stock format already. "
            "To convert it, resume from it with paddle_resume, save once, and export that."
        )
    refuse_unsafe(target, checkpoint.path, overwrite=options.overwrite)
    sizes, notes = write(checkpoint, target, options, output.meter)
    lines = [f"Exported {checkpoint.path} to {target}: {describe_files(sizes)}."]
    if options.format in RESUMABLE:
        _, advice = RESUMABLE[options.format]
        lines.append(advice.format(path=target, run=target.parent))
    data = {
        "source": checkpoint.path,
        "path": target,
        "format": options.format,
        "global_step": checkpoint.step,
        "bytes": sum(sizes.values()),
        "files": sorted(sizes),
        "notes": notes,
    }
    return Report(data, lines + [f"Note: {note}" for note in notes])


def write(checkpoint: Checkpoint, target: Path, options: Options, meter: Meter) -> tuple[dict[str, int], list[str]]:
    """Publish the export as `target`. Return the size of each of its files, and notes for the user."""
    with building(target, overwrite=options.overwrite) as folder:
        if options.format in RESUMABLE:
            write_all, _ = RESUMABLE[options.format]
            notes = write_all(checkpoint, folder, meter, devices=options.visible_devices)
        else:
            write_weights = hugging_face.write if options.format == "hf" else weights.write
            notes = write_weights(checkpoint, folder, meter, dtype=options.dtype, shard_size=options.shard_size)
        sizes = {str(file.relative_to(folder)): file.stat().st_size for file in folder.rglob("*") if file.is_file()}
    return sizes, notes


def describe_files(sizes: dict[str, int]) -> str:
    return f"{output.counted(len(sizes), 'file')}, {output.size(sum(sizes.values()))}"
