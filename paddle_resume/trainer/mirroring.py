"""This module is the Trainer's side of --checkpoint_mirror. One rank of each disk uploads, and rank 0 downloads."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paddle_resume.core.user_input import Url, is_url, parse_url, parse_word
from paddle_resume.distributed.fleet import ranks
from paddle_resume.engine.writer import GRACE_SECONDS
from paddle_resume.errors import Diverged, MirrorError, Preempted
from paddle_resume.log import logger
from paddle_resume.manager import downloads
from paddle_resume.manager.manager import CheckpointManager
from paddle_resume.storage.folder import FolderStore
from paddle_resume.storage.object_store import ObjectStore
from paddle_resume.storage.upload_queue import UploadQueue, make_queue
from paddle_resume.storage.uploader import STILL_RUNNING, Uploader
from paddle_resume.trainer import choice, flags, retention
from paddle_resume.trainer.hosts.protocols import Arguments

DEFAULT_TIMEOUT = 600.0
_PATIENCE_SECONDS = 30.0  # for which a request is repeated while the start of training waits for it


def parse_flags(args: object) -> Url | None:
    """Return the mirror's URL, if any. A URL with credentials is refused before anything prints or saves it."""
    if is_url(value := getattr(args, "resume_from_checkpoint", None)):
        parse_url(value, "--resume_from_checkpoint")
    if is_url(getattr(args, "output_dir", None)):
        raise MirrorError("--output_dir must be a folder on a disk. Pass the URL as --checkpoint_mirror.")
    if not (isinstance(timeout := _timeout(args), int | float) and timeout > 0):
        raise MirrorError(f"--checkpoint_mirror_timeout must be a positive number of seconds, not {timeout!r}.")
    value = getattr(args, "checkpoint_mirror", None)
    return None if parse_word(value) in ("", "none", "false") else parse_url(value, "--checkpoint_mirror")


def _timeout(args: object) -> Any:
    return getattr(args, "checkpoint_mirror_timeout", DEFAULT_TIMEOUT)


class Mirroring:
    """The downloads and uploads of one train(). Without a mirror or a URL, it does nothing. Call on all ranks."""

    def __init__(self, args: Arguments, run: FolderStore) -> None:
        self._args = args
        self._run = run
        self._uploader: Uploader | None = None
        self._queue: UploadQueue | None = None
        self._training = self._follows_output_dir = False
        with ranks.together():
            self._url = parse_flags(args)
        if len(set(ranks.gather(self._url))) > 1:
            raise MirrorError("The ranks disagree on --checkpoint_mirror. Give all of them the same.")
        if url := self._url:
            run.find_disk()
            # Importing s3fs can take seconds.
            ranks.run_long(lambda: self._connect(url), here=run.is_leader)
            self._queue = make_queue(run, url, self._uploader)

    def _connect(self, url: Url) -> None:
        manager = CheckpointManager(store := ObjectStore(url))
        self._uploader = Uploader(store, lambda: manager.rotate(retention.from_flags(self._args)))

    def _open(self, url: Url) -> ObjectStore:
        return ObjectStore(url, ranks, patience=min(_timeout(self._args), _PATIENCE_SECONDS))

    @property
    def highest_sequence(self) -> int:
        """The highest number in the mirror. Saves number above it, so a resume can tell which side is ahead."""
        return self._uploader.store.highest_sequence if self._uploader else 0

    def fetch(self, value: object) -> object:
        """Download what resume_from_checkpoint asks for, and return the value that then stands for it."""
        run = self._run

        def understand() -> Url | bool:
            if is_url(value):
                return parse_url(value, "resume_from_checkpoint")
            return choice.parse(value, run.location).path == run.location.expanduser()

        asked, *others = set(ranks.gathered(understand))
        if others:
            if any(isinstance(each, Url) for each in (asked, *others)):
                raise MirrorError("The ranks disagree on resume_from_checkpoint. Give all of them the same URL.")
        elif isinstance(asked, Url):
            with run.claim():
                resumes = flags.saves(self._args) and not self._args.ignore_load_lr_and_optim
                mirror = self._url if resumes else None
                return downloads.download(self._open(asked), self._open(asked.parent), run, mirror=mirror)
        elif asked and self._url:
            self._follows_output_dir = True
            with run.claim():
                downloads.catch_up(run, self._open(self._url))
        return value

    @contextlib.contextmanager
    def training(self, step: int) -> Iterator[None]:
        """Upload while the block trains on from `step`, and wait for the last upload when it ends."""
        self._training = True
        # Going back must stick even if the disk is lost before the first upload.
        note = self._run.read_resume_note() if self._queue else None
        if self._uploader and ranks.rank() == 0:
            self._uploader.resume_note = note
        if self._queue and self._follows_output_dir:
            self._queue.offer_resumed(step)
        elif self._queue:
            self._queue.look()
        try:
            yield
        except (Preempted, Diverged):
            # The scheduler must still get the status by which it decides to requeue.
            try:
                self._finish()
            except MirrorError as error:
                logger.error(str(error))
            raise
        except Exception:
            # The other ranks may be anywhere, so this runs no collective.
            if self._uploader:
                self._uploader.hurry()
                self._uploader.wait(min(_timeout(self._args), GRACE_SECONDS))
            raise
        else:
            self._finish()
        finally:
            self._training = False
            if self._uploader and (failure := self._uploader.give_up()):
                logger.error(str(failure))

    def committed(self, path: Path) -> None:
        if self._queue:
            self._queue.offer(path)
        if not self._training:
            self._finish()

    def went_back(self) -> None:
        """Tell the mirror that the run went back while it was training."""
        note = self._run.read_resume_note() if self._queue else None
        if self._uploader and ranks.rank() == 0:
            self._uploader.offer_note(note)

    def after_step(self) -> None:
        if self._queue:
            self._queue.poll()

    def _finish(self) -> None:
        if self._queue is None:
            return
        failure = self._queue.finish(timeout := _timeout(self._args))
        with ranks.together():
            if failure:
                slow = f" If the store is only slow, raise --checkpoint_mirror_timeout from {timeout:g}."
                advice = slow if STILL_RUNNING in str(failure) else ""
                raise MirrorError(f"{failure}{advice} The same command with --resume_from_checkpoint auto uploads it.")
