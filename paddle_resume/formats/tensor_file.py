"""This module writes safetensors files, with a checksum for each block.

The safetensors library needs all of a file's tensors in memory at once, and cannot hash as it writes.
"""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from paddle_resume.core.manifest import BLOCK_SIZE, File, Stored, checksum
from paddle_resume.core.pieces import ITEM_SIZES, MASTER, Bytes, Piece
from paddle_resume.errors import SaveError
from paddle_resume.formats.block_writer import BlockWriter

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


WriteFile = Callable[[Path, Sequence[Payload]], Written]


class FileLayout:
    """This says where the header and each of some pieces lie in a file. The header names `framework` as its format."""

    def __init__(self, pieces: Sequence[Piece], framework: str = "np") -> None:
        self.pieces = list(pieces)
        entries: dict[str, object] = {"__metadata__": {"format": framework}}
        seen = Counter(list(entries))
        starts, end = {}, 0
        # Wide types first keep every tensor aligned for readers that map the file.
        for at, piece in sorted(enumerate(pieces), key=lambda each: -ITEM_SIZES[each[1].dtype]):
            name = str(piece.key)
            seen[name] += 1
            starts[at] = end
            end += piece.nbytes
            entry = {"dtype": piece.dtype, "shape": piece.stored_shape, "data_offsets": (starts[at], end)}
            entries[name if seen[name] == 1 else f"{name}#{seen[name]}"] = entry
        header = json.dumps(entries, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)
        self.header = np.frombuffer(len(header).to_bytes(8, "little") + header, np.uint8)
        self.size = self.header.size + end
        # By the piece's position in `pieces`, in the order of the file.
        self.offsets = {at: self.header.size + start for at, start in starts.items()}

    def fill(self, path: Path, payloads: Sequence[Payload], sink: "Sink") -> Written:
        """Pass the file's bytes to `sink` in order, and look for NaN on the way."""
        non_finite: dict[str, None] = {}
        sink.write(self.header)
        for piece, fetch, is_trained in (payloads[at] for at in self.offsets):
            data = fetch()
            if data.nbytes != piece.nbytes:
                raise SaveError(f"{piece.key} changed from {piece.nbytes} to {data.nbytes} bytes during the save.")
            for start in range(0, data.size, BLOCK_SIZE):
                # A block is checked while the sink has left it in the CPU's cache.
                sink.write(block := data[start : start + BLOCK_SIZE])
                if is_trained and _has_diverged(piece, block):
                    non_finite[str(piece.key)] = None
        stored = [Stored(self.pieces[at], path.name, offset) for at, offset in self.offsets.items()]
        return Written(sink.finish(), stored, list(non_finite))


class Sink(Protocol):
    """A destination for the bytes of one file, which also hashes them."""

    def write(self, data: Bytes) -> None: ...

    def finish(self) -> File: ...


def write_tensors(path: Path, payloads: Sequence[Payload], framework: str = "np") -> Written:
    """Write and fsync one new file."""
    layout = FileLayout([payload.piece for payload in payloads], framework)
    with path.open("xb", buffering=0) as file:
        return layout.fill(path, payloads, BlockWriter(file.fileno(), layout.size))


def describe(path: Path, block_size: int = BLOCK_SIZE) -> File:
    """Return the size and the checksums of a file that other code wrote."""
    with path.open("rb") as file:
        sums = tuple(map(checksum, iter(lambda: file.read(block_size), b"")))
        return File(file.tell(), sums)


class Reader(Protocol):
    """A source of the bytes of one file."""

    def read_into(self, offset: int, out: Bytes) -> None: ...
