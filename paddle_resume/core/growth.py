"""This module plans the load of a tensor that has grown along one axis, as an embedding does with its vocabulary.

The saved tensor is the start of the new one. Whichever axis grew, its indices are called rows here.
"""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from msgspec.structs import replace

from paddle_resume.core.geometry import Transfer, Window, intersect, patches
from paddle_resume.core.pieces import Box, Piece, Shape


class Growth(NamedTuple):
    """A growth is the shape that a whole tensor was saved with, and the larger one that it has now."""

    saved: Shape
    now: Shape
    axis: int

    def __str__(self) -> str:
        return f"{list(self.saved)} -> {list(self.now)}"


def find_growth(saved: Shape, now: Shape) -> Growth | None:
    """Return the growth from one shape to the other, or None unless just one axis differs, and is longer now."""
    if len(saved) != len(now):
        return None
    axes = [axis for axis in range(len(now)) if saved[axis] != now[axis]]
    return Growth(saved, now, axes[0]) if len(axes) == 1 and saved[axes[0]] < now[axes[0]] else None


def plan_kept_rows(needed: Piece, growth: Growth) -> Iterator[tuple[Piece, Transfer]]:
    """Yield each piece of the saved tensor that lies in `needed`, with the transfer from its data to `needed`'s."""
    saved = Box((0,) * len(growth.saved), growth.saved)
    for box, transfer in _transfers_within(needed, saved):
        yield replace(needed, shape=growth.saved, boxes=() if box == saved else (box,), axis=0, span=None), transfer


def plan_new_rows(needed: Piece, growth: Growth) -> Iterator[Transfer]:
    """Yield a transfer for each box of `needed` that was not saved, from an array of just that box to `needed`."""
    offset = tuple(size if axis == growth.axis else 0 for axis, size in enumerate(growth.saved))
    new = Box(offset, tuple(size - start for size, start in zip(growth.now, offset, strict=True)))
    return (transfer for _, transfer in _transfers_within(needed, new))


def _transfers_within(needed: Piece, region: Box) -> Iterator[tuple[Box, Transfer]]:
    for held, window in patches(needed):
        if box := intersect(held, region):
            packed = Window(0, tuple(prod(box.shape[axis + 1 :]) for axis in range(len(box.shape))))
            yield box, Transfer(box.shape, packed, window.moved(box, held))
