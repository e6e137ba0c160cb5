"""Where one rank's weight lies in the whole model. Its optimizer state lies there too."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from paddle_resume.core.pieces import Box, Key, Piece, Section, Shape, joined_shape

Span = tuple[int, int]


class Cut(NamedTuple):
    """The ranges of one axis, `size` long in the whole tensor, that a rank holds in this order."""

    axis: int
    size: int
    ranges: tuple[Span, ...]


def even_cut(axis: int, local_size: int, rank: int, degree: int, blocks: Sequence[int] = (1,)) -> Cut:
    """The axis is blocks of these relative sizes, as in a fused weight, and each is split evenly over the ranks."""
    ranges, start = [], 0
    for block in blocks:
        size = local_size * block // sum(blocks)
        ranges.append((start + rank * size, start + (rank + 1) * size))
        start += size * degree
    return Cut(axis, start, tuple(ranges))


def _with(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])


@dataclass(frozen=True)
class Place:
    name: str
    shape: Shape  # of the whole tensor
    boxes: tuple[Box, ...] = ()
    axis: int = 0
    expert: int | None = None
    part: str = ""
    fallback: "Place | None" = None  # what a checkpoint that does not know this place may call the same weight

    def cut(self, cut: Cut) -> "Place":
        """The place of the same local tensor, given that it is only `cut` of the whole."""
        if cut.ranges == ((0, cut.size),):
            return self
        boxes = tuple(
            Box(_with(box.offset, cut.axis, start), _with(box.shape, cut.axis, stop - start))
            for box in self.boxes or (Box((0,) * len(self.shape), self.shape),)
            for start, stop in cut.ranges
        )
        axis = self.axis if len(self.boxes) > 1 else cut.axis
        return replace(self, shape=_with(self.shape, cut.axis, cut.size), boxes=boxes, axis=axis)

    def piece(self, section: Section, dtype: str, slot: str = "", span: Span | None = None) -> Piece:
        """Of the weight, or of state with an element for each of the weight's."""
        local = sum(prod(box.shape) for box in self.boxes) if self.boxes else prod(self.shape)
        span = None if span == (0, local) else span
        return Piece(
            section, self.name, dtype, self.shape, slot, self.boxes, self.axis, span, self.expert, None, self.part
        )

    def summary(self, dtype: str, shape: Shape, slot: str, shard: str = "") -> Piece:
        """Of state that has another shape. With `shard`, it speaks of that shard alone."""
        part = ",".join(filter(None, (self.part, shard)))
        return Piece("optimizer", self.name, dtype, shape, slot, expert=self.expert, part=part)

    def shard(self, span: Span | None) -> str:
        """A label for the elements that this rank holds. It is empty if those are all."""
        boxes = "+".join(
            "[" + ",".join(f"{start}:{start + size}" for start, size in zip(box.offset, box.shape, strict=True)) + "]"
            for box in self.boxes
        )
        return boxes + (f"flat[{span[0]}:{span[1]}]" if span else "")

    def as_saved(self, holds: Callable[[Key], bool]) -> "Place":
        """The first of this place and its fallbacks that a checkpoint knows, or else this one."""
        place: Place | None = self
        while place is not None:
            if any(holds(Key("model", place.name, "", expert, None, place.part)) for expert in (place.expert, None)):
                return place
            place = place.fallback
        return self

    def as_cut_in(self, saved: Sequence[Piece], rank: int, degree: int) -> "Place":
        """At the degree that saved it, a rank goes on with what it had, even if a declaration was corrected since."""
        cuts = sorted({piece.boxes: piece for piece in saved if piece.boxes}.values(), key=lambda p: p.boxes[0].offset)
        if len(cuts) != degree or any(piece.boxes == self.boxes for piece in cuts):
            return self
        own = cuts[rank]
        fits = own.local_shape == joined_shape(self.boxes, self.axis)
        return replace(self, shape=own.shape, boxes=own.boxes, axis=own.axis) if fits else self
