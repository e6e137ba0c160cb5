"""How a run is spread over ranks."""

from typing import Annotated

from msgspec import Meta, Struct


class Layout(Struct, frozen=True, omit_defaults=True):
    """The number of ranks and the degrees of parallelism. A degree of 1 means "not used"."""

    world_size: Annotated[int, Meta(ge=1)]
    data_parallel: int = 1
    sharding: int = 1
    sharding_stage: int = 0
    expert_parallel: int = 1

    def __str__(self) -> str:
        if self.world_size == 1:
            return "one process"
        degrees = {
            "data parallel": self.data_parallel,
            f"sharding stage {self.sharding_stage}": self.sharding,
            "expert parallel": self.expert_parallel,
        }
        used = ", ".join(f"{name} x{degree}" for name, degree in degrees.items() if degree > 1)
        return f"{self.world_size} ranks ({used})"
