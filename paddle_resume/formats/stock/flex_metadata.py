"""This module reads the metadata file in each folder of a flex checkpoint, which says where the arrays belong."""

import re
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from paddle_resume.core.manifest import Count
from paddle_resume.core.pieces import MAX_DIMENSIONS, Shape, Span
from paddle_resume.formats.stock import pickles
from paddle_resume.formats.stock.arrays import parsing, read_array

MODULE = "paddle.distributed.flex_checkpoint.dcp.metadata"  # of the classes that the file names

_DATA_FILE = re.compile(r"[0-9]{1,9}_[0-9]{1,9}\.distcp")
_Sizes = Annotated[tuple[Count, ...], msgspec.Meta(max_length=MAX_DIMENSIONS)]


class Shard(NamedTuple):
    """A shard is a box of a global tensor, or the range `span` of that box when it is flattened."""

    key: str
    file: str  # with the name of its folder
    whole: Shape
    offset: Shape
    shape: Shape
    span: Span | None


def list_data_files(path: Path) -> list[str]:
    """Return the files that a metadata file names. It is only searched, since parsing a large one takes seconds."""
    pickles.check_ending(path)
    with parsing(path):
        return sorted({f"{path.parent.name}/{name}" for name in _DATA_FILE.findall(path.read_bytes().decode("latin1"))})


def read_shards(path: Path) -> list[Shard]:
    """Return the shards that a metadata file lists, without their replicas."""

    def number(value: object) -> object:
        # Paddle computes some bounds with numpy.
        array = pickles.as_array(value, path.name)
        return int(read_array(path.parent, array).view(np.int64)[0]) if array and array.dtype == "I64" else value

    def sizes(values: tuple[object, ...]) -> Shape:
        return msgspec.convert(list(map(number, values)), _Sizes)

    with parsing(path):
        metadata, shards = pickles.load(path, any_class=True).state, []
        for index, file in metadata["storage_metadata"].items():
            if (entry := index.state).get("replica_id"):
                continue
            key, offset, shape = entry["tensor_key"], sizes(entry["global_offset"]), sizes(entry["local_shape"])
            if not (isinstance(key, str) and _DATA_FILE.fullmatch(file)):
                raise ValueError("a shard has no valid key or file")
            whole = sizes(metadata["state_dict_metadata"][key][0].state["global_shape"])
            if not len(whole) == len(offset) == len(shape):
                raise ValueError(f"the shapes of {key} differ in their number of axes")
            span = None
            if entry["is_flattened"]:
                start, stop = sizes(entry["flattened_range"])
                span = start, stop
            if all(shape) or shape == whole:
                shards.append(Shard(key, f"{path.parent.name}/{file}", whole, offset, shape, span))
        return shards
