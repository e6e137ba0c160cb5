"""What a map-style dataset or a collator remembers from one batch to the next."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

from paddle_resume.core import values
from paddle_resume.data.stateful import Stateful
from paddle_resume.state import objects
from paddle_resume.state.objects import has_state

T = TypeVar("T")


class DataState:
    """The state of a dataset and a collator: their state_dict, and the variables that have been seen to change.

    A generator counts once reading draws from it; any other may be a sampler's. A number counts once a callback sets
    it between two batches, or a collator changes its own. One that a dataset changes may describe its open file.
    """

    def __init__(self, rank: int, **parts: object) -> None:
        self._rank = rank
        self._parts = parts
        self._stateful = {name: Stateful(part, name) for name, part in parts.items() if has_state(part)}
        self._generators: dict[str, Any] = {}
        self._numbers: dict[str, tuple[object, str]] = {}  # each with its owner and its name there
        self._changing: set[str] = set()
        self._last: dict[str, Any] = {}  # the variables after the last batch
        self._encodings: dict[str, tuple[bytes, bytes]] = {}
        self._is_new = True

    @property
    def is_large(self) -> bool:
        return any(part.is_large for part in self._stateful.values())

    def search(self) -> None:
        """Find the generators and numbers. Call it in each epoch, as scripts replace them."""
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

    def _encoded(self, path: str) -> bytes:
        state = objects.generator_state(self._generators[path])
        # Pickling is a quick way to tell that a state is unchanged. The pickle is never saved.
        if (key := pickle.dumps(state)) != self._encodings.get(path, (None,))[0]:
            self._encodings[path] = key, values.encode(state, path)
        return self._encodings[path][1]

    def _variables(self) -> dict[str, Any]:
        numbers = {path: getattr(owner, name, None) for path, (owner, name) in self._numbers.items()}
        numbers = {path: number for path, number in numbers.items() if type(number) in (int, float)}
        return numbers | {path: self._encoded(path) for path in self._generators}

    def _between_batches(self) -> dict[str, Any]:
        now = self._variables()
        self._changing.update(path for path in self._numbers if now.get(path) != self._last.get(path, now.get(path)))
        return now

    def _declared(self, *, large_too: bool = False, quietly: bool = False) -> dict[str, bytes]:
        parts = {name: part for name, part in self._stateful.items() if large_too or not part.is_large}
        states = {name: part.state_if_any() if quietly else part.state() for name, part in parts.items()}
        return {name: state for name, state in states.items() if state is not None}

    def _state(self, declared: dict[str, bytes], variables: dict[str, Any]) -> dict[str, Any]:
        changing = {path: value for path, value in variables.items() if path in self._changing}
        return {"rank": self._rank, "declared": declared, "variables": changing} if declared or changing else {}

    def capture(self, *, large_too: bool = True) -> dict[str, Any]:
        return self._state(self._declared(large_too=large_too, quietly=True), self._between_batches())

    def track(self, read: Callable[[], T]) -> tuple[T, dict[str, Any], dict[str, Any]]:
        """Return the result of `read`, with the state before it and after it, but for a large state_dict."""
        declared, before = self._declared(quietly=True), self._between_batches()
        result = read()
        if self._is_new:  # a generator may be made at its first use
            self.search()
            self._is_new = False
        after = self._last = self._variables()
        changed = (path for path, value in after.items() if value != before.get(path))
        self._changing.update(path for path in changed if path in self._generators or path.startswith("collator"))
        return result, self._state(declared, before), self._state(self._declared(), after)

    def with_late_changes(self, before: dict[str, Any]) -> dict[str, Any]:
        """Add to the state from before the last batch the old value of each number that was first set since."""
        return (
            self._state(before.get("declared", {}), self._last | before.get("variables", {})) if self._last else before
        )

    def load(self, state: dict[str, Any], *, any_rank: bool = False) -> None:
        """Another rank's generators are left out unless `any_rank` is set, or all ranks would draw the same."""
        if not state:
            return
        for name, declared in state["declared"].items():
            if name in self._stateful:
                self._stateful[name].set(declared)
        self._changing.update(state["variables"])
        for path, value in state["variables"].items():
            if path in self._numbers:
                setattr(*self._numbers[path], value)
            elif path in self._generators and (any_rank or state["rank"] == self._rank):
                objects.set_generator_state(self._generators[path], values.decode(value, path))
