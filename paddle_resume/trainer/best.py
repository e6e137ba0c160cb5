"""The best checkpoint: tracking it, finding it again, and loading it at the end."""

import contextlib
from pathlib import Path
from typing import Any

from paddle_resume.core import manifest, names
from paddle_resume.distributed import ranks
from paddle_resume.engine import finding
from paddle_resume.errors import CheckpointError
from paddle_resume.formats.stock import description
from paddle_resume.log import logger
from paddle_resume.manager import catalog
from paddle_resume.sharding_io import Restored, ShardingIO
from paddle_resume.trainer import choice


def score(args: Any, metrics: dict[str, Any] | None) -> tuple[str, float] | None:
    if metrics is None or args.metric_for_best_model is None:
        return None
    name = "eval_" + args.metric_for_best_model.removeprefix("eval_")
    if name not in metrics:
        raise CheckpointError(f"--metric_for_best_model asks for {name}, and the evaluation gave {sorted(metrics)}.")
    return name, float(metrics[name])


def track(args: Any, state: Any, metrics: dict[str, Any] | None, path: Path) -> None:
    if (scored := score(args, metrics)) is None:
        return
    value, best = scored[1], state.best_metric
    if (
        best is None
        or state.best_model_checkpoint is None
        or (value > best if args.greater_is_better else value < best)
    ):
        state.best_metric, state.best_model_checkpoint = value, str(path)


def describe(state: Any) -> dict[str, Any] | None:
    """For the manifest: by name, so that the run's folder may move."""
    if state.best_model_checkpoint is None:
        return None
    metric = None if state.best_metric is None else float(state.best_metric)
    return {"name": Path(state.best_model_checkpoint).name, "metric": metric}


def protected(state: Any, *folders: Path) -> list[str]:
    """Its name, if it lies in one of `folders`."""
    best = state.best_model_checkpoint
    return [Path(best).name] if best and Path(best).parent.resolve() in map(Path.resolve, folders) else []


def find(restored: Restored, args: Any) -> str | None:
    """Collective. Where the checkpoint that was the best at the time of `restored` is now."""
    best = restored.metadata.get("best")
    if not best:
        return None
    output_dir = Path(args.output_dir)
    found = ranks.gather(_search(best, restored, output_dir) if choice.looks_at_disk(args) else None)
    path, problem = found[0], f"is neither beside {restored.path} nor in {output_dir}"
    if args.save_on_each_node and any(found):
        path = found[ranks.rank()] or str(output_dir / best["name"])
        # The resumed one is known to be whole, and may be waiting under another name.
        if best["name"] != names.original(restored.path).name and not finding.is_whole_on_nodes(Path(path)):
            path, problem = None, "is not whole on the disks of this job"
    if path is None:
        logger.warning(
            f"The best checkpoint so far, {best['name']}, {problem}. The next one that is evaluated takes its place."
        )
    return path


def _search(best: dict[str, Any], restored: Restored, output_dir: Path) -> str | None:
    step = names.step_of(best["name"])
    if step is None:
        return None
    for path in (output_dir / best["name"], restored.path.parent / best["name"], restored.path):
        with contextlib.suppress(CheckpointError):
            # A folder of that name may come from another run.
            if _step_and_best(path) == (step, best):
                return str(names.original(path))
    return None


def _step_and_best(path: Path) -> tuple[int | None, object]:
    if catalog.is_stock(path):
        stock = description.describe(path)
        return stock.global_step, stock.best
    found = manifest.read(path / names.MANIFEST, pieces=False)
    return found.global_step, found.metadata.get("best")


def load(state: Any, io: ShardingIO, *, strict: bool) -> None:
    logger.info(f"Loading the best model, {state.best_model_checkpoint} (score: {state.best_metric}).")
    io.load(state.best_model_checkpoint, weights_only=True, strict=strict)
