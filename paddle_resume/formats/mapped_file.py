"""This module keeps a tensor file mapped into memory, so that a save can copy into it again and again."""

import mmap
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from paddle_resume.core.manifest import BLOCK_SIZE, File, checksum
from paddle_resume.core.pieces import Bytes, Piece
from paddle_resume.formats.tensor_file import FileLayout, Payload, Written


class MappedFile:
    """This is a new file with room for some pieces. `views` has the memory of each."""

    def __init__(self, path: Path, pieces: Sequence[Piece]) -> None:
        """Raise `OSError` if there is no room. Without the reservation, a later copy would die of SIGBUS."""
        self._path = path
        self._layout = layout = FileLayout(pieces)
        path.unlink(missing_ok=True)
        with path.open("x+b") as file:
            os.posix_fallocate(file.fileno(), 0, layout.size)
            memory = mmap.mmap(file.fileno(), layout.size, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self._memory = np.frombuffer(memory, np.uint8)
        self.views = {pieces[at]: self._memory[offset:][: pieces[at].nbytes] for at, offset in layout.offsets.items()}

    def publish(self, path: Path, payloads: Sequence[Payload]) -> Written:
        """Complete the file with the payloads of its pieces, and link it to `path`. Nothing waits for a disk."""
        written = self._layout.fill(path, payloads, _Filler(self._memory))
        os.link(self._path, path)
        return written


class _Filler:
    def __init__(self, memory: Bytes) -> None:
        self._memory = memory
        self._size = 0
        self._sums: list[str] = []

    def write(self, data: Bytes) -> None:
        # numpy skips the copy if the bytes are in their place already.
        self._memory[self._size : self._size + data.size] = data
        self._size += data.size
        while len(self._sums) < self._size // BLOCK_SIZE:
            self._hash_next()

    def finish(self) -> File:
        if self._size % BLOCK_SIZE:
            self._hash_next()
        return File(self._size, tuple(self._sums))

    def _hash_next(self) -> None:
        self._sums.append(checksum(self._memory[len(self._sums) * BLOCK_SIZE :][:BLOCK_SIZE].data))
