"""paddle-resume export."""

from pathlib import Path
from typing import NamedTuple

from paddle_resume.cli import output
from paddle_resume.cli.output import Report
from paddle_resume.errors import UnsupportedError
from paddle_resume.export import destination, unified, weights
from paddle_resume.formats.stock_checkpoint import StockCheckpoint
from paddle_resume.offline import choosing


class Options(NamedTuple):
    format: str
    dtype: str | None
    shard_size: int
    visible_cards: int | None
    overwrite: bool


def export(path: Path, target: Path, options: Options) -> Report:
    checkpoint = choosing.opened(path, output.meter, weights_only=True)
    if isinstance(checkpoint, StockCheckpoint):
        raise UnsupportedError(
            f"{checkpoint.path} is in one of PaddleNLP's own formats already. "
            "To convert it, resume from it with paddle_resume, save once, and export that."
        )
    destination.refuse_unsafe(target, checkpoint.path, overwrite=options.overwrite)
    with destination.building(target, overwrite=options.overwrite) as folder:
        if options.format == "unified":
            notes = unified.write(checkpoint, folder, output.meter, cards=options.visible_cards)
        else:
            notes = weights.write(checkpoint, folder, output.meter, dtype=options.dtype, shard_size=options.shard_size)
        sizes = {str(file.relative_to(folder)): file.stat().st_size for file in folder.rglob("*") if file.is_file()}
    total = sum(sizes.values())
    lines = [f"Exported {checkpoint.path} to {target}: {output.counted(len(sizes), 'file')}, {output.size(total)}."]
    if options.format == "unified":
        lines.append(f"Run the stock Trainer with --unified_checkpoint true --resume_from_checkpoint {target}")
    data = {
        "source": checkpoint.path,
        "path": target,
        "format": options.format,
        "global_step": checkpoint.manifest.global_step,
        "bytes": total,
        "files": sorted(sizes),
        "notes": notes,
    }
    return Report(data, lines + [f"Note: {note}" for note in notes])
