"""Whole numbers that callbacks count in their epoch events, such as the epoch that they pass to a stream."""

import contextlib
from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any

from paddle_resume.trainer import callbacks

_NAME = "trainer/epoch_counters"

_Numbers = dict[tuple[str, str], int | None]  # by the names of the callback and of its attribute


class EpochCounters:
    """The stock Trainer counts these up again as it replays a stream's epochs, and a resume here replays no event.

    The one on_epoch_begin that it does repeat must also find the numbers that it found the first time.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._counted: set[tuple[str, str]] = set()
        self._at_begin: _Numbers = {}

    def _owners(self) -> dict[str, Any]:
        return callbacks.named(callbacks.with_hook(self._trainer, *callbacks.EPOCH_EVENTS))

    def _numbers(self) -> _Numbers:
        return {
            (name, attribute): value
            for name, callback in self._owners().items()
            for attribute, value in ChainMap(vars(callback), *map(dict, map(vars, type(callback).__mro__))).items()
            if value is None or type(value) is int
        }

    @contextlib.contextmanager
    def around(self, event: str) -> Iterator[None]:
        before = self._numbers()
        yield
        self._counted.update(key for key, value in self._numbers().items() if before.get(key) != value)
        if event == "on_epoch_begin":
            self._at_begin = before

    def capture(self) -> dict[str, Any]:
        moments = {"at_begin": self._at_begin, "at_save": self._numbers()}
        return {_NAME: {at: {key: each[key] for key in each if key in self._counted} for at, each in moments.items()}}

    def restore(self, saved: Mapping[str, Any], *, at_begin: bool = False) -> None:
        """Set the numbers as they were at the save, or before its epoch began."""
        if _NAME not in saved:
            return
        owners, present = self._owners(), self._numbers()
        self._counted, self._at_begin = set(saved[_NAME]["at_save"]), saved[_NAME]["at_begin"]
        for (name, attribute), value in saved[_NAME]["at_begin" if at_begin else "at_save"].items():
            if (name, attribute) in present or (name in owners and not hasattr(owners[name], attribute)):
                setattr(owners[name], attribute, value)
