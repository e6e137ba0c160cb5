"""This module runs the thread that keeps an object store up to date. Training only ever hands it a path."""

import contextlib
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from paddle_resume.core import names
from paddle_resume.core.history import ResumeNote
from paddle_resume.core.manifest import Manifest
from paddle_resume.core.user_input import Url
from paddle_resume.errors import CheckpointError, DamagedCheckpointError, MirrorError, UnreadableCheckpointError
from paddle_resume.formats import nodes
from paddle_resume.log import logger
from paddle_resume.storage import commit
from paddle_resume.storage.base import Staging
from paddle_resume.storage.object_store import ObjectStore
from paddle_resume.storage.upload import WHOLE, Share, check_unchanged

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0
STILL_RUNNING = "The upload was still running."
# A request that an earlier train() gave up on may yet arrive, and must not overwrite a later upload's file.
_turns: dict[Url, threading.Lock] = defaultdict(threading.Lock)


class Status(NamedTuple):
    """The state of an uploader. All fields but `busy` are about the last checkpoint that it was offered."""

    busy: bool = False
    delivered: bool = False
    failures: int = 0
    problem: str | None = None


def not_mirrored(path: Path | None, address: Url, problem: str) -> MirrorError:
    return MirrorError(f"{path} is saved, but did not reach {address}. {problem}")


class _Job(NamedTuple):
    path: Path | None  # None asks only for a look at the store
    share: Share = WHOLE


class _GivenUp(Exception):
    pass


class Uploader:
    """One upload runs to its end while the store answers. Of the checkpoints that wait, only the newest is kept.

    `rotate` is called in the thread after each upload.
    """

    def __init__(self, store: ObjectStore, rotate: Callable[[], object]) -> None:
        self.store = store
        self.resume_note: ResumeNote | None = None  # goes into the store before anything else
        self._address = store.bucket.address  # A missing s3fs is reported here, and not by the thread.
        self._rotate = rotate
        self._changed = threading.Condition()
        self._waiting: _Job | None = None
        self._newest: _Job | None = None  # None once it is given up
        self._delivered: _Job | None = None
        self._problem: str | None = None
        self._failures = 0
        self._busy = False

    def look(self) -> None:
        """Find out early, and in the background, whether the store is there."""
        self._hand_over(_Job(None))

    def offer(self, path: Path, share: Share = WHOLE) -> None:
        self._hand_over(_Job(path, share))

    def offer_note(self, note: ResumeNote | None) -> None:
        """Upload the note as soon as the present upload has ended."""
        with self._changed:
            self.resume_note, self._waiting = note, self._waiting or _Job(None)
            self._wake()

    def status(self) -> Status:
        with self._changed:
            delivered = self._newest is not None and self._newest is self._delivered
            return Status(self._busy, delivered, self._failures, self._problem)

    def wait(self, seconds: float) -> bool:
        """Wait up to `seconds` for the uploads, and return True if none is left."""
        with self._changed:
            return self._changed.wait_for(lambda: not (self._busy and self._newest), seconds)

    def hurry(self) -> None:
        """End the pause before the next attempt."""
        with self._changed:
            self._changed.notify_all()

    def give_up(self) -> MirrorError | None:
        """Stop uploading. If the newest checkpoint is not in the store, return an error that says why."""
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
            self._wake()

    def _wake(self) -> None:
        self._changed.notify_all()
        if not self._busy:
            self._busy, self._failures, self._problem = True, 0, None
            # A daemon, so that a hung store cannot keep the process from exiting.
            threading.Thread(target=self._work, name="paddle_resume mirror", daemon=True).start()

    def _work(self) -> None:
        while job := self._next():
            try:
                self._send_note()
                if job.path:
                    self._deliver(job, job.path)
                else:
                    self.store.list_checkpoints()
            except _GivenUp:
                continue
            except Exception as error:
                self._problem = str(error) if isinstance(error, CheckpointError) else f"{error!r}."
                outcome = f"{job.path} is not mirrored." if job.path else "Each save will try again."
                logger.warning(f"{self._problem} {outcome} Training goes on.")

    def _send_note(self) -> None:
        # If the store is away, the job itself reports that, and the next one tries again.
        with contextlib.suppress(MirrorError):
            if note := self.resume_note:
                self.store.bucket.write(names.RESUME_NOTE, note.encode())
                with self._changed:
                    if self.resume_note is note:
                        self.resume_note = None

    def _next(self) -> _Job | None:
        with self._changed:
            job, self._waiting = self._waiting, None
            self._busy = job is not None
            self._changed.notify_all()
            return job

    def _deliver(self, job: _Job, path: Path) -> None:
        started, self._problem, self._failures = time.monotonic(), None, 0
        with _pinned(path, job.share) as (staging, content), _turns[self._address]:
            address = self._persist(job, staging, content)
        self._problem, self._failures, self._delivered = None, 0, job
        if not job.share.index:
            logger.info(f"Mirrored {path} as {address}, in {time.monotonic() - started:.1f} s.")
            self._clean_up()

    def _persist(self, job: _Job, staging: Staging, content: Manifest) -> Url:
        """Repeat the upload until it succeeds, or until a newer checkpoint takes its place."""
        pause = _FIRST_PAUSE
        while True:
            try:
                return self.store.commit(staging, content, share=job.share, pause=self._pause)
            except DamagedCheckpointError:
                raise
            except (MirrorError, UnreadableCheckpointError, OSError) as error:
                self._problem = f"{str(error).rstrip('.')}."
                self._failures += 1
            if self._failures == 1:
                logger.warning(f"{self._problem} Training goes on, and the upload of {staging.name} is tried again.")
            with self._changed:
                if self._newest is job:
                    self._changed.wait(pause)
                if self._newest is not job:
                    if self._newest:
                        logger.warning(f"{self._address} is away. It skips {staging.name} for a newer checkpoint.")
                    raise _GivenUp
            pause = min(pause * 2, _LONGEST_PAUSE)

    def _pause(self, seconds: float) -> None:
        with self._changed:
            if self._changed.wait_for(lambda: self._newest is None, seconds):
                raise _GivenUp

    def _clean_up(self) -> None:
        try:
            self.store.tidy()
        except MirrorError as error:
            logger.warning(f"{error} Older checkpoints there are deleted after the next upload.")
        else:
            self._rotate()
            self.store.update_resume_note()


@contextlib.contextmanager
def _pinned(path: Path, share: Share) -> Iterator[tuple[Staging, Manifest]]:
    """Hard-link the checkpoint into a folder that outlasts rotation. Otherwise a slow store might never get one."""
    content = nodes.held_in(path)
    with commit.scratch(path.parent) as folder:
        try:
            # The manifest is linked last: if it is still the same one then, so are the files.
            for name in (*share.files_in(path), names.MANIFEST):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                os.link(path / name, folder / name)
        except OSError:
            folder = path
        check_unchanged(folder, str(path), content.identity, share.identity)
        yield Staging(folder, path.name), content
