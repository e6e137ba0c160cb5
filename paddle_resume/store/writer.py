"""One rank's work for one save, from host memory to the commit. It runs no collective."""

import atexit
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from paddle_resume.errors import SaveError, listed
from paddle_resume.log import logger
from paddle_resume.store import catalog, commit, names, retention, staging
from paddle_resume.store.manifest import Manifest
from paddle_resume.store.tensor_file import Payload

# How long a process that is going down waits for its peers' receipts.
GRACE_SECONDS = 30.0


@dataclass(frozen=True)
class Commit:
    """What rank 0 needs in order to commit."""

    draft: Manifest
    index_name: str | None
    retention: retention.Retention
    stale: frozenset[str]  # what the target folder held when the save began
    over_stock: bool  # that was a checkpoint of the stock Trainer
    damaged: set[Path]  # checkpoints in which a load found damage


class Writer:
    def __init__(
        self, folder: Path, target: Path, rank: int, world_size: int, timeout: float, plan: Commit | None
    ) -> None:
        self.folder = folder
        self.target = target
        self.copied = threading.Event()
        self.finished = threading.Event()
        self._rank = rank
        self._world_size = world_size
        self._plan = plan
        self._started = time.monotonic()
        self._timeout = timeout
        self._committed = False
        self._error: Exception | None = None

    def start(self, payloads: Sequence[Payload], copies: Sequence[Callable[[], object]], *, in_thread: bool) -> None:
        """Run `copies`, write `payloads`, and commit. The commit is in a thread either way."""
        if not in_thread:
            self._attempt(lambda: self._deliver(payloads, copies))

        def run() -> None:
            if in_thread:
                self._attempt(lambda: self._deliver(payloads, copies))
            self._attempt(self._commit)
            self.copied.set()
            self.finished.set()
            atexit.unregister(self._join_at_exit)

        # A daemon, so that a hung disk cannot keep the process from exiting.
        atexit.register(self._join_at_exit)
        threading.Thread(target=run, name="paddle_resume writer", daemon=True).start()

    def failure(self) -> SaveError | None:
        """The error, if this rank's part has failed or is overdue. Once there is one, it stays."""
        # The margin lets rank 0 speak first, since it knows who is late.
        if self._error is None and not (self._committed or self.finished.is_set()) and self._seconds_left() < -1:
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

    def _attempt(self, work: Callable[[], None]) -> None:
        try:
            if self._error is None:
                work()
        except Exception as error:
            if self._error is None:
                self._error = error
                logger.error(f"Saving {self.target} failed: {error}")

    def _deliver(self, payloads: Sequence[Payload], copies: Sequence[Callable[[], object]]) -> None:
        for copy in copies:
            copy()
        self.copied.set()
        staging.deliver(self.folder, payloads, self._rank, self._world_size)

    def _check_late(self, ranks: list[int]) -> None:
        if self._error is not None:
            raise self._error
        if self._seconds_left() < 0:
            raise SaveError(f"rank {listed(ranks)} {self._overdue()}")

    def _commit(self) -> None:
        if (plan := self._plan) is None:
            return
        receipts = staging.collect(self.folder, self._world_size, self._check_late)
        manifest = staging.seal(self.folder, plan.draft, receipts, plan.index_name)
        resolved = self.target.resolve()
        keep_as = None
        if plan.over_stock:
            keep_as = names.STOCK
        elif catalog.is_ours(self.target):
            unsound = resolved in plan.damaged or catalog.examine(self.target, manifest.global_step).fault
            keep_as = names.DAMAGED if unsound else None
        commit.commit(self.folder, self.target, manifest, stale=plan.stale, keep_as=keep_as)
        self._committed = True
        plan.damaged.discard(resolved)
        size = sum(file.size for file in manifest.files.values())
        logger.info(f"Committed {self.target}: {size / 1e6:,.1f} MB in {time.monotonic() - self._started:.2f} s.")
        retention.rotate(self.target.parent, plan.retention, plan.damaged)
