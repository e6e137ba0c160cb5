"""The ranks' part in uploads: from one disk, or from each node's."""

import contextlib
import time
import uuid
from pathlib import Path
from typing import NamedTuple

from paddle_resume.core import names
from paddle_resume.distributed import long_waits, ranks
from paddle_resume.errors import CheckpointError, MirrorError
from paddle_resume.log import logger
from paddle_resume.manager import catalog
from paddle_resume.manager.retention import Retention
from paddle_resume.mirror import shares
from paddle_resume.mirror.address import Address
from paddle_resume.mirror.uploader import STILL_RUNNING, Status, Uploader, not_mirrored

_FAILURES = 3  # of one node, after which a newer checkpoint takes the upload's place


class Uploads:
    """Collective throughout. Only the rank that leads a disk has an uploader."""

    def __init__(self, address: Address, uploader: Uploader | None) -> None:
        self._address = address
        self._uploader = uploader

    def offer(self, path: Path, retention: Retention) -> None:
        if self._uploader:
            self._uploader.offer(path, retention)

    def offer_resumed(self, run: Path, step: int, retention: Retention) -> None:
        """The last job may have ended before its last upload did."""
        newest = next((entry for entry in catalog.scan(run) if entry.is_sound), None) if self._uploader else None
        if newest and not (newest.stock or newest.renamed) and newest.step == step:
            self.offer(newest.path, retention)
        else:
            self.look()

    def look(self) -> None:
        if self._uploader and ranks.rank() == 0:
            self._uploader.look()

    def poll(self) -> None:
        """One uploader takes up its next checkpoint by itself."""

    def finish(self, seconds: float) -> MirrorError | None:
        """Wait, then stop. Some rank says why, if the newest checkpoint is not in the store."""
        uploader, deadline = self._uploader, time.monotonic() + seconds
        if uploader and not uploader.wait(0):
            self._hurry(seconds)
        long_waits.until(lambda: not uploader or uploader.wait(long_waits.POLL_SECONDS) or time.monotonic() > deadline)
        return uploader.give_up() if uploader else None

    def _hurry(self, seconds: float) -> None:
        if ranks.rank() == 0:
            logger.info(f"Waiting up to {seconds:g} s for the last upload to {self._address}.")
        if self._uploader:
            self._uploader.hurry()


class _Offer(NamedTuple):
    path: Path
    retention: Retention


class NodeUploads(Uploads):
    """All nodes must send the same checkpoint, so the ranks decide between steps when one ends and the next begins."""

    def __init__(self, address: Address, uploader: Uploader | None) -> None:
        super().__init__(address, uploader)
        self._newest: Path | None = None
        self._waiting: _Offer | None = None
        self._senders: list[int] = []  # the ranks of the running upload; the first leads it
        self._running = ""  # its checkpoint's name
        self._problem: str | None = None  # why the newest checkpoint is not in the store

    def offer(self, path: Path, retention: Retention) -> None:
        if self._waiting:
            self._warn(f"{self._address} is behind. It skips {self._waiting.path.name} for a newer checkpoint.")
        self._newest, self._waiting = path, _Offer(path, retention)
        self.poll()

    def offer_resumed(self, run: Path, step: int, retention: Retention) -> None:
        path = run / names.checkpoint_name(step)
        if self._start(_Offer(path, retention)):
            self._newest = path
        else:
            self.look()

    def poll(self) -> None:
        """This costs a small collective only while an upload runs or waits."""
        if not (self._senders or self._waiting):
            return
        statuses = ranks.gather(self._uploader.status() if self._uploader else Status())
        if self._senders:
            self._review({rank: statuses[rank] for rank in self._senders})
        elif any(status.busy for status in statuses):
            self._problem = "An earlier request was still running."
        if self._waiting and not any(status.busy for status in statuses):
            offer, self._waiting = self._waiting, None
            self._problem = STILL_RUNNING if self._start(offer) else "No node has it any more."

    def _review(self, statuses: dict[int, Status]) -> None:
        lead = statuses[self._senders[0]]
        problems = (f"On rank {rank}: {status.problem}" for rank, status in statuses.items() if status.problem)
        self._problem = None if lead.delivered else next(problems, STILL_RUNNING)
        has_failed = any(not (status.busy or status.delivered) for status in statuses.values())
        gives_way = self._waiting and any(status.failures >= _FAILURES for status in statuses.values())
        if not lead.busy or (not lead.delivered and (has_failed or gives_way)):
            if not lead.delivered:
                self._warn(f"{self._running} is not mirrored. {self._problem} Training goes on.")
            self._stop()

    def _start(self, offer: _Offer) -> bool:
        """Nodes may have come back in another order, so each says what it has."""
        holding = None
        with contextlib.suppress(CheckpointError, OSError):
            if self._uploader and (entry := catalog.examine(offer.path, 0)).is_sound and not entry.renamed:
                holding = shares.holding(offer.path)
        holdings, tokens = zip(*ranks.gather((holding, uuid.uuid4().hex)), strict=True)
        held = {rank: each for rank, each in enumerate(holdings) if each}
        dealt = shares.deal(held, tokens[0]) if held else {}
        if self._uploader and ranks.rank() in dealt:
            self._uploader.offer(offer.path, offer.retention, dealt[ranks.rank()])
        self._senders, self._running = list(dealt), offer.path.name
        return bool(dealt)

    def _stop(self) -> None:
        self._senders = []
        if self._uploader:
            self._uploader.give_up()

    def finish(self, seconds: float) -> MirrorError | None:
        deadline = time.monotonic() + seconds
        self.poll()
        if self._senders or self._waiting:
            self._hurry(seconds)
        while (self._senders or self._waiting) and not any(ranks.gather(time.monotonic() > deadline)):
            time.sleep(long_waits.POLL_SECONDS)
            self.poll()
        problem = self._problem or (STILL_RUNNING if self._waiting else None)
        newest, self._newest, self._waiting, self._problem = self._newest, None, None, None
        self._stop()
        return not_mirrored(newest, self._address, problem) if newest and problem else None

    def _warn(self, message: str) -> None:
        if ranks.rank() == 0:
            logger.warning(message)
