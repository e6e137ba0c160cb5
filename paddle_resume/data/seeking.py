"""This module brings one copy of a stream back to a saved position.

A stream's `state_dict` may leave out a shuffle buffer, or a document that a packer holds back. So a resume loads a
state from a few batches before the checkpoint, and reads those batches again. If they differ, it replays the stream.
"""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from itertools import islice
from types import GeneratorType
from typing import Any, NamedTuple

import xxhash

from paddle_resume.core import values
from paddle_resume.core.batching import Batching
from paddle_resume.data.cursor import DataResume
from paddle_resume.data.dataset_state import Stateful, may_lose_rows_unseen
from paddle_resume.data.fingerprints import UNKNOWN, fingerprint
from paddle_resume.data.replay import make_too_short_error, show_progress
from paddle_resume.log import logger
from paddle_resume.state import objects, rng
from paddle_resume.state.tensors import try_encode

# A position in one copy of a stream. Checkpoints hold these keys, and any of them may be absent:
#   read            how many items were consumed
#   seen            the start, the stop and the fingerprint of the last batches, and of a few earlier ones
#   at, state, rng  the `Bookmark` after the last full batch
#   earlier         a `Bookmark` from before the last batches in `seen`
#   traces          what `Traces.capture` returned
#   head            the epoch's first batch, which fills its last one, where a resume would not read it again
#   collator        the collator's `DataState`
#   about           set if `read` was worked out from a number of batches, the last of which may have been short
#   first           a hash of the first item, in checkpoints from before `seen` existed
Position = dict[str, Any]

# For each earlier epoch, its seed and how many items were read. None means all of them.
Past = Sequence[tuple[int, int | None]]

_PAUSE_SECONDS, _MOST_PAUSES = 0.2, 50


class Bookmark(NamedTuple):
    """The state of a stream, and of the generators that it is read under, after `at` items."""

    at: int
    state: bytes
    rng: bytes


def get_last_bookmark(position: Position) -> Bookmark | None:
    return Bookmark(position["at"], position["state"], position["rng"]) if position.get("state") else None


class Traces:
    """Signs that a stream remembers more than its `state_dict` holds, although its last batches repeat.

    A source that is seldom drawn from shows as an integer attribute that the load did not restore and that no checked
    batch moved. A filter of duplicates shows as a set that has come back smaller.
    """

    def __init__(self, stream: object) -> None:
        self._stream = stream
        found = objects.reachable({"stream": stream})
        self._attributes = {path: value for path, value in found if path.endswith(".vars")}
        self._at_start = self.read_numbers()
        self._sets: list[set[Any]] = []

    def read_numbers(self) -> dict[str, int]:
        """Return the integer attributes of the stream's objects, by path."""
        attributes = self._attributes.items()
        return {f"{path}.{name}": x for path, own in attributes for name, x in list(own.items()) if type(x) is int}

    def find_sets(self, items: object) -> None:
        """Find the sets in the stream, and among the local variables of its running iterator, `items`."""
        found = objects.reachable({"stream": self._stream, "items": items}, into_iterators=True)
        self._sets = [value for _, value in found if isinstance(value, set)]

    def capture(self) -> dict[str, Any]:
        """Return the numbers that have changed since the stream was first read, and the total size of its sets."""
        changed = {path: number for path, number in self.read_numbers().items() if number != self._at_start.get(path)}
        return {"numbers": changed, "in_sets": sum(map(len, self._sets))}

    def are_restored(self, saved: dict[str, Any], reader: "StreamReader") -> bool:
        """Return True if `reader` has brought back the traces that were `saved`."""
        self.find_sets(reader.items)
        now, before = self.read_numbers(), reader.numbers_before
        is_lost = any(number != now.get(path) == before.get(path) for path, number in saved["numbers"].items())
        return not is_lost and sum(map(len, self._sets)) >= saved["in_sets"]


class Stream:
    """A script's iterable dataset, with the settings that it is read and resumed under."""

    def __init__(self, dataset: Any, batching: Batching, mode: DataResume, *, shows_progress: bool) -> None:
        self.stateful = Stateful(dataset) if objects.has_state(dataset) else None
        self.dataset: Any = self.stateful or dataset
        self.batching = batching  # has one rank, unless all ranks read the same items and take a slice each
        self.mode = mode
        self.shows_progress = shows_progress

    @functools.cached_property
    def traces(self) -> Traces:
        return Traces(self.dataset.wrapped)

    def uses_state(self, position: Position) -> bool:
        """Return True if a resume at `position` loads the stream's state, and False if it replays the stream."""
        return bool(self.stateful and self.mode is not DataResume.REPLAY and position.get("state"))


class StreamReader:
    """One iteration of a stream, under random generators of its own, from the epoch's start or from a bookmark."""

    def __init__(self, stream: Stream, seed: int, bookmark: Bookmark | None = None) -> None:
        self._stream = stream
        self._private = rng.PrivateGenerators()
        self.numbers_before = stream.traces.read_numbers() if stream.stateful else {}
        self.count = bookmark.at if bookmark else 0  # the items of the epoch that have been read
        self.head: list[Any] = []  # the epoch's first batch, if this iteration gave it
        with self._private:
            rng.seed_all(seed)
            if bookmark:
                stream.dataset.set_for_one_epoch(bookmark.state)
                rng.GlobalState(values.decode(bookmark.rng, "The stream's generators")).apply()
        self.began_at = bookmark or self.take_bookmark(quietly=True)
        with self._private:
            self.items: Iterator[Any] = iter(stream.dataset)

    def take_bookmark(self, *, quietly: bool = False) -> Bookmark | None:
        """Return a bookmark of the present place, or None if the stream has no state that can be saved."""
        if not (self._stream.stateful and (state := self._stream.stateful.take(quietly=quietly))):
            return None
        return Bookmark(self.count, state, values.encode(self._private.state.plain(), "a generator's state"))

    def take(self, count: int) -> list[Any]:
        """Return the next `count` items, or fewer at the stream's end."""
        with self._private:
            items = list(islice(self.items, count))
        if len(self.head) == self.count:
            self.head += items[: self._stream.batching.width - self.count]
        self.count += len(items)
        return items

    def skip_to(self, stop: int | None, what: str = "the stream") -> None:
        """Read on until `stop` items of the epoch have been read. With None, read to the epoch's end."""
        if stop is not None and len(self.head) == self.count:
            self.take(max(min(stop, self._stream.batching.width) - self.count, 0))
        if (left := None if stop is None else stop - self.count) is None or left > 0:
            with self._private, show_progress(left, what, shown=self._stream.shows_progress) as bar:
                for _ in islice(self.items, left):
                    self.count += 1
                    bar.update()


def replay_epochs(stream: Stream, past: Past) -> None:
    """Read earlier epochs again, so that a stream which remembers them is left as they left it."""
    for seed, count in past:
        StreamReader(stream, seed).skip_to(count, "an earlier epoch of the stream")


def seek(stream: Stream, position: Position, seed: int, past: Past) -> tuple[StreamReader, bool]:
    """Return a reader that stands at `position`, and whether the stream repeated what the saved run had read.

    The `past` epochs are read only if the stream's state proves incomplete.
    """
    if not stream.uses_state(position):
        if position.get("read"):
            cause = "--data_resume is replay" if stream.mode is DataResume.REPLAY else "no state of it was saved"
            logger.info(f"Replaying {position['read']:,} samples of the stream, since {cause}.")
        reader = StreamReader(stream, seed)
        repeats = _compare(stream, reader, position, items_only=True) > _Match.NONE
        if "first" in position and position.get("read"):
            reader.skip_to(1)
            first = [xxhash.xxh3_64_hexdigest(try_encode(item) or b"") for item in reader.head[:1]]
            repeats &= first == [position["first"]]
    else:
        is_checked = stream.mode is not DataResume.STATE and position.get("earlier")
        found = _find_way_back(stream, position, seed, past) if is_checked else None
        reader = found or StreamReader(stream, seed, get_last_bookmark(position))
        repeats = found is not None or not is_checked
    consumed = position.get("read", 0)
    reader.skip_to(consumed)
    if consumed - reader.count >= (stream.batching.width if position.get("about") else 1):
        raise make_too_short_error("stream", reader.count, consumed)
    return reader, repeats


class _Match(IntEnum):
    """How far a second reading of a stream agrees with the saved one."""

    NONE = 0
    ITEMS = 1  # the items are the same, but the state or the traces differ, so later items may differ too
    ALL = 2


def _compare(stream: Stream, reader: StreamReader, position: Position, *, items_only: bool = False) -> _Match:
    """Read through the batches whose fingerprints `position` holds, and compare them."""
    match = _Match.ALL
    for start, stop, expected in position.get("seen", ()):
        if start >= reader.count:
            reader.skip_to(start)
            if fingerprint(reader.take(stop - start)) != expected:
                return _Match.NONE
            if not items_only and stop == position["at"] and not stream.dataset.has_reached(position["state"]):
                match = _Match.ITEMS
    traces = None if items_only else position.get("traces")
    return match if traces is None or stream.traces.are_restored(traces, reader) else _Match.ITEMS


def _find_way_back(stream: Stream, position: Position, seed: int, past: Past) -> StreamReader | None:
    """Try the ways to `position`, the quickest first. If none leads there, leave the stream as it was."""
    dataset: Stateful = stream.dataset
    untouched, undo, threads = dataset.take(quietly=True), objects.snapshot(dataset), set(threading.enumerate())

    def attempt(way: str, wanted: _Match) -> tuple[_Match, StreamReader | None]:
        try:
            if way == "first epoch":
                dataset.rewind()
                replay_epochs(stream, past)
            reader = StreamReader(stream, seed, Bookmark(*position["earlier"]) if way == "bookmark" else None)
            match = _compare(stream, reader, position)
        except Exception as error:
            # A stream may refuse to go back. If loading its last state fails too, that error is raised.
            logger.info(f"The stream cannot be read again from {way}: {error!r}")
            return _Match.NONE, None
        # A reader that is not used must be freed before `put_back`, since closing its generator may change the stream.
        return match, reader if match >= wanted else None

    def put_back() -> None:
        if set(threading.enumerate()) - threads:
            _wait_until_still(dataset)
        with contextlib.suppress(Exception):
            if untouched:  # the stream may have an open file to rewind
                dataset.set(untouched)
        undo()

    ways = ["bookmark", "this epoch", "first epoch"]
    if position["seen"][-1][2] == UNKNOWN:  # items that cannot be compared prove nothing, so the safest way is first
        ways.reverse()
    elif may_lose_rows_unseen(dataset) or _keeps_its_iterator(dataset, position["state"], put_back):
        ways = [*ways[1:], "bookmark"]
    second_best = None
    for way in ways:
        match, reader = attempt(way, _Match.ALL)
        if reader:
            logger.info(f"The stream repeats its last batches, read again from {way}.")
            return reader
        second_best = second_best or (way if match else None)
        put_back()
    if second_best and (reader := attempt(second_best, _Match.ITEMS)[1]):
        return reader
    put_back()
    return None


def _keeps_its_iterator(dataset: Stateful, state: bytes, put_back: Callable[[], None]) -> bool:
    """Return True if the stream holds a Python generator that a load does not replace. Reading it cannot be undone."""

    def find_generators() -> set[object]:
        return {held for _, held in objects.reachable({"stream": dataset}) if isinstance(held, GeneratorType)}

    if not (kept := find_generators()):
        return False
    with contextlib.suppress(Exception):
        dataset.set(state)
    kept &= find_generators()
    put_back()
    return bool(kept)


def _wait_until_still(dataset: Stateful) -> None:
    """Wait for a thread that an attempt has started. It reads ahead until its queue is full."""
    for _ in range(_MOST_PAUSES):
        before = dataset.take(quietly=True)
        time.sleep(_PAUSE_SECONDS)
        if dataset.take(quietly=True) == before:
            return
