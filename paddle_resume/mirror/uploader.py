"""The thread that keeps the store up to date. Training only ever hands it a name."""

import threading
import time
from pathlib import Path
from typing import NamedTuple

from paddle_resume.errors import CheckpointError, DamagedCheckpointError, MirrorError, listed
from paddle_resume.log import logger
from paddle_resume.mirror import upload
from paddle_resume.mirror.bucket import Bucket
from paddle_resume.mirror.shelf import Shelf, Survey
from paddle_resume.store.retention import Retention

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0


class _Job(NamedTuple):
    path: Path | None  # None: only have a look
    retention: Retention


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
        self._busy = self._told_of_later = False

    def look(self) -> None:
        """Find out early, and in the background, whether the store is there."""
        self._hand_over(_Job(None, Retention()))

    def offer(self, path: Path, retention: Retention) -> None:
        self._hand_over(_Job(path, retention))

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
            problem = self._problem or "The upload was still running."
        if job is None or job is self._delivered:
            return None
        return MirrorError(f"{job.path} is saved, but did not reach {self._address}. {problem}")

    def _hand_over(self, job: _Job) -> None:
        with self._changed:
            if self._waiting and self._waiting.path:
                logger.warning(f"{self._address} is behind. It skips {self._waiting.path.name} for a newer checkpoint.")
            self._waiting, self._newest = job, job if job.path else None
            self._changed.notify_all()
            if not self._busy:
                self._busy = True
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
        started, pause, work = time.monotonic(), _FIRST_PAUSE, upload.Upload(self._shelf, path)
        self._problem = None
        while True:
            try:
                address = work.attempt(self._survey(), self._check_wanted)
                break
            except DamagedCheckpointError:
                raise
            except (MirrorError, OSError) as error:
                self._problem = f"{str(error).rstrip('.')}."
            if pause == _FIRST_PAUSE:
                logger.warning(f"{self._problem} Training goes on, and the upload of {path.name} is tried again.")
            with self._changed:
                if self._newest is job:
                    self._changed.wait(pause)
                if self._newest is not job:
                    if self._newest:
                        logger.warning(f"{self._address} is away. It skips {path.name} for a newer checkpoint.")
                    raise _GivenUp
            pause = min(pause * 2, _LONGEST_PAUSE)
        logger.info(f"Mirrored {path} as {address}, in {time.monotonic() - started:.1f} s.")
        self._problem, self._delivered = None, job
        self._rotate(job.retention)

    def _check_wanted(self) -> None:
        if self._newest is None:
            raise _GivenUp

    def _rotate(self, retention: Retention) -> None:
        try:
            survey = self._survey()
            sound = [copy for copy in survey.copies if copy.is_sound]
            if not self._told_of_later and (later := [copy.address for copy in sound if copy.step > sound[0].step]):
                self._told_of_later = True
                logger.warning(f"This run has not got as far as {listed(later)}. Until it has, they are not deleted.")
            upload.rotate(self._shelf, survey, retention)
        except MirrorError as error:
            logger.warning(f"{error} Older checkpoints there are deleted after the next upload.")
