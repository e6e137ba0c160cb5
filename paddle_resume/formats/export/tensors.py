"""This module writes whole tensors into safetensors files, with the index by which PaddleNLP finds them."""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paddle_resume.core.pieces import FLOATS, Box, Bytes, Key, Piece, Shape
from paddle_resume.errors import UnsupportedError, listed
from paddle_resume.formats.base import Advance
from paddle_resume.formats.checkpoint import CHUNK, DTYPES, Checkpoint, split_into_chunks
from paddle_resume.formats.export.recipes import Recipe
from paddle_resume.formats.tensor_file import Payload, write_tensors

FLOAT_CODES = {DTYPES[code].name: code for code in FLOATS}


class Tensor(NamedTuple):
    """A tensor to write, and the saved one that it comes from, or a recipe to make it from several."""

    name: str
    dtype: str
    source: Piece | Recipe

    @property
    def piece(self) -> Piece:
        return Piece("model", self.name, self.dtype, self.source.shape)


def refuse_parts(keys: Iterable[Key], path: Path) -> None:
    """Raise if any tensor is a shard that has no place in a whole. Under its plain name, it would pass for one."""
    keys = list(keys)
    again = "and resume and save once on the layout that saved it"
    reasons = {
        f"These experts are numbered per rank. Call paddle_resume.declare_experts, {again}.": (
            key for key in keys if key.expert is not None
        ),
        f"Their tensor-parallel split is not known. Call paddle_resume.declare_split, {again}.": (
            key for key in keys if key.has_unknown_split
        ),
        "This optimizer state sums up one shard. Export only the weights.": (key for key in keys if key.part),
    }
    for reason, found in reasons.items():
        if names := dict.fromkeys(str(key._replace(expert=None, part="")) for key in found):
            raise UnsupportedError(f"{path} has no whole form of {listed(names)}. {reason}")


def size_of(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.piece.nbytes for tensor in tensors)


def split_into_files(tensors: Sequence[Tensor], most: int) -> list[list[Tensor]]:
    """Group the tensors into files of at most `most` bytes. A larger tensor gets a file to itself."""
    shards: list[list[Tensor]] = [[]]
    size = 0
    for tensor in tensors:
        if shards[-1] and size + tensor.piece.nbytes > most:
            shards.append([])
            size = 0
        shards[-1].append(tensor)
        size += tensor.piece.nbytes
    return shards


class TensorWriter:
    """Copies tensors from a checkpoint to the files of an export, and converts their types on the way."""

    def __init__(self, checkpoint: Checkpoint, folder: Path, advance: Advance, framework: str = "np") -> None:
        self._checkpoint, self._folder, self._advance, self._framework = checkpoint, folder, advance, framework
        self._buffer: Bytes = np.empty(0, np.uint8)

    def write(self, name: str, tensors: Sequence[Tensor]) -> None:
        if (largest := max((tensor.piece.nbytes for tensor in tensors), default=0)) > self._buffer.size:
            self._buffer = np.empty(largest, np.uint8)
        # A file has its wide types first.
        ordered = sorted(tensors, key=lambda each: (-DTYPES[each.dtype].itemsize, self._position(each)))
        self._checkpoint.expect(piece for each in ordered for piece in _list_reads(each.source))
        payloads = [Payload(each.piece, partial(self._fetch, each)) for each in ordered]
        write_tensors(self._folder / name, payloads, self._framework)

    def write_weights(self, stem: str, tensors: Sequence[Tensor], shard_size: int) -> None:
        """Write the files in which from_pretrained looks for a model or an adapter."""
        shards = split_into_files(tensors, shard_size)
        # An adapter is found only through its index.
        if len(shards) == 1 and stem == "model":
            self.write("model.safetensors", tensors)
        else:
            self.write_indexed(stem, shards)

    def write_indexed(self, stem: str, shards: Sequence[Sequence[Tensor]], **more: object) -> None:
        """Write numbered files and their index. `more` are further entries of the index."""
        places: dict[str, str] = {}
        for number, shard in enumerate(shards, 1):
            name = f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
            self.write(name, shard)
            places |= {tensor.name: name for tensor in shard}
        index = {"metadata": {"total_size": sum(map(size_of, shards))}, "weight_map": places, **more}
        (self._folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))

    def _position(self, tensor: Tensor) -> tuple[str, int]:
        source = tensor.source
        pieces = [source] if isinstance(source, Piece) else [part.source for part in source.parts[:1]]
        return min(map(self._checkpoint.position, pieces), default=("", 0))

    def _fetch(self, tensor: Tensor) -> Bytes:
        """Read one tensor into the buffer that all share, so that memory stays at the size of the largest."""
        data = self._buffer[: tensor.piece.nbytes]
        if isinstance(tensor.source, Recipe):
            self._assemble(tensor.source, data.view(DTYPES[tensor.dtype]).reshape(tensor.source.shape), tensor.name)
        else:
            self._copy(tensor.source, data.view(DTYPES[tensor.dtype]), tensor.name)
        return data

    def _copy(self, source: Piece, rest: NDArray[Any], name: str) -> None:
        for chunk in split_into_chunks(source):
            count = chunk.nbytes // DTYPES[chunk.dtype].itemsize
            part, rest = rest[:count], rest[count:]
            if DTYPES[chunk.dtype] == part.dtype:
                self._checkpoint.read(chunk, part.view(np.uint8))
            else:
                part[...] = convert(self._checkpoint.read_array(chunk), part.dtype, name)
            self._advance(part.nbytes)

    def _assemble(self, recipe: Recipe, into: NDArray[Any], name: str) -> None:
        for piece, band, parts in recipe.bands(CHUNK):
            rows = self._checkpoint.read_array(piece).reshape(band.shape)
            for part in parts:
                values = _cut(rows, part.box, band.offset)
                for dtype in part.casts:
                    values = convert(values, DTYPES[dtype], name)
                _cut(into, part.target, (0,) * into.ndim)[...] = values.transpose(part.axes)
                self._advance(values.nbytes)


def _list_reads(source: Piece | Recipe) -> Iterator[Piece]:
    return split_into_chunks(source) if isinstance(source, Piece) else (piece for piece, _, _ in source.bands(CHUNK))


def _cut(array: NDArray[Any], box: Box, origin: Shape) -> NDArray[Any]:
    """Return a view of a box of some tensor, given the part of that tensor that starts at `origin`."""
    ranges = zip(box.offset, box.shape, origin, strict=True)
    # The ellipsis keeps a scalar a view.
    return array[(*(slice(start - skip, start - skip + size) for start, size, skip in ranges), ...)]


def convert(saved: NDArray[Any], dtype: np.dtype[Any], name: str) -> NDArray[Any]:
    """Return the values of the tensor `name` in another type, or raise if one of them would overflow."""
    if saved.dtype == dtype:
        return saved
    with np.errstate(all="ignore"):
        # There is no direct cast between the two half-precision types.
        converted = (saved.astype(np.float32) if saved.itemsize == 2 else saved).astype(dtype, copy=False)
        overflows = np.isinf(converted)
        if overflows.any() and np.isfinite(saved[overflows]).any():
            raise UnsupportedError(f"{name} has values too large for {dtype.name}. Pass a wider --dtype.")
    return converted
