"""A checkpoint on several disks. A rank reads what its own disk has, and gets the rest from a rank that has it."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from paddle_resume.core.arrays import Bytes
from paddle_resume.core.manifest import BLOCK_SIZE, Manifest
from paddle_resume.core.pieces import Piece
from paddle_resume.core.stretches import Stretch, merged, size_of, window
from paddle_resume.distributed import ranks
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.formats.tensor_file import Reader
from paddle_resume.state import transfer

_ROUND_BYTES = 128 << 20  # that a rank sends or gets at once, unless it has so many partners that each gets a block


class _Fetched:
    """The stretches of one file that have come from a peer, who checked them."""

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
    def __init__(self, path: Path, content: Manifest, holders: dict[str, list[int]]) -> None:
        """`holders` are the ranks that can read each file."""
        super().__init__(path, content)
        rank = ranks.rank()
        self._senders = {name: each[rank % len(each)] for name, each in holders.items() if rank not in each}
        self._fetched: dict[str, _Fetched] = {}

    def is_near(self, piece: Piece) -> bool:
        return not any(each.file in self._senders for each in self.stretches(piece))

    def fetch(self, pieces: Iterable[Piece]) -> None:
        """Collective. What was fetched before is let go."""
        self._fetched = defaultdict(_Fetched)
        everyones = ranks.gathered(lambda: self._wishes(pieces))
        mine = everyones[ranks.rank()]
        arrived = {sender: np.empty(size_of(stretches), np.uint8) for sender, stretches in mine.items()}
        self._trade(everyones, arrived)
        for sender, stretches in mine.items():
            at = 0
            for file, start, stop in stretches:
                self._fetched[file].add(start, arrived[sender][at : at + stop - start])
                at += stop - start

    def _wishes(self, pieces: Iterable[Piece]) -> dict[int, list[Stretch]]:
        far = (each for piece in pieces for each in self.stretches(piece) if each.file in self._senders)
        wishes = defaultdict(list)
        for stretch in merged(far):
            wishes[self._senders[stretch.file]].append(stretch)
        return dict(wishes)

    def _trade(self, everyones: list[dict[int, list[Stretch]]], arrived: dict[int, Bytes]) -> None:
        sizes = {(sender, to): size_of(each) for to, wishes in enumerate(everyones) for sender, each in wishes.items()}
        if not sizes:
            return
        partners = max(*Counter(sender for sender, _ in sizes).values(), *map(len, everyones))
        step = max(_ROUND_BYTES // partners, BLOCK_SIZE)
        asked = {to: wishes[ranks.rank()] for to, wishes in enumerate(everyones) if ranks.rank() in wishes}
        for start in range(0, max(sizes.values()), step):
            now = {pair: min(size - start, step) for pair, size in sizes.items() if size > start}
            with ranks.together():
                outgoing = {
                    to: self._packed(window(stretches, start, start + step))
                    for to, stretches in asked.items()
                    if (ranks.rank(), to) in now
                }
            for sender, data in transfer.exchange(outgoing, now).items():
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
