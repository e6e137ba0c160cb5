"""Waiting for other ranks in short collectives, since one long one would run into the backend's time limit."""

import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

from paddle_resume.distributed import ranks

T = TypeVar("T")

POLL_SECONDS = 0.2


def until(is_done: Callable[[], bool]) -> None:
    while not all(ranks.gather(is_done())):
        pass


def in_thread(work: Callable[[], T], *, here: bool) -> list[T]:
    """What `work` returns on each rank, or None where it is not run. If it raises on any, all raise."""
    outcome: futures.Future[Any] = futures.Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    if here:
        # A daemon, so that Ctrl-C need not wait for a download.
        threading.Thread(target=run, name="paddle_resume long work", daemon=True).start()
    else:
        outcome.set_result(None)
    until(lambda: bool(futures.wait([outcome], POLL_SECONDS).done))
    return ranks.gathered(outcome.result)
