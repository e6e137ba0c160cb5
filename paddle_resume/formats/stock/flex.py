"""This module makes pieces of the arrays in a flex checkpoint, which is PaddleFormers' default format.

Each of three folders holds the ranks' pickles, and a metadata file that says where each array lies in a global tensor.
The global tensor of a fused weight is the ranks' parts side by side, so it depends on the degree that saved it.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod

from paddle_resume.core.pieces import COUNTERS, MASTER, TIED, Cut, Piece, Place, cut_evenly
from paddle_resume.errors import DamagedCheckpointError
from paddle_resume.formats.stock.arrays import Array
from paddle_resume.formats.stock.description import NeededFiles
from paddle_resume.formats.stock.flex_metadata import Shard
from paddle_resume.formats.stock.placing import complete
from paddle_resume.formats.stock.tensors import FileContents, Model


def pieces(needed: NeededFiles, parsed: Mapping[str, FileContents], model: Model) -> list[tuple[Piece, Array]]:
    """Return each piece with its array. Raise unless they cover each tensor exactly once."""
    folder, layout = needed.description.path, needed.layout
    sources: dict[tuple[str, str], dict[str, list[Shard]]] = defaultdict(lambda: defaultdict(list))
    for key, slot, shard in _list_shards(needed, parsed):
        sources[model.aliases.get(key, key), slot][key].append(shard)
    trained = {name for name, slot in sources if slot}
    found = {}
    for (name, slot), by_key in sources.items():
        # The files hold an adapter's base too, which the script has loaded already.
        if name in model.base and name not in trained:
            continue
        # With this option, the weights are one step behind their master weights until the next forward pass.
        if not slot and (name, MASTER) in sources and needed.description.arguments.get("stage1_allgather_overlap"):
            continue
        # A tied weight has a key for each of its uses, and only pipeline stages keep copies of their own.
        parts = ("", TIED) if layout.pipeline_parallel > 1 else ("",)
        for key, part in zip(sorted(by_key, key=lambda key: (key != name, key)), parts, strict=False):
            for shard in by_key[key]:
                if (array := parsed[shard.file].arrays.get(shard.key)) is None:
                    raise DamagedCheckpointError(f"{folder / shard.file} lacks {shard.key}, which should be in it.")
                try:
                    found[_make_piece(Place(name, shard.whole, part=part), slot, shard, array, model)] = array
                except ValueError as error:
                    raise DamagedCheckpointError(f"{folder / shard.file} is not valid: {error}.") from error
    return list(complete(folder, found).items())


def _list_shards(needed: NeededFiles, parsed: Mapping[str, FileContents]) -> Iterator[tuple[str, str, Shard]]:
    """Yield each shard with the key of its weight and its slot. Keys read like NAME, NAME.moment1_0 or NAME.w_0."""
    for group in needed.groups:
        for shard in parsed[str(group.metadata)].shards:
            key, _, slot = (shard.key, "", "") if group is needed.weights else shard.key.rpartition(".")
            yield key, MASTER if group is needed.masters else slot.removesuffix("_0"), shard


def _make_piece(place: Place, slot: str, shard: Shard, array: Array, model: Model) -> Piece:
    if slot.endswith(COUNTERS) and array.size == 1:
        return place.summary(array.dtype, array.shape, slot)
    span = shard.span
    flattened, shape = model.reshaped.get(place.name, (None, ()))
    if shard.whole == flattened and shard.shape[1:] == flattened[1:]:
        # Whole rows of a matrix of stacked experts are one range of the stack's elements.
        first, (start, stop) = shard.offset[0] * prod(flattened[1:]), span or (0, prod(shard.shape))
        place, span = replace(place, shape=shape), (first + start, first + stop)
    else:
        for axis, size in enumerate(shard.shape):
            place = _cut(place, axis, shard, model) if size != shard.whole[axis] else place
    piece = place.piece("optimizer" if slot else "model", array.dtype, slot, span)
    if array.size != prod(piece.stored_shape):
        raise ValueError(f"{shard.key} has {array.size} elements, and should have {prod(piece.stored_shape)}")
    return piece


def _cut(place: Place, axis: int, shard: Shard, model: Model) -> Place:
    """Return the place of a shard that has only a part of one axis."""
    start, size, whole = shard.offset[axis], shard.shape[axis], shard.whole[axis]
    rule = model.rules.get(place.name)
    blocks = rule.blocks if rule and rule.axis == axis else model.outputs.get(place.name)
    # Only a layer's outputs are fused, and they are its weight's last axis.
    if axis < len(shard.shape) - 1 or start % size or whole % size:
        return place.cut(Cut(axis, whole, ((start, start + size),)))
    if blocks:
        return place.cut(cut_evenly(axis, size, start // size, whole // size, blocks))
    return replace(place, shape=shard.shape).unplaced(start // size, whole // size)
