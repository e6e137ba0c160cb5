"""This module exports a flex checkpoint, which PaddleFormers' stock Trainer resumes."""

import pickle
from collections import defaultdict
from collections.abc import Sequence
from math import prod
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from paddle_resume.core.manifest import Count
from paddle_resume.core.pieces import FLEX_ENTRIES, MASTER, Piece, Shape
from paddle_resume.formats.base import Advance, Meter
from paddle_resume.formats.checkpoint import DTYPES, Checkpoint
from paddle_resume.formats.export import pickling, resumable
from paddle_resume.formats.export.pickling import Instance
from paddle_resume.formats.export.side_files import SideFiles
from paddle_resume.formats.stock import files, flex_metadata, values

_FILE_BYTES = 1 << 30  # a file is pickled at once, and the stock Trainer loads it at once
_STATE_CLASS = "paddleformers.trainer.trainer_callback.TrainerState"


class _Tensor(NamedTuple):
    """A tensor to write, with the piece that has its elements in the order in which they are written."""

    key: str
    shape: Shape
    source: Piece


def write(checkpoint: Checkpoint, folder: Path, meter: Meter, *, devices: int | None) -> list[str]:
    """Fill `folder`, and return notes for the user. `devices` is the number that a resuming process will see."""
    sides, layout = SideFiles(checkpoint), checkpoint.manifest.layout
    if not values.is_paddleformers(checkpoint.arguments):
        raise resumable.refusal(checkpoint, "was not saved by a Trainer of PaddleFormers", "flex")
    if checkpoint.read_value("base_model"):
        raise resumable.refusal(checkpoint, "holds an adapter, and a flex checkpoint needs its base model too", "flex")
    wholes = resumable.list_tensors(checkpoint, sides, "flex")
    notes = sides.copy(folder)
    with resumable.needing_trainer_state(checkpoint):
        notes += resumable.write_values(checkpoint, sides, folder)
        pickling.dump(Instance(_STATE_CLASS, values.read_trainer_state(folder)), folder / files.PICKLED_STATE)
        for rank in range(layout.world_size):
            states = resumable.convert_generators(checkpoint, rank, devices) | {"world_size": layout.world_size}
            pickling.dump(states, folder / files.own_generators_name(rank))
        groups = _list_tensors(checkpoint, wholes)
    with meter("Exporting", sum(each.source.nbytes for group in groups.values() for each in group)) as advance:
        for stem, name in files.FLEX_FOLDERS.items():
            _write_folder(checkpoint, folder / name, groups[stem], advance)
    notes.append(
        f"Resume it with tensor_model_parallel_size {layout.tensor_parallel}. At another degree, the stock Trainer "
        "mixes up the halves of fused weights, with no error."
    )
    return notes + resumable.find_caveats(checkpoint, "flex")


def _list_tensors(checkpoint: Checkpoint, wholes: Sequence[Piece]) -> dict[str, list[_Tensor]]:
    """Return the tensors of each folder. A tied weight and its state go by all its keys, so any layout finds them."""
    keys: dict[str, dict[str, None]] = defaultdict(dict)
    shapes = {}
    for piece in (piece for piece in checkpoint.pieces("state") if piece.name == FLEX_ENTRIES):
        entries = msgspec.convert(checkpoint.decode(piece), dict[str, tuple[list[str], tuple[Count, ...]]])
        for name, (own, shapes[name]) in entries.items():
            keys[name] |= dict.fromkeys(own)
    for alias, name in checkpoint.read_aliases().items():
        keys[name][alias] = None
    groups: dict[str, list[_Tensor]] = defaultdict(list)
    for whole in wholes:
        # Paddle ends each accumulator's name with a counter.
        stem, suffix = {"": ("model_state", ""), MASTER: ("master_weights", ".w_0")}.get(
            whole.slot, ("optimizer", f".{whole.slot}_0")
        )
        shape = shapes.get(whole.name, whole.shape)
        shape, source = shape if prod(shape) == prod(whole.shape) else whole.shape, _rank_by_rank(checkpoint, whole)
        groups[stem] += (_Tensor(key + suffix, shape, source) for key in {whole.name: None} | keys[whole.name])
    return groups


def _rank_by_rank(checkpoint: Checkpoint, whole: Piece) -> Piece:
    """Return a tensor as the flex format has it, with the tensor-parallel ranks' parts side by side."""
    fused = {piece.boxes: piece.axis for piece in checkpoint.pieces_of(whole.key) if len(piece.boxes) > 1}
    parts = sorted(fused, key=lambda boxes: boxes[0].offset)
    return replace(whole, boxes=tuple(box for part in parts for box in part), axis=fused[parts[0]]) if parts else whole


def _write_folder(checkpoint: Checkpoint, folder: Path, tensors: Sequence[_Tensor], advance: Advance) -> None:
    folder.mkdir()
    shares: list[list[_Tensor]] = [[]]
    room = _FILE_BYTES
    for tensor in tensors:
        if shares[-1] and tensor.source.nbytes > room:
            shares.append([])
            room = _FILE_BYTES
        shares[-1].append(tensor)
        room -= tensor.source.nbytes
    described, stored = {}, {}
    for number, share in enumerate(shares):
        name, arrays = f"{number}_0.distcp", {}
        for key, shape, source in share:
            # Paddle hands bfloat16 to numpy as uint16.
            arrays[key] = (
                checkpoint.read(source)
                .view(np.uint16 if source.dtype == "BF16" else DTYPES[source.dtype])
                .reshape(shape)
            )
            box = {
                "global_offset": (0,) * len(shape),
                "local_shape": shape,
                "is_flattened": False,
                "flattened_range": None,
            }
            described[key] = [
                _of_paddle("LocalTensorMetadata", **box, dtype=DTYPES[source.dtype].name, global_shape=shape)
            ]
            stored[_of_paddle("LocalTensorIndex", **box, tensor_key=key, replica_id=None)] = name
            advance(source.nbytes)
        with (folder / name).open("wb") as file:
            pickle.dump(arrays, file, protocol=4)
    mapping = {key: (key,) for key in described}
    metadata = _of_paddle("Metadata", state_dict_metadata=described, storage_metadata=stored, flat_mapping=mapping)
    pickling.dump(metadata, folder / "0.metadata")


def _of_paddle(kind: str, **fields: object) -> Instance:
    return Instance(f"{flex_metadata.MODULE}.{kind}", fields)
