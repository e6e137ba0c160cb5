"""This module reads any range of any tensor, and any saved value, from one committed checkpoint."""

import bisect
import contextlib
import json
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import starmap
from math import prod
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from paddle_resume.core import manifest, values
from paddle_resume.core.geometry import Transfer, move, plan_transfers
from paddle_resume.core.info import lookup
from paddle_resume.core.manifest import File
from paddle_resume.core.names import natural_key
from paddle_resume.core.pieces import ITEM_SIZES, Bytes, Key, Piece, Section, form_of
from paddle_resume.core.stretches import Stretch, merged
from paddle_resume.core.table import Pattern, PieceTable, Stored
from paddle_resume.errors import DamagedCheckpointError, UnreadableCheckpointError, read_failure
from paddle_resume.formats import nodes
from paddle_resume.formats.block_reader import BlockReader
from paddle_resume.formats.tensor_file import Reader, describe

CONFIG = "config.json"  # the model's configuration, beside the tensors in every format
CHUNK = 2 << 20  # elements, of a tensor that is worked through a part at a time

_EMBEDDINGS = (".embed_tokens.weight", ".word_embeddings.weight")
_OPEN_READERS = 4
_CACHED_MATCHES = 1024  # the layers of a model ask for the same few forms of the same few patterns
_STRIDED_BYTES = 8 << 20  # read at a time, where only some columns are wanted

DTYPES: dict[str, np.dtype[Any]] = {
    code: np.dtype(kind)
    for code, kind in {
        "BOOL": "bool",
        "U8": "uint8",
        "I8": "int8",
        "I16": "int16",
        "I32": "int32",
        "I64": "int64",
        "F8_E4M3": ml_dtypes.float8_e4m3fn,
        "F8_E5M2": ml_dtypes.float8_e5m2,
        "BF16": ml_dtypes.bfloat16,
        "F16": "float16",
        "F32": "float32",
        "F64": "float64",
        "C64": "complex64",
    }.items()
}


def file_size(path: Path) -> int | None:
    """Return the size of a file, or None if there is none. A pipe is no file here, since opening it would block."""
    try:
        check_link(path)
        return path.stat().st_size if path.is_file() else None
    except OSError as error:
        raise read_failure(path, error) from error


def check_link(path: Path) -> None:
    if os.path.islink(path) and not os.path.exists(path):
        raise UnreadableCheckpointError(f"{path} is a link to {os.readlink(path)}, which is not there.")


class Checkpoint:
    """An open checkpoint, whose manifest is valid. Tensor bytes are checked as they are read.

    This class reads our own format from one folder. A subclass for another format makes a manifest up from its files,
    and overrides `_reader`.
    """

    has_manifest = True  # False if `manifest` was made up from files that record no checksums and no values
    is_spread = False  # True if the files lie on several disks, so that `fetch` must come before `read`

    def __init__(self, path: Path, content: manifest.Manifest | None = None) -> None:
        self.path = path
        self.manifest = content or nodes.whole_in(path)
        self.table = PieceTable.of(self.manifest.pieces)
        self._match = lru_cache(_CACHED_MATCHES)(_match)
        self._threads = threading.local()

    @property
    def step(self) -> int | None:
        """The step at which the checkpoint was saved, or None for a folder of weights alone."""
        return self.manifest.global_step

    @property
    def arguments(self) -> dict[str, Any]:
        """The flags of the run that saved the checkpoint. Redact them before they are shown."""
        return lookup(self.manifest.metadata, dict, "arguments") or {}

    def check_sizes(self, only: Iterable[str] | None = None) -> None:
        """Raise if a tensor file is missing or has the wrong size. No file is read."""
        for name in self.manifest.files if only is None else only:
            path, file = self.path / name, self.manifest.files[name]
            if (size := file_size(path)) is None:
                raise DamagedCheckpointError(f"{path} is missing.")
            if size != file.size:
                raise DamagedCheckpointError(f"{path} has {size} bytes, and was saved with {file.size}.")

    def check_bytes(self, only: Iterable[str] | None = None) -> None:
        """Raise at the first tensor file that does not match its checksums. `Format.verify` names all damage."""
        for name in self.manifest.files if only is None else only:
            if not self._matches(name, self.manifest.files[name]):
                raise DamagedCheckpointError(f"{self.path / name} does not match its checksums.")

    def changed_side_files(self) -> list[str]:
        """Return the files for other tools that are missing, or have changed since the save."""
        changed = []
        for name, file in self.manifest.side_files.items():
            # A resume reads none of these files, so one that cannot be read must not stop it.
            with contextlib.suppress(UnreadableCheckpointError):
                changed += [] if self._matches(name, file) else [name]
        return changed

    def _matches(self, name: str, file: File) -> bool:
        path = self.path / name
        try:
            return file_size(path) == file.size and describe(path, self.manifest.block_size) == file
        except OSError as error:
            raise read_failure(path, error) from error

    def pieces(self, section: Section) -> list[Piece]:
        """Return every saved piece of a section. A large job has millions, so a resume asks `table` for less."""
        return self.table.pieces(section)

    def pieces_of(self, key: Key) -> list[Piece]:
        return self.table.pieces_of(key)

    def holds(self, key: Key) -> bool:
        return key._replace(name="") in self.table.run_of(key.name)[0].tensors

    def own_copies(self, piece: Piece) -> list[int]:
        """Return the ranks that saved a copy of their own of exactly this piece."""
        return self.table.run_of(piece.name)[0].own_copies.get(form_of(piece), [])

    def _transfers(self, piece: Piece) -> Iterator[tuple[Stored, Transfer]]:
        pattern, first = self.table.run_of(piece.name)
        for index, transfer in self._match(pattern, form_of(piece)):
            yield self.table.stored(piece.name, pattern.forms[index], first + index), transfer

    def position(self, piece: Piece) -> tuple[str, int]:
        """Return the file and the offset at which a piece starts. Reading in this order reads few blocks twice."""
        return next(((stored.file, stored.offset) for stored, _ in self._transfers(piece)), ("", 0))

    def stretches(self, piece: Piece) -> Iterator[Stretch]:
        """Yield the ranges of bytes that `read` goes through for a piece."""
        return starmap(_stretch, self._transfers(piece))

    def is_local(self, piece: Piece) -> bool:
        """Return True if this rank can read `piece` without `fetch`."""
        return True

    def fetch(self, pieces: Iterable[Piece]) -> None:
        """Get the bytes of these pieces from other disks, if the checkpoint is spread. Call on all ranks."""

    def expect(self, pieces: Iterable[Piece]) -> None:
        """Take note of the pieces that will be read next, in order. A subclass may use that to read ahead."""

    def read(self, piece: Piece, into: Bytes | None = None) -> Bytes:
        """Put `piece` together from the saved pieces of its tensor, however those were cut."""
        data = np.empty(piece.nbytes, np.uint8) if into is None else into
        for stored, transfer in self._all_transfers(piece):
            self._copy(stored, transfer, data)
        return data

    def read_all(self, pieces: Sequence[Piece]) -> list[Bytes]:
        """Return what `read` does for each piece, but read the rows that they share once. All are in memory at once."""
        results = [np.empty(piece.nbytes, np.uint8) for piece in pieces]
        pairs = zip(pieces, results, strict=True)
        steps = [(each, data) for piece, data in pairs for each in self._all_transfers(piece)]
        stretches = merged(_stretch(*each) for each, _ in steps)
        contents = [np.empty(stop - start, np.uint8) for _, start, stop in stretches]
        for (file, start, _), rows in zip(stretches, contents, strict=True):
            self._reader(file).read_into(start, rows)
        for (stored, transfer), data in steps:
            file, start, stop = _stretch(stored, transfer)
            at = bisect.bisect_right(stretches, (file, start), key=lambda stretch: stretch[:2]) - 1
            rows = contents[at][start - stretches[at].start : stop - stretches[at].start]
            move(transfer._replace(source=transfer.source._replace(start=0)), rows, data, stored.piece.dtype)
        return results

    def _all_transfers(self, piece: Piece) -> list[tuple[Stored, Transfer]]:
        found = list(self._transfers(piece))
        if sum(prod(transfer.shape) for _, transfer in found) != prod(piece.stored_shape):
            raise DamagedCheckpointError(f"{self.path} holds only a part of {piece.key}.")
        return found

    def read_array(self, piece: Piece) -> NDArray[Any]:
        """Return the elements of `piece` as a flat array of their own type."""
        return self.read(piece).view(DTYPES[piece.dtype])

    def whole_tensors(self) -> dict[Key, Piece]:
        """Return the weights and then the optimizer's state, without the copies that ranks or stages keep."""
        pieces = (piece for name in self.table.runs for piece in self.table.samples(name))
        found = {piece.key: piece for piece in pieces if piece.rank is None and not piece.key.is_tied_copy}
        return {key: found[key].whole() for key in sorted(found, key=lambda key: (key.section, natural_key(key)))}

    def decode(self, piece: Piece) -> Any:
        """Return the value that a piece of the "state" section encodes. Tensors in it become numpy arrays."""

        def array(raw: values.RawTensor) -> NDArray[Any]:
            return np.frombuffer(raw.data, DTYPES[raw.dtype]).reshape(raw.shape)

        return values.decode(self.read(piece).data, f"{piece.name} in {self.path}", array)

    def read_value(self, name: str, default: object = None) -> Any:
        """Return one of rank 0's saved values."""
        piece = self.value_pieces().get(name)
        return default if piece is None else self.decode(piece)

    def value_pieces(self, rank: int = 0) -> dict[str, Piece]:
        """Return the piece of each of a rank's saved values: its own, or else the one that the ranks share."""
        pieces = self.pieces("state")
        return {piece.name: piece for owner in (None, rank) for piece in pieces if piece.rank == owner}

    def progress(self) -> dict[str, Any]:
        """Return how far the run had got: its step, samples and cursor, as far as the format records them."""
        metadata = self.manifest.metadata
        return {"global_step": self.step} | {name: metadata.get(name) for name in ("consumed_samples", "cursor")}

    def read_state(self) -> dict[str, Any]:
        """Return the state of the optimizer (without tensors), schedulers and scaler, as far as it is recorded."""
        schedulers = self.read_value("schedulers")
        return {
            "optimizer": self.manifest.optimizer,
            "optimizer_state": self.read_value("optimizer"),
            "scheduler": [lookup(each, dict, "state") for each in schedulers] if isinstance(schedulers, list) else None,
            "scaler": self.read_value("scaler"),
        }

    def read_aliases(self) -> dict[str, str]:
        """Map each further name of a tied weight to the one name under which the checkpoint holds the weight."""
        names = {key.name for key in self.whole_tensors()}
        recorded = [piece for piece in self.pieces("state") if piece.name == "aliases"]
        found: dict[str, str] = {}
        for piece in recorded:
            found |= {str(alias): str(name) for alias, name in (lookup(self.decode(piece), dict) or {}).items()}
        # A pipeline's stages know the head only as the embedding.
        if not recorded or self.manifest.layout.pipeline_parallel > 1:
            config = read_json_object(self.path / CONFIG)
            is_tied = config.get("tie_word_embeddings", True) and "ForCausalLM" in str(config.get("architectures"))
            if is_tied and (embeddings := [name for name in names if name.endswith(_EMBEDDINGS)]):
                found.setdefault("lm_head.weight", min(embeddings))
        return {alias: name for alias, name in found.items() if alias not in names and name in names}

    def _reader(self, name: str) -> Reader:
        """Return the reader of a file. Each thread keeps a few, since pieces may come from several files in turn."""
        readers: dict[str, BlockReader] = vars(self._threads).setdefault("readers", {})
        reader = readers.pop(name, None)
        readers[name] = reader or BlockReader(self.path / name, self.manifest.files[name], self.manifest.block_size)
        if len(readers) > _OPEN_READERS:
            del readers[next(iter(readers))]
        return readers[name]

    def _copy(self, stored: Stored, transfer: Transfer, data: Bytes) -> None:
        reader, width = self._reader(stored.file), ITEM_SIZES[stored.piece.dtype]
        shape, source, target = transfer
        if source.extent(shape) == target.extent(shape) == prod(shape):
            reader.read_into(stored.offset + source.start * width, data[target.start * width :][: prod(shape) * width])
            return
        for step in transfer.in_rows(_STRIDED_BYTES // width):
            rows = np.empty(step.source.extent(step.shape) * width, np.uint8)
            reader.read_into(stored.offset + step.source.start * width, rows)
            move(step._replace(source=step.source._replace(start=0)), rows, data, stored.piece.dtype)


def _stretch(stored: Stored, transfer: Transfer) -> Stretch:
    width = ITEM_SIZES[stored.piece.dtype]
    start = stored.offset + transfer.source.start * width
    return Stretch(stored.file, start, start + transfer.source.extent(transfer.shape) * width)


def _match(pattern: Pattern, form: Piece) -> list[tuple[int, Transfer]]:
    """Return the transfers that fill a form, each with the index of its source in the pattern."""
    indices = pattern.tensors.get(form.key, ())
    return [(index, transfer) for index in indices for transfer in plan_transfers(pattern.forms[index], form)]


def split_into_chunks(piece: Piece) -> Iterator[Piece]:
    """Yield parts of a piece that take little memory, in the order of its elements."""
    start, stop = piece.span or (0, prod(piece.local_shape))
    for at in range(start, stop, CHUNK):
        yield piece if stop - start <= CHUNK else replace(piece, span=(at, min(at + CHUNK, stop)))


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file, or an empty dict if it holds none or cannot be read."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        if path.is_file():
            return lookup(json.loads(path.read_bytes()), dict) or {}
    return {}
