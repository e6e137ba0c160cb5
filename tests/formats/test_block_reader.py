"""A range of a file is read right, or refused, whether or not the read goes past the page cache."""

import errno
import fcntl
import os
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_resume.core.manifest import BLOCK_SIZE
from paddle_resume.errors import DamagedCheckpointError
from paddle_resume.formats.block_reader import BlockReader
from paddle_resume.formats.tensor_file import describe

pytestmark = pytest.mark.quick

SIZE = 3 * BLOCK_SIZE + 4097
DATA = np.random.default_rng(0).bytes(SIZE)
near_blocks = st.builds(
    lambda blocks, more: max(blocks * BLOCK_SIZE + more, 0), st.integers(0, 3), st.integers(-2, 4097)
)


def make_reader(folder, block_size=BLOCK_SIZE):
    (path := Path(folder, "file")).write_bytes(DATA)
    return BlockReader(path, describe(path, block_size), block_size)


def read(reader, start=0, stop=SIZE):
    reader.read_into(start, out := np.empty(stop - start, np.uint8))
    return out.tobytes()


@pytest.mark.parametrize("root", [None, "/dev/shm"])
@pytest.mark.parametrize("block_size", [BLOCK_SIZE, BLOCK_SIZE + 1, 100_000])
@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.lists(st.tuples(near_blocks, near_blocks).map(sorted), min_size=1, max_size=4))
def test_any_ranges_give_the_bytes_of_the_file(root, block_size, ranges):
    with tempfile.TemporaryDirectory(dir=root) as folder:
        reader = make_reader(folder, block_size)
        assert all(read(reader, start, stop) == DATA[start:stop] for start, stop in ranges)


def test_whole_blocks_come_from_a_disk_directly(tmp_path, monkeypatch):
    if os.major(tmp_path.stat().st_dev) == 0:
        pytest.skip("the temporary folder has no block device")
    preadv, reads = os.preadv, []

    def watch(file, buffers, offset):
        count = preadv(file, buffers, offset)
        reads.append((offset, count, fcntl.fcntl(file, fcntl.F_GETFL) & os.O_DIRECT))
        return count

    monkeypatch.setattr(os, "preadv", watch)
    read(make_reader(tmp_path))
    assert reads == [(block * BLOCK_SIZE, BLOCK_SIZE, os.O_DIRECT) for block in range(3)]


@pytest.mark.parametrize("call", ["fcntl.fcntl", "os.preadv"])
def test_a_file_system_that_refuses_direct_io_is_read_through_the_cache(tmp_path, call):
    with mock.patch(call, side_effect=OSError(errno.EINVAL, "Invalid argument")):
        assert read(make_reader(tmp_path)) == DATA


@pytest.mark.parametrize("block", range(4))
@pytest.mark.parametrize("damage", ["flipped", "cut"])
def test_a_damaged_block_is_named(tmp_path, block, damage):
    reader, at = make_reader(tmp_path), block * BLOCK_SIZE + 5
    reader.path.write_bytes(DATA[:at] + (bytes([DATA[at] ^ 1]) + DATA[at + 1 :] if damage == "flipped" else b""))
    with pytest.raises(DamagedCheckpointError, match=f"in bytes {block * BLOCK_SIZE} to"):
        read(reader)
