"""This module reads from Fleet how the ranks are grouped, and which layout they form."""

from typing import Any, NamedTuple

import paddle.distributed as dist
from paddle.distributed import fleet

from paddle_resume.core.layout import Layout
from paddle_resume.distributed.fleet import ranks
from paddle_resume.state.sharding import Sharding, SplitParam

_AXES = {"model": "tensor", "pipe": "pipeline"} | dict.fromkeys(("sharding", "moe_sharding", "dense_sharding"), "data")


class GroupRank(NamedTuple):
    """This is a rank's number within one of its groups, and the size of that group."""

    rank: int = 0
    degree: int = 1


def hybrid_groups() -> Any:
    """Return Fleet's HybridCommunicateGroup, or None without Fleet."""
    return getattr(fleet.fleet, "_hcg", None)


def rank_in(group: Any) -> GroupRank:
    """Return this rank's number in a group. Without a group, it is rank 0 of 1."""
    return GroupRank() if group is None or group.nranks < 2 else GroupRank(group.rank, group.nranks)


def _group(name: str) -> Any:
    groups = hybrid_groups()
    if groups is None or (name == "sep" and groups.get_sep_parallel_world_size() < 2):
        return None
    return getattr(groups, f"get_{name}_parallel_group")()


def tensor_parallel() -> GroupRank:
    return rank_in(_group("model"))


def pipeline_parallel() -> GroupRank:
    return rank_in(_group("pipe"))


def sep_parallel() -> GroupRank:
    return rank_in(_group("sep"))


def tensor_group() -> Any:
    return _group("model")


def tensor_peers() -> list[int]:
    """Return the global ranks of this rank's tensor-parallel group."""
    return list(_group("model").ranks) if tensor_parallel().degree > 1 else [dist.get_rank()]


def replica_groups() -> list[Any]:
    """Return the groups whose ranks may hold the same tensors. All ranks get lists of the same length."""
    if hybrid_groups() is None:
        return [dist.get_group()] if dist.get_world_size() > 1 else []
    return [group for group in map(_group, ("data", "sharding", "sep", "model")) if rank_in(group).degree > 1]


def _rank_order() -> tuple[str, ...]:
    """Return the axes in use, starting with the one that changes most slowly with the rank."""
    grid = hybrid_groups().topology()
    used = [_AXES.get(name, name) for name in grid.get_hybrid_group_names() if grid.get_dim(name) > 1]
    return tuple(name for index, name in enumerate(used) if name not in used[index - 1 : index])


def _model_ranks() -> int:
    """Return how many ranks work on the same samples."""
    return tensor_parallel().degree * pipeline_parallel().degree * sep_parallel().degree


def expert_parallel(sharding: Sharding) -> GroupRank:
    """Return this rank's number in the group over which experts are spread."""
    groups = hybrid_groups()
    if (group := getattr(groups, "expert_parallel_group", None)) is not None:
        return rank_in(group)
    if groups is not None and sharding.degree * _model_ranks() > 1:
        # Sharding keeps parameters equal within its group, so experts differ only across groups.
        return rank_in(groups.get_data_parallel_group())
    return GroupRank(ranks.rank() // sharding.degree, ranks.world_size() // sharding.degree)


def current_layout(sharding: Sharding, *, has_experts: bool) -> Layout:
    """Return the layout of the running job."""
    return Layout(
        world_size=ranks.world_size(),
        data_parallel=ranks.world_size() // sharding.degree // _model_ranks(),
        sharding=sharding.degree,
        sharding_stage=sharding.stage,
        split_param=isinstance(sharding, SplitParam),
        tensor_parallel=tensor_parallel().degree,
        pipeline_parallel=pipeline_parallel().degree,
        sep_parallel=sep_parallel().degree,
        rank_order=_rank_order() if _model_ranks() > 1 else (),
        expert_parallel=expert_parallel(sharding).degree if has_experts else 1,
    )
