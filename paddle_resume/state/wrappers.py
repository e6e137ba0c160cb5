"""This module looks through the wrappers that Fleet and scripts put around a model and an optimizer."""

from typing import Any

import paddle
from paddle.distributed.fleet.meta_parallel.meta_parallel_base import MetaParallelBase
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage2 import GroupShardedStage2
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3 import GroupShardedStage3
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer

from paddle_resume.errors import unsupported


def model_chain(model: Any) -> list[Any]:
    """Return the model's wrappers from the outside in, and last the model itself."""
    if isinstance(model, paddle.DataParallel | MetaParallelBase | MixPrecisionLayer):
        return [model, *model_chain(model._layers)]
    if isinstance(model, GroupShardedStage2 | GroupShardedStage3):
        return [model, *model_chain(model._layer)]
    return [model]


def optimizer_chain(optimizer: Any) -> list[Any]:
    """Return the optimizer's wrappers from the outside in, and last the optimizer itself."""
    # Read vars(), since wrappers forward unknown attributes. Under stage 3, an optimizer's _optim is itself.
    inner = vars(optimizer).get("_inner_opt") or vars(optimizer).get("_optim", optimizer)
    return [optimizer] if inner is optimizer else [optimizer, *optimizer_chain(inner)]


def core_optimizers(optimizer: Any) -> dict[str, Any]:
    """Return the core optimizers, which are those that hold state, by the prefix of their slots in a checkpoint.

    Most runs have one, with an empty prefix. LookAhead and its like hold a second one, and a script's wrapper may hold
    several under any names.
    """
    found: dict[str, Any] = {}
    pending = [] if optimizer is None else [optimizer]
    while pending:
        own = vars(core := optimizer_chain(pending.pop(0))[-1])
        held = [each for value in own.values() for each in (value if isinstance(value, list | tuple) else [value])]
        optimizers = [each for each in held if isinstance(each, paddle.optimizer.Optimizer)]
        if "_accumulators" not in own and optimizers:
            pending += optimizers
        elif not any(core is each for each in found.values()):
            found["inner." * len(found)] = core
            pending += filter(None, [own.get("inner_optimizer")])
    return found


def flat_parameters(groups: list[Any]) -> list[paddle.Tensor]:
    """Return the parameters in a list of parameters or of parameter groups."""
    return [p for group in groups for p in (group["params"] if isinstance(group, dict) else [group])]


def added_groups(core: Any) -> list[dict[str, Any]]:
    """Return the groups that `_add_param_group` has added after those that the optimizer was made with."""
    first = core._parameter_list
    return list(core._param_groups[len(first) :]) if first and isinstance(first[0], dict) else []


def require_attributes(core: Any, *names: str) -> None:
    """Raise UnsupportedError if the optimizer lacks one of the private attributes that a load is about to patch."""
    for name in names:
        if not hasattr(core, name):
            raise unsupported(f"{type(core).__name__} on Paddle {paddle.__version__}, since it has no {name}")
