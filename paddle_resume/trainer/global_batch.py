"""--global_batch_size: the accumulation that makes it on the ranks at hand."""

import contextlib
import inspect
import math
from typing import Any

from paddle_resume.distributed import ranks
from paddle_resume.errors import CheckpointError
from paddle_resume.log import logger
from paddle_resume.trainer import host

NOT_SET = -1
_NAME = "global_batch_size"
# Ranks that differ only along these read the same samples.
_SHARING = ("tensor_parallel_degree", "pipeline_parallel_degree", "sep_parallel_degree", "context_parallel_degree")
_PUT_FIRST = "ResumeArguments must come before TrainingArguments among the bases of one dataclass"


def set_accumulation(args: Any) -> None:
    """Before the host's __post_init__."""
    if not _is_set(args):
        return
    if not hasattr(args, "per_device_train_batch_size"):
        raise CheckpointError(f"--global_batch_size has no effect on a {type(args).__name__} alone. {_PUT_FIRST}.")
    data_ranks = max(ranks.world_size() // math.prod(max(host.flag(args, name, 1), 1) for name in _SHARING), 1)
    # A script with a field of this name may have its own way to make it fit. `check` sees the outcome.
    declared = sum(_NAME in inspect.get_annotations(kind) for kind in type(args).__mro__)
    with contextlib.suppress(CheckpointError) if declared > 1 else contextlib.nullcontext():
        steps = accumulation(args.global_batch_size, args.per_device_train_batch_size, data_ranks)
        if args.gradient_accumulation_steps not in (1, steps):
            logger.warning(
                f"--gradient_accumulation_steps {args.gradient_accumulation_steps} is ignored: "
                f"--global_batch_size {args.global_batch_size} takes {steps} on {data_ranks} data rank(s)."
            )
        args.gradient_accumulation_steps = steps


def check(args: Any) -> None:
    """When training starts, since a script may have changed any of the three."""
    if not _is_set(args):
        return
    size, data_ranks = args.per_device_train_batch_size, args.dataset_world_size
    steps, found = accumulation(args.global_batch_size, size, data_ranks), args.gradient_accumulation_steps
    if steps != found:
        raise CheckpointError(
            f"--global_batch_size is {args.global_batch_size}, but {data_ranks} data rank(s) x {size} samples x "
            f"{found} accumulation step(s) make {data_ranks * size * found}. Set gradient_accumulation_steps to "
            f"{steps}, or leave the batch alone once the arguments are made. {_PUT_FIRST}."
        )


def accumulation(total: int, size: int, data_ranks: int) -> int:
    if total <= 0 or size <= 0:
        raise CheckpointError(
            f"--global_batch_size and --per_device_train_batch_size must be positive, and are {total} and {size}. "
            "Leave the first out to set --gradient_accumulation_steps yourself."
        )
    width = size * data_ranks
    steps, rest = divmod(total, width)
    if not rest:
        return steps
    ways = "--global_batch_size " + " or ".join(str(near * width) for near in (steps, steps + 1) if near)
    if total % data_ranks == 0:
        share = total // data_ranks
        below = next(each for each in range(min(size, share), 0, -1) if share % each == 0)
        above = [each for each in range(size, min(share, 2 * size) + 1) if share % each == 0][:1]
        ways += ", or --per_device_train_batch_size " + " or ".join(map(str, [below, *above]))
    raise CheckpointError(
        f"--global_batch_size {total} is not a multiple of {width}, which is {data_ranks} data rank(s) x "
        f"--per_device_train_batch_size {size}. Use {ways}."
    )


def _is_set(args: Any) -> bool:
    """A script's own field may have 0 or None for "not set"."""
    total = args.global_batch_size
    return total not in (None, NOT_SET) and (total > 0 or total != getattr(type(args), _NAME))
