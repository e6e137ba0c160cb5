"""What a map-style dataset or a collator remembers from one batch to the next."""

from collections.abc import Callable
from typing import Any, TypeVar

from paddle_resume.data.stateful import Stateful, is_stateful
from paddle_resume.state import objects
from paddle_resume.store import values

T = TypeVar("T")


class Memory:
    """The state of these parts: their state_dict, the generators that they draw from, and a collator's counters.

    A dataset's plain attributes are left out, since they may describe a file that it has open.
    """

    def __init__(self, rank: int, **parts: object) -> None:
        self._rank = rank
        self._parts = parts
        self._stateful = {name: Stateful(part, name) for name, part in parts.items() if is_stateful(part)}
        self._generators: dict[str, Any] = {}
        self._counters: dict[str, tuple[object, str]] = {}
        self._used: set[str] = set()  # those that reading has changed; the others may be a sampler's or a callback's
        self._is_new = True

    def search(self) -> None:
        """Find the generators and counters. Call it in each epoch, as scripts replace them."""
        found = list(objects.reachable(self._parts))
        self._generators = {path: value for path, value in found if objects.is_own_generator(value)}
        self._counters = {
            f"{path}.{name}": (owner, name)
            for path, owner in found
            if path.startswith("collator") and callable(owner) and not isinstance(owner, type)
            for name, value in getattr(owner, "__dict__", {}).items()
            if type(value) in (int, float)
        }
        self._is_new = True

    def _variables(self) -> dict[str, Any]:
        states = {path: values.encode(objects.generator_state(each), path) for path, each in self._generators.items()}
        numbers = {path: getattr(owner, name, None) for path, (owner, name) in self._counters.items()}
        return states | {path: number for path, number in numbers.items() if type(number) in (int, float)}

    def _declared(self, *, large_too: bool = False, quietly: bool = False) -> dict[str, bytes]:
        parts = {name: part for name, part in self._stateful.items() if large_too or not part.is_large}
        states = {name: part.state_if_any() if quietly else part.state() for name, part in parts.items()}
        return {name: state for name, state in states.items() if state is not None}

    def _state(self, declared: dict[str, bytes], variables: dict[str, Any]) -> dict[str, Any]:
        used = {path: value for path, value in variables.items() if path in self._used}
        return {"rank": self._rank, "declared": declared, "variables": used} if declared or used else {}

    def capture(self, *, large_too: bool = True) -> dict[str, Any]:
        return self._state(self._declared(large_too=large_too, quietly=True), self._variables() if self._used else {})

    def around(self, read: Callable[[], T]) -> tuple[T, dict[str, Any], dict[str, Any]]:
        """Return the result of `read`, with the state before it and after it, but for a large state_dict."""
        declared, before = self._declared(quietly=True), self._variables()
        result = read()
        if self._is_new:  # a generator may be made at its first use
            self.search()
            self._is_new = False
        after = self._variables()
        self._used.update(path for path, value in after.items() if value != before.get(path))
        return result, self._state(declared, before), self._state(self._declared(), after)

    def load(self, state: dict[str, Any], *, any_rank: bool = False) -> None:
        """Another rank's generators are left out unless `any_rank` is set, or all ranks would draw the same."""
        if not state:
            return
        for name, declared in state["declared"].items():
            if name in self._stateful:
                self._stateful[name].set(declared)
        self._used.update(state["variables"])
        for path, value in state["variables"].items():
            if path in self._counters:
                setattr(*self._counters[path], value)
            elif path in self._generators and (any_rank or state["rank"] == self._rank):
                objects.set_generator_state(self._generators[path], values.decode(value, path))
