"""Fleet's groups of ranks."""

from typing import Any, NamedTuple

import paddle.distributed as dist
from paddle.distributed import fleet

_AXES = {"data": "data", "sharding": "data", "model": "tensor", "pipe": "pipeline", "sep": "sep"}


class Seat(NamedTuple):
    """This rank's place on one axis, and that axis's length."""

    rank: int = 0
    degree: int = 1


def hybrid() -> Any:
    """Fleet's HybridCommunicateGroup, or None without Fleet."""
    return getattr(fleet.fleet, "_hcg", None)


def seat_in(group: Any) -> Seat:
    return Seat() if group is None or group.nranks < 2 else Seat(group.rank, group.nranks)


def _group(name: str) -> Any:
    groups = hybrid()
    if groups is None or (name == "sep" and groups.get_sep_parallel_world_size() < 2):
        return None
    return getattr(groups, f"get_{name}_parallel_group")()


def tensor_seat() -> Seat:
    return seat_in(_group("model"))


def pipeline_seat() -> Seat:
    return seat_in(_group("pipe"))


def sep_seat() -> Seat:
    return seat_in(_group("sep"))


def tensor_peers() -> list[int]:
    """The ranks of this one's tensor-parallel group."""
    return list(_group("model").ranks) if tensor_seat().degree > 1 else [dist.get_rank()]


def replica_groups() -> list[Any]:
    """The groups whose ranks may hold the same tensors. All ranks get lists of one length."""
    if hybrid() is None:
        return [dist.get_group()] if dist.get_world_size() > 1 else []
    return [group for group in map(_group, ("data", "sharding", "sep", "model")) if seat_in(group).degree > 1]


def rank_order() -> tuple[str, ...]:
    """The axes in use, from the one that changes most slowly with the rank."""
    topology = hybrid().topology()
    used = [_AXES.get(name, name) for name in topology.get_hybrid_group_names() if topology.get_dim(name) > 1]
    return tuple(name for index, name in enumerate(used) if name not in used[index - 1 : index])
