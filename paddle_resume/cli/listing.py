"""This module implements `paddle-resume list` and `latest`, and the summary of a checkpoint that `inspect` extends."""

import contextlib
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import msgspec

from paddle_resume import formats
from paddle_resume.cli import output
from paddle_resume.cli.output import DAMAGED_OR_DIFFERENT, FINE, Report, number
from paddle_resume.cli.sources import Source, shown_path
from paddle_resume.core.info import NATIVE, CheckpointInfo, lookup
from paddle_resume.core.layout import Layout
from paddle_resume.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    DamagedCheckpointError,
    UnreadableCheckpointError,
)
from paddle_resume.formats.base import folder_size
from paddle_resume.manager.manager import CheckpointManager
from paddle_resume.manager.selection import select_run

# These are the values of "state" in JSON, which scripts compare with.
INTACT, DAMAGED, UNFINISHED, UNSUPPORTED, UNREADABLE = "sound", "damaged", "unfinished", "unsupported", "unreadable"


def latest(run: Source, *, quick: bool) -> Report:
    # For "auto", a folder that holds checkpoints is a run, even if it also holds the files of one.
    selection = select_run(run.store, output.meter) if run.named and run.store.list_checkpoints() else run.select()
    info = selection.newest(thorough=not quick)
    if info.weights_only:
        raise run.store.not_found()
    path = shown_path(info)
    return Report({"path": path, "global_step": info.step}, [path if isinstance(path, Path) else str(path)])


def list_run(run: Source, *, verify: bool) -> Report:
    found = run.list_checkpoints() + ([] if run.named else run.store.list_unfinished())
    if not (found or run.store.exists()):
        raise run.store.not_found()
    summaries = {}
    for info in found:
        # A job may rotate a checkpoint away meanwhile.
        with contextlib.suppress(CheckpointNotFoundError):
            summaries[info.path] = summarise(info, run.manager, thorough=verify)
    intact = {path for path, summary in summaries.items() if summary["state"] == INTACT}
    auto, problem = None, None
    try:
        if not run.named:
            auto = run.select().choose(lambda info: info if info.path in intact else None)
    except CheckpointError as error:
        problem = str(error)
    best = next((info for info in found if auto and info.name == auto.best), None)
    rows = [
        summary | {"auto": bool(auto and auto.path == path), "best": bool(best and best.path == path)}
        for path, summary in summaries.items()
    ]
    head = ("CHECKPOINT", "STEP", "SAMPLES", "AGE", "SIZE", "LAYOUT", "METRIC", "STATE", "")
    lines = (
        output.table([head, *map(_row, rows)], right=(1, 2, 3, 4)) if rows else [f"{run.location} holds no checkpoint."]
    )
    if problems := list(dict.fromkeys(filter(None, [*(each["problem"] for each in summaries.values()), problem]))):
        lines += ["", *problems]
    data = {
        "run": run.location,
        "auto": auto and shown_path(auto),
        "best": best and shown_path(best),
        "checkpoints": rows,
    }
    is_damaged = verify and any(row["state"] == DAMAGED for row in rows)
    return Report(data, lines, DAMAGED_OR_DIFFERENT if is_damaged else FINE)


def _row(row: dict[str, Any]) -> tuple[object, ...]:
    return (
        row["name"],
        number(row["global_step"]),
        number(row["consumed_samples"]),
        None if row["age_seconds"] is None else output.duration(row["age_seconds"]),
        output.size(row["bytes"]),
        row["layout"] and row["layout"]["description"],
        row["metric"] and f"{row['metric']['name']} {number(row['metric']['value'])}",
        state_in_words(row) + ("" if row["format"] in (NATIVE, None) else f" ({row['format']})"),
        ", ".join(mark for mark in ("auto", "best") if row[mark]),
    )


def state_in_words(summary: dict[str, Any]) -> str:
    if summary["state"] != INTACT:
        return str(summary["state"])
    return "not finite" if summary["non_finite"] else "intact"


def summarise(info: CheckpointInfo, manager: CheckpointManager, *, thorough: bool = False) -> dict[str, Any]:
    """Return a checkpoint's facts as the JSON output has them, with the state that a resume would find."""
    path = shown_path(info)
    is_begun = info.format is None or (info.weights_only and info.step is not None)
    if is_unfinished := is_begun and not isinstance(info.fault, UnreadableCheckpointError):
        state: dict[str, Any] = {"state": UNFINISHED, "problem": f"{path} is a save that has not finished."}
    else:
        state = state_of(manager.find_damage(info, thorough=thorough))
    folder = manager.store.open(info, tensors=False)
    progress: dict[str, Any] = {}
    with contextlib.suppress(CheckpointError):
        progress = lookup(formats.read_trainer_state(folder), dict) or {}
    return {
        "name": info.name,
        "path": path,
        "format": None if is_unfinished else info.format,
        **state,
        "global_step": info.step,
        "max_steps": lookup(progress, int, "max_steps"),
        "epoch": lookup(progress, float, "epoch"),
        "consumed_samples": lookup(info.metadata, int, "consumed_samples"),
        "saved_at": info.saved_at,
        "bytes": folder_size(folder),
        "layout": info.layout and describe_layout(info.layout),
        "metric": _logged_metric(info, progress),
        "age_seconds": _age(info),
        "non_finite": info.non_finite,
    }


def state_of(fault: CheckpointError | None) -> dict[str, Any]:
    states = {type(None): INTACT, DamagedCheckpointError: DAMAGED, UnreadableCheckpointError: UNREADABLE}
    state = next((word for kind, word in states.items() if isinstance(fault, kind)), UNSUPPORTED)
    return {"state": state, "problem": fault and str(fault)}


def describe_layout(layout: Layout) -> dict[str, Any]:
    return {"description": str(layout), **msgspec.structs.asdict(layout)}


def _age(info: CheckpointInfo) -> float | None:
    with contextlib.suppress(ValueError, TypeError):
        return max((datetime.now(timezone.utc) - datetime.fromisoformat(info.saved_at or "")).total_seconds(), 0)
    return None


def _logged_metric(info: CheckpointInfo, progress: object) -> dict[str, Any] | None:
    """Return the metric that picks the best checkpoint, or else a loss, as it was logged at this very step."""
    logged: dict[str, Any] = {}
    for entry in lookup(progress, list, "log_history") or ():
        if isinstance(entry, dict) and entry.get("step") == info.step:
            logged |= entry
    chosen = lookup(info.metadata, str, "arguments", "metric_for_best_model") or "loss"
    names = ("eval_" + chosen.removeprefix("eval_"), "eval_loss", "loss")
    found = (name for name in names if isinstance(logged.get(name), int | float))
    return next(({"name": name, "value": logged[name]} for name in found), None)
