"""This module defines how samples are dealt out to ranks and steps."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Batching:
    """The sizes by which samples are dealt out to ranks and steps. The field names are keys in checkpoints."""

    batch_size: int
    world_size: int = 1
    rank: int = 0
    accumulation: int = 1
    drop_last: bool = False
    full_only: bool = False  # a pipeline cannot take a short batch

    @property
    def width(self) -> int:
        """The number of samples that all ranks take together, in one batch each."""
        return self.batch_size * self.world_size

    @property
    def global_batch(self) -> int:
        return self.width * self.accumulation
