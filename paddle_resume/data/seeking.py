"""Getting back to a position in one copy of a stream.

A stream's state_dict may leave out a shuffle buffer, or a document that a packer holds back. So a resume loads a
state from a few batches before the checkpoint, and reads those again. If they differ, it replays the stream.
"""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import islice
from types import GeneratorType
from typing import Any, NamedTuple

import xxhash

from paddle_resume.core import values
from paddle_resume.data import hugging_face
from paddle_resume.data.cursor import Batching, DataResume
from paddle_resume.data.fingerprints import UNKNOWN, fingerprint
from paddle_resume.data.replay import progress, too_short
from paddle_resume.data.stateful import Stateful
from paddle_resume.data.traces import Traces
from paddle_resume.log import logger
from paddle_resume.state import objects, rng
from paddle_resume.state.tensors import encoded

# A position in a stream. The keys that are set:
#   read      how many items were consumed
#   seen      the start, the stop and the fingerprint of the last batches, and of a few earlier ones
#   state     the stream's state_dict after the last full batch; `rng`, its generators then; `at`, the items until then
#   earlier   those three as a `Bookmark`, from before the last batches in `seen`
#   traces    the stream's `Traces`
#   head      the first batch, from which the last one is filled, where a resume would not read it again
#   collator  the collator's `DataState`
#   about     `read` was worked out from a number of batches, the last of which may have been short
#   first     a hash of the first item, in checkpoints from before `seen`
Position = dict[str, Any]

_PAUSE_SECONDS, _MOST_PAUSES = 0.2, 50

# For each earlier epoch, its seed and how many items it took. None means all.
Past = Sequence[tuple[int, int | None]]


class Bookmark(NamedTuple):
    """The state of a stream, and of the generators that it is read under, after `at` items."""

    at: int
    state: bytes
    rng: bytes


def last_bookmark(position: Position) -> Bookmark | None:
    return Bookmark(position["at"], position["state"], position["rng"]) if position.get("state") else None


@dataclass(frozen=True)
class Stream:
    """A stream, and how its items become this rank's batches."""

    dataset: Any  # wrapped in `Stateful` if it has a state
    batching: Batching  # with one rank, unless all ranks read the same items and take a slice each
    fills_last: bool
    shows_progress: bool
    mode: DataResume

    @functools.cached_property
    def traces(self) -> Traces:
        return Traces(self.dataset.wrapped)

    @property
    def is_stateful(self) -> bool:
        return isinstance(self.dataset, Stateful)

    def uses_state(self, position: Position) -> bool:
        return self.is_stateful and self.mode is not DataResume.REPLAY and last_bookmark(position) is not None


class Reading:
    """One iteration of a stream, under generators of its own, from the epoch's start or from a bookmark."""

    def __init__(self, stream: Stream, seed: int, bookmark: Bookmark | None = None) -> None:
        self._stream = stream
        self._private = rng.Private()
        self._numbers_before = stream.traces.numbers() if stream.is_stateful else {}
        self.read = bookmark.at if bookmark else 0
        self.head: list[Any] = []  # the epoch's first batch, if this iteration gave it
        self.repeats = True  # False if the stream did not give what the saved run had read
        with self._private:
            rng.seed_host(seed)
            if bookmark:
                stream.dataset.load(bookmark.state)
                rng.HostState(values.decode(bookmark.rng, "The stream's generators")).apply()
        self.began_at = bookmark or self.bookmark(before_start=True)
        with self._private:
            self._items: Iterator[Any] = iter(stream.dataset)

    def bookmark(self, *, before_start: bool = False) -> Bookmark | None:
        if not self._stream.is_stateful:
            return None
        dataset = self._stream.dataset
        state = dataset.state_if_any() if before_start else dataset.state()
        return state and Bookmark(self.read, state, values.encode(self._private.state.plain(), "a generator's state"))

    def traces(self, *, search: bool) -> dict[str, Any]:
        if search:
            self._stream.traces.find_sets(self._items)
        return self._stream.traces.capture()

    def has_traces(self, saved: dict[str, Any] | None) -> bool:
        return saved is None or self._stream.traces.are_restored(saved, self._numbers_before, self._items)

    def take(self, count: int) -> list[Any]:
        with self._private:
            items = list(islice(self._items, count))
        if len(self.head) == self.read:
            self.head += items[: self._stream.batching.width - self.read]
        self.read += len(items)
        return items

    def skip_to(self, stop: int | None, what: str = "the stream") -> None:
        """Read on until `stop` items of the epoch are read, or to its end."""
        if stop is not None and len(self.head) == self.read:
            self.take(max(min(stop, self._stream.batching.width) - self.read, 0))
        if (count := None if stop is None else stop - self.read) is None or count > 0:
            with self._private, progress(count, what, shown=self._stream.shows_progress) as bar:
                for _ in islice(self._items, count):
                    self.read += 1
                    bar.update()


def pass_over(stream: Stream, past: Past) -> None:
    """Read earlier epochs, for the mark that they leave on the stream."""
    for seed, count in past:
        Reading(stream, seed).skip_to(count, "an earlier epoch of the stream")


def seek(stream: Stream, position: Position, seed: int, past: Past = ()) -> Reading:
    """Return a reading that stands at `position`. `past` is read only if the stream's state proves incomplete."""
    if not stream.uses_state(position):
        reading = Reading(stream, seed)
        reading.repeats = _follow(stream, reading, position, items_only=True) > _Match.NONE
        if "first" in position and position.get("read"):
            reading.skip_to(1)
            first = [xxhash.xxh3_64_hexdigest(encoded(item) or b"") for item in reading.head[:1]]
            reading.repeats &= first == [position["first"]]
    elif stream.mode is DataResume.STATE or not position.get("earlier"):
        reading = Reading(stream, seed, last_bookmark(position))
    elif found := _search(stream, position, seed, past):
        reading = found
    else:
        reading = Reading(stream, seed, last_bookmark(position))
        reading.repeats = False
    consumed = position.get("read", 0)
    reading.skip_to(consumed)
    if consumed - reading.read >= (stream.batching.width if position.get("about") else 1):
        raise too_short("stream", reading.read, consumed)
    return reading


class _Match(IntEnum):
    NONE = 0
    ITEMS = 1  # the stream gives the same items, but its state or its traces differ, so it may not later
    ALL = 2


def _follow(stream: Stream, reading: Reading, position: Position, *, items_only: bool = False) -> _Match:
    """Read through the batches that have fingerprints, and compare."""
    match = _Match.ALL
    for start, stop, expected in position.get("seen", ()):
        if start >= reading.read:
            reading.skip_to(start)
            if fingerprint(reading.take(stop - start)) != expected:
                return _Match.NONE
            if not items_only and stop == position["at"] and not stream.dataset.has_reached(position["state"]):
                match = _Match.ITEMS
    return match if items_only or reading.has_traces(position.get("traces")) else _Match.ITEMS


def _search(stream: Stream, position: Position, seed: int, past: Past) -> Reading | None:
    """Try the ways back from the quickest to the slowest. If none leads there, leave the stream as it was."""
    dataset: Stateful = stream.dataset
    untouched, undo, threads = dataset.state_if_any(), objects.snapshot(dataset), set(threading.enumerate())

    def from_bookmark() -> Reading:
        return Reading(stream, seed, Bookmark(*position["earlier"]))

    def from_this_epoch() -> Reading:
        return Reading(stream, seed)

    def from_first_epoch() -> Reading:
        dataset.rewind()
        pass_over(stream, past)
        return Reading(stream, seed)

    def attempt(begin: Callable[[], Reading], least: _Match) -> tuple[_Match, Reading | None]:
        try:
            match = _follow(stream, reading := begin(), position)
        except Exception as error:
            # A stream may refuse to go back. If its last state fails too, that error is raised.
            logger.info(f"The stream cannot be read again {begin.__name__.replace('_', ' ')}: {error!r}")
            return _Match.NONE, None
        return match, reading if match >= least else None

    def put_back() -> None:
        if set(threading.enumerate()) - threads:
            _wait_until_still(dataset)
        with contextlib.suppress(Exception):
            if untouched:  # it may have an open file to rewind
                dataset.set(untouched)
        undo()

    ways = [from_bookmark, from_this_epoch, from_first_epoch]
    if position["seen"][-1][2] == UNKNOWN:
        ways.reverse()
    elif hugging_face.may_lose_rows_unseen(dataset) or _keeps_its_iterator(dataset, position["state"], put_back):
        ways = [*ways[1:], from_bookmark]
    second_best = None
    for begin in ways:
        match, reading = attempt(begin, _Match.ALL)
        if reading:
            logger.info(f"The stream repeats its last batches, read again {begin.__name__.replace('_', ' ')}.")
            return reading
        second_best = second_best or (begin if match else None)
        put_back()
    if second_best and (reading := attempt(second_best, _Match.ITEMS)[1]):
        return reading
    put_back()
    return None


def _keeps_its_iterator(dataset: Stateful, state: bytes, put_back: Callable[[], None]) -> bool:
    """Return True if the stream holds a generator that a load does not replace. No trial on that can be undone."""

    def generators() -> set[object]:
        return {held for _, held in objects.reachable({"stream": dataset}) if isinstance(held, GeneratorType)}

    if not (kept := generators()):
        return False
    with contextlib.suppress(Exception):
        dataset.set(state)
    kept &= generators()
    put_back()
    return bool(kept)


def _wait_until_still(dataset: Stateful) -> None:
    """A thread that a trial has started reads ahead until its queue is full."""
    for _ in range(_MOST_PAUSES):
        before = dataset.state_if_any()
        time.sleep(_PAUSE_SECONDS)
        if dataset.state_if_any() == before:
            return
