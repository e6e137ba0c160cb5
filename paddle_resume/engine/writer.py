"""One rank's work for one save, from host memory to the commit. It runs no collective."""

import atexit
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from paddle_resume.core.manifest import Manifest
from paddle_resume.errors import SaveError, listed
from paddle_resume.formats.tensor_file import Payload
from paddle_resume.log import logger
from paddle_resume.manager import retention
from paddle_resume.storage import commit, staging

# How long a process that is going down waits for its peers' receipts.
GRACE_SECONDS = 30.0

Work = Sequence[Callable[[], object]]


@dataclass(frozen=True)
class Commit:
    """What the rank that commits needs."""

    draft: Manifest
    index_name: str | None
    retention: retention.Retention
    stale: frozenset[str]  # what the target folder held when the save began
    over_stock: bool  # that was a checkpoint of the stock Trainer
    writers: Sequence[int]  # the ranks that write to this disk


class Writer:
    def __init__(
        self,
        folder: Path,
        target: Path,
        rank: int,
        world_size: int,
        timeout: float,
        plan: Commit | None,
        started: float | None = None,
    ) -> None:
        self.folder = folder
        self.target = target
        self.copied = threading.Event()
        self.finished = threading.Event()
        self._rank = rank
        self._world_size = world_size
        self._plan = plan
        self._started = started or time.monotonic()
        self._timeout = timeout
        self.committed: tuple[int, float] | None = None  # if this rank commits: the bytes, and the seconds
        self._error: BaseException | None = None

    def start(self, payloads: Sequence[Payload], copies: Work = (), waits: Work = (), *, in_thread: bool) -> None:
        """Run `copies` and `waits`, write, and commit. The commit is in a thread either way."""

        def deliver() -> None:
            try:
                for copy in copies:
                    copy()
            finally:
                self.copied.set()
            for wait in waits:
                wait()
            staging.deliver(self.folder, payloads, self._rank, self._world_size)

        def run() -> None:
            if in_thread:
                self._attempt(deliver, BaseException)
            self._attempt(self._commit, BaseException)
            self.finished.set()
            atexit.unregister(self._join_at_exit)

        if not in_thread:
            self._attempt(deliver, Exception)
        # A daemon, so that a hung disk cannot keep the process from exiting.
        atexit.register(self._join_at_exit)
        threading.Thread(target=run, name="paddle_resume writer", daemon=True).start()

    def is_done(self) -> bool:
        """A deletion that hangs after the commit is no reason to hold up training for good."""
        return self.finished.is_set() or (self.committed is not None and self._seconds_left() < 0)

    def failure(self) -> SaveError | None:
        """The error, if this rank's part has failed or is overdue. Once there is one, it stays."""
        # The margin lets the rank that commits speak first, since it knows who is late.
        if self._error is None and not (self.committed or self.finished.is_set()) and self._seconds_left() < -1:
            self._error = SaveError(f"writing {self._overdue()}")
        if self._error is None:
            return None
        cause = str(self._error) if isinstance(self._error, SaveError | OSError) else repr(self._error)
        failure = SaveError(f"{self.target} was not saved: {cause.rstrip('.')}. Earlier checkpoints are intact.")
        failure.__cause__ = self._error
        return failure

    def join(self, seconds: float) -> None:
        self.finished.wait(seconds)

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
                logger.error(f"Saving {self.target} failed: {error!r}")

    def _check_late(self, ranks: list[int]) -> None:
        if self._error is not None:
            raise self._error
        if self._seconds_left() < 0:
            raise SaveError(f"rank {listed(ranks)} {self._overdue()}")

    def _commit(self) -> None:
        if (plan := self._plan) is None:
            return
        receipts = staging.collect(self.folder, plan.writers, self._check_late)
        manifest = staging.seal(self.folder, plan.draft, receipts, plan.index_name)
        keep_as = commit.kept_as(self.target, is_stock=plan.over_stock)
        commit.commit(self.folder, self.target, manifest, stale=plan.stale, keep_as=keep_as)
        self.committed = sum(file.size for file in manifest.files.values()), time.monotonic() - self._started
        if manifest.node is None:
            retention.rotate(self.target.parent, plan.retention)
