"""This module defines pieces: the parts of whole, named tensors that one rank holds.

A `Key` names a whole tensor, and a `Piece` says which of its elements a rank or a file has. A `Place` says where one
rank's weight lies in the whole model, and makes the pieces of that weight and of its optimizer state.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod
from typing import Literal, NamedTuple, TypeVar

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

Section = Literal["model", "optimizer", "state"]
Shape = tuple[int, ...]
Span = tuple[int, int]  # a start and a stop
Bytes = NDArray[np.uint8]
T = TypeVar("T")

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
TIED = "tied"  # the `part` of a later pipeline stage's copy of a tied weight
FLEX_ENTRIES = "flex_entries"  # the saved value that has the keys and shapes which the flex format gives tensors
# Slots with these endings depend only on the number of steps, so they are equal for all shards of a parameter.
COUNTERS = ("_pow_acc", "_pow", "mu_product")


class Box(Struct, frozen=True, gc=False, cache_hash=True):
    """A box is a rectangular part of a tensor."""

    offset: Shape
    shape: Shape


class Key(NamedTuple):
    """A key identifies one whole tensor. Its fields mean the same as those of `Piece`."""

    section: Section
    name: str
    slot: str = ""
    expert: int | None = None
    rank: int | None = None
    part: str = ""

    @property
    def is_tied_copy(self) -> bool:
        """True for a later pipeline stage's copy of a tied weight."""
        return TIED in self.part.split(",")

    @property
    def has_unknown_split(self) -> bool:
        """True for one rank's shard of a weight whose tensor-parallel split is not known."""
        return any(label.startswith("tp") for label in self.part.split(","))

    @property
    def sums_up_shard(self) -> bool:
        """True for optimizer state that summarises one shard, and so cannot be cut or joined."""
        return "[" in self.part

    def __str__(self) -> str:
        marks = {"/": self.slot or None, "@expert": self.expert, "@": self.part or None, "@rank": self.rank}
        return self.name + "".join(f"{mark}{value}" for mark, value in marks.items() if value is not None)


class Piece(Struct, frozen=True, omit_defaults=True, gc=False, cache_hash=True):
    """A piece is the elements of a whole tensor that one rank holds, in the order in which it holds them.

    The rank's local tensor is `boxes` joined along `axis`. The piece is the range `span` of that tensor, flattened. The
    field names are keys in the manifest, and must not change.
    """

    section: Section
    name: str
    dtype: str
    shape: Shape  # of the whole tensor
    slot: str = ""  # which optimizer state of the parameter `name`
    boxes: tuple[Box, ...] = ()  # empty if the local tensor is the whole tensor
    axis: int = 0
    span: Span | None = None  # None if the piece is all of the local tensor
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
        """Return the piece that covers all of this piece's tensor."""
        return self if self.is_whole else replace(self, boxes=(), axis=0, span=None)


# A model's layers repeat a few shapes, so this function and `joined_shape` get the same arguments many times.
@lru_cache(4096)
def _local_size(dtype: str, shape: Shape, boxes: tuple[Box, ...], axis: int) -> int:
    """Return the number of elements in a local tensor, or raise ValueError if no such tensor can exist."""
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
    """Return True if the boxes lie inside the tensor, and differ in size only along the axis `joined`."""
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
def joined_shape(boxes: tuple[Box, ...], axis: int) -> Shape:
    """Return the shape of the boxes when they are joined along `axis`."""
    shape = list(boxes[0].shape)
    shape[axis] = sum(box.shape[axis] for box in boxes)
    return tuple(shape)


class Cut(NamedTuple):
    """A cut lists the ranges of one axis that a rank holds, in order. `size` is the axis's whole length."""

    axis: int
    size: int
    ranges: tuple[Span, ...]


def cut_evenly(axis: int, local_size: int, rank: int, degree: int, blocks: Sequence[int] = (1,)) -> Cut:
    """Return a rank's cut of an axis that tensor parallel splits evenly.

    In a fused weight, the axis consists of several blocks, and each is split on its own. `blocks` gives their relative
    sizes.
    """
    ranges, start = [], 0
    for block in blocks:
        size = local_size * block // sum(blocks)
        ranges.append((start + rank * size, start + (rank + 1) * size))
        start += size * degree
    return Cut(axis, start, tuple(ranges))


def _with(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])


@dataclasses.dataclass(frozen=True)
class Place:
    """A place says where one rank's weight lies in the whole model. The weight's optimizer state lies there too."""

    name: str
    shape: Shape  # of the whole tensor
    boxes: tuple[Box, ...] = ()
    axis: int = 0
    expert: int | None = None
    part: str = ""
    fallback: "Place | None" = None  # the place that an older checkpoint may have for the same weight

    def cut(self, cut: Cut) -> "Place":
        """Return the place of the same local tensor, given that it is only `cut` of the whole."""
        if cut.ranges == ((0, cut.size),):
            return self
        boxes = tuple(
            Box(_with(box.offset, cut.axis, start), _with(box.shape, cut.axis, stop - start))
            for box in self.boxes or (Box((0,) * len(self.shape), self.shape),)
            for start, stop in cut.ranges
        )
        axis = self.axis if len(self.boxes) > 1 else cut.axis
        return dataclasses.replace(self, shape=_with(self.shape, cut.axis, cut.size), boxes=boxes, axis=axis)

    def unplaced(self, rank: int, degree: int) -> "Place":
        """Return the place of a tensor-parallel rank's part as a tensor of its own, since its split is not known."""
        return dataclasses.replace(self, part=",".join(filter(None, (self.part, f"tp{rank}of{degree}"))))

    def piece(self, section: Section, dtype: str, slot: str = "", span: Span | None = None) -> Piece:
        """Return the piece for the weight, or for optimizer state that has the weight's shape."""
        local = sum(prod(box.shape) for box in self.boxes) if self.boxes else prod(self.shape)
        span = None if span == (0, local) else span
        return Piece(
            section, self.name, dtype, self.shape, slot, self.boxes, self.axis, span, self.expert, None, self.part
        )

    def summary(self, dtype: str, shape: Shape, slot: str, shard: str = "") -> Piece:
        """Return the piece for optimizer state of another shape. `shard` labels state that covers only one shard."""
        part = ",".join(filter(None, (self.part, shard)))
        return Piece("optimizer", self.name, dtype, shape, slot, expert=self.expert, part=part)

    def shard(self, span: Span | None) -> str:
        """Return a label for the elements that this rank holds. The label is empty if it holds all."""
        boxes = "+".join(
            "[" + ",".join(f"{start}:{start + size}" for start, size in zip(box.offset, box.shape, strict=True)) + "]"
            for box in self.boxes
        )
        return boxes + (f"flat[{span[0]}:{span[1]}]" if span else "")

    def as_saved(self, holds: Callable[[Key], bool]) -> "Place":
        """Return the first of this place and its fallbacks that a checkpoint holds, or else this place."""
        place: Place | None = self
        while place is not None:
            if any(holds(Key("model", place.name, "", expert, None, place.part)) for expert in (place.expert, None)):
                return place
            place = place.fallback
        return self

    def as_cut_in(self, saved: Sequence[Piece], rank: int, degree: int) -> "Place":
        """Return the place that this rank had in a checkpoint of the same tensor-parallel degree.

        The rank thus goes on with the elements that it had, even if the script has corrected its declaration since.
        """
        cuts = sorted({piece.boxes: piece for piece in saved if piece.boxes}.values(), key=lambda p: p.boxes[0].offset)
        if len(cuts) != degree or any(piece.boxes == self.boxes for piece in cuts):
            return self
        own = cuts[rank]
        fits = own.local_shape == joined_shape(self.boxes, self.axis)
        return dataclasses.replace(self, shape=own.shape, boxes=own.boxes, axis=own.axis) if fits else self


def is_of_extra_model(piece: Piece) -> bool:
    """Return True if the piece belongs to a model that is kept beside the trained one."""
    return piece.section == "optimizer" and piece.name.startswith(EXTRA_MODEL)


def form_of(piece: Piece) -> Piece:
    """Return the piece without its name. A model's layers repeat a few such forms."""
    return replace(piece, name="")


class Numbering(dict[T, int]):
    """A numbering gives each key the next number from 0 on when the key is first looked up."""

    def __missing__(self, key: T) -> int:
        self[key] = number = len(self)
        return number


def kind_of(piece: Piece) -> tuple[object, ...]:
    """Return a key for grouping pieces. Any layout spreads the pieces of one kind over ranks in the same way."""
    return piece.section, piece.expert is None, piece.span is None, not piece.boxes


def drop_expert_rank(piece: Piece, ambiguous: set[str]) -> Piece:
    """Return the piece without its expert rank if its name identifies it, so that it loads at any degree."""
    return piece if piece.expert is None or piece.name in ambiguous else replace(piece, expert=None)
