"""This module works out which elements two pieces share, and whether pieces cover their tensor exactly once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from paddle_resume.core.pieces import ITEM_SIZES, Box, Bytes, Piece, Shape, Span


class Window(NamedTuple):
    """A window is a strided view of a piece's flat data, counted in elements."""

    start: int
    strides: Shape

    def moved(self, inner: Box, outer: Box) -> "Window":
        """Return the window on the box `inner`, given that this is the window on the box `outer`."""
        steps = zip(inner.offset, outer.offset, self.strides, strict=True)
        return Window(self.start + sum((a - b) * stride for a, b, stride in steps), self.strides)

    def extent(self, shape: Shape) -> int:
        """Return the number of elements from the window's first to its last."""
        return 1 + sum((size - 1) * stride for size, stride in zip(shape, self.strides, strict=True))


class Transfer(NamedTuple):
    """A transfer is a box of elements to copy from one piece's data to another's."""

    shape: Shape
    source: Window
    target: Window

    def in_rows(self, most: int) -> Iterator["Transfer"]:
        """Split the transfer into parts that each span about `most` elements of the source, or one row."""
        rows = max(most // self.source.strides[0], 1)
        for row in range(0, self.shape[0], rows):
            source, target = (Window(at.start + row * at.strides[0], at.strides) for at in (self.source, self.target))
            yield Transfer((min(rows, self.shape[0] - row), *self.shape[1:]), source, target)


def intersect(a: Box, b: Box) -> Box | None:
    """Return the box that two boxes share, or None."""
    starts = tuple(map(max, a.offset, b.offset))
    ends = [min(p + m, q + n) for p, m, q, n in zip(a.offset, a.shape, b.offset, b.shape, strict=True)]
    shape = tuple(end - start for start, end in zip(starts, ends, strict=True))
    return Box(starts, shape) if all(size > 0 for size in shape) else None


def _flat_boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Cut a flat range of a tensor into boxes: a partial row, whole rows, a partial row."""
    if start >= stop:
        return
    if not shape:
        yield Box((), ())
        return
    row = prod(shape[1:])

    def within(index: int) -> Iterator[Box]:
        for box in _flat_boxes(shape[1:], max(start - index * row, 0), min(stop - index * row, row)):
            yield Box((index, *box.offset), (1, *box.shape))

    first, last = -(-start // row), stop // row
    if start % row:
        yield from within(first - 1)
    if first < last:
        yield Box((first,) + (0,) * (len(shape) - 1), (last - first, *shape[1:]))
    if first <= last:
        yield from within(last)


def patches(piece: Piece) -> Iterator[tuple[Box, Window]]:
    """Yield each box of the whole tensor that the piece holds, with its window in the piece's data."""
    shape = piece.local_shape
    origin = (0,) * len(shape)
    start, stop = _span(piece)
    data = Window(-start, tuple(prod(shape[axis + 1 :]) for axis in range(len(shape))))
    held = list(_flat_boxes(shape, start, stop))
    joined = 0
    for box in piece.boxes or (Box(origin, shape),):
        local = Box(tuple(joined if axis == piece.axis else 0 for axis in range(len(shape))), box.shape)
        joined += box.shape[piece.axis] if piece.boxes else 0
        for part in filter(None, (intersect(local, other) for other in held)):
            offset = tuple(w + p - at for w, p, at in zip(box.offset, part.offset, local.offset, strict=True))
            yield Box(offset, part.shape), data.moved(part, Box(origin, shape))


def _span(piece: Piece) -> Span:
    return piece.span or (0, prod(piece.local_shape))


def plan_transfers(source: Piece, target: Piece) -> Iterator[Transfer]:
    """Yield the transfers that give `target` the elements that it shares with `source`."""
    if source.boxes == target.boxes and source.axis == target.axis:
        (held_from, held_to), (wanted_from, wanted_to) = _span(source), _span(target)
        if (start := max(held_from, wanted_from)) < (stop := min(held_to, wanted_to)):
            yield Transfer((stop - start,), Window(start - held_from, (1,)), Window(start - wanted_from, (1,)))
        return
    if source.boxes and target.boxes and not _meet(source.boxes, target.boxes):
        return
    wanted = list(patches(target))
    for held, held_at in patches(source):
        for box, box_at in wanted:
            if shared := intersect(held, box):
                yield Transfer(shared.shape, held_at.moved(shared, held), box_at.moved(shared, box))


@lru_cache(4096)
def _meet(some: tuple[Box, ...], others: tuple[Box, ...]) -> bool:
    return any(intersect(box, other) for box in some for other in others)


def coverage_fault(pieces: Sequence[Piece]) -> str | None:
    """Return why these pieces of one tensor do not hold each element exactly once, or None if they do."""
    first = pieces[0]
    if len(pieces) == 1 and first.is_whole:
        return None
    for piece in pieces:
        if (piece.dtype, piece.shape) != (first.dtype, first.shape):
            return f"{first.key} is both {first.dtype}{list(first.shape)} and {piece.dtype}{list(piece.shape)}"
    covered, overlap = _cover(_held_boxes(pieces))
    if covered != prod(first.shape):
        return f"the pieces of {first.key} hold {covered} elements, and it has {prod(first.shape)}"
    return f"pieces of {first.key} overlap" if overlap else None


def _held_boxes(pieces: Sequence[Piece]) -> tuple[Box, ...]:
    """Return the boxes that the pieces hold. Adjacent spans are joined first, since sharding makes many."""
    locals_: dict[tuple[tuple[Box, ...], int], list[Piece]] = defaultdict(list)
    for piece in pieces:
        locals_[piece.boxes, piece.axis].append(piece)
    held: list[Box] = []
    for (boxes, _), group in locals_.items():
        starts, stops = zip(*sorted(map(_span, group)), strict=True)
        if (*starts, prod(group[0].local_shape)) == (0, *stops):
            held += boxes or (Box((0,) * len(group[0].shape), group[0].shape),)
        else:
            held += (box for piece in group for box, _ in patches(piece))
    return tuple(box for box in held if all(box.shape))


@lru_cache(256)
def _cover(boxes: tuple[Box, ...]) -> tuple[int, bool]:
    """Return the number of elements in the boxes, and whether any element is in two of them."""
    return sum(prod(box.shape) for box in boxes), _overlap(boxes)


def _overlap(boxes: Sequence[Box]) -> bool:
    if len(boxes) < 2:
        return False
    if not boxes[0].shape:
        return True
    # Sweeping along the most finely cut axis leaves few boxes to compare at a time.
    axis = max(range(len(boxes[0].shape)), key=lambda axis: len({box.offset[axis] for box in boxes}))
    active: list[Box] = []
    for box in sorted(boxes, key=lambda box: box.offset[axis]):
        active = [other for other in active if other.offset[axis] + other.shape[axis] > box.offset[axis]]
        if any(intersect(box, other) for other in active):
            return True
        active.append(box)
    return False


def first_coverage_fault(pieces: Iterable[Piece]) -> str | None:
    """Return the first coverage fault among the pieces of any number of tensors, or None."""
    tensors = defaultdict(list)
    for piece in pieces:
        tensors[piece.section, piece.name, piece.slot, piece.expert, piece.rank, piece.part].append(piece)
    return next(filter(None, map(coverage_fault, tensors.values())), None)


def move(transfer: Transfer, source: Bytes, target: Bytes, dtype: str) -> None:
    """Carry out a transfer from the bytes of one piece to the bytes of another."""
    width = ITEM_SIZES[dtype]
    _view(target, transfer.shape, transfer.target, width)[...] = _view(source, transfer.shape, transfer.source, width)


def _view(data: Bytes, shape: Shape, window: Window, width: int) -> NDArray[Any]:
    return as_strided(data.view(f"u{width}")[window.start :], shape, [stride * width for stride in window.strides])
