"""This module reads the members of an average in threads, so that the disk works while the mean is computed."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from numpy.typing import NDArray

from paddle_resume.core.pieces import Piece
from paddle_resume.formats.average.members import Member

_THREADS = 4

_Reads = list[Future[NDArray[Any]]]


class MemberReader:
    """This class reads a piece from a few members at a time, and stays one such batch ahead of its caller."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members
        # A member always gets the same thread, because each thread keeps the last block that it read of a file.
        self._threads = [ThreadPoolExecutor(1) for _ in range(_THREADS)]
        self._expected: Iterator[Piece] = iter(())
        self._ahead: dict[Piece, _Reads] = {}

    def expect(self, pieces: Iterable[Piece]) -> None:
        """Take note of the pieces that `read` will be asked for, in order. A wrong order costs only time."""
        self._expected = iter(pieces)
        self._start_next()

    def read(self, piece: Piece) -> Iterator[NDArray[Any]]:
        """Yield the elements of the piece from each member in turn."""
        reads = self._ahead.get(piece) or self._start(piece, 0)
        for first in range(_THREADS, len(self._members), _THREADS):
            current, reads = reads, self._start(piece, first)
            yield from (each.result() for each in current)
        self._start_next()
        yield from (each.result() for each in reads)

    def _start_next(self) -> None:
        piece = next(self._expected, None)
        self._ahead = {piece: self._start(piece, 0)} if piece else {}

    def _start(self, piece: Piece, first: int) -> _Reads:
        pairs = zip(self._threads, self._members[first:], strict=False)
        return [thread.submit(member.read, piece) for thread, member in pairs]
