"""This module reads ranges of a tensor file, and checks each block on the way.

Whole blocks on a local disk are read past the page cache, because filling the cache can take as long as the read.
"""

import contextlib
import os
from io import BufferedReader
from pathlib import Path

from paddle_resume.core.manifest import BLOCK_SIZE, File, checksum
from paddle_resume.core.pieces import Bytes
from paddle_resume.errors import DamagedCheckpointError, read_failure
from paddle_resume.formats.direct_io import allocate_aligned, gains_by_direct_io, set_direct


class BlockReader:
    """This `Reader` checks each block against its checksum before it hands out any of its bytes."""

    def __init__(self, path: Path, expected: File, block_size: int) -> None:
        self.path = path
        self._expected = expected
        self._block_size = block_size
        # Direct reads arrive here. So does a block that is needed in part, since neighbouring tensors share it.
        self._kept = allocate_aligned(min(block_size, expected.size))
        self._kept_index: int | None = None
        self._is_direct = False

    def read_into(self, offset: int, out: Bytes) -> None:
        try:
            with self.path.open("rb") as file:
                self._is_direct = gains_by_direct_io(file.fileno(), self._kept.size)
                while out.size:
                    index, skip = divmod(offset, self._block_size)
                    length = min(self._block_size, self._expected.size - index * self._block_size)
                    count = min(length - skip, out.size)
                    if count == length and not self._is_direct:
                        self._read_block(file, index, out[:count])
                    else:
                        if self._kept_index != index:
                            self._kept_index = None
                            self._read_block(file, index, self._kept[:length])
                            self._kept_index = index
                        out[:count] = self._kept[skip : skip + count]
                    offset, out = offset + count, out[count:]
        except OSError as error:
            raise read_failure(self.path, error) from error

    def _read_block(self, file: BufferedReader, index: int, out: Bytes) -> None:
        start = index * self._block_size
        count = _read_directly(file.fileno(), start, out) if self._is_direct and out.size == BLOCK_SIZE else 0
        if count != out.size:
            file.seek(start)
            count = file.readinto(out.data)
        if count != out.size or checksum(out.data) != self._expected.xxh3[index]:
            raise DamagedCheckpointError(
                f"{self.path} does not match its checksum in bytes {start} to {start + out.size}."
            )


def _read_directly(descriptor: int, start: int, out: Bytes) -> int:
    """Return how many bytes a direct read gave. An error counts as none, and the read through the cache reports it."""
    count = 0
    if set_direct(descriptor, True):
        with contextlib.suppress(OSError):
            count = os.preadv(descriptor, [out.data], start)
        set_direct(descriptor, False)
    return count
