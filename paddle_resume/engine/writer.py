"""This module runs one rank's part of a save in a thread, and gives it a time limit. It runs no collective."""

import atexit
import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path

from paddle_resume.errors import SaveError, listed
from paddle_resume.log import logger
from paddle_resume.state import devices

# A process that is going down waits this long for its peers' receipts.
GRACE_SECONDS = 30.0


class Writer:
    """The background work of one save on one rank. Its time limit counts from when it is made."""

    def __init__(self, target: Path, timeout: float) -> None:
        self.committed: tuple[int, float] | None = None  # on a rank that has committed: the bytes, and the seconds
        self._target = target
        self._timeout = timeout
        self._started = time.monotonic()
        self._finished = threading.Event()
        self._verdict = threading.Lock()
        self._error: BaseException | None = None

    def start(
        self,
        write: Callable[[], None],
        commit: Callable[[], int] | None,
        rotate: Callable[[], None] | None,
        *,
        write_in_thread: bool,
    ) -> None:
        """Run the steps in turn until one fails. `commit` returns the size, and always runs in the thread."""

        def finish() -> None:
            size = commit() if commit else None
            # A save that was reported as failed must delete nothing, even if its commit got through later.
            with self._verdict:
                if size is not None and self._error is None:
                    self.committed = size, time.monotonic() - self._started
            if rotate and self.committed:
                rotate()

        has_device = threading.Event()

        def run() -> None:
            # The write must run whatever happens here, since training waits for its copies.
            with contextlib.suppress(Exception):
                devices.use_in_this_thread()
            has_device.set()
            if write_in_thread:
                self._attempt(write, BaseException)
            self._attempt(finish, BaseException)
            self._finished.set()
            atexit.unregister(self._join_at_exit)

        if not write_in_thread:
            self._attempt(write, Exception)
        atexit.register(self._join_at_exit)
        # A daemon, so that a hung disk cannot keep the process from exiting.
        threading.Thread(target=run, name="paddle_resume writer", daemon=True).start()
        # Paddle has one current device for all threads, and a script may switch it as soon as the save returns.
        has_device.wait()

    def is_done(self) -> bool:
        # A deletion that hangs after the commit must not hold up training for good.
        return self._finished.is_set() or (self.committed is not None and self._seconds_left() < 0)

    def failure(self) -> SaveError | None:
        """Return the error if this rank's part has failed or is overdue. Once there is an error, it stays."""
        # The margin lets the rank that commits speak first, since it knows who is late.
        with self._verdict:
            if self._error is None and not (self.committed or self._finished.is_set()) and self._seconds_left() < -1:
                self._error = SaveError(f"writing {self._overdue()}")
        if self._error is None:
            return None
        cause = str(self._error) if isinstance(self._error, SaveError | OSError) else repr(self._error)
        failure = SaveError(f"{self._target} was not saved: {cause.rstrip('.')}. Earlier checkpoints are intact.")
        failure.__cause__ = self._error
        return failure

    def check_late(self, ranks: list[int]) -> None:
        """Raise if it is too late to go on waiting for these ranks' receipts."""
        if self._error is not None:
            raise self._error
        if self._seconds_left() < 0:
            raise SaveError(f"rank {listed(ranks)} {self._overdue()}")

    def join(self, seconds: float) -> None:
        self._finished.wait(seconds)

    def cancel(self) -> None:
        """Stop waiting for receipts, and commit nothing."""
        self._error = self._error or SaveError("the save was given up")
        self.join(1)

    def _join_at_exit(self) -> None:
        self.join(max(self._seconds_left(), 0))

    def _seconds_left(self) -> float:
        return self._started + self._timeout - time.monotonic()

    def _overdue(self) -> str:
        return f"did not finish within {self._timeout:g} s. If the disk is only slow, raise --checkpoint_timeout"

    def _attempt(self, work: Callable[[], None], caught: type[BaseException]) -> None:
        try:
            if self._error is None:
                work()
        except caught as error:
            if self._error is None:
                self._error = error
                logger.error(f"Saving {self._target} failed: {error!r}")
