"""This module writes and reads safetensors files, with a checksum for each block.

The safetensors library needs all of a file's tensors in memory at once, cannot hash as it writes, and cannot check
a range as it reads.
"""

import json
import os
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

import numpy as np
import xxhash

from paddle_resume.core.manifest import BLOCK_SIZE, File, Stored, checksum
from paddle_resume.core.pieces import ITEM_SIZES, MASTER, Bytes, Piece
from paddle_resume.errors import DamagedCheckpointError, SaveError, read_failure

# The bits of infinity in each type. Those of every NaN are higher, if the sign is left out.
_INFINITY = {"F16": 0x7C00, "BF16": 0x7F80, "F32": 0x7F80_0000, "F64": 0x7FF0 << 48}


class Payload(NamedTuple):
    """A piece to write. Its bytes are asked for only at its turn, so that one piece at a time takes CPU memory."""

    piece: Piece
    data: Callable[[], Bytes]
    is_trained: bool = False  # if not, it may hold infinity or NaN by design, as a mask does


class Written(NamedTuple):
    """A tensor file that is on disk."""

    file: File
    pieces: list[Stored]
    non_finite: list[str]  # the trained tensors that have diverged


def _has_diverged(piece: Piece, data: Bytes) -> bool:
    """Return True for NaN, or for a weight of plus infinity. Models forbid things with a weight of minus infinity."""
    if piece.dtype not in _INFINITY or not data.size:
        return False
    width = ITEM_SIZES[piece.dtype]
    # Comparing bits needs no temporary array, and is as fast for bfloat16 as for float32.
    positive, negative = int(data.view(f"i{width}").max()), int(data.view(f"u{width}").max()) - (1 << 8 * width - 1)
    is_weight = piece.section == "model" or piece.slot == MASTER  # An infinite moment only stops the updates.
    return max(positive + is_weight, negative) > _INFINITY[piece.dtype]


class _BlockWriter:
    """Writes one file, and hashes each block on the way."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = 0
        self._hash = xxhash.xxh3_64()
        self._sums: list[str] = []

    def write(self, data: memoryview) -> None:
        while data:
            room = BLOCK_SIZE - self._size % BLOCK_SIZE
            part, data = data[:room], data[room:]
            self._hash.update(part)
            self._file.write(part)
            self._size += len(part)
            if len(part) == room:
                self._sums.append(self._hash.hexdigest())
                self._hash.reset()

    def finish(self) -> File:
        self._file.flush()
        os.fsync(self._file.fileno())
        last = [self._hash.hexdigest()] if self._size % BLOCK_SIZE else []
        return File(self._size, (*self._sums, *last))


def write_tensors(path: Path, payloads: Sequence[Payload], framework: str = "np") -> Written:
    """Write and fsync one new file, and look for NaN on the way. The header names `framework` as its format."""
    # Wide types first keep every tensor aligned for readers that map the file.
    payloads = sorted(payloads, key=lambda payload: -ITEM_SIZES[payload.piece.dtype])
    entries: dict[str, object] = {"__metadata__": {"format": framework}}
    seen = Counter(list(entries))
    starts, end = [], 0
    for piece, *_ in payloads:
        name = str(piece.key)
        seen[name] += 1
        starts.append(end)
        end += piece.nbytes
        entry = {"dtype": piece.dtype, "shape": piece.stored_shape, "data_offsets": (starts[-1], end)}
        entries[name if seen[name] == 1 else f"{name}#{seen[name]}"] = entry
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    header = len(header).to_bytes(8, "little") + header

    non_finite: dict[str, None] = {}
    with path.open("xb") as file:
        writer = _BlockWriter(file)
        writer.write(memoryview(header))
        for piece, fetch, is_trained in payloads:
            data = fetch()
            if data.nbytes != piece.nbytes:
                raise SaveError(f"{piece.key} changed from {piece.nbytes} to {data.nbytes} bytes during the save.")
            for start in range(0, data.size, BLOCK_SIZE):
                # A block is checked while hashing has it in the cache.
                writer.write((block := data[start : start + BLOCK_SIZE]).data)
                if is_trained and _has_diverged(piece, block):
                    non_finite[str(piece.key)] = None
        written = writer.finish()
    places = zip(payloads, starts, strict=True)
    stored = [Stored(payload.piece, path.name, len(header) + start) for payload, start in places]
    return Written(written, stored, list(non_finite))


def describe(path: Path, block_size: int = BLOCK_SIZE) -> File:
    """Return the size and the checksums of a file that other code wrote."""
    with path.open("rb") as file:
        sums = tuple(map(checksum, iter(lambda: file.read(block_size), b"")))
        return File(file.tell(), sums)


class Reader(Protocol):
    """A source of the bytes of one file."""

    def read_into(self, offset: int, out: Bytes) -> None: ...


class BlockReader:
    """A `Reader` that checks each block against its checksum before it hands out any of its bytes."""

    def __init__(self, path: Path, expected: File, block_size: int) -> None:
        self.path = path
        self._expected = expected
        self._block_size = block_size
        # The last block that was read in part is kept, since neighbouring tensors share it.
        self._kept = np.empty(min(block_size, expected.size), np.uint8)
        self._kept_index: int | None = None

    def read_into(self, offset: int, out: Bytes) -> None:
        try:
            with self.path.open("rb") as file:
                while out.size:
                    index, skip = divmod(offset, self._block_size)
                    length = min(self._block_size, self._expected.size - index * self._block_size)
                    count = min(length - skip, out.size)
                    if count == length:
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

    def _read_block(self, file: BinaryIO, index: int, out: Bytes) -> None:
        start = file.seek(index * self._block_size)
        count = file.readinto(out.data)  # type: ignore[attr-defined]
        if count != out.size or checksum(out.data) != self._expected.xxh3[index]:
            raise DamagedCheckpointError(
                f"{self.path} does not match its checksum in bytes {start} to {start + out.size}."
            )
