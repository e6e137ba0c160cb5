"""paddle-resume diff."""

from pathlib import Path
from typing import Any

from paddle_resume.cli import output
from paddle_resume.cli.output import DAMAGED_OR_DIFFERENT, FINE, Report
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.formats.stock import values
from paddle_resume.formats.stock.file_names import SCALER, SCHEDULER
from paddle_resume.formats.stock_checkpoint import StockCheckpoint
from paddle_resume.offline import choosing, comparing, contents, summaries
from paddle_resume.offline.comparing import Comparison, Difference
from paddle_resume.redaction import redact

# These differ between any two runs.
_NOISE = ("output_dir", "output_signal_dir", "logging_dir", "run_name", "resume_from_checkpoint", "local_rank")


def diff(first: Path, second: Path, *, tolerance: float, weights_only: bool) -> Report:
    a, b = (choosing.opened(path, output.meter, weights_only=weights_only) for path in (first, second))
    tensors = comparing.compare_tensors(a, b, output.meter, tolerance=tolerance, weights_only=weights_only)
    changes = {name: _changed(of(a), of(b)) for name, of in {"position": _position, "state": _state}.items()}
    flags = [_arguments(each) for each in (a, b)]
    changes["arguments"] = comparing.changed(flags[0], flags[1]) if all(flags) else {}
    generators = _generators(a, b)
    same = tensors.is_same and (weights_only or not (changes["position"] or changes["state"]))
    data = {
        "same": same,
        **{
            name: {"path": each.path, "layout": summaries.layout_of(each.manifest.layout)}
            for name, each in (("a", a), ("b", b))
        },
        "tensors": tensors,
        **{name: {key: {"a": x, "b": y} for key, (x, y) in found.items()} for name, found in changes.items()},
        "generators": generators,
    }
    lines = output.table([("A", a.path, a.manifest.layout), ("B", b.path, b.manifest.layout)])
    lines += _tensor_lines(tensors)
    for name, found in changes.items():
        rows = [(key, f"{x!r} -> {y!r}{_by(x, y)}") for key, (x, y) in found.items()]
        lines += ["", f"{name.capitalize()}, from A to B:", *output.table(rows, indent="  ")] if rows else []
    if generators:
        lines += ["", f"Random number generators that differ: {', '.join(generators)}"]
    within = f"within {tolerance:g}" if tolerance else "to the bit"
    counts = f"{tensors.compared - len(tensors.different):,} of {output.counted(tensors.compared, 'tensor')}"
    lines += ["", f"{'Same' if same else 'Different'}: {counts} in both are equal {within}."]
    return Report(data, lines, FINE if same else DAMAGED_OR_DIFFERENT)


def _changed(a: dict[str, Any], b: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """PaddleNLP's formats record less, and only what both know can differ."""
    return comparing.changed({key: a[key] for key in a if key in b}, {key: b[key] for key in b if key in a})


def _position(checkpoint: Checkpoint) -> dict[str, Any]:
    if isinstance(checkpoint, StockCheckpoint):
        known = {name: getattr(checkpoint.description, name) for name in ("global_step", "consumed_samples")}
        return {name: value for name, value in known.items() if value is not None}
    metadata = checkpoint.manifest.metadata
    return {"global_step": checkpoint.manifest.global_step} | {
        name: metadata.get(name) for name in ("consumed_samples", "cursor")
    }


def _state(checkpoint: Checkpoint) -> dict[str, Any]:
    if isinstance(checkpoint, StockCheckpoint):
        scheduler, scaler = (values.state_dict(checkpoint.path / name) for name in (SCHEDULER, SCALER))
        return {"scheduler": [scheduler], "scaler": scaler} if scheduler else {}
    schedulers = contents.value(checkpoint, "schedulers")
    states = [summaries.lookup(each, dict, "state") for each in schedulers] if isinstance(schedulers, list) else None
    return {
        "optimizer": checkpoint.manifest.optimizer,
        "optimizer_state": contents.value(checkpoint, "optimizer"),
        "scheduler": states,
        "scaler": contents.value(checkpoint, "scaler"),
    }


def _arguments(checkpoint: Checkpoint) -> dict[str, Any]:
    arguments = summaries.lookup(checkpoint.manifest.metadata, dict, "arguments") or {}
    return {name: value for name, value in redact(arguments).items() if name not in _NOISE}


def _generators(a: Checkpoint, b: Checkpoint) -> list[str]:
    """Only a rank in the same seat has a stream to compare."""
    if a.manifest.layout.seats != b.manifest.layout.seats or not (a.pieces("state") and b.pieces("state")):
        return []
    left, right = (
        {str(piece.key): each.read(piece).tobytes() for piece in each.pieces("state") if piece.name.startswith("rng/")}
        for each in (a, b)
    )
    differing = (key for key in left | right if left.get(key) != right.get(key))
    return sorted({key.removeprefix("rng/").partition("@")[0] for key in differing})


def _by(x: object, y: object) -> str:
    return f" ({y - x:+,})" if type(x) is int and type(y) is int else ""


def _tensor_lines(tensors: Comparison) -> list[str]:
    lines = []
    if tensors.different:
        head = ("TENSOR", "ELEMENTS THAT DIFFER", "LARGEST", "RELATIVE", "")
        lines += ["", *output.table([head, *map(_row, tensors.different)], right=(1, 2, 3))]
    for side, names in (("A", tensors.only_in_a), ("B", tensors.only_in_b)):
        lines += ["", f"Only in {side}:", *(f"  {name}" for name in names)] if names else []
    return lines


def _row(found: Difference) -> tuple[object, ...]:
    forms = [f"{dtype}{list(shape)}" for dtype, shape in zip(found.dtypes, found.shapes, strict=True)]
    change = " -> ".join(forms) if forms[0] != forms[1] else ""
    if found.differing_elements is None:
        return found.name, None, None, None, change
    return found.name, f"{found.differing_elements:,}", f"{found.max_abs:.3g}", f"{found.relative:.3g}", change
