"""What stock files leave unsaid, and only the model can tell."""

from dataclasses import dataclass, field
from typing import NamedTuple

from paddle_resume.core.pieces import Shape


class Rule(NamedTuple):
    """Tensor parallel splits each of the blocks of one axis evenly. The sizes of the blocks are relative."""

    axis: int
    blocks: tuple[int, ...]


class Buffer(NamedTuple):
    """A flat tensor into which tensor fusion has put weights."""

    size: int
    members: tuple[tuple[str, int, Shape], ...]  # the name of each, the element at which it starts, and its shape


@dataclass
class Model:
    """By the names of the tensors. Without a model, each tensor-parallel rank's part stays a tensor of its own."""

    shapes: dict[str, Shape | None] = field(default_factory=dict)  # without tensor parallel; None if that is unknown
    rules: dict[str, Rule] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)  # other names that the stock Trainer may have used
    experts: set[str] = field(default_factory=set)
    generated: dict[str, str] = field(default_factory=dict)
    buffers: dict[tuple[int, int, int], list[Buffer]] = field(default_factory=dict)  # by tp, pp and sharding rank

    def add(self, other: "Model") -> None:
        """Take in what another rank knows."""
        for name, known in vars(self).items():
            known |= getattr(other, name)
