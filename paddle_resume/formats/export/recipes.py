"""This module splits, joins, permutes and casts tensors by their shapes alone, so that the data is moved only once.

A `Recipe` lists the boxes of saved tensors that make up a new tensor. It starts as one whole tensor, and each operation
either keeps every element covered exactly once, or raises ValueError.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import prod
from typing import NamedTuple

from msgspec.structs import replace

from paddle_resume.core.geometry import intersect
from paddle_resume.core.pieces import FLOATS, Box, Piece, Shape

MAX_PARTS = 1 << 16


class Part(NamedTuple):
    """A part is a box of a saved tensor, with its place in a new tensor."""

    source: Piece
    view: Shape  # the shape in which `box` sees the source's elements
    box: Box
    axes: tuple[int, ...]  # for each axis of the new tensor, the axis of the source
    offset: Shape  # in the new tensor
    casts: tuple[str, ...] = ()  # the types that the values pass through

    @property
    def target(self) -> Box:
        return Box(self.offset, tuple(self.box.shape[axis] for axis in self.axes))

    def within(self, box: Box) -> "Part | None":
        """Return what lies of this part in a box of the source, or None."""
        if (shared := intersect(self.box, box)) is None:
            return None
        skipped = (shared.offset[axis] - self.box.offset[axis] for axis in self.axes)
        return self._replace(box=shared, offset=tuple(map(sum, zip(self.offset, skipped, strict=True))))


class Recipe(NamedTuple):
    """A recipe says how to make a tensor from saved ones."""

    dtype: str
    shape: Shape
    parts: tuple[Part, ...]

    @classmethod
    def of(cls, source: Piece, *, as_matrix: bool = False) -> "Recipe":
        """Return the recipe for a copy of a whole tensor. `as_matrix` folds all its axes but the last into one."""
        shape = (prod(source.shape[:-1]), *source.shape[-1:]) if as_matrix else source.shape
        origin = (0,) * len(shape)
        return cls(source.dtype, shape, (Part(source, shape, Box(origin, shape), tuple(range(len(shape))), origin),))

    def split(self, axis: int, count: int) -> list["Recipe"]:
        """Cut the tensor into `count` equal tensors."""
        if not (0 <= axis < len(self.shape) and 0 < count <= self.shape[axis] and self.shape[axis] % count == 0):
            raise ValueError(f"a tensor of shape {list(self.shape)} cannot be cut into {count} along axis {axis}")
        size = self.shape[axis] // count
        return [self._narrow(axis, start, size) for start in range(0, self.shape[axis], size)]

    def _narrow(self, axis: int, start: int, size: int) -> "Recipe":
        kept = []
        for part in self.parts:
            box, along = part.box, part.axes[axis]
            first = box.offset[along] + start - part.offset[axis]
            if inside := part.within(Box(_with(box.offset, along, first), _with(box.shape, along, size))):
                kept.append(_shift(inside, axis, -start))
        return Recipe(self.dtype, _with(self.shape, axis, size), tuple(kept))

    def permute(self, order: Sequence[int]) -> "Recipe":
        """Reorder the axes, as numpy's transpose does."""
        if sorted(order) != list(range(len(self.shape))):
            raise ValueError(f"{list(order)} is no order of the axes of a tensor of shape {list(self.shape)}")

        def permuted(values: Shape) -> Shape:
            return tuple(values[axis] for axis in order)

        parts = (part._replace(axes=permuted(part.axes), offset=permuted(part.offset)) for part in self.parts)
        return Recipe(self.dtype, permuted(self.shape), tuple(parts))

    def cast(self, dtype: str) -> "Recipe":
        """Convert the values to another floating-point type."""
        if self.dtype not in FLOATS:
            raise ValueError(f"a tensor of type {self.dtype} cannot be cast")
        return Recipe(dtype, self.shape, tuple(part._replace(casts=(*part.casts, dtype)) for part in self.parts))

    def bands(self, most: int) -> Iterator[tuple[Piece, Box, list[Part]]]:
        """Yield rows of the sources, about `most` elements at a time: as a piece, as a box, and the parts in them.

        Whole rows are read once for all their parts, since a fused weight has a narrow part for each head.
        """
        by_source = defaultdict(list)
        for part in self.parts:
            by_source[part.source, part.view].append(part)
        for (source, shape), parts in by_source.items():
            if not shape:
                yield source, parts[0].box, parts
                continue
            width = prod(shape[1:])
            stop, step = max(part.box.offset[0] + part.box.shape[0] for part in parts), max(most // (width or 1), 1)
            for start in range(min(part.box.offset[0] for part in parts), stop, step):
                rows = min(step, stop - start)
                box = Box(_with((0,) * len(shape), 0, start), _with(shape, 0, rows))
                if inside := list(filter(None, (part.within(box) for part in parts))):
                    yield replace(source, span=(start * width, (start + rows) * width)), box, inside


def join(recipes: Sequence[Recipe], axis: int) -> Recipe:
    """Lay tensors side by side, as numpy's concatenate does."""
    has_axis = all(0 <= axis < len(each.shape) for each in recipes)
    if not has_axis or len({(each.dtype, _with(each.shape, axis, 0)) for each in recipes}) != 1:
        forms = ", ".join(dict.fromkeys(f"{each.dtype} {list(each.shape)}" for each in recipes))
        raise ValueError(f"tensors of {forms} cannot be joined along axis {axis}")
    if sum(len(each.parts) for each in recipes) > MAX_PARTS:
        raise ValueError(f"a tensor would have over {MAX_PARTS} parts")
    *starts, size = accumulate((each.shape[axis] for each in recipes), initial=0)
    parts = (_shift(part, axis, start) for each, start in zip(recipes, starts, strict=True) for part in each.parts)
    return Recipe(recipes[0].dtype, _with(recipes[0].shape, axis, size), tuple(parts))


def _shift(part: Part, axis: int, by: int) -> Part:
    return part._replace(offset=_with(part.offset, axis, part.offset[axis] + by))


def _with(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])
