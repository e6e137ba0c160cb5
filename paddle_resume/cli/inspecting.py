"""paddle-resume inspect."""

from collections import Counter
from math import prod
from pathlib import Path
from typing import Any

from paddle_resume.cli import listing, output
from paddle_resume.cli.listing import number
from paddle_resume.cli.output import DAMAGED_OR_DIFFERENT, FINE, WRONG_USE, Report
from paddle_resume.core.pieces import Piece
from paddle_resume.errors import CheckpointError
from paddle_resume.formats import nodes
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.formats.stock.arrays import Array
from paddle_resume.offline import choosing, contents, stock_files, summaries
from paddle_resume.offline.summaries import Summary, lookup

_MAIN_ARGUMENTS = (
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "global_batch_size",
    "learning_rate",
    "lr_scheduler_type",
    "warmup_steps",
    "weight_decay",
    "max_steps",
    "num_train_epochs",
    "bf16",
    "fp16",
    "seed",
    "save_steps",
    "save_total_limit",
)
_STATUS = {summaries.SOUND: FINE, summaries.UNSUPPORTED: WRONG_USE}


def inspect(path: Path, *, tensors: bool, arguments: bool) -> Report:
    summary = listing.examined(choosing.chosen(path, output.meter))
    data: dict[str, Any] = {"best": summary.best}
    data |= {"optimizer": None, "cursor": None, "parameters": None, "sizes": {}, "metadata": {}, "tensors": []}
    try:
        if summary.format == summaries.OURS:
            data |= _details(Checkpoint(summary.path, nodes.held_in(summary.path)))
        else:
            data |= _stock_details(summary.path)
    except CheckpointError as fault:
        if summary.state == summaries.SOUND:
            summaries.set_fault(summary, fault)
    data = listing.described(summary) | data
    data |= {"tensor_count": len(data["tensors"]), "arguments": summary.arguments}

    lines = [str(summary.path), *output.table([row for row in _facts(summary, data) if row[1]], indent="  ")]
    shown = summary.arguments if arguments else [name for name in _MAIN_ARGUMENTS if summary.arguments.get(name)]
    if shown:
        title = "Arguments:" if arguments else "Main arguments (--arguments shows all):"
        lines += [
            "",
            title,
            *output.table([(f"--{name}", repr(summary.arguments[name])) for name in shown], indent="  "),
        ]
    if tensors:
        lines += ["", *_tensor_lines(data["tensors"])]
    else:
        del data["tensors"]
    return Report(data, lines, _STATUS.get(summary.state, DAMAGED_OR_DIFFERENT))


def _details(checkpoint: Checkpoint) -> dict[str, Any]:
    manifest, wholes = checkpoint.manifest, contents.whole_tensors(checkpoint).values()
    sizes: Counter[str] = Counter()
    for stored in manifest.pieces:
        sizes[stored.piece.section] += stored.piece.nbytes
    return {
        "optimizer": manifest.optimizer,
        "cursor": lookup(manifest.metadata, dict, "cursor"),
        "parameters": sum(prod(piece.shape) for piece in wholes if piece.section == "model"),
        "sizes": {**sizes, "side_files": sum(file.size for file in manifest.side_files.values())},
        "metadata": {name: value for name, value in manifest.metadata.items() if name != "arguments"},
        "tensors": [_tensor(str(piece.key), piece.section, piece) for piece in wholes],
    }


def _stock_details(path: Path) -> dict[str, Any]:
    """Its tensors are the ranks' own, and are not put together."""
    tensors: list[dict[str, Any]] = [
        _tensor(name, file.section, array) | {"file": file.path.name}
        for file in stock_files.tensor_files(path)
        for name, array in sorted(stock_files.arrays_in(file).items(), key=lambda item: contents.natural(item[0]))
    ]
    sizes: Counter[str] = Counter()
    for each in tensors:
        sizes[each["section"]] += each["bytes"]
    return {"sizes": dict(sizes), "tensors": tensors}


def _tensor(name: str, section: str, tensor: Piece | Array) -> dict[str, Any]:
    dtype = contents.DTYPES[tensor.dtype].name
    return {"name": name, "section": section, "dtype": dtype, "shape": tensor.shape, "bytes": tensor.nbytes}


def _tensor_lines(tensors: list[dict[str, Any]]) -> list[str]:
    head = ("TENSOR", "TYPE", "SHAPE", "SIZE", "FILE" * any("file" in each for each in tensors))
    rows = (
        (each["name"], each["dtype"], list(each["shape"]), output.size(each["bytes"]), each.get("file", ""))
        for each in tensors
    )
    return output.table([head, *rows], right=(3,))


def _facts(summary: Summary, data: dict[str, Any]) -> list[tuple[str, object]]:
    step, samples = number(summary.global_step), number(summary.consumed_samples)
    epoch, in_epoch = (lookup(data["cursor"], int, name) for name in ("epoch", "samples"))
    if samples and epoch is not None and in_epoch is not None:
        samples += f" ({in_epoch:,} of them in epoch {epoch + 1:,})"
    parts = ", ".join(f"{name.replace('_', ' ')} {output.size(size)}" for name, size in data["sizes"].items() if size)
    weights = data["parameters"] and f" (the model's have {output.counted(data['parameters'], 'element')})"
    return [
        ("format", summary.format),
        ("state", summary.state + (f": {summary.problem}" if summary.problem else "")),
        ("step", step and step + (f" of {summary.max_steps:,}" if summary.max_steps else "")),
        ("epochs done", number(summary.epoch)),
        ("samples consumed", samples),
        ("data order", lookup(data["cursor"], str, "order")),
        ("metric", summary.metric and f"{summary.metric['name']} {number(summary.metric['value'])}"),
        ("best so far", summary.best and f"{summary.best.get('name')} ({summary.best.get('metric')})"),
        ("saved", summary.age is not None and f"{summary.saved_at} ({output.duration(summary.age)} ago)"),
        ("layout", summary.layout and summary.layout["description"]),
        (
            "optimizer",
            data["optimizer"] or (data["tensor_count"] and "optimizer" not in data["sizes"] and "none saved"),
        ),
        ("tensors", data["tensor_count"] and f"{data['tensor_count']:,}{weights or ''}"),
        ("size", output.size(summary.bytes) + (f" ({parts})" if parts else "")),
    ]
