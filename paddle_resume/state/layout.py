"""Reading the layout off Fleet and the optimizer."""

from paddle_resume.core.layout import Layout
from paddle_resume.distributed import ranks
from paddle_resume.state import topology
from paddle_resume.state.sharding import Sharding, SplitParam
from paddle_resume.state.topology import Seat


def _model_ranks() -> int:
    return topology.tensor_seat().degree * topology.pipeline_seat().degree * topology.sep_seat().degree


def expert_seat(sharding: Sharding) -> Seat:
    """This rank's place in the group over which experts are spread."""
    groups = topology.hybrid()
    if (group := getattr(groups, "expert_parallel_group", None)) is not None:
        return topology.seat_in(group)
    if groups is not None and sharding.degree * _model_ranks() > 1:
        # Sharding keeps parameters equal within its group, so experts differ only across groups.
        return topology.seat_in(groups.get_data_parallel_group())
    return Seat(ranks.rank() // sharding.degree, ranks.world_size() // sharding.degree)


def current_layout(sharding: Sharding, *, has_experts: bool) -> Layout:
    return Layout(
        world_size=ranks.world_size(),
        data_parallel=ranks.world_size() // sharding.degree // _model_ranks(),
        sharding=sharding.degree,
        sharding_stage=sharding.stage,
        split_param=isinstance(sharding, SplitParam),
        tensor_parallel=topology.tensor_seat().degree,
        pipeline_parallel=topology.pipeline_seat().degree,
        sep_parallel=topology.sep_seat().degree,
        rank_order=topology.rank_order() if _model_ranks() > 1 else (),
        expert_parallel=expert_seat(sharding).degree if has_experts else 1,
    )
