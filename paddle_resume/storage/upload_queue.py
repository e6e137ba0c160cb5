"""This module decides which rank uploads which checkpoint when: from one disk, or from each node's."""

import contextlib
import time
import uuid
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from paddle_resume.core import manifest, names
from paddle_resume.core.user_input import Url
from paddle_resume.distributed.coordinator import POLL_SECONDS
from paddle_resume.errors import CheckpointError, MirrorError
from paddle_resume.formats import nodes
from paddle_resume.log import logger
from paddle_resume.storage.describing import describe
from paddle_resume.storage.folder import FolderStore
from paddle_resume.storage.upload import WHOLE, Share
from paddle_resume.storage.uploader import STILL_RUNNING, Status, Uploader, not_mirrored

_FAILURES = 3  # after so many on one node, a newer checkpoint takes the upload's place


class UploadQueue:
    """The uploads from a folder that all ranks share. Only its leader has an uploader. Call on all ranks."""

    def __init__(self, source: FolderStore, url: Url, uploader: Uploader | None) -> None:
        self._source = source
        self._ranks = source.coordinator
        self._url = url
        self._uploader = uploader

    def offer(self, path: Path) -> None:
        if self._uploader:
            self._uploader.offer(path)

    def offer_resumed(self, step: int) -> None:
        """Upload the checkpoint that the run resumed from, since the last job may have ended before it could."""
        found = self._source.own_folder().list_checkpoints() if self._uploader else []
        newest = next((info for info in found if info.is_intact and not info.non_finite), None)
        if newest and newest.has_manifest and newest.name == names.checkpoint_name(step) and not newest.is_renamed:
            self.offer(self._source.open(newest))
        else:
            self.look()

    def look(self) -> None:
        if self._uploader and self._ranks.rank() == 0:
            self._uploader.look()

    def poll(self) -> None:
        """Let the uploads go on between two steps. A single uploader needs no help with that."""

    def finish(self, seconds: float) -> MirrorError | None:
        """Wait, and then stop. If the newest checkpoint is not in the store, some rank returns the reason."""
        uploader, deadline = self._uploader, time.monotonic() + seconds
        if uploader and not uploader.wait(0):
            self._hurry(seconds)
        self._ranks.wait_until(lambda: not uploader or uploader.wait(POLL_SECONDS) or time.monotonic() > deadline)
        return uploader.give_up() if uploader else None

    def _hurry(self, seconds: float) -> None:
        if self._ranks.rank() == 0:
            logger.info(f"Waiting up to {seconds:g} s for the last upload to {self._url}.")
        if self._uploader:
            self._uploader.hurry()


class NodeUploadQueue(UploadQueue):
    """All nodes must send the same checkpoint, so the ranks decide between steps when the next upload begins."""

    def __init__(self, source: FolderStore, url: Url, uploader: Uploader | None) -> None:
        super().__init__(source, url, uploader)
        self._newest: Path | None = None
        self._waiting: Path | None = None
        self._senders: list[int] = []  # the ranks of the running upload; the first leads it
        self._running = ""  # the name of its checkpoint
        self._problem: str | None = None  # why the newest checkpoint is not in the store

    def offer(self, path: Path) -> None:
        if self._waiting:
            self._warn(f"{self._url} is behind. It skips {self._waiting.name} for a newer checkpoint.")
        self._newest = self._waiting = path
        self.poll()

    def offer_resumed(self, step: int) -> None:
        if self._start(path := self._source.location / names.checkpoint_name(step)):
            self._newest = path
        else:
            self.look()

    def poll(self) -> None:
        if not (self._senders or self._waiting):
            return
        statuses = self._ranks.gather(self._uploader.status() if self._uploader else Status())
        if self._senders:
            self._review({rank: statuses[rank] for rank in self._senders})
        elif any(status.busy for status in statuses):
            self._problem = f"{STILL_RUNNING} It waited for an earlier request."
        if self._waiting and not any(status.busy for status in statuses):
            path, self._waiting = self._waiting, None
            self._problem = STILL_RUNNING if self._start(path) else "No node has it any more."

    def _review(self, statuses: dict[int, Status]) -> None:
        """End the running upload if it is done, has failed, or keeps failing while a newer checkpoint waits."""
        lead = statuses[self._senders[0]]
        problems = (f"On rank {rank}: {status.problem}" for rank, status in statuses.items() if status.problem)
        self._problem = None if lead.delivered else next(problems, STILL_RUNNING)
        has_failed = any(not (status.busy or status.delivered) for status in statuses.values())
        gives_way = self._waiting and any(status.failures >= _FAILURES for status in statuses.values())
        if not lead.busy or (not lead.delivered and (has_failed or gives_way)):
            if not lead.delivered:
                self._warn(f"{self._running} is not mirrored. {self._problem} Training goes on.")
            self._stop()

    def _start(self, path: Path) -> bool:
        # Nodes may have come back in another order, so each says what it has.
        own = None
        with contextlib.suppress(CheckpointError, OSError):
            if self._uploader and (info := describe(path)).has_manifest and info.is_intact and not info.is_renamed:
                own = NodeFiles.of(path)
        held, tokens = zip(*self._ranks.gather((own, uuid.uuid4().hex)), strict=True)
        shares = share_out({rank: each for rank, each in enumerate(held) if each}, tokens[0])
        if self._uploader and self._ranks.rank() in shares:
            self._uploader.offer(path, shares[self._ranks.rank()])
        self._senders, self._running = list(shares), path.name
        return bool(shares)

    def _stop(self) -> None:
        self._senders = []
        if self._uploader:
            self._uploader.give_up()

    def finish(self, seconds: float) -> MirrorError | None:
        deadline = time.monotonic() + seconds
        self.poll()
        if self._senders or self._waiting:
            self._hurry(seconds)
        while (self._senders or self._waiting) and not any(self._ranks.gather(time.monotonic() > deadline)):
            time.sleep(POLL_SECONDS)
            self.poll()
        problem = self._problem or (STILL_RUNNING if self._waiting else None)
        newest, self._newest, self._waiting, self._problem = self._newest, None, None, None
        self._stop()
        return not_mirrored(newest, self._url, problem) if newest and problem else None

    def _warn(self, message: str) -> None:
        if self._ranks.rank() == 0:
            logger.warning(message)


def make_queue(source: FolderStore, url: Url, uploader: Uploader | None) -> UploadQueue:
    return (NodeUploadQueue if source.disk.count > 1 else UploadQueue)(source, url, uploader)


class NodeFiles(NamedTuple):
    """The files that one disk has of a save."""

    identity: str
    precedence: tuple[int, bool]  # the sequence number, and whether the folder is whole
    files: dict[str, str]  # each with a key, which is the same for files that can stand in for each other
    side_files: frozenset[str]

    @classmethod
    def of(cls, path: Path) -> "NodeFiles":
        content = nodes.held_in(path)
        pieces = defaultdict(list)
        for stored in content.pieces:
            pieces[stored.file].append(msgspec.json.encode(stored.piece))
        # The key comes from the pieces and not from the bytes, because two shards of zeros have the same bytes.
        keys = {name: "/" + manifest.checksum(b"".join(sorted(encoded))) for name, encoded in pieces.items()}
        files = {name: keys.get(name, name) for name in WHOLE.files_in(path)}
        return cls(content.identity, (content.sequence, content.node is None), files, frozenset(content.side_files))


def share_out(held: Mapping[int, NodeFiles], token: str) -> dict[int, Share]:
    """Return each rank's share of the newest save. A file goes to its first holder, and side files to the lead."""
    if not held:
        return {}
    identity = max(held.values(), key=lambda each: each.precedence).identity
    shares: dict[int, frozenset[str]] = {}
    taken: set[str] = set()
    for rank, own in sorted(held.items()):
        if own.identity == identity:
            offered = own.files.keys() - (own.side_files if shares else ())
            if files := frozenset(name for name in offered if own.files[name] not in taken):
                shares[rank] = files
            taken.update(own.files[name] for name in files)
    return {rank: Share(token, index, len(shares), shares[rank], identity) for index, rank in enumerate(shares)}
