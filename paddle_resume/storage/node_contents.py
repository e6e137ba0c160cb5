"""This module reads a save that lies on several disks.

The ranks tell each other which files they can read. Each then gets what its own disk lacks from a peer.
"""

import bisect
import functools
import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np

from paddle_resume import formats
from paddle_resume.core import manifest, names
from paddle_resume.core.manifest import BLOCK_SIZE, Manifest
from paddle_resume.core.pieces import Bytes, Piece
from paddle_resume.core.stretches import Stretch, merged, size_of, window
from paddle_resume.distributed.coordinator import Coordinator
from paddle_resume.errors import DamagedCheckpointError
from paddle_resume.formats import nodes
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.formats.tensor_file import Reader
from paddle_resume.log import logger
from paddle_resume.storage.describing import write_damage_note

# A rank sends or receives this much at once, or one block for each partner if that is more.
_ROUND_BYTES = 128 << 20


class _Summary(msgspec.Struct):
    """What a rank tells the others about its folder."""

    nodes: list[int]  # whose manifests it holds
    files: list[str]  # the intact ones
    fault: str


@dataclass
class _Contents:
    manifests: dict[int, Manifest] = field(default_factory=dict)  # by the node that wrote each
    files: list[str] = field(default_factory=list)
    fault: DamagedCheckpointError | None = None


class _Fetched:
    """The ranges of one file that came from a peer, which has checked them."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._contents: list[Bytes] = []

    def add(self, start: int, data: Bytes) -> None:
        self._starts.append(start)
        self._contents.append(data)

    def read_into(self, offset: int, out: Bytes) -> None:
        at = bisect.bisect_right(self._starts, offset) - 1
        out[:] = self._contents[at][offset - self._starts[at] :][: out.size]


class SpreadCheckpoint(Checkpoint):
    """A checkpoint on several disks. `holders` are the ranks that can read each of its files."""

    is_spread = True

    def __init__(self, path: Path, content: Manifest, holders: dict[str, list[int]], coordinator: Coordinator) -> None:
        super().__init__(path, content)
        self._ranks = coordinator
        rank = self._ranks.rank()
        self._senders = {name: each[rank % len(each)] for name, each in holders.items() if rank not in each}
        self._fetched: dict[str, _Fetched] = {}

    def is_local(self, piece: Piece) -> bool:
        return not any(each.file in self._senders for each in self.stretches(piece))

    def fetch(self, pieces: Iterable[Piece]) -> None:
        """Get the pieces' bytes from the ranks that hold them, in place of those fetched before. Call on all ranks."""
        self._fetched = defaultdict(_Fetched)
        all_requests = self._ranks.gathered(lambda: self._requests(pieces))
        mine = all_requests[self._ranks.rank()]
        arrived = {sender: np.empty(size_of(stretches), np.uint8) for sender, stretches in mine.items()}
        self._exchange(all_requests, arrived)
        for sender, stretches in mine.items():
            at = 0
            for file, start, stop in stretches:
                self._fetched[file].add(start, arrived[sender][at : at + stop - start])
                at += stop - start

    def _requests(self, pieces: Iterable[Piece]) -> dict[int, list[Stretch]]:
        far = (each for piece in pieces for each in self.stretches(piece) if each.file in self._senders)
        requests = defaultdict(list)
        for stretch in merged(far):
            requests[self._senders[stretch.file]].append(stretch)
        return dict(requests)

    def _exchange(self, all_requests: list[dict[int, list[Stretch]]], arrived: dict[int, Bytes]) -> None:
        sizes = {
            (sender, to): size_of(each) for to, requests in enumerate(all_requests) for sender, each in requests.items()
        }
        if not sizes:
            return
        partners = max(*Counter(sender for sender, _ in sizes).values(), *map(len, all_requests))
        step = max(_ROUND_BYTES // partners, BLOCK_SIZE)
        asked = {
            to: requests[self._ranks.rank()]
            for to, requests in enumerate(all_requests)
            if self._ranks.rank() in requests
        }
        for start in range(0, max(sizes.values()), step):
            now = {pair: min(size - start, step) for pair, size in sizes.items() if size > start}
            with self._ranks.together():
                outgoing = {
                    to: self._packed(window(stretches, start, start + step))
                    for to, stretches in asked.items()
                    if (self._ranks.rank(), to) in now
                }
            for sender, data in self._ranks.exchange(outgoing, now).items():
                arrived[sender][start : start + step] = data

    def _packed(self, stretches: list[Stretch]) -> Bytes:
        data, at = np.empty(size_of(stretches), np.uint8), 0
        for file, start, stop in stretches:
            self._reader(file).read_into(start, data[at : at + stop - start])
            at += stop - start
        return data

    def _reader(self, name: str) -> Reader:
        return self._fetched[name] if name in self._senders else super()._reader(name)

    def changed_side_files(self) -> list[str]:
        has_folder = any(name not in self._senders for name in self.manifest.files)
        return super().changed_side_files() if has_folder else []


def open_spread(path: Path, identity: str, ranks: Coordinator, *, thoroughly: bool) -> SpreadCheckpoint:
    """Open the save without its damaged files, since another node may have the same pieces. Call on all ranks."""
    with ranks.together():
        own = _read_contents(path, identity, thoroughly)
    sent = msgspec.json.encode(_Summary(list(own.manifests), own.files, str(own.fault or "")))
    decode = functools.cache(functools.partial(msgspec.json.decode, type=_Summary))
    summaries = [decode(summary) for (summary,) in ranks.gather_distinct([sent])]
    holders = defaultdict(list)
    faults: dict[str, str] = {}
    for rank, summary in enumerate(summaries):
        for name in summary.files:
            holders[name].append(rank)
        if summary.fault:
            faults.setdefault(summary.fault, f"On rank {rank}: {summary.fault}")
    problems = list(faults.values())

    manifests = _share_manifests(own, summaries, path, ranks)
    with ranks.together():
        if not manifests:
            raise DamagedCheckpointError(" ".join(problems) or f"{path} is on no node's disk.")
        content = nodes.joined(manifests, holders, near=set(own.files))
        if not nodes.is_whole(content, manifests):
            if missing := nodes.absent(manifests):
                problems.append(
                    f"{path.name} lacks what {missing} saved, which no disk of this job has. If that node is only "
                    "away, stop and bring it back."
                )
            raise DamagedCheckpointError(" ".join(problems) or f"The manifests of {path.name} do not add up.")
    if problems and ranks.rank() == 0:
        logger.warning(f"DAMAGED CHECKPOINT: {' '.join(problems)} Other nodes have all that is needed of {path.name}.")
    return SpreadCheckpoint(path, content, holders, ranks)


def check_own_part(path: Path, identity: str) -> None:
    """Read this disk's part of a save through, and leave a note in it if it is damaged."""
    _read_contents(path, identity, thoroughly=True)


def _read_contents(path: Path, identity: str, thoroughly: bool) -> _Contents:
    if not formats.NATIVE.is_committed(path):
        return _Contents()
    try:
        found = nodes.manifests_in(path)
    except DamagedCheckpointError as fault:
        return _Contents(fault=fault)
    if found[0].identity != identity:
        return _Contents()
    own = _Contents({each.node.index if each.node else 0: each for each in found})
    thoroughly = thoroughly or os.path.lexists(path / names.DAMAGE_NOTE)
    folder = Checkpoint(path, nodes.joined(found))
    for name in folder.manifest.files:
        try:
            folder.check_sizes([name])
            folder.check_bytes([name] if thoroughly else [])
            own.files.append(name)
        except DamagedCheckpointError as fault:
            own.fault = own.fault or fault
    if thoroughly or own.fault:
        write_damage_note(path, own.fault)
    return own


def _share_manifests(own: _Contents, summaries: list[_Summary], path: Path, ranks: Coordinator) -> list[Manifest]:
    """Return the manifests of all nodes. This rank's own come first, because they list the side files that it has."""
    senders = defaultdict(list)
    for rank, summary in enumerate(summaries):
        for index in summary.nodes:
            senders[index].append(rank)

    def encode(index: int) -> bytes:
        return manifest.encode(own.manifests[index])

    received = []
    for index, holders in sorted(senders.items()):
        if len(holders) < len(summaries):
            data = ranks.from_rank(holders[0], functools.partial(encode, index))
            received += [] if index in own.manifests else [data]
    with ranks.together():
        return [*own.manifests.values(), *(manifest.decode(data, path / names.MANIFEST) for data in received)]
