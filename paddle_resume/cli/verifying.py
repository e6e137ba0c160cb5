"""This module implements `paddle-resume verify`."""

from typing import Any

from paddle_resume import formats
from paddle_resume.cli import output, recording
from paddle_resume.cli.output import DAMAGED_OR_DIFFERENT, FINE, WRONG_USE, Report
from paddle_resume.cli.sources import Source, shown_path
from paddle_resume.core.info import CheckpointInfo
from paddle_resume.errors import UnreadableCheckpointError, listed
from paddle_resume.formats.base import Fault
from paddle_resume.manager.manager import RotatedError


def verify(source: Source, *, finite: bool, record: bool) -> Report:
    if not (found := source.list_checkpoints()):
        raise source.store.not_found()
    # In a run, such a folder may be a save that is still being written.
    skipped = [] if source.named else [info.path for info in source.store.list_unfinished()]
    results, rotated = [], []
    for info in found:
        try:
            results.append(source.manager.try_one(lambda each: _result(each, source, finite, record), info))
        except RotatedError:
            if source.named:
                raise
            rotated.append(shown_path(info))
    lines = []
    for result in results:
        lines += _lines(result, finite)
        lines += [f"  {recording.OUTCOMES[outcome]}"] if (outcome := result.get("record")) else []
    lines += [f"{each}: skipped, as its save has not finished." for each in skipped]
    lines += [f"{each}: skipped, as it was deleted meanwhile." for each in rotated]
    ok = all(result["ok"] for result in results)
    has_failed = any(result.get("record") in recording.FAILURES for result in results)
    status = DAMAGED_OR_DIFFERENT if not ok else WRONG_USE if has_failed else FINE
    return Report({"ok": ok, "checkpoints": results, "skipped": skipped + rotated}, lines, status)


def _result(info: CheckpointInfo, source: Source, finite: bool, record: bool) -> dict[str, Any]:
    if info.format is None and isinstance(info.fault, UnreadableCheckpointError):
        raise info.fault
    found = formats.verify(source.manager.store.open(info), output.meter, finite=finite)
    if info.fault and not found.faults:
        found.faults.append(Fault(str(info.fault)))
    if found.faults or not found.bytes:
        source.manager.check_still_there(info)
    return {
        "path": shown_path(info),
        "ok": not (found.faults or found.non_finite),
        "resumable": found.obstacle is None,
        "has_checksums": found.has_checksums,
        "bytes": found.bytes,
        "faults": found.faults,
        "non_finite": [{"tensor": name, **counts} for name, counts in found.non_finite.items()],
        **({"record": recording.record(source.manager, info, found.obstacle)} if record else {}),
    }


def _lines(result: dict[str, Any], finite: bool) -> list[str]:
    if result["ok"]:
        also = ", and all numbers are finite" * finite
        size = output.size(result["bytes"])
        if result["has_checksums"]:
            return [f"{result['path']}: intact. All {size} match their checksums{also}."]
        return [
            f"{result['path']}: complete. Its {size} of tensors are readable{also}. "
            "The stock formats have no checksums, so a changed value would go unnoticed."
        ]
    lines = [f"{result['path']}: {'DAMAGED' if result['faults'] else 'NOT FINITE'}"]
    for fault in result["faults"]:
        lines.append(f"  {fault.problem}")
        lines += [f"    Affected: {listed(fault.tensors, most=20)}"] if fault.tensors else []
    counts = "  {tensor} holds {nan:,} NaN and {infinite:,} infinite values."
    return lines + [counts.format(**found) for found in result["non_finite"]]
