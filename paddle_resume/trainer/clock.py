"""When the clock asks for a save, or for a stop."""

import time
from collections.abc import Callable

_IMPORTED = time.monotonic()
# For what cannot be measured: the start of the process, a first save, and the exit.
_MARGIN_SECONDS, _MARGIN_SHARE = 60.0, 0.1


def since_start() -> float:
    return time.monotonic() - _IMPORTED


class Timetable:
    """`clock` gives the seconds since the job began. An interval or a limit of 0 is none."""

    def __init__(self, clock: Callable[[], float], interval: float, limit: float) -> None:
        self._clock = clock
        self._interval = interval
        self._limit = limit
        self._saved_at = self._looked_at = clock()
        self._longest_gap = self._longest_save = 0.0

    def saved(self) -> None:
        self._saved_at = self._clock()

    def save_took(self, seconds: float) -> None:
        self._longest_save = max(self._longest_save, seconds)

    def save_is_due(self) -> bool:
        return 0 < self._interval <= self._clock() - self._saved_at

    def stop_is_due(self) -> bool:
        """Whether the next look may come too late. Twice the worst so far, as a save may have to wait for another."""
        now = self._clock()
        self._longest_gap, self._looked_at = max(self._longest_gap, now - self._looked_at), now
        reserve = 2 * (self._longest_gap + self._longest_save) + min(_MARGIN_SECONDS, _MARGIN_SHARE * self._limit)
        return 0 < self._limit <= now + reserve
