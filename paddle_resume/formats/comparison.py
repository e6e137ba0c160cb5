"""This module finds how the tensors and values of two checkpoints differ, whatever their formats and layouts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from paddle_resume.core.names import natural_key
from paddle_resume.core.pieces import ITEM_SIZES, Key, Piece
from paddle_resume.formats.base import Meter
from paddle_resume.formats.checkpoint import DTYPES, Checkpoint, split_into_chunks


@dataclass
class Difference:
    """How one tensor differs between two checkpoints."""

    name: str
    dtypes: tuple[str, str]
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    # The figures are None if the shapes differ.
    differing_elements: int | None = None
    max_abs: float | None = None
    relative: float | None = None  # the norm of the difference over the larger of the two norms


@dataclass
class Comparison:
    """The result of comparing all tensors of two checkpoints."""

    compared: int = 0
    different: list[Difference] = field(default_factory=list)
    only_in_a: list[str] = field(default_factory=list)
    only_in_b: list[str] = field(default_factory=list)

    @property
    def is_same(self) -> bool:
        return not (self.different or self.only_in_a or self.only_in_b)


def compare_tensors(a: Checkpoint, b: Checkpoint, meter: Meter, *, tolerance: float, weights_only: bool) -> Comparison:
    """Compare the tensors. With a `tolerance` of 0 they must be equal to the bit; otherwise their types may differ."""
    first_names = a.read_aliases() | b.read_aliases()
    left, right = (list_tensors(each, first_names, weights_only) for each in (a, b))
    pairs = [(str(key), left[key], right[key]) for key in left if key in right]
    if a.manifest.layout == b.manifest.layout:
        pairs += (pair for pair in _pair_copies(a, b) if pair[1].section == "model" or not weights_only)
    result = Comparison(
        compared=len(pairs),
        only_in_a=[str(key) for key in left if key not in right],
        only_in_b=[str(key) for key in right if key not in left],
    )
    with meter("Comparing", sum(first.nbytes for _, first, _ in pairs)) as advance:
        for name, first, second in sorted(pairs, key=lambda pair: a.position(pair[1])):
            if not _is_identical(a, first, b, second):
                dtypes = DTYPES[first.dtype].name, DTYPES[second.dtype].name
                found = Difference(name, dtypes, (first.shape, second.shape))
                if first.shape == second.shape:
                    _measure(found, _read(a, first, b, second))
                if not (tolerance and found.max_abs is not None and found.max_abs <= tolerance):
                    result.different.append(found)
            advance(first.nbytes)
    result.different.sort(key=lambda found: natural_key(found.name))
    return result


def list_tensors(checkpoint: Checkpoint, first_names: dict[str, str], weights_only: bool) -> dict[Key, Piece]:
    """Return the whole tensors, each tied weight under its first name. PaddleNLP may use the second, or both."""
    wholes, found = checkpoint.whole_tensors(), {}
    for key, piece in wholes.items():
        if key.section == "model" or not weights_only:
            first = key._replace(name=first_names.get(key.name, key.name))
            if first == key or first not in wholes:
                found[first] = piece
            elif not _is_identical(checkpoint, piece, checkpoint, wholes[first]):
                found[key] = piece  # this checkpoint does not tie the two
    return found


def _is_identical(a: Checkpoint, first: Piece, b: Checkpoint, second: Piece) -> bool:
    """Return True if two tensors are equal to the bit. This is much quicker than measuring their difference."""
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    bits = f"u{ITEM_SIZES[first.dtype]}"
    return all(np.array_equal(x.view(bits), y.view(bits)) for x, y in _read(a, first, b, second))


def _pair_copies(a: Checkpoint, b: Checkpoint) -> Iterator[tuple[str, Piece, Piece]]:
    """Pair up the copies that ranks and pipeline stages kept of their own. The layouts must be the same."""
    held = [{*each.pieces("model"), *each.pieces("optimizer")} for each in (a, b)]
    for piece in held[0] | held[1]:
        if piece.rank is not None or piece.key.is_tied_copy:
            first, second = (piece if piece in pieces else replace(piece, rank=None) for pieces in held)
            if first in held[0] and second in held[1]:
                yield str(piece.key), first, second


def _read(a: Checkpoint, first: Piece, b: Checkpoint, second: Piece) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    for one, other in zip(split_into_chunks(first), split_into_chunks(second), strict=True):
        yield a.read_array(one), b.read_array(other)


def _measure(found: Difference, pairs: Iterator[tuple[NDArray[Any], NDArray[Any]]]) -> None:
    """Fill in the figures of `found` from the chunks of both tensors."""
    count, largest, squares = 0, 0.0, np.zeros(3)
    # A signalling NaN, or a square that overflows, is a result and no cause for a warning.
    with np.errstate(all="ignore"):
        for one, other in pairs:
            for at in range(0, one.size, 1 << 16):  # stays in the cache
                x, y = one[at : at + (1 << 16)], other[at : at + (1 << 16)]
                wide = np.complex128 if "c" in (x.dtype.kind, y.dtype.kind) else np.float64
                wide_x, wide_y = x.astype(wide), y.astype(wide)
                bits = f"u{x.itemsize}"
                unequal = x.view(bits) != y.view(bits) if x.dtype == y.dtype else wide_x != wide_y
                squares[:2] += _square(wide_x), _square(wide_y)
                if changed := int(np.count_nonzero(unequal)):
                    gaps = np.abs(_gaps(x, y, wide_x - wide_y)[unequal])
                    count, largest = count + changed, float(np.maximum(largest, gaps.max()))
                    squares[2] += _square(gaps)
        found.differing_elements, found.max_abs = count, largest
        found.relative = math.sqrt(squares[2] / squares[:2].max()) if squares[2] else 0.0


def _gaps(x: NDArray[Any], y: NDArray[Any], rounded: NDArray[Any]) -> NDArray[Any]:
    """Return the differences, which are `rounded` but for large integers: those can differ and be equal as floats."""
    if x.dtype == y.dtype == np.int64:
        exact: NDArray[Any] = (np.maximum(x, y) - np.minimum(x, y)).view(np.uint64).astype(np.float64)
        return exact
    return rounded


def _square(numbers: NDArray[Any]) -> float:
    return float(np.einsum("i,i", numbers, numbers.conj()).real)


def compare_generators(a: Checkpoint, b: Checkpoint) -> list[str]:
    """Return the names of the generators that differ. They compare only if each rank has the same role in both."""
    if a.manifest.layout.rank_roles != b.manifest.layout.rank_roles or not (a.pieces("state") and b.pieces("state")):
        return []
    left, right = (
        {str(piece.key): each.read(piece).tobytes() for piece in each.pieces("state") if piece.name.startswith("rng/")}
        for each in (a, b)
    )
    differing = (key for key in left | right if left.get(key) != right.get(key))
    return sorted({key.removeprefix("rng/").partition("@")[0] for key in differing})


def compare_values(a: object, b: object, name: str = "") -> dict[str, tuple[Any, Any]]:
    """Return the leaves in which two nested values differ, by their dotted names. An absent leaf is None."""
    a, b = (each.tolist() if isinstance(each, np.ndarray | np.generic) else each for each in (a, b))
    if isinstance(a, list) and isinstance(b, list) and len(a) == len(b) == 1:
        return compare_values(a[0], b[0], name)
    if isinstance(a, dict) and isinstance(b, dict):
        inner = (compare_values(a.get(key), b.get(key), f"{name}.{key}".lstrip(".")) for key in a | b)
        return {path: pair for found in inner for path, pair in found.items()}
    # NaN equals itself here, and arrays may lie deep in a list.
    with np.printoptions(threshold=1 << 62, floatmode="unique"):
        same = repr(a) == repr(b) or (isinstance(a, int | float) and isinstance(b, int | float) and a == b)
    return {} if same else {name: (a, b)}
