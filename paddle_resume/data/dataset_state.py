"""This module takes and restores what a dataset or a collator remembers from one batch to the next.

`Stateful` wraps an object's own `state_dict`. `DataState` adds the generators and numbers that it has seen change.
"""

import functools
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, TypeVar

from paddle_resume.core import values
from paddle_resume.data.fingerprints import fingerprint
from paddle_resume.log import logger
from paddle_resume.state import objects, rng
from paddle_resume.state.tensors import as_raw, from_raw

T = TypeVar("T")

LARGE_STATE_BYTES = 256 << 10

# These names are private to Hugging Face's `datasets`, whose streams scripts wrap in a stream of their own.
_STREAM = ("datasets.iterable_dataset", "IterableDataset")
_BEGIN = "_prepare_ex_iterable_for_iteration"  # begins each iteration, and applies the state that was loaded last
_BATCHING_STAGES = {"MappedExamplesIterable", "FilteredExamplesIterable"}


class Stateful:
    """A wrapper that reads and sets an object's `state_dict` as bytes, and iterates the object if it is a stream.

    Some streams go back to a loaded state in every later epoch too, and so never give the earlier samples again.
    Iteration notices that, and puts such a stream back to its initial state.
    """

    def __init__(self, dataset: Any, what: str = "stream") -> None:
        self.wrapped = dataset
        self._items: Iterable[Any] = dataset
        self.initial: bytes | None = None  # the state that the run began with
        self.is_large = False  # the state is too large to take at every batch
        self._what = what
        self._loaded: bytes | None = None
        self._opening: tuple[int, bytes | None] | None = None  # how the first epoch after the load began
        self._has_warned = False

    def take(self, *, quietly: bool = False) -> bytes | None:
        """Return the state, or None if it cannot be saved. A replay can still resume the data then.

        Pass `quietly` where a failure is no cause for a warning: a stream may have no state before it is iterated.
        """
        try:
            state = values.encode(self.wrapped.state_dict(), "it", as_raw)
        except Exception as error:
            if not (quietly or self._has_warned):
                self._has_warned = True
                logger.warning(f"A resume cannot use the {self._what}'s state_dict, and may replay the data: {error}")
            return None
        self.is_large = len(state) > LARGE_STATE_BYTES
        return state

    def set(self, state: bytes) -> None:
        """Give the object a state that `take` returned."""
        self.wrapped.load_state_dict(self._decode(state))
        self.is_large = len(state) > LARGE_STATE_BYTES
        _apply_state_once(self.wrapped)

    def set_for_one_epoch(self, state: bytes) -> None:
        """Set a state from the middle of an epoch, and see to it that later epochs do not start there."""
        self.set(state)
        self._loaded, self._opening = state, None

    def rewind(self) -> None:
        """Give the stream the state that the run began with, which may hold a seed that it drew for itself."""
        if self.initial and self.take(quietly=True) != self.initial:
            self.set(self.initial)

    def has_reached(self, state: bytes) -> bool:
        """Return False if the stream provably stands elsewhere than `state` says.

        A state may hold clock times. So floats are left out, and a state that changes by itself proves nothing.
        """
        states = [self.take(quietly=True), self.take(quietly=True), state]
        now, again, saved = (each and fingerprint(_drop_floats(self._decode(each))) for each in states)
        return now is None or now != again or now == saved

    def _decode(self, state: bytes) -> Any:
        return values.decode(state, f"The {self._what}'s state", from_raw)

    def _open(self) -> tuple[Iterator[Any], tuple[int, bytes | None]]:
        """Start an iteration. Return it with its opening: whether it has a first item, and the state after that."""
        items = iter(self._items)
        first = list(islice(items, 1))
        return chain(first, items), (len(first), self.take())

    def __iter__(self) -> Iterator[Any]:
        if self._loaded is None or self.initial is None:
            return iter(self._items)
        generators = rng.GlobalState()
        items, opening = self._open()
        if self._opening is None:
            self._opening = opening
            return items
        loaded, self._loaded = self._loaded, None
        if opening != self._opening:
            return items
        # Two epochs opened alike, so the stream went back to the loaded state.
        self.set(self.initial)
        # Two empty epochs may instead mean a stream that is read only once. That one must stay at its end.
        if not opening[0] and self._open()[1] != self._open()[1]:
            self.set(loaded)
            deque(self._items, maxlen=0)
            return iter(())
        self.set(self.initial)
        generators.apply()
        return iter(self._items)


def _drop_floats(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _drop_floats(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_drop_floats, value))
    return None if isinstance(value, float) else value


def _apply_state_once(stream: object) -> None:
    """Make a loaded state hold for one iteration of each Hugging Face stream that `stream` holds.

    Otherwise a script that loops over the rows would start each round at that state. The patch is on the instance,
    and removes itself when the instance is next iterated.
    """
    for _, rows in objects.reachable({"stream": stream}):
        if hasattr(type(rows), _BEGIN):
            _patch_begin(rows)
        elif objects.has_state(rows) and _STREAM in ((base.__module__, base.__name__) for base in type(rows).__mro__):
            _warn_unpatched()


def _patch_begin(rows: Any) -> None:
    def begin(*args: Any, **kwargs: Any) -> Any:
        delattr(rows, _BEGIN)
        begun = getattr(rows, _BEGIN)(*args, **kwargs)
        rows.load_state_dict(None)
        return begun

    setattr(rows, _BEGIN, begin)


@functools.cache
def _warn_unpatched() -> None:
    logger.warning(
        f"This release of datasets has no IterableDataset.{_BEGIN}, which paddle_resume patches. If the script "
        "loops over such a stream, each round may start at the resumed place. Pass --data_resume replay."
    )


def may_lose_rows_unseen(stream: object) -> bool:
    """Return True if a Hugging Face stream drops buffered rows at a load, in a way that a few batches may not show."""
    kinds = [type(value) for _, value in objects.reachable({"stream": stream})]
    stages = {kind.__name__ for kind in kinds}
    is_mixed = any("MultiSources" in stage for stage in stages) or sum(hasattr(kind, _BEGIN) for kind in kinds) > 1
    return "BufferShuffledExamplesIterable" in stages or (is_mixed and not stages.isdisjoint(_BATCHING_STAGES))


class DataState:
    """The state of a dataset and a collator: their `state_dict`, and the variables that have been seen to change.

    A generator is saved once reading draws from it, since any other generator may belong to a sampler. A number is
    saved once a callback sets it between two batches, or a collator changes its own. A number that a dataset changes
    while it reads is left alone, since it may describe an open file.

    A captured state is empty, or has the keys "rank", "declared" (each `state_dict`) and "variables" (by path).
    """

    def __init__(self, rank: int, **parts: object) -> None:
        self.rank = rank
        self._parts = parts
        self._stateful = {name: Stateful(part, name) for name, part in parts.items() if objects.has_state(part)}
        self._generators: dict[str, Any] = {}
        self._numbers: dict[str, tuple[object, str]] = {}  # each number's owner and attribute name
        self._changing: set[str] = set()
        self._last: dict[str, Any] = {}  # the variables after the last batch
        self._encodings: dict[str, tuple[bytes, bytes]] = {}
        self._is_new = True

    @property
    def is_large(self) -> bool:
        return any(part.is_large for part in self._stateful.values())

    def find_variables(self) -> None:
        """Find the generators and numbers. Call this in each epoch, because scripts replace them."""
        found = list(objects.reachable(self._parts))
        self._generators = {path: value for path, value in found if objects.is_own_generator(value)}
        self._numbers = {
            f"{path}.{name}": (owner, name)
            for path, owner in found
            if path in self._parts or (callable(owner) and not isinstance(owner, type))
            for name, value in getattr(owner, "__dict__", {}).items()
            if type(value) in (int, float)
        }
        self._is_new = True

    def capture(self, *, large_too: bool = True) -> dict[str, Any]:
        """Return the present state. Call this between batches."""
        return self._assemble(self._take_declared(large_too=large_too), self._note_callback_changes())

    def track(self, read: Callable[[], T]) -> tuple[T, dict[str, Any], dict[str, Any]]:
        """Return the result of `read`, and the state before and after it. A large `state_dict` is left out."""
        declared, before = self._take_declared(), self._note_callback_changes()
        result = read()
        if self._is_new:  # a generator may be made at its first use
            self.find_variables()
            self._is_new = False
        after = self._last = self._take_variables()
        changed = (path for path, value in after.items() if value != before.get(path))
        self._changing.update(path for path in changed if path in self._generators or path.startswith("collator"))
        return result, self._assemble(declared, before), self._assemble(self._take_declared(quietly=False), after)

    def add_late_changes(self, before: dict[str, Any]) -> dict[str, Any]:
        """Complete the state from before the last batch with the old value of each number first set since then."""
        variables = self._last | before.get("variables", {})
        return self._assemble(before.get("declared", {}), variables) if self._last else before

    def load(self, state: dict[str, Any] | None, *, any_rank: bool = False) -> None:
        """Restore a state. Another rank's generators need `any_rank`, since all ranks would then draw the same."""
        if not state:
            return
        for name, declared in state["declared"].items():
            if name in self._stateful:
                self._stateful[name].set(declared)
        self._changing.update(state["variables"])
        for path, value in state["variables"].items():
            if path in self._numbers:
                setattr(*self._numbers[path], value)
            elif path in self._generators and (any_rank or state["rank"] == self.rank):
                objects.set_generator_state(self._generators[path], values.decode(value, path))

    def _encode_generator(self, path: str) -> bytes:
        state = objects.generator_state(self._generators[path])
        # Pickling is a quick way to tell that a state is unchanged. The pickle is never saved.
        if (key := pickle.dumps(state)) != self._encodings.get(path, (None,))[0]:
            self._encodings[path] = key, values.encode(state, path)
        return self._encodings[path][1]

    def _take_variables(self) -> dict[str, Any]:
        numbers = {path: getattr(owner, name, None) for path, (owner, name) in self._numbers.items()}
        numbers = {path: number for path, number in numbers.items() if type(number) in (int, float)}
        return numbers | {path: self._encode_generator(path) for path in self._generators}

    def _note_callback_changes(self) -> dict[str, Any]:
        """Return the variables, and mark the numbers that have changed since the last batch."""
        now = self._take_variables()
        self._changing.update(path for path in self._numbers if now.get(path) != self._last.get(path, now.get(path)))
        return now

    def _take_declared(self, *, large_too: bool = False, quietly: bool = True) -> dict[str, bytes]:
        parts = {name: part for name, part in self._stateful.items() if large_too or not part.is_large}
        return {name: state for name, part in parts.items() if (state := part.take(quietly=quietly))}

    def _assemble(self, declared: dict[str, bytes], variables: dict[str, Any]) -> dict[str, Any]:
        changing = {path: value for path, value in variables.items() if path in self._changing}
        return {"rank": self.rank, "declared": declared, "variables": changing} if declared or changing else {}
