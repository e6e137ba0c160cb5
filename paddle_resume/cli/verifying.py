"""paddle-resume verify."""

from pathlib import Path
from typing import Any

from paddle_resume.cli import output
from paddle_resume.cli.output import DAMAGED_OR_DIFFERENT, FINE, Report
from paddle_resume.errors import listed
from paddle_resume.manager import catalog
from paddle_resume.offline import checking, choosing, summaries


def verify(path: Path, *, finite: bool) -> Report:
    is_one = choosing.is_checkpoint(path)
    paths = [path] if is_one else [entry.path for entry in catalog.scan(path)]
    if not paths:
        raise choosing.nothing_at(path)
    # In a run, such a folder may be a save that is still in flight.
    skipped = [] if is_one else [each for each in summaries.folders_of(path) if each not in paths]
    results = [_result(each, finite) for each in paths]
    lines = [line for result in results for line in _lines(result, finite)]
    lines += [f"{each}: skipped, as its save has not finished." for each in skipped]
    ok = all(result["ok"] for result in results)
    return Report({"ok": ok, "checkpoints": results, "skipped": skipped}, lines, FINE if ok else DAMAGED_OR_DIFFERENT)


def _result(path: Path, finite: bool) -> dict[str, Any]:
    found = checking.check(path, output.meter, finite=finite)
    return {
        "path": path,
        "ok": not (found.faults or found.non_finite),
        "resumable": found.obstacle is None,
        "has_checksums": found.has_checksums,
        "bytes": found.bytes,
        "faults": found.faults,
        "non_finite": [{"tensor": name, **counts} for name, counts in found.non_finite.items()],
    }


def _lines(result: dict[str, Any], finite: bool) -> list[str]:
    if result["ok"]:
        also = ", and all numbers are finite" * finite
        size = output.size(result["bytes"])
        if result["has_checksums"]:
            return [f"{result['path']}: sound. All {size} match their checksums{also}."]
        return [
            f"{result['path']}: complete. Its {size} of tensors are readable{also}. "
            "PaddleNLP's formats have no checksums, so a changed value would go unnoticed."
        ]
    lines = [f"{result['path']}: {'DAMAGED' if result['faults'] else 'NOT FINITE'}"]
    for fault in result["faults"]:
        lines.append(f"  {fault.problem}")
        lines += [f"    Affected: {listed(fault.tensors, most=20)}"] if fault.tensors else []
    counts = "  {tensor} holds {nan:,} NaN and {infinite:,} infinite values."
    return lines + [counts.format(**found) for found in result["non_finite"]]
