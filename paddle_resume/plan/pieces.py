"""Pieces: the parts of whole, named tensors that one rank holds."""

from math import prod
from typing import Literal, NamedTuple

from msgspec import Struct

Section = Literal["model", "optimizer", "state"]
Shape = tuple[int, ...]

# Element types go by their safetensors names.
ITEM_SIZES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2"), 1),
    **dict.fromkeys(("I16", "F16", "BF16"), 2),
    **dict.fromkeys(("I32", "F32"), 4),
    **dict.fromkeys(("I64", "F64", "C64"), 8),
}
MAX_DIMENSIONS = 16
MAX_BOXES = 1024


class Box(Struct, frozen=True):
    """A rectangular part of a tensor."""

    offset: Shape
    shape: Shape


class Key(NamedTuple):
    """Identifies one whole tensor."""

    section: Section
    name: str
    slot: str = ""
    expert: int | None = None
    rank: int | None = None

    def __str__(self) -> str:
        marks = {"/": self.slot or None, "@expert": self.expert, "@rank": self.rank}
        return self.name + "".join(f"{mark}{value}" for mark, value in marks.items() if value is not None)


class Piece(Struct, frozen=True, omit_defaults=True):
    """The elements of a whole tensor that one rank holds, in the order in which it holds them.

    The rank's local tensor is `boxes` joined along `axis`. The piece is `span` of that, flattened.
    """

    section: Section
    name: str
    dtype: str
    shape: Shape  # of the whole tensor
    slot: str = ""  # which optimizer state of the parameter `name`
    boxes: tuple[Box, ...] = ()  # none: the whole tensor
    axis: int = 0
    span: tuple[int, int] | None = None  # None: all of the local tensor
    expert: int | None = None  # rank in the expert group, where the name alone does not tell the expert
    rank: int | None = None  # set on a rank's own copy of something that differs between ranks

    def __post_init__(self) -> None:
        if self.dtype not in ITEM_SIZES:
            raise ValueError(f"{self.key} has the unknown type {self.dtype!r}")
        if len(self.shape) > MAX_DIMENSIONS or len(self.boxes) > MAX_BOXES:
            raise ValueError(f"{self.key} has over {MAX_DIMENSIONS} dimensions or over {MAX_BOXES} boxes")
        if min(self.shape, default=0) < 0:
            raise ValueError(f"{self.key} has the shape {list(self.shape)}")
        if self.boxes and not (0 <= self.axis < len(self.shape) and all(map(self._fits, self.boxes))):
            raise ValueError(f"the boxes of {self.key} leave it, or do not join along axis {self.axis}")
        if self.span and not 0 <= self.span[0] <= self.span[1] <= prod(self.local_shape):
            raise ValueError(f"the span of {self.key} leaves its local tensor")

    def _fits(self, box: Box) -> bool:
        if not len(box.offset) == len(box.shape) == len(self.shape):
            return False
        dimensions = zip(box.offset, box.shape, self.shape, self.boxes[0].shape, strict=True)
        return all(
            0 <= start <= start + size <= whole and (axis == self.axis or size == first)
            for axis, (start, size, whole, first) in enumerate(dimensions)
        )

    @property
    def key(self) -> Key:
        return Key(self.section, self.name, self.slot, self.expert, self.rank)

    @property
    def local_shape(self) -> Shape:
        if not self.boxes:
            return self.shape
        shape = list(self.boxes[0].shape)
        shape[self.axis] = sum(box.shape[self.axis] for box in self.boxes)
        return tuple(shape)

    @property
    def stored_shape(self) -> Shape:
        return (self.span[1] - self.span[0],) if self.span else self.local_shape

    @property
    def nbytes(self) -> int:
        return prod(self.stored_shape) * ITEM_SIZES[self.dtype]

    @property
    def is_whole(self) -> bool:
        return not self.boxes and self.span is None
