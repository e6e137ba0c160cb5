"""Reading the layout off Fleet and the optimizer."""

from typing import Any

from paddle.distributed import fleet

from paddle_resume.errors import UnsupportedError
from paddle_resume.plan.layout import Layout
from paddle_resume.state import ranks
from paddle_resume.state.optimizer import wrappers

_UNSUPPORTED_OPTIMIZERS = {
    "DygraphShardingOptimizerV2": "sharding stage 1 with split_param",
    "GroupShardedOptimizerStage2": "sharding stage 2",
    "DistributedFusedLamb": "DistributedFusedLamb",
    "_ShardOptimizer": "auto parallel",
}


def unsupported(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"paddle_resume cannot checkpoint {what}. It supports one process, data parallel, sharding stage 1 and "
        "expert parallel. Use one of those, or PaddleNLP's own Trainer."
    )


def _groups() -> Any:
    return getattr(fleet.fleet, "_hcg", None)


def _stage1(optimizer: Any) -> Any:
    chain = [] if optimizer is None else wrappers(optimizer)
    return next((layer for layer in chain if type(layer).__name__ == "DygraphShardingOptimizer"), None)


def check_supported(model: Any, optimizer: Any) -> None:
    """Refuse a layout whose pieces we cannot list, and would therefore save wrongly."""
    if (groups := _groups()) is not None:
        degrees = {
            "tensor parallel": groups.get_model_parallel_world_size(),
            "pipeline parallel": groups.get_pipe_parallel_world_size(),
            "sep or context parallel": groups.get_sep_parallel_world_size(),
        }
        for name, degree in degrees.items():
            if degree > 1:
                raise unsupported(name)
    for layer in [] if optimizer is None else wrappers(optimizer):
        if kind := _UNSUPPORTED_OPTIMIZERS.get(type(layer).__name__):
            raise unsupported(kind)
    for parameter in model.parameters():
        if hasattr(parameter, "fw_storage"):
            raise unsupported("sharding stage 3")
        if parameter.is_dist():
            raise unsupported("auto parallel")
    stage1 = _stage1(optimizer)
    if stage1 is not None and (stage1.tensor_fusion or stage1.comm_overlap or stage1._broadcast_overlap):
        raise unsupported("sharding stage 1 with tensor fusion or overlap")


def expert_group(optimizer: Any) -> tuple[int, int]:
    """This rank's place in the group over which experts are spread, and that group's size."""
    groups = _groups()
    if (group := getattr(groups, "expert_parallel_group", None)) is not None:
        return group.rank, group.nranks
    if _stage1(optimizer) is not None:
        # Stage 1 keeps parameters equal within a sharding group, so experts differ only across groups.
        return groups.get_data_parallel_rank(), groups.get_data_parallel_world_size()
    return ranks.rank(), ranks.world_size()


def current_layout(optimizer: Any, *, has_experts: bool) -> Layout:
    stage1 = _stage1(optimizer)
    sharding = 1 if stage1 is None else stage1._sharding_world_size
    return Layout(
        world_size=ranks.world_size(),
        data_parallel=ranks.world_size() // sharding,
        sharding=sharding,
        sharding_stage=int(sharding > 1),
        expert_parallel=expert_group(optimizer)[1] if has_experts else 1,
    )
