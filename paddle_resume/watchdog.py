"""This module ends a process that makes no progress, after writing the stacks of all its threads.

The timer is faulthandler's. It runs in a thread of C code, so it fires even if a stuck collective holds the GIL. There
is only one in a process, and so this module has functions and no object to pass around.
"""

import contextlib
import faulthandler
import os
import time
from collections.abc import Iterator

MOST_SECONDS = 10_000_000
_STDERR = 2
_SLACK = 0.1  # setting the timer starts a thread, so it is set for a little longer, and not at every report

_limit = 0.0  # seconds without progress that are allowed at present; 0 while nothing is watched
_deadline = 0.0


def start(seconds: float) -> None:
    """Exit with status 1 whenever this many seconds pass without a call of `report_progress`."""
    global _limit
    _limit = min(seconds, MOST_SECONDS)
    _set_timer(time.monotonic() + _limit * (1 + _SLACK))


def stop() -> None:
    global _limit
    _cancel_timer()
    _limit = 0.0


def report_progress() -> None:
    if _limit and _deadline < time.monotonic() + _limit:
        start(_limit)


@contextlib.contextmanager
def allowing(seconds: float) -> Iterator[None]:
    """Allow this much longer within the block, for work that cannot report its progress."""
    if before := _limit:
        start(before + seconds)
    try:
        yield
    finally:
        if before and _limit:
            start(before)


def _set_timer(deadline: float) -> None:
    global _deadline
    _deadline = deadline
    if _limit:
        faulthandler.dump_traceback_later(max(deadline - time.monotonic(), 0.001), file=_STDERR, exit=True)


def _cancel_timer() -> None:
    if _limit:
        faulthandler.cancel_dump_traceback_later()


# A child has no timer thread, and would wait for ever for it to end.
os.register_at_fork(before=_cancel_timer, after_in_parent=lambda: _set_timer(_deadline), after_in_child=stop)
