"""This module does arithmetic on ranges of bytes in a checkpoint's files."""

from collections.abc import Iterable
from typing import NamedTuple


class Stretch(NamedTuple):
    """The bytes of one file from `start` up to `stop`."""

    file: str
    start: int
    stop: int


def size_of(stretches: Iterable[Stretch]) -> int:
    return sum(stop - start for _, start, stop in stretches)


def merged(stretches: Iterable[Stretch]) -> list[Stretch]:
    """Return the ranges in order, with those that touch or overlap joined."""
    joined: list[Stretch] = []
    for stretch in sorted(stretches):
        if joined and joined[-1].file == stretch.file and stretch.start <= joined[-1].stop:
            joined[-1] = joined[-1]._replace(stop=max(joined[-1].stop, stretch.stop))
        else:
            joined.append(stretch)
    return joined


def window(stretches: Iterable[Stretch], first: int, last: int) -> list[Stretch]:
    """Lay the ranges end to end, and return the parts of them that lie from byte `first` up to `last`."""
    chosen, at = [], 0
    for file, start, stop in stretches:
        low, high = max(first - at, 0), min(last - at, stop - start)
        if low < high:
            chosen.append(Stretch(file, start + low, start + high))
        at += stop - start
    return chosen
