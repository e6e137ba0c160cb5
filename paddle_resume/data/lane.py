"""Making batches from one copy of a stream, in this process or in a worker, and noting the position after each."""

from collections import deque
from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any

from paddle_resume.core import values
from paddle_resume.data.fingerprints import fingerprint
from paddle_resume.data.seeking import Bookmark, Position, Reading, Stream, last_bookmark
from paddle_resume.log import logger
from paddle_resume.state import rng
from paddle_resume.state.tensors import encoded, from_raw

# A resume reads at least this many items again, to check the stream's state.
CHECKED_ITEMS = 32


class _Trail:
    """The bookmarks and fingerprints with which a resume can check its way back."""

    def __init__(self, stream: Stream, reading: Reading, position: Position) -> None:
        self._stream = stream
        self._reading = reading
        self._is_new = True
        self._seen = [tuple(batch) for batch in position.get("seen", ())]
        earlier = position.get("earlier") and Bookmark(*position["earlier"])
        self._bookmarks = deque(filter(None, [earlier, last_bookmark(position) if reading.read else reading.began_at]))

    def notice_changes(self) -> None:
        """Drop the earlier bookmarks if a callback has changed the stream, since reading on from them would differ."""
        if not self._bookmarks or self._stream.dataset.is_large:
            return
        if (now := self._reading.bookmark()) and now != self._bookmarks[-1]:
            self._bookmarks = deque([now])

    def add(self, batch: list[Any], *, is_full: bool) -> Position:
        stop, bookmarks = self._reading.read, self._bookmarks
        start = stop - len(batch)
        # The bookmark at 0 goes early: many streams report the last epoch's end until they are iterated again.
        while len(bookmarks) > 1 and (bookmarks[1].at <= stop - CHECKED_ITEMS or not bookmarks[0].at):
            bookmarks.popleft()
        since = bookmarks[0].at if bookmarks else stop - CHECKED_ITEMS
        # The batches at powers of two let a replay of other data give up early.
        self._seen = [each for each in self._seen if each[1] > since or each[0].bit_length() < each[1].bit_length()]
        self._seen.append((start, stop, fingerprint(batch)))
        changed: Position = {"read": stop, "seen": self._seen, "earlier": tuple(bookmarks[0]) if bookmarks else None}
        if self._stream.is_stateful:
            changed["traces"] = self._reading.traces(search=self._is_new or start.bit_length() < stop.bit_length())
        self._is_new = False
        # Once a stream has run out, its state may stand for either this epoch's end or the next one's start.
        if is_full and (bookmark := self._reading.bookmark()):
            # Of a large state, few copies are kept, and a resume reads up to twice as many items again.
            if not (self._stream.dataset.is_large and bookmarks and 0 < bookmarks[-1].at > stop - CHECKED_ITEMS):
                bookmarks.append(bookmark)
            changed |= bookmark._asdict()
        elif is_full:
            bookmarks.clear()
            changed["state"] = None
        return changed


def batches(
    stream: Stream, reading: Reading, position: Position, seed: int
) -> Iterator[tuple[list[Any], int, Position]]:
    """Yield this rank's samples for each batch, a seed for the collator, and what changed in the position."""
    width, size, rank = stream.batching.width, stream.batching.batch_size, stream.batching.rank
    trail, head = _Trail(stream, reading, position), None
    if position.get("head"):
        head = values.decode(position["head"], "A sample", from_raw)
    is_head_lost = "head" in position and not (head or reading.head)
    while True:
        batch = reading.take(width)
        is_full = len(batch) == width
        if not batch or (not is_full and stream.batching.drop_last):
            return
        changed = trail.add(batch, is_full=is_full)
        if stream.is_stateful and stream.fills_last and not head:
            head = reading.head or batch[:]
            changed["head"] = encoded(head)
        if stream.fills_last and not is_full:
            if is_head_lost:
                logger.warning("The epoch's first samples could not be saved, so its last batch is filled with others.")
            batch += islice(cycle(head or reading.head), width - len(batch))
        yield batch[rank * size : (rank + 1) * size], rng.mix(seed, reading.read, rank), changed
        if not is_full:
            return
        trail.notice_changes()
