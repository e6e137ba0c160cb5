"""The layers that Fleet puts around a model and an optimizer."""

from typing import Any

import paddle
from paddle.distributed.fleet.meta_parallel.meta_parallel_base import MetaParallelBase
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage2 import GroupShardedStage2
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3 import GroupShardedStage3
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer


def model_chain(model: Any) -> list[Any]:
    """The wrappers from the outside in, and last the model itself."""
    if isinstance(model, paddle.DataParallel | MetaParallelBase | MixPrecisionLayer):
        return [model, *model_chain(model._layers)]
    if isinstance(model, GroupShardedStage2 | GroupShardedStage3):
        return [model, *model_chain(model._layer)]
    return [model]


def optimizer_chain(optimizer: Any) -> list[Any]:
    """The wrappers from the outside in, and last the optimizer itself."""
    # Wrappers forward unknown attributes, so only their own tell what they wrap. Stage 3 wraps one in itself.
    inner = vars(optimizer).get("_inner_opt") or vars(optimizer).get("_optim", optimizer)
    return [optimizer] if inner is optimizer else [optimizer, *optimizer_chain(inner)]


def cores(optimizer: Any) -> dict[str, Any]:
    """Return the optimizers that hold state, by the prefix of their slots.

    LookAhead and its like hold a second one, and a script's wrapper may hold several under any names.
    """
    found: dict[str, Any] = {}
    waiting = [] if optimizer is None else [optimizer]
    while waiting:
        own = vars(core := optimizer_chain(waiting.pop(0))[-1])
        held = [each for value in own.values() for each in (value if isinstance(value, list | tuple) else [value])]
        optimizers = [each for each in held if isinstance(each, paddle.optimizer.Optimizer)]
        if "_accumulators" not in own and optimizers:
            waiting += optimizers
        elif not any(core is each for each in found.values()):
            found["inner." * len(found)] = core
            waiting += filter(None, [own.get("inner_optimizer")])
    return found


def flat_parameters(groups: list[Any]) -> list[paddle.Tensor]:
    return [p for group in groups for p in (group["params"] if isinstance(group, dict) else [group])]
