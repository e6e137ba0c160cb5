"""The Trainer's side of --checkpoint_mirror. Only rank 0 talks to the store."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from pathlib import Path
from typing import Any, TypeVar

from paddle_resume.errors import MirrorError, Preempted, unsupported
from paddle_resume.log import logger
from paddle_resume.mirror import address, restore
from paddle_resume.mirror.address import Address
from paddle_resume.mirror.bucket import Bucket
from paddle_resume.mirror.uploader import Uploader
from paddle_resume.sharding_io import ShardingIO
from paddle_resume.sharding_io.disks import claimed
from paddle_resume.state import ranks
from paddle_resume.store import catalog
from paddle_resume.store.retention import Retention
from paddle_resume.store.writer import GRACE_SECONDS
from paddle_resume.trainer import keeping, request

T = TypeVar("T")

DEFAULT_TIMEOUT = 600.0
DOWNLOADS = "downloaded"  # in output_dir, for a checkpoint that was asked for by its URL
_POLL_SECONDS = 0.2


def checked(args: Any) -> Address | None:
    """The mirror, if there is one. A URL with credentials is refused here, before anything prints or saves it."""
    if address.is_url(value := getattr(args, "resume_from_checkpoint", None)):
        address.parse(value, "--resume_from_checkpoint")
    if address.is_url(getattr(args, "output_dir", None)):
        raise MirrorError("--output_dir must be a folder on a disk. Pass the URL as --checkpoint_mirror.")
    if not (isinstance(timeout := _timeout(args), int | float) and timeout > 0):
        raise MirrorError(f"--checkpoint_mirror_timeout must be a positive number of seconds, not {timeout!r}.")
    value = getattr(args, "checkpoint_mirror", None)
    if value is None or str(value).strip().lower() in ("", "none", "false"):
        return None
    return address.parse(value, "--checkpoint_mirror")


def _timeout(args: Any) -> Any:
    return getattr(args, "checkpoint_mirror_timeout", DEFAULT_TIMEOUT)


class Mirroring:
    """Collective throughout. Without a mirror or a URL, it does nothing."""

    def __init__(self, args: Any) -> None:
        self._args = args
        self._uploader: Uploader | None = None
        self._io: ShardingIO | None = None
        self._training = self._follows_output_dir = False
        with ranks.together():
            self._address = checked(args)
            if self._address and args.save_on_each_node:
                raise unsupported("--save_on_each_node to a mirror", "Leave out one of the two flags.")
        if len(set(ranks.gather(self._address))) > 1:
            raise MirrorError("The ranks disagree on --checkpoint_mirror. Give all of them the same.")
        if self._address:
            # Importing s3fs can take seconds.
            _on_rank_0(functools.partial(self._connect, self._address))

    def _connect(self, mirror: Address) -> None:
        self._uploader = Uploader(Bucket(mirror))

    def fetch(self, value: object) -> object:
        """Download what resume_from_checkpoint asks for. Returns the value that then stands for it."""
        run, patience = Path(self._args.output_dir), min(_timeout(self._args), restore.PATIENCE_SECONDS)

        def understand() -> Address | bool:
            if address.is_url(value):
                return address.parse(value, "resume_from_checkpoint")
            return request.parse(value, run).path == run.expanduser()

        asks = ranks.gathered(understand)
        if len(set(asks)) > 1:
            if any(isinstance(ask, Address) for ask in asks):
                raise MirrorError("The ranks disagree on resume_from_checkpoint. Give all of them the same URL.")
        elif isinstance(asks[0], Address):
            with claimed(run, each_node=self._args.save_on_each_node):
                return _on_rank_0(functools.partial(restore.bring, asks[0], run / DOWNLOADS, patience))
        elif asks[0] and (mirror := self._address):
            self._follows_output_dir = True
            with claimed(run):
                _on_rank_0(lambda: restore.catch_up(Bucket(mirror, patience), run))
        return value

    @contextlib.contextmanager
    def training(self, io: ShardingIO, state: Any) -> Iterator[None]:
        self._io, self._training = io, True
        if self._uploader:
            self._begin(self._uploader, state)
        try:
            yield
        except Preempted:
            # The scheduler must still get the status that it requeues on.
            try:
                self._finish()
            except MirrorError as error:
                logger.error(str(error))
            raise
        except Exception:
            # The other ranks may be anywhere, so no collective.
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

    def _begin(self, uploader: Uploader, state: Any) -> None:
        """The last job may have ended before its last upload did."""
        found = catalog.scan(Path(self._args.output_dir)) if self._follows_output_dir else []
        newest = next((entry for entry in found if entry.is_sound), None)
        if newest and not (newest.stock or newest.renamed) and newest.step == state.global_step:
            uploader.offer(newest.path, self._retention(state))
        else:
            uploader.look()

    def before_save(self) -> None:
        """So that a later resume can tell by the numbers whether the disk or the store is ahead."""
        if self._uploader and self._io:
            self._io.number_after(self._uploader.highest_sequence)

    def committed(self, path: Path, state: Any) -> None:
        if self._uploader:
            self._uploader.offer(path, self._retention(state))
        if not self._training:
            self._finish()

    def _retention(self, state: Any) -> Retention:
        options = keeping.options(self._args, state, None)
        return Retention(options["total_limit"], options["keep"], options["keep_every"], options["keep_best"])

    def _finish(self) -> None:
        if self._address is None:
            return
        uploader, timeout = self._uploader, _timeout(self._args)
        deadline = time.monotonic() + timeout
        if uploader and not uploader.wait(0):
            logger.info(f"Waiting up to {timeout:g} s for the last upload to {self._address}.")
            uploader.hurry()
        _until(lambda: uploader is None or uploader.wait(_POLL_SECONDS) or time.monotonic() > deadline)
        with ranks.together():
            if uploader and (failure := uploader.give_up()):
                raise MirrorError(
                    f"{failure} If the store is only slow, raise --checkpoint_mirror_timeout from {timeout:g}. "
                    "The same command with --resume_from_checkpoint auto uploads it."
                )


def _until(is_done: Callable[[], bool]) -> None:
    """Short collectives in turn, since one long one would run into the backend's own time limit."""
    while not all(ranks.gather(is_done())):
        pass


def _on_rank_0(work: Callable[[], T]) -> T:
    outcome: futures.Future[Any] = futures.Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except OSError as error:
            outcome.set_exception(MirrorError(f"Cannot download the checkpoint: {error}."))
        except BaseException as error:
            outcome.set_exception(error)

    if ranks.rank() == 0:
        # A daemon, so that Ctrl-C need not wait for a download.
        threading.Thread(target=run, name="paddle_resume download", daemon=True).start()
    else:
        outcome.set_result(None)
    _until(lambda: bool(futures.wait([outcome], _POLL_SECONDS).done))
    result: T = ranks.gathered(outcome.result)[0]
    return result
