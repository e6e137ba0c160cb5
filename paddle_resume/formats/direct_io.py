"""This module holds what reads and writes need to go past the page cache."""

import contextlib
import fcntl
import mmap
import os

import numpy as np

from paddle_resume.core.manifest import BLOCK_SIZE
from paddle_resume.core.pieces import Bytes


def gains_by_direct_io(descriptor: int, size: int) -> bool:
    """Return True if a file of `size` bytes has a whole block, and lies on a block device."""
    # Network, FUSE and memory file systems have no block device, and many of them are slower with direct I/O.
    return size >= BLOCK_SIZE and os.major(os.fstat(descriptor).st_dev) > 0


def set_direct(descriptor: int, is_on: bool) -> bool:
    """Turn direct I/O on or off for an open file. Return False if the file system refuses."""
    with contextlib.suppress(OSError):
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT if is_on else 0)
        return True
    return False


def allocate_aligned(size: int = BLOCK_SIZE) -> Bytes:
    """Return memory that starts on a page, as direct I/O requires."""
    memory = np.empty(size + mmap.PAGESIZE, np.uint8)
    return memory[-memory.ctypes.data % mmap.PAGESIZE :][:size]
