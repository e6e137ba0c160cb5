"""A dataset's state_dict and load_state_dict."""

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from paddle_resume.core import values
from paddle_resume.data import hugging_face
from paddle_resume.data.fingerprints import fingerprint
from paddle_resume.log import logger
from paddle_resume.state import rng
from paddle_resume.state.tensors import as_raw, from_raw

LARGE_STATE_BYTES = 256 << 10


def _without_floats(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_floats(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_floats, value))
    return None if isinstance(value, float) else value


class Stateful:
    """Reads and sets a dataset's state, and makes a stream's loaded state hold for one epoch only.

    Some streams go back to it in every later epoch too, and so never give the earlier samples again. Such a stream
    is put back to its initial state.
    """

    def __init__(self, dataset: Any, what: str = "stream") -> None:
        self.wrapped = dataset
        self._items: Iterable[Any] = dataset
        self._what = what
        self.initial: bytes | None = None
        self._loaded: bytes | None = None
        self._opening: tuple[int, bytes | None] | None = None  # how the epoch after the load began
        self._has_warned = False
        self.is_large = False  # its state is too large to take more often than is needed

    def _encoded_state(self) -> bytes:
        state = values.encode(self.wrapped.state_dict(), "it", as_raw)
        self.is_large = len(state) > LARGE_STATE_BYTES
        return state

    def _decoded(self, state: bytes) -> Any:
        return values.decode(state, f"The {self._what}'s state", from_raw)

    def state(self) -> bytes | None:
        """Return None, with a warning, if the state cannot be saved. A replay can still resume the data."""
        try:
            return self._encoded_state()
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning(f"A resume cannot use the {self._what}'s state_dict, and may replay the data: {error}")
            return None

    def state_if_any(self) -> bytes | None:
        """A stream may have no state to give before it is iterated."""
        with contextlib.suppress(Exception):
            return self._encoded_state()
        return None

    def has_reached(self, state: bytes) -> bool:
        """Return False if the stream stands elsewhere than `state` says. A state may hold times, which tell nothing."""
        states = [self.state_if_any(), self.state_if_any(), state]
        now, again, saved = (each and fingerprint(_without_floats(self._decoded(each))) for each in states)
        return now is None or now != again or now == saved

    def rewind(self) -> None:
        """Give the stream the state that the run began with, which may hold a seed that it drew for itself."""
        if self.initial and self.state_if_any() != self.initial:
            self.set(self.initial)

    def load(self, state: bytes) -> None:
        self.set(state)
        self._loaded, self._opening = state, None

    def set(self, state: bytes) -> None:
        self.wrapped.load_state_dict(self._decoded(state))
        self.is_large = len(state) > LARGE_STATE_BYTES
        hugging_face.apply_state_once(self.wrapped)

    def _open(self) -> tuple[Iterator[Any], tuple[int, bytes | None]]:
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
        self.set(self.initial)
        if not opening[0] and self._open()[1] != self._open()[1]:
            self.set(loaded)
            deque(self._items, maxlen=0)
            return iter(())
        self.set(self.initial)
        generators.apply()
        return iter(self._items)
