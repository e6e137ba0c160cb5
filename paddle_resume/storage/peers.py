"""This module reads a checkpoint that lies on several disks. A rank gets what its own disk lacks from a peer."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from paddle_resume.core.manifest import BLOCK_SIZE, Manifest
from paddle_resume.core.pieces import Bytes, Piece
from paddle_resume.core.stretches import Stretch, merged, size_of, window
from paddle_resume.distributed.coordinator import Coordinator
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.formats.tensor_file import Reader

# A rank sends or receives this much at once, or one block for each partner if that is more.
_ROUND_BYTES = 128 << 20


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
