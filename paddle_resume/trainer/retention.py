"""This module decides what the Trainer keeps: it reads the retention flags, and tracks the best checkpoint."""

import math
from pathlib import Path
from typing import Any

from paddle_resume.core import names
from paddle_resume.core.info import IS_SNAPSHOT
from paddle_resume.core.manifest import Metric
from paddle_resume.errors import CheckpointError
from paddle_resume.log import logger
from paddle_resume.manager.retention import Retention
from paddle_resume.sharding_io import Restored
from paddle_resume.storage.folder import FolderStore
from paddle_resume.trainer import flags
from paddle_resume.trainer.hosts.protocols import Arguments, State


def check(args: Arguments) -> None:
    rules = _rules(args)
    for flag, value in (("--save_keep_every", rules["keep_every"]), ("--save_keep_best", rules["keep_best"])):
        if not isinstance(value, int) or value < 0:
            raise CheckpointError(f"{flag} must be a positive whole number, or 0 for no such rule, not {value!r}.")
    if rules["keep_best"] and (args.metric_for_best_model is None or flags.is_never(args.evaluation_strategy)):
        raise CheckpointError(
            "--save_keep_best has nothing to rank checkpoints by. Set --metric_for_best_model, and an "
            "--evaluation_strategy that evaluates at the steps that are saved."
        )


def _rules(args: Arguments) -> dict[str, Any]:
    return {
        "total_limit": args.save_total_limit,
        "keep_every": getattr(args, "save_keep_every", 0),
        "keep_best": getattr(args, "save_keep_best", 0),
    }


def from_flags(args: Arguments) -> Retention:
    return Retention.from_options(**_rules(args))


def save_options(args: Arguments, metric: Metric | None) -> dict[str, Any]:
    """Return the arguments of `ShardingIO.save` that decide what is kept."""
    scored = (metric.name, metric.value) if metric else None
    return _rules(args) | {"metric": scored, "greater_is_better": bool(args.greater_is_better)}


def outlasts_limit(args: Arguments, step: int, metric: Metric | None) -> bool:
    """Return True if a rule may keep this step's checkpoint, so that no later one could take its place."""
    every = _rules(args)["keep_every"]
    return metric is not None or bool(every and step % every == 0)


def track_best(args: Arguments, state: State, metrics: dict[str, Any] | None) -> Metric | None:
    """Return the score of the checkpoint that is about to be saved, and record it in `state` if it is the best."""
    if metrics is None or args.metric_for_best_model is None:
        return None
    name = "eval_" + args.metric_for_best_model.removeprefix("eval_")
    if name not in metrics:
        raise CheckpointError(f"--metric_for_best_model asks for {name}, and the evaluation gave {sorted(metrics)}.")
    metric = Metric(name, float(metrics[name]), bool(args.greater_is_better))
    best = state.best_metric if state.best_model_checkpoint is not None else None
    # No score compares as better than NaN, so NaN must never be the best. An earlier release may have made it so.
    is_first = best is None or math.isnan(best)
    if not math.isnan(metric.value) and (is_first or metric.rank_of(metric.value) < metric.rank_of(best or 0)):
        path = Path(args.output_dir, names.checkpoint_name(state.global_step))
        state.best_metric, state.best_model_checkpoint = metric.value, str(path)
    return metric


def describe_best(state: State) -> dict[str, Any] | None:
    """Return the record by which rotation knows the best checkpoint. It has no path, so that the run may be moved."""
    if state.best_model_checkpoint is None:
        return None
    metric = None if state.best_metric is None else float(state.best_metric)
    return {"name": Path(state.best_model_checkpoint).name, "metric": metric}


def find_best(restored: Restored, run: FolderStore) -> str | None:
    """Return the path that the best checkpoint at the time of `restored` has now. Call on all ranks."""
    if not (best := restored.metadata.get("best")):
        return None
    # A snapshot may have the best checkpoint's name, and is soon overwritten.
    step, source = (
        names.step_of(best["name"]),
        run if IS_SNAPSHOT in restored.metadata else run.at(restored.path.parent),
    )
    problem = f"is neither beside {restored.path} nor in {run.location}"
    for store, name in (
        ((run, best["name"]), (source, best["name"]), (source, restored.path.name)) if step is not None else ()
    ):
        # A folder of that name may come from another run.
        if (info := store.get(name)) and (info.step, info.metadata.get("best")) == (step, best):
            # The resumed checkpoint is known to be whole, and may be waiting under another name.
            if best["name"] == names.original(restored.path).name or store.is_whole(info):
                return str(names.original(store.open(info)))
            problem = "is not whole on the disks of this job"
    logger.warning(
        f"The best checkpoint so far, {best['name']}, {problem}. The next one that is evaluated takes its place."
    )
    return None
