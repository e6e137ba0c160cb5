"""This module defines how the ranks of a job talk, so that a failure on one rank is raised on all."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent import futures
from typing import Any, TypeVar

import xxhash

from paddle_resume.core.pieces import Bytes
from paddle_resume.errors import CheckpointError, DamagedCheckpointError

T = TypeVar("T")
Sizes = Mapping[tuple[int, int], int]  # of each message, by its sender and its receiver

POLL_SECONDS = 0.2


class Coordinator:
    """The collectives that checkpoints need. This class serves one process, such as the command.

    A subclass for several ranks overrides `rank`, `world_size` and `gather`. All ranks must call the other methods
    in the same order, from the main thread. A function or a block that is passed in must run no collective itself.
    """

    def rank(self) -> int:
        return 0

    def world_size(self) -> int:
        return 1

    def gather(self, value: T) -> list[T]:
        """Return every rank's value on every rank."""
        return [value]

    def broadcast(self, value: T, source: int) -> T:
        """Return the value of the rank `source` on every rank."""
        return self.gather(value)[source]

    def exchange(self, outgoing: Mapping[int, Bytes], sizes: Sizes) -> dict[int, Bytes]:
        """Send each rank its bytes, and return the bytes for this rank by sender. All ranks pass the same sizes."""
        return {sender: sent[self.rank()] for sender, sent in enumerate(self.gather(outgoing)) if self.rank() in sent}

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on any rank, raise on all."""
        error = None
        try:
            yield
        except Exception as raised:
            error = raised
        self._agree(None, error)

    def gathered(self, compute: Callable[[], T]) -> list[T]:
        """Return what `compute` returns on every rank. If it raises on any rank, raise on all."""
        try:
            value = compute()
        except Exception as error:
            return self._agree(None, error)
        return self._agree(value, None)

    def from_rank(self, source: int, compute: Callable[[], T]) -> T:
        """Call `compute` on one rank, and return its result on all."""
        value: Any = None
        with self.together():
            if self.rank() == source:
                value = compute()
        result: T = self.broadcast(value, source)
        return result

    def from_first(self, compute: Callable[[], T]) -> T:
        return self.from_rank(0, compute)

    def gather_distinct(self, blobs: Iterable[bytes]) -> list[list[bytes]]:
        """Return every rank's blobs, which must differ from each other. A blob that many ranks have travels once."""
        own: dict[bytes, bytes] = {}

        def collect() -> list[bytes]:
            own.update((xxhash.xxh3_128_digest(blob), blob) for blob in blobs)
            return list(own)

        digests = self.gathered(collect)
        for earlier in digests[: self.rank()]:
            for digest in earlier:
                own.pop(digest, None)
        known = {digest: blob for sent in self.gather(own) for digest, blob in sent.items()}
        return [[known[digest] for digest in held] for held in digests]

    def wait_until(self, is_done: Callable[[], bool]) -> None:
        """Wait for all ranks in short collectives, because a long one would run into the backend's time limit."""
        while not all(self.gather(is_done())):
            pass

    def run_long(self, work: Callable[[], T], *, here: bool) -> list[T]:
        """Act as `gathered` does, for work that may outlast the backend's time limit. A rank that skips it has None."""
        if here and self.world_size() == 1:
            return [work()]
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
        self.wait_until(lambda: bool(futures.wait([outcome], POLL_SECONDS).done))
        return self.gathered(outcome.result)

    def run_long_on_first(self, work: Callable[[], T]) -> T:
        return self.run_long(work, here=self.rank() == 0)[0]

    def _agree(self, value: Any, error: Exception | None) -> list[Any]:
        values, reports = zip(*self.gather((value, None if error is None else _report(error))), strict=True)
        failures = [(index, report) for index, report in enumerate(reports) if report]
        if not failures:
            return list(values)
        # Damage lets the caller try another checkpoint, so any other failure takes precedence.
        index, (kind, message) = min(failures, key=lambda failure: failure[1][0] is DamagedCheckpointError)
        if error is not None and (index == self.rank() or _report(error) == (kind, message)):
            raise error
        raise kind(f"On rank {index}: {message}") from error


def _report(error: Exception) -> tuple[type[CheckpointError], str]:
    if isinstance(error, CheckpointError):
        return type(error), str(error)
    return CheckpointError, f"{type(error).__name__}: {error}"


ALONE = Coordinator()
