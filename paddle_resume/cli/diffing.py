"""This module is `paddle-resume diff`, which shows how two checkpoints differ."""

from typing import Any

from paddle_resume.cli import output
from paddle_resume.cli.listing import describe_layout
from paddle_resume.cli.output import DAMAGED_OR_DIFFERENT, FINE, Report
from paddle_resume.cli.sources import Source
from paddle_resume.core.info import LAUNCH_FLAGS
from paddle_resume.formats import comparison
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.formats.comparison import Comparison, Difference
from paddle_resume.redaction import redact


def diff(first: Source, second: Source, *, tolerance: float, weights_only: bool) -> Report:
    a, b = (source.select().open(weights_only=weights_only) for source in (first, second))
    tensors = comparison.compare_tensors(a, b, output.meter, tolerance=tolerance, weights_only=weights_only)
    changes = {"position": _changed(a.progress(), b.progress()), "state": _changed(a.read_state(), b.read_state())}
    flags = [_arguments(each) for each in (a, b)]
    changes["arguments"] = comparison.compare_values(flags[0], flags[1]) if all(flags) else {}
    generators = comparison.compare_generators(a, b)
    same = tensors.is_same and (weights_only or not (changes["position"] or changes["state"]))
    data = {
        "same": same,
        **{
            name: {"path": each.path, "layout": describe_layout(each.manifest.layout)}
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
    """Compare the entries that both have, since some formats record less than others."""
    return comparison.compare_values({key: a[key] for key in a if key in b}, {key: b[key] for key in b if key in a})


def _arguments(checkpoint: Checkpoint) -> dict[str, Any]:
    return {
        name: value for name, value in redact(checkpoint.arguments).items() if name not in ("output_dir", *LAUNCH_FLAGS)
    }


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
