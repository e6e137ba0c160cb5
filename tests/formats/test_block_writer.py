"""A file has the same bytes and checksums however it gets past the page cache."""

import errno
import fcntl
import itertools
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

from paddle_resume.core.manifest import BLOCK_SIZE
from paddle_resume.formats.block_writer import BlockWriter
from paddle_resume.formats.mapped_file import MappedFile
from paddle_resume.formats.tensor_file import Payload, write_tensors
from tests.kit.command import piece_of

pytestmark = pytest.mark.quick

DATA = np.frombuffer(np.random.default_rng(0).bytes(5 * BLOCK_SIZE + 4097), np.uint8)
near_blocks = st.builds(
    lambda blocks, more: max(blocks * BLOCK_SIZE + more, 0), st.integers(0, 5), st.integers(-2, 4097)
)


def write(path, stops):
    with path.open("xb", buffering=0) as file:
        writer = BlockWriter(file.fileno(), stops[-1])
        for start, stop in itertools.pairwise([0, *stops]):
            writer.write(DATA[start:stop])
        return writer.finish()


def assert_holds(path, file, size):
    expected = DATA[:size].tobytes()
    assert path.read_bytes() == expected
    assert file.size == size
    assert list(file.xxh3) == [
        xxhash.xxh3_64_hexdigest(expected[at:][:BLOCK_SIZE]) for at in range(0, size, BLOCK_SIZE)
    ]


@pytest.mark.parametrize("root", [None, "/dev/shm"])
@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.lists(near_blocks, min_size=1, max_size=4).map(sorted))
def test_any_cut_of_the_bytes_gives_the_same_file(root, stops):
    with tempfile.TemporaryDirectory(dir=root) as folder:
        assert_holds(path := Path(folder, "file"), write(path, stops), stops[-1])


def test_a_file_system_that_refuses_direct_io_gets_the_file_through_the_cache(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(fcntl, "fcntl", refuse)
    assert_holds(tmp_path / "file", write(tmp_path / "file", [DATA.size]), DATA.size)


def test_whole_blocks_go_to_a_disk_directly(tmp_path, monkeypatch):
    if os.major(tmp_path.stat().st_dev) == 0:
        pytest.skip("the temporary folder has no block device")
    pwrite, is_direct = os.pwrite, {}

    def watch(file, data, offset):
        is_direct[offset] = bool(fcntl.fcntl(file, fcntl.F_GETFL) & os.O_DIRECT)
        return pwrite(file, data, offset)

    monkeypatch.setattr(os, "pwrite", watch)
    write(tmp_path / "file", [DATA.size])
    assert is_direct == {block * BLOCK_SIZE: block < 5 for block in range(6)}


@pytest.mark.parametrize("block", range(6))
def test_a_failed_write_of_any_block_is_raised(tmp_path, monkeypatch, block):
    def fail(file, data, offset, pwrite=os.pwrite):
        if offset == block * BLOCK_SIZE:
            raise OSError(errno.EIO, "Input/output error")
        return pwrite(file, data, offset)

    monkeypatch.setattr(os, "pwrite", fail)
    with pytest.raises(OSError, match="Input/output"):
        write(tmp_path / "file", [DATA.size])


def test_a_mapped_file_equals_a_written_one_wherever_its_bytes_come_from(tmp_path):
    arrays = {"odd": DATA[:3], "empty": DATA[:0], "wide": DATA[: 2 * BLOCK_SIZE].view(np.int64), "long": DATA[7:]}
    payloads = [Payload(piece_of(name, array), array.view(np.uint8).view) for name, array in arrays.items()]
    expected = write_tensors(tmp_path / "written", payloads)
    mapped = MappedFile(tmp_path / "slot", [payload.piece for payload in payloads])
    (view := mapped.views[payloads[2].piece])[:] = payloads[2].data()
    payloads[2] = payloads[2]._replace(data=view.view)
    assert mapped.publish(tmp_path / "linked", payloads).file == expected.file
    assert all(np.array_equal(array, arrays[name]) for name, array in load_file(tmp_path / "linked").items())
