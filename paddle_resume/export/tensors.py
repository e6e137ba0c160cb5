"""Whole tensors into safetensors files, with the index by which PaddleNLP finds them."""

import functools
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paddle_resume.core.arrays import Bytes
from paddle_resume.core.pieces import Key, Piece
from paddle_resume.errors import UnsupportedError, listed
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.formats.tensor_file import Payload, write_tensors
from paddle_resume.offline import contents
from paddle_resume.offline.meter import Advance


class Tensor(NamedTuple):
    """A tensor to write, and the saved one that it comes from."""

    name: str
    dtype: str
    source: Piece

    @property
    def piece(self) -> Piece:
        return Piece("model", self.name, self.dtype, self.source.shape)


def refuse_parts(keys: Iterable[Key], path: Path) -> None:
    """Under its plain name, such a tensor would pass for the whole."""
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


def sharded(tensors: Sequence[Tensor], most: int) -> list[list[Tensor]]:
    """A tensor of over `most` bytes gets a file to itself."""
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
    def __init__(self, checkpoint: Checkpoint, folder: Path, advance: Advance) -> None:
        self._checkpoint, self._folder, self._advance = checkpoint, folder, advance
        self._buffer: Bytes = np.empty(0, np.uint8)

    def write(self, name: str, tensors: Sequence[Tensor]) -> None:
        if (largest := max((tensor.piece.nbytes for tensor in tensors), default=0)) > self._buffer.size:
            self._buffer = np.empty(largest, np.uint8)
        ordered = sorted(tensors, key=lambda tensor: self._checkpoint.position(tensor.source))
        write_tensors(
            self._folder / name, [Payload(each.piece, functools.partial(self._fetch, each)) for each in ordered]
        )

    def write_indexed(self, stem: str, shards: Sequence[Sequence[Tensor]], **more: object) -> None:
        places: dict[str, str] = {}
        for number, shard in enumerate(shards, 1):
            name = f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
            self.write(name, shard)
            places |= {tensor.name: name for tensor in shard}
        index = {"metadata": {"total_size": sum(map(size_of, shards))}, "weight_map": places, **more}
        (self._folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))

    def _fetch(self, tensor: Tensor) -> Bytes:
        """Every tensor passes through one buffer, so memory stays at the size of the largest."""
        data = self._buffer[: tensor.piece.nbytes]
        rest = data.view(contents.DTYPES[tensor.dtype])
        for chunk in contents.chunks(tensor.source):
            count = chunk.nbytes // contents.DTYPES[chunk.dtype].itemsize
            part, rest = rest[:count], rest[count:]
            if chunk.dtype == tensor.dtype:
                self._checkpoint.read(chunk, part.view(np.uint8))
            else:
                self._convert(chunk, part, tensor.name)
            self._advance(part.nbytes)
        return data

    def _convert(self, chunk: Piece, into: NDArray[Any], name: str) -> None:
        saved = contents.elements(self._checkpoint, chunk)
        with np.errstate(all="ignore"):
            # There is no direct cast between the two half-precision types.
            into[...] = saved.astype(np.float32) if saved.itemsize == 2 else saved
            overflows = np.isinf(into)
            if overflows.any() and np.isfinite(saved[overflows]).any():
                raise UnsupportedError(f"{name} has values too large for {into.dtype.name}. Pass a wider --dtype.")
