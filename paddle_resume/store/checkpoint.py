"""Reading one committed checkpoint."""

import threading
from collections import defaultdict
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from paddle_resume.errors import DamagedCheckpointError
from paddle_resume.plan.geometry import Transfer, Window, transfers
from paddle_resume.plan.pieces import ITEM_SIZES, Key, Piece, Section, Shape
from paddle_resume.store import manifest, names
from paddle_resume.store.manifest import File, Stored
from paddle_resume.store.tensor_file import BlockReader, Bytes, describe


class Checkpoint:
    """A checkpoint whose manifest is valid. Tensor bytes are checked as they are read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = manifest.read(path / names.MANIFEST)
        self._stored: dict[Key, list[Stored]] = defaultdict(list)
        for stored in self.manifest.pieces:
            self._stored[stored.piece.key].append(stored)
        self._threads = threading.local()  # each thread has a reader of its own

    def check_sizes(self) -> None:
        """Find missing and truncated tensor files without reading any."""
        for name, file in self.manifest.files.items():
            path = self.path / name
            try:
                if not path.is_file():
                    raise DamagedCheckpointError(f"{path} is missing.")
                size = path.stat().st_size
            except OSError as error:
                raise DamagedCheckpointError(f"{path} cannot be read: {error.strerror}.") from error
            if size != file.size:
                raise DamagedCheckpointError(f"{path} has {size} bytes, and was saved with {file.size}.")

    def check_bytes(self) -> None:
        """Read every tensor file through."""
        for name, file in self.manifest.files.items():
            if not self._matches(name, file):
                raise DamagedCheckpointError(f"{self.path / name} does not match its checksums.")

    def changed_side_files(self) -> list[str]:
        return [name for name, file in self.manifest.side_files.items() if not self._matches(name, file)]

    def _matches(self, name: str, file: File) -> bool:
        path = self.path / name
        try:
            sized = path.is_file() and path.stat().st_size == file.size
            return sized and describe(path, self.manifest.block_size) == file
        except OSError:
            return False

    def pieces(self, section: Section) -> list[Piece]:
        return [stored.piece for stored in self.manifest.pieces if stored.piece.section == section]

    def holds(self, key: Key) -> bool:
        return key in self._stored

    def position(self, piece: Piece) -> tuple[str, int]:
        """Where a tensor starts on disk. Reading in this order reads each block once."""
        first = self._stored[piece.key][0]
        return first.file, first.offset

    def read(self, piece: Piece, into: Bytes | None = None) -> Bytes:
        """Put `piece` together from the saved pieces of its tensor, however those were cut."""
        data = np.empty(piece.nbytes, np.uint8) if into is None else into
        filled = 0
        for stored in self._stored[piece.key]:
            for transfer in transfers(stored.piece, piece):
                self._copy(stored, transfer, data)
                filled += prod(transfer.shape)
        if filled != prod(piece.stored_shape):
            raise DamagedCheckpointError(f"{self.path} holds only a part of {piece.key}.")
        return data

    def _copy(self, stored: Stored, transfer: Transfer, data: Bytes) -> None:
        reader: BlockReader | None = getattr(self._threads, "reader", None)
        if reader is None or reader.path != self.path / stored.file:
            file = self.manifest.files[stored.file]
            reader = self._threads.reader = BlockReader(self.path / stored.file, file, self.manifest.block_size)
        shape, source, target = transfer
        width = ITEM_SIZES[stored.piece.dtype]
        offset = stored.offset + source.start * width
        data = data[target.start * width :]
        if source.extent(shape) == target.extent(shape) == prod(shape):
            reader.read_into(offset, data[: prod(shape) * width])
        else:
            span = np.empty(source.extent(shape) * width, np.uint8)
            reader.read_into(offset, span)
            _view(data, shape, target, width)[...] = _view(span, shape, source, width)


def _view(data: Bytes, shape: Shape, window: Window, width: int) -> NDArray[Any]:
    return as_strided(data.view(f"u{width}"), shape, [stride * width for stride in window.strides])
