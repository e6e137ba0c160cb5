"""This module is `paddle-resume inspect`, which shows what one checkpoint holds."""

from typing import Any

import msgspec

from paddle_resume import formats
from paddle_resume.cli import listing, output
from paddle_resume.cli.output import DAMAGED_OR_DIFFERENT, FINE, WRONG_USE, Report, number
from paddle_resume.cli.sources import Source
from paddle_resume.core import order
from paddle_resume.core.info import lookup
from paddle_resume.errors import CheckpointError
from paddle_resume.formats.base import Contents
from paddle_resume.redaction import redact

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
_STATUS = {listing.INTACT: FINE, listing.UNSUPPORTED: WRONG_USE, listing.UNREADABLE: WRONG_USE}


def inspect(source: Source, *, tensors: bool, arguments: bool) -> Report:
    selection = source.select()
    info = selection.find()
    data, contents = listing.summarise(info, selection.manager), Contents()
    try:
        contents = formats.list_contents(selection.manager.store.open(info, tensors=False))
    except CheckpointError as fault:
        if data["state"] == listing.INTACT:
            data |= listing.state_of(fault)
    flags = redact(lookup(info.metadata, dict, "arguments") or {})
    note = selection.manager.store.read_resume_note()
    rollbacks = order.rollbacks_for(note, info)
    data |= {
        "best": lookup(info.metadata, dict, "best"),
        "rollbacks": msgspec.to_builtins(rollbacks),
        "abandoned": order.is_abandoned(note, info),
        "optimizer": contents.optimizer,
        "cursor": lookup(contents.metadata, dict, "cursor"),
        "parameters": contents.parameters,
        "sizes": contents.sizes,
        "metadata": {name: value for name, value in contents.metadata.items() if name != "arguments"},
        "tensors": msgspec.to_builtins(contents.tensors),
        "tensor_count": len(contents.tensors),
        "arguments": flags,
    }

    lines = [str(data["path"]), *output.table([row for row in _facts(data) if row[1]], indent="  ")]
    if rollbacks:
        lines += ["", "Rollbacks:", *(f"  {each}" for each in rollbacks)]
    shown = flags if arguments else [name for name in _MAIN_ARGUMENTS if flags.get(name)]
    if shown:
        title = "Arguments:" if arguments else "Main arguments (--arguments shows all):"
        lines += [
            "",
            title,
            *output.table([(f"--{name}", repr(flags[name])) for name in shown], indent="  "),
        ]
    if tensors:
        lines += ["", *_tensor_lines(data["tensors"])]
    else:
        del data["tensors"]
    return Report(data, lines, _STATUS.get(data["state"], DAMAGED_OR_DIFFERENT))


def _tensor_lines(tensors: list[dict[str, Any]]) -> list[str]:
    head = ("TENSOR", "TYPE", "SHAPE", "SIZE", "FILE" * any("file" in each for each in tensors))
    rows = (
        (each["name"], each["dtype"], list(each["shape"]), output.size(each["bytes"]), each.get("file", ""))
        for each in tensors
    )
    return output.table([head, *rows], right=(3,))


def _facts(data: dict[str, Any]) -> list[tuple[str, object]]:
    step, samples = number(data["global_step"]), number(data["consumed_samples"])
    epoch, in_epoch = (lookup(data["cursor"], int, name) for name in ("epoch", "samples"))
    if samples and epoch is not None and in_epoch is not None:
        samples += f" ({in_epoch:,} of them in epoch {epoch + 1:,})"
    parts = ", ".join(f"{name.replace('_', ' ')} {output.size(size)}" for name, size in data["sizes"].items() if size)
    weights = data["parameters"] and f" (the model's have {output.counted(data['parameters'], 'element')})"
    return [
        ("format", data["format"]),
        ("state", listing.state_in_words(data) + (f": {data['problem']}" if data["problem"] else "")),
        ("abandoned", data["abandoned"] and 'by a rollback, so "auto" never takes it'),
        ("step", step and step + (f" of {data['max_steps']:,}" if data["max_steps"] else "")),
        ("epochs done", number(data["epoch"])),
        ("samples consumed", samples),
        ("data order", lookup(data["cursor"], str, "order")),
        ("metric", data["metric"] and f"{data['metric']['name']} {number(data['metric']['value'])}"),
        ("best so far", data["best"] and f"{data['best'].get('name')} ({data['best'].get('metric')})"),
        (
            "saved",
            data["age_seconds"] is not None and f"{data['saved_at']} ({output.duration(data['age_seconds'])} ago)",
        ),
        ("layout", data["layout"] and data["layout"]["description"]),
        (
            "optimizer",
            data["optimizer"] or (data["tensor_count"] and "optimizer" not in data["sizes"] and "none saved"),
        ),
        ("tensors", data["tensor_count"] and f"{data['tensor_count']:,}{weights or ''}"),
        ("size", output.size(data["bytes"]) + (f" ({parts})" if parts else "")),
    ]
