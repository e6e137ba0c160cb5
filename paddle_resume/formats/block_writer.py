"""This module writes a file past the page cache, and hashes each block on the way.

Filling the cache takes a core from training, and pushes the training data out.
"""

import contextlib
import os
import threading
from collections import deque

from paddle_resume.core.manifest import BLOCK_SIZE, File, checksum
from paddle_resume.core.pieces import Bytes
from paddle_resume.formats.direct_io import allocate_aligned, gains_by_direct_io, set_direct

_IN_FLIGHT = 2  # blocks that the disk works on while the next one is filled
_CACHED_BLOCKS = 64  # without direct I/O, the cache is emptied after so many


class BlockWriter:
    """This class writes one new file of a known size. The caller closes the descriptor."""

    def __init__(self, descriptor: int, size: int) -> None:
        self.size = 0  # so far
        self._descriptor = descriptor
        self._sums: list[str] = []
        self._requests: deque[_Request] = deque()
        self._block = allocate_aligned()
        has_device = gains_by_direct_io(descriptor, size)
        if has_device:
            os.posix_fallocate(descriptor, 0, size)  # direct writes that extend a file would wait for each other
        self._is_direct = has_device and set_direct(descriptor, True)

    def write(self, data: Bytes) -> None:
        while data.size:
            filled = self.size % BLOCK_SIZE
            part, data = data[: BLOCK_SIZE - filled], data[BLOCK_SIZE - filled :]
            self._block[filled : filled + part.size] = part
            self.size += part.size
            if self.size % BLOCK_SIZE == 0:
                self._send_block()

    def finish(self) -> File:
        """Return once all bytes are on the disk."""
        self._wait_for_all()
        if (rest := self._block[: self.size % BLOCK_SIZE]).size:
            if self._is_direct:
                set_direct(self._descriptor, False)  # it takes only whole sectors
            self._sums.append(checksum(rest.data))
            _write_at(self._descriptor, rest, self.size - rest.size)
        self._empty_cache()
        return File(self.size, tuple(self._sums))

    def _send_block(self) -> None:
        self._requests.append(_Request(self._descriptor, self._block, self.size - BLOCK_SIZE))
        self._sums.append(checksum(self._block.data))
        self._block = self._requests.popleft().wait() if len(self._requests) > _IN_FLIGHT else allocate_aligned()
        if not self._is_direct and len(self._sums) % _CACHED_BLOCKS == 0:
            self._empty_cache()

    def _wait_for_all(self) -> None:
        while self._requests:
            self._requests.popleft().wait()

    def _empty_cache(self) -> None:
        os.fsync(self._descriptor)  # only clean pages can be dropped
        with contextlib.suppress(OSError):
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


class _Request:
    """This writes one block in a daemon thread. A pool would refuse work at exit, and wait for a hung disk."""

    def __init__(self, descriptor: int, block: Bytes, offset: int) -> None:
        self._block = block
        self._error: OSError | None = None
        # After a failure the file is closed, and another file may get its descriptor.
        self._thread = threading.Thread(target=self._run, args=(os.dup(descriptor), offset), daemon=True)
        self._thread.start()

    def _run(self, descriptor: int, offset: int) -> None:
        try:
            with open(descriptor, "wb", buffering=0):
                _write_at(descriptor, self._block, offset)
        except OSError as error:
            self._error = error

    def wait(self) -> Bytes:
        """Return the block for reuse, or raise if it was not written."""
        self._thread.join()
        if self._error:
            raise self._error
        return self._block


def _write_at(descriptor: int, data: Bytes, offset: int) -> None:
    while data.size:
        count = os.pwrite(descriptor, data.data, offset)
        data, offset = data[count:], offset + count
