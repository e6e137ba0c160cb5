"""The thread that keeps the store up to date. Training only ever hands it a name."""

import threading
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from paddle_resume.errors import CheckpointError, DamagedCheckpointError, MirrorError, listed
from paddle_resume.log import logger
from paddle_resume.manager.retention import Retention
from paddle_resume.mirror import rotation
from paddle_resume.mirror.address import Address
from paddle_resume.mirror.bucket import Bucket
from paddle_resume.mirror.shares import Share
from paddle_resume.mirror.shelf import Shelf, Survey
from paddle_resume.mirror.upload import Upload, pinned

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0
_ALONE = Share()
STILL_RUNNING = "The upload was still running."
# A request that an earlier train() gave up on may yet arrive, and must not overwrite a later upload's file.
_turns: dict[Address, threading.Lock] = defaultdict(threading.Lock)


class Status(NamedTuple):
    """All but `busy` are of the last offer."""

    busy: bool = False
    delivered: bool = False
    failures: int = 0
    problem: str | None = None


def not_mirrored(path: Path | None, address: Address, problem: str) -> MirrorError:
    return MirrorError(f"{path} is saved, but did not reach {address}. {problem}")


class _Job(NamedTuple):
    path: Path | None  # None: only have a look
    retention: Retention
    share: Share = _ALONE


class _GivenUp(Exception):
    pass


class Uploader:
    """One upload runs to its end while the store answers. Of those that wait, only the newest stays."""

    def __init__(self, bucket: Bucket) -> None:
        self.highest_sequence = 0  # that was seen in the store
        self._address = bucket.address
        self._shelf = Shelf(bucket)
        self._changed = threading.Condition()
        self._waiting: _Job | None = None
        self._newest: _Job | None = None  # None once it is given up
        self._delivered: _Job | None = None
        self._problem: str | None = None
        self._failures = 0
        self._busy = self._told_of_later = False

    def look(self) -> None:
        """Find out early, and in the background, whether the store is there."""
        self._hand_over(_Job(None, Retention()))

    def offer(self, path: Path, retention: Retention, share: Share = _ALONE) -> None:
        self._hand_over(_Job(path, retention, share))

    def status(self) -> Status:
        with self._changed:
            delivered = self._newest is not None and self._newest is self._delivered
            return Status(self._busy, delivered, self._failures, self._problem)

    def wait(self, seconds: float) -> bool:
        """Whether there is nothing left to wait for."""
        with self._changed:
            return self._changed.wait_for(lambda: not (self._busy and self._newest), seconds)

    def hurry(self) -> None:
        """End the pause before the next attempt."""
        with self._changed:
            self._changed.notify_all()

    def give_up(self) -> MirrorError | None:
        """Stop, and say why if the newest checkpoint is not in the store."""
        with self._changed:
            job, self._newest, self._waiting = self._newest, None, None
            self._changed.notify_all()
            problem = self._problem or STILL_RUNNING
        if job is None or job is self._delivered:
            return None
        return not_mirrored(job.path, self._address, problem)

    def _hand_over(self, job: _Job) -> None:
        with self._changed:
            if self._waiting and self._waiting.path:
                logger.warning(f"{self._address} is behind. It skips {self._waiting.path.name} for a newer checkpoint.")
            self._waiting, self._newest = job, job if job.path else None
            self._changed.notify_all()
            if not self._busy:
                self._busy, self._failures, self._problem = True, 0, None
                # A daemon, so that a hung store cannot keep the process from exiting.
                threading.Thread(target=self._work, name="paddle_resume mirror", daemon=True).start()

    def _work(self) -> None:
        while job := self._next():
            try:
                if job.path:
                    self._deliver(job, job.path)
                else:
                    self._survey()
            except _GivenUp:
                continue
            except Exception as error:
                self._problem = str(error) if isinstance(error, CheckpointError) else f"{error!r}."
                outcome = f"{job.path} is not mirrored." if job.path else "Each save will try again."
                logger.warning(f"{self._problem} {outcome} Training goes on.")

    def _next(self) -> _Job | None:
        with self._changed:
            job, self._waiting = self._waiting, None
            self._busy = job is not None
            self._changed.notify_all()
            return job

    def _survey(self) -> Survey:
        survey = self._shelf.survey()
        self.highest_sequence = max(self.highest_sequence, survey.highest_sequence)
        return survey

    def _deliver(self, job: _Job, path: Path) -> None:
        started, self._problem, self._failures = time.monotonic(), None, 0
        with pinned(path, job.share) as source, _turns[self._address]:
            address = self._persist(job, path, Upload(self._shelf, path, source, job.share, self._pause))
        self._problem, self._failures, self._delivered = None, 0, job
        if not job.share.index:
            logger.info(f"Mirrored {path} as {address}, in {time.monotonic() - started:.1f} s.")
            self._rotate(job.retention)

    def _persist(self, job: _Job, path: Path, work: Upload) -> Address:
        pause = _FIRST_PAUSE
        while True:
            try:
                return work.follow() if job.share.index else work.lead(self._survey())
            except DamagedCheckpointError:
                raise
            except (MirrorError, OSError) as error:
                self._problem = f"{str(error).rstrip('.')}."
                self._failures += 1
            if self._failures == 1:
                logger.warning(f"{self._problem} Training goes on, and the upload of {path.name} is tried again.")
            with self._changed:
                if self._newest is job:
                    self._changed.wait(pause)
                if self._newest is not job:
                    if self._newest:
                        logger.warning(f"{self._address} is away. It skips {path.name} for a newer checkpoint.")
                    raise _GivenUp
            pause = min(pause * 2, _LONGEST_PAUSE)

    def _pause(self, seconds: float) -> None:
        with self._changed:
            if self._changed.wait_for(lambda: self._newest is None, seconds):
                raise _GivenUp

    def _rotate(self, retention: Retention) -> None:
        try:
            survey = self._survey()
            sound = [copy for copy in survey.copies if copy.is_sound]
            if not self._told_of_later and (later := [copy.address for copy in sound if copy.step > sound[0].step]):
                self._told_of_later = True
                logger.warning(f"This run has not got as far as {listed(later)}. Until it has, they are not deleted.")
            rotation.rotate(self._shelf, survey, retention)
        except MirrorError as error:
            logger.warning(f"{error} Older checkpoints there are deleted after the next upload.")
