"""This module defines the record of how a run is spread over ranks."""

from typing import Annotated

from msgspec import Meta, Struct

Degree = Annotated[int, Meta(ge=1)]


class Layout(Struct, frozen=True, omit_defaults=True):
    """A layout gives the number of ranks and the degrees of parallelism. A degree of 1 means "not used".

    The field names are keys in the manifest, and must not change.
    """

    world_size: Degree
    data_parallel: int = 1
    sharding: int = 1
    sharding_stage: int = 0
    expert_parallel: int = 1
    split_param: bool = False
    tensor_parallel: Degree = 1
    pipeline_parallel: Degree = 1
    sep_parallel: Degree = 1  # Fleet runs context parallel in the same groups
    rank_order: tuple[str, ...] = ()  # the axes by which ranks are numbered, slowest first; only if `splits_model`

    @property
    def splits_model(self) -> bool:
        """True if several ranks work on the same samples, each with a part of the model or of the sequence."""
        return max(self.tensor_parallel, self.pipeline_parallel, self.sep_parallel) > 1

    @property
    def rank_roles(self) -> tuple[object, ...]:
        """A value that is equal for two layouts if each rank has the same role in both."""
        return self.world_size, self.tensor_parallel, self.pipeline_parallel, self.sep_parallel, self.rank_order

    def __str__(self) -> str:
        if self.world_size == 1:
            return "one process"
        degrees = {
            "data parallel": self.data_parallel,
            f"sharding stage {self.sharding_stage}" + " with split_param" * self.split_param: self.sharding,
            "tensor parallel": self.tensor_parallel,
            "pipeline parallel": self.pipeline_parallel,
            "sep or context parallel": self.sep_parallel,
            "expert parallel": self.expert_parallel,
        }
        used = ", ".join(f"{name} x{degree}" for name, degree in degrees.items() if degree > 1)
        return f"{self.world_size} ranks ({used})"
