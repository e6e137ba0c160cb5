"""The retention flags, as arguments of a save."""

from pathlib import Path
from typing import Any

from paddle_resume.errors import CheckpointError
from paddle_resume.trainer import best, flags


def check(args: Any) -> None:
    every, count = getattr(args, "save_keep_every", 0), getattr(args, "save_keep_best", 0)
    for flag, value in (("--save_keep_every", every), ("--save_keep_best", count)):
        if not isinstance(value, int) or value < 0:
            raise CheckpointError(f"{flag} must be a positive whole number, or 0 for no such rule, not {value!r}.")
    if count and (args.metric_for_best_model is None or flags.is_never(args.evaluation_strategy)):
        raise CheckpointError(
            "--save_keep_best has nothing to rank checkpoints by. Set --metric_for_best_model, and an "
            "--evaluation_strategy that evaluates at the steps that are saved."
        )


def options(args: Any, state: Any, metrics: dict[str, Any] | None) -> dict[str, Any]:
    return {
        "total_limit": args.save_total_limit,
        "keep": best.protected(state, Path(args.output_dir)),
        "keep_every": getattr(args, "save_keep_every", 0),
        "keep_best": getattr(args, "save_keep_best", 0),
        "metric": best.score(args, metrics),
        "greater_is_better": bool(args.greater_is_better),
    }
