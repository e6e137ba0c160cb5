"""The Trainer's side of --checkpoint_mirror. One rank of each disk uploads, and rank 0 downloads."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from paddle_resume.distributed import long_waits, ranks
from paddle_resume.engine import disks, finding, holdings
from paddle_resume.engine.disks import Disk
from paddle_resume.engine.writer import GRACE_SECONDS
from paddle_resume.errors import DamagedCheckpointError, MirrorError, Preempted
from paddle_resume.log import logger
from paddle_resume.manager import catalog
from paddle_resume.manager.retention import Retention
from paddle_resume.mirror import address, restore
from paddle_resume.mirror.address import Address
from paddle_resume.mirror.bucket import Bucket
from paddle_resume.mirror.uploader import Uploader
from paddle_resume.sharding_io import ShardingIO
from paddle_resume.storage import commit
from paddle_resume.trainer import best, request, retention
from paddle_resume.trainer.uploads import NodeUploads, Uploads

T = TypeVar("T")

DEFAULT_TIMEOUT = 600.0
DOWNLOADS = "downloaded"  # in output_dir, for a checkpoint that was asked for by its URL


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
        self._uploads: Uploads | None = None
        self._io: ShardingIO | None = None
        self._training = self._follows_output_dir = False
        with ranks.together():
            self._address = checked(args)
        if len(set(ranks.gather(self._address))) > 1:
            raise MirrorError("The ranks disagree on --checkpoint_mirror. Give all of them the same.")
        if self._address:
            disk = disks.found(Path(args.output_dir), each_node=args.save_on_each_node)
            # Importing s3fs can take seconds.
            long_waits.in_thread(functools.partial(self._connect, self._address), here=disk.is_led_here)
            self._uploads = (NodeUploads if disk.count > 1 else Uploads)(self._address, self._uploader)

    def _claimed(self) -> contextlib.AbstractContextManager[Disk]:
        return disks.claimed(Path(self._args.output_dir), each_node=self._args.save_on_each_node)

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
            with self._claimed() as disk:
                path = _download(functools.partial(restore.bring, asks[0], run / DOWNLOADS, patience))
                if disk.count > 1:
                    _drop_namesakes(run / DOWNLOADS, disk)
            # Each node may have its folder in another place.
            return run / DOWNLOADS / path.name if self._args.save_on_each_node else path
        elif asks[0] and (mirror := self._address):
            self._follows_output_dir = True
            with self._claimed() as disk:
                on_nodes = _on_nodes(run, disk) if disk.count > 1 else None
                _download(lambda: restore.catch_up(Bucket(mirror, patience), run, on_nodes))
        return value

    @contextlib.contextmanager
    def training(self, io: ShardingIO, state: Any) -> Iterator[None]:
        self._io, self._training = io, True
        if self._uploads and self._follows_output_dir:
            self._uploads.offer_resumed(Path(self._args.output_dir), state.global_step, self._retention(state))
        elif self._uploads:
            self._uploads.look()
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

    def before_save(self) -> None:
        """So that a later resume can tell by the numbers whether the disk or the store is ahead."""
        if self._uploader and self._io:
            self._io.number_after(self._uploader.highest_sequence)

    def committed(self, path: Path, state: Any) -> None:
        if self._uploads:
            self._uploads.offer(path, self._retention(state))
        if not self._training:
            self._finish()

    def after_step(self) -> None:
        if self._uploads:
            self._uploads.poll()

    def _retention(self, state: Any) -> Retention:
        options, run = retention.options(self._args, state, None), Path(self._args.output_dir)
        keep = best.protected(state, run, run / DOWNLOADS)
        return Retention(options["total_limit"], keep, options["keep_every"], options["keep_best"])

    def _finish(self) -> None:
        if self._uploads is None:
            return
        failure = self._uploads.finish(timeout := _timeout(self._args))
        with ranks.together():
            if failure:
                raise MirrorError(
                    f"{failure} If the store is only slow, raise --checkpoint_mirror_timeout from {timeout:g}. "
                    "The same command with --resume_from_checkpoint auto uploads it."
                )


def _download(work: Callable[[], T]) -> T:
    def attempt() -> T:
        try:
            return work()
        except OSError as error:
            raise MirrorError(f"Cannot download the checkpoint: {error}.") from error

    return long_waits.in_thread(attempt, here=ranks.rank() == 0)[0]


def _drop_namesakes(downloads: Path, disk: Disk) -> None:
    """What another node downloaded for an earlier job must not pass for a part of what rank 0 has now."""
    fresh = ranks.from_first(lambda: [path.name for path in catalog.numbered_folders(downloads)])
    with disks.writing(downloads):
        for path in catalog.numbered_folders(downloads) if disk.index and disk.is_led_here else ():
            if path.name in fresh:
                commit.delete(path)


def _on_nodes(run: Path, disk: Disk) -> restore.OnNodes:
    """A load that found damage later could only fall back to what is on the disks, so this reads every byte."""
    found = finding.on_any_disk(run)
    saves = [save for _, save in found]
    for path, save in found:
        if save.identity:
            long_waits.in_thread(functools.partial(holdings.read_through, path, save.identity), here=disk.is_led_here)
            try:
                name = restore.best_of(holdings.opened(path, save.identity, thoroughly=False).manifest)
            except DamagedCheckpointError:
                if ranks.rank() == 0 and save is saves[0]:
                    logger.warning(f"{path.name} is not whole on the disks of this job. Looking in the mirror.")
                continue
            return restore.OnNodes(saves, save, name if name and not finding.is_whole_on_nodes(run / name) else None)
    return restore.OnNodes(saves)
