"""A stream's state_dict and load_state_dict."""

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from paddle_resume.state import rng
from paddle_resume.state.tensors import as_raw, from_raw
from paddle_resume.store import values


def is_stateful(dataset: object) -> bool:
    return hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")


class Stateful:
    """Makes a loaded state hold for one epoch only.

    Some streams, those of Hugging Face among them, go back to it in every later epoch too, and so
    never give the earlier samples again. Such a stream is put back to its initial state.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._items: Iterable[Any] = dataset
        self.initial: bytes | None = None
        self._loaded: bytes | None = None
        self._opening: tuple[int, bytes] | None = None  # how the epoch after the load began

    def remember_initial(self) -> None:
        # A stream may have no state to give before it is iterated. Then it is not of that kind.
        with contextlib.suppress(Exception):
            self.initial = self.initial or self.state()

    def state(self) -> bytes:
        return values.encode(self._dataset.state_dict(), "the stream's state_dict", as_raw)

    def load(self, state: bytes) -> None:
        self._set(state)
        self._loaded, self._opening = state, None

    def _set(self, state: bytes) -> None:
        self._dataset.load_state_dict(values.decode(state, "The stream's state", from_raw))

    def _open(self) -> tuple[Iterator[Any], tuple[int, bytes]]:
        items = iter(self._items)
        first = list(islice(items, 1))
        return chain(first, items), (len(first), self.state())

    def __iter__(self) -> Iterator[Any]:
        if self._loaded is None or self.initial is None:
            return iter(self._items)
        generators = rng.HostState()
        items, opening = self._open()
        if self._opening is None:
            self._opening = opening
            return items
        loaded, self._loaded = self._loaded, None
        if opening != self._opening:
            return items
        # An epoch that is empty again may also be that of a stream which is read only once.
        self._set(self.initial)
        if not opening[0] and self._open()[1] != self._open()[1]:
            self._set(loaded)
            deque(self._items, maxlen=0)
            return iter(())
        self._set(self.initial)
        generators.apply()
        return iter(self._items)
