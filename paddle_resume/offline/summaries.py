"""What can be said of a checkpoint without reading its tensors."""

import contextlib
import json
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from paddle_resume.core import names
from paddle_resume.core.layout import Layout
from paddle_resume.core.manifest import read as read_manifest
from paddle_resume.errors import CheckpointError, DamagedCheckpointError
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.formats.stock import description, folders
from paddle_resume.formats.stock.file_names import TRAINER_STATE
from paddle_resume.manager import catalog
from paddle_resume.redaction import redact

T = TypeVar("T")

OURS, WEIGHTS = "paddle_resume", "weights"
SOUND, DAMAGED, UNFINISHED, UNSUPPORTED = "sound", "damaged", "unfinished", "unsupported"


@dataclass
class Summary:
    """None stands for what is not known."""

    path: Path
    format: str | None = None
    state: str = SOUND
    problem: str | None = None
    global_step: int | None = None
    max_steps: int | None = None
    epoch: float | None = None
    consumed_samples: int | None = None
    saved_at: str | None = None
    bytes: int = 0
    layout: dict[str, Any] | None = None
    metric: dict[str, Any] | None = None  # its name and its value at this step
    best: dict[str, Any] | None = None  # the name and the metric of the best checkpoint up to this one
    arguments: dict[str, Any] = field(default_factory=dict)

    @property
    def age(self) -> float | None:
        """In seconds."""
        with contextlib.suppress(ValueError, TypeError):
            return max((datetime.now(timezone.utc) - datetime.fromisoformat(self.saved_at or "")).total_seconds(), 0)
        return None


def lookup(value: object, kind: type[T], *keys: str) -> T | None:
    """A nested value, if it is of that kind. Metadata is whatever a script made it."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, kind) else None


def layout_of(layout: Layout) -> dict[str, Any]:
    return {"description": str(layout), **msgspec.structs.asdict(layout)}


def folder_size(path: Path) -> int:
    size = 0
    with contextlib.suppress(OSError):
        for file in path.rglob("*"):
            with contextlib.suppress(OSError):
                size += file.stat().st_size if file.is_file() else 0
    return size


def summarise(path: Path) -> Summary:
    state = json_object(path / TRAINER_STATE)
    summary = Summary(
        path,
        global_step=names.step_of(path.name),
        max_steps=lookup(state, int, "max_steps"),
        epoch=lookup(state, float, "epoch"),
        bytes=folder_size(path),
    )
    if catalog.is_ours(path):
        _add_ours(summary)
    elif names.PENDING_MANIFEST in catalog.contents(path):
        _add_other(summary)
    # save_model() and save_state() leave weights and a trainer_state.json too.
    elif folders.has_more_than_weights(path) or (catalog.is_stock(path) and summary.global_step is not None):
        _add_stock(summary)
    else:
        _add_other(summary)
    summary.metric = _metric(state, summary)
    return summary


def _add_ours(summary: Summary) -> None:
    summary.format = OURS
    try:
        manifest = read_manifest(summary.path / names.MANIFEST, pieces=False)
        summary.global_step, summary.saved_at = manifest.global_step, manifest.saved_at
        summary.layout = layout_of(manifest.layout)
        summary.consumed_samples = lookup(manifest.metadata, int, "consumed_samples")
        summary.best = lookup(manifest.metadata, dict, "best")
        summary.arguments = redact(lookup(manifest.metadata, dict, "arguments") or {})
        Checkpoint(summary.path, manifest).check_sizes()
    except CheckpointError as fault:
        set_fault(summary, fault)


def _add_stock(summary: Summary) -> None:
    found = description.describe(summary.path)
    summary.format, summary.best, summary.arguments = f"stock {found.format}", found.best, redact(found.arguments)
    summary.global_step = summary.global_step if found.global_step is None else found.global_step
    summary.consumed_samples = found.consumed_samples
    summary.layout = layout_of(found.layout) if found.layout else None
    # Only the file system knows when.
    with contextlib.suppress(OSError, ValueError, OverflowError):
        modified = (summary.path / TRAINER_STATE).stat().st_mtime
        summary.saved_at = datetime.fromtimestamp(modified, timezone.utc).isoformat(timespec="seconds")
    if found.fault:
        set_fault(summary, found.fault)


def _add_other(summary: Summary) -> None:
    """A folder of weights, unless it has a checkpoint's name or a commit's mark."""
    if summary.global_step is None and names.PENDING_MANIFEST not in catalog.contents(summary.path):
        summary.format = WEIGHTS
    else:
        summary.state, summary.problem = UNFINISHED, f"{summary.path} is a save that has not finished."


def set_fault(summary: Summary, fault: CheckpointError) -> None:
    summary.state, summary.problem = DAMAGED if isinstance(fault, DamagedCheckpointError) else UNSUPPORTED, str(fault)


def json_object(file: Path) -> dict[str, Any]:
    """Empty if the file holds none."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        if file.is_file():
            return lookup(json.loads(file.read_bytes()), dict) or {}
    return {}


def _metric(state: dict[str, Any], summary: Summary) -> dict[str, Any] | None:
    """The one that picks the best checkpoint, or else a loss, as it was logged at this very step."""
    logged: dict[str, Any] = {}
    for entry in lookup(state, list, "log_history") or ():
        if isinstance(entry, dict) and entry.get("step") == summary.global_step:
            logged |= entry
    chosen = "eval_" + (lookup(summary.arguments, str, "metric_for_best_model") or "loss").removeprefix("eval_")
    found = (name for name in (chosen, "eval_loss", "loss") if isinstance(logged.get(name), int | float))
    return next(({"name": name, "value": logged[name]} for name in found), None)


def folders_of(run: Path) -> list[Path]:
    """Checkpoints, the last saved first, and then the folders that only have such a name."""
    saved = [entry.path for entry in catalog.scan(run)]
    return saved + [path for path in reversed(catalog.numbered_folders(run)) if path not in saved and path.is_dir()]
