"""Pieces: the parts of whole, named tensors that one rank holds."""

from functools import lru_cache
from math import prod
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

Section = Literal["model", "optimizer", "state"]
Shape = tuple[int, ...]

# Element types go by their safetensors names.
ITEM_SIZES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2"), 1),
    **dict.fromkeys(("I16", "F16", "BF16"), 2),
    **dict.fromkeys(("I32", "F32"), 4),
    **dict.fromkeys(("I64", "F64", "C64"), 8),
}
FLOATS = frozenset(("F16", "BF16", "F32", "F64"))  # a load converts between these
MAX_DIMENSIONS = 16
MAX_BOXES = 1024

MASTER = "master"  # the slot for a parameter's float32 copy
OWN_VALUE = "value"  # the slot for the weight of a parameter that is not part of the model
EXTRA_MODEL = "extra_models/"  # begins the names of the tensors of a model that is kept beside the trained one
TIED = "tied"  # the part of a later pipeline stage's copy of a tied weight
# Slots that end so depend only on the number of steps, so all shards of a parameter have the same.
COUNTERS = ("_pow_acc", "_pow", "mu_product")


class Box(Struct, frozen=True, gc=False, cache_hash=True):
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
    part: str = ""

    @property
    def is_tied_copy(self) -> bool:
        return TIED in self.part.split(",")

    @property
    def has_unknown_split(self) -> bool:
        return any(label.startswith("tp") for label in self.part.split(","))

    @property
    def sums_up_shard(self) -> bool:
        return "[" in self.part

    def __str__(self) -> str:
        marks = {"/": self.slot or None, "@expert": self.expert, "@": self.part or None, "@rank": self.rank}
        return self.name + "".join(f"{mark}{value}" for mark, value in marks.items() if value is not None)


class Piece(Struct, frozen=True, omit_defaults=True, gc=False, cache_hash=True):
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
    part: str = ""  # names a shard that has no place in a whole, and so is a tensor of its own

    def __post_init__(self) -> None:
        try:
            size = _local_size(self.dtype, self.shape, self.boxes, self.axis)
        except ValueError as error:
            raise ValueError(f"{self.key} {error}") from None
        if self.span and not 0 <= self.span[0] <= self.span[1] <= size:
            raise ValueError(f"the span of {self.key} leaves its local tensor")

    @property
    def key(self) -> Key:
        return Key(self.section, self.name, self.slot, self.expert, self.rank, self.part)

    @property
    def local_shape(self) -> Shape:
        return joined_shape(self.boxes, self.axis) if self.boxes else self.shape

    @property
    def stored_shape(self) -> Shape:
        return (self.span[1] - self.span[0],) if self.span else self.local_shape

    @property
    def nbytes(self) -> int:
        size = self.span[1] - self.span[0] if self.span else _local_size(self.dtype, self.shape, self.boxes, self.axis)
        return size * ITEM_SIZES[self.dtype]

    @property
    def is_whole(self) -> bool:
        return not self.boxes and self.span is None

    def whole(self) -> "Piece":
        """The piece that is all of this one's tensor."""
        return self if self.is_whole else replace(self, boxes=(), axis=0, span=None)


# A model's layers repeat a few shapes, so these are asked the same thing many times.
@lru_cache(4096)
def _local_size(dtype: str, shape: Shape, boxes: tuple[Box, ...], axis: int) -> int:
    if dtype not in ITEM_SIZES:
        raise ValueError(f"has the unknown type {dtype!r}")
    if len(shape) > MAX_DIMENSIONS or len(boxes) > MAX_BOXES:
        raise ValueError(f"has over {MAX_DIMENSIONS} dimensions or over {MAX_BOXES} boxes")
    if min(shape, default=0) < 0:
        raise ValueError(f"has the shape {list(shape)}")
    if boxes and not _boxes_fit(shape, boxes, axis):
        raise ValueError(f"has boxes that leave it, or do not join along axis {axis}")
    return prod(joined_shape(boxes, axis) if boxes else shape)


def _boxes_fit(shape: Shape, boxes: tuple[Box, ...], joined: int) -> bool:
    if not 0 <= joined < len(shape) or any(not len(box.offset) == len(box.shape) == len(shape) for box in boxes):
        return False
    return all(
        0 <= start <= start + size <= whole and (axis == joined or size == first)
        for box in boxes
        for axis, (start, size, whole, first) in enumerate(
            zip(box.offset, box.shape, shape, boxes[0].shape, strict=True)
        )
    )


@lru_cache(4096)
def is_of_extra_model(piece: Piece) -> bool:
    return piece.section == "optimizer" and piece.name.startswith(EXTRA_MODEL)


def joined_shape(boxes: tuple[Box, ...], axis: int) -> Shape:
    shape = list(boxes[0].shape)
    shape[axis] = sum(box.shape[axis] for box in boxes)
    return tuple(shape)
