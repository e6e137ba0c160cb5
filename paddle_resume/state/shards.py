"""This module reads what a model says about its own tensors in `sharded_state_dict()`.

PaddleFormers' and PaddleFleet's models describe themselves that way, and a script's layers may too. Every Paddle layer
has the method, and by default calls all its tensors whole, so other models are not asked.
"""

import re
from collections import defaultdict
from math import prod
from typing import Any, NamedTuple

import paddle

from paddle_resume import lineage
from paddle_resume.core.pieces import Cut, Shape
from paddle_resume.log import logger

_EXPERT_NUMBER = re.compile(r"(?<=experts\.)[0-9]+")


class Shard(NamedTuple):
    """A shard is what the model says about one of this rank's tensors."""

    name: str  # with an expert's number among those of all ranks
    keys: tuple[str, ...]  # in the flex format; a tied weight has several
    cut: Cut | None  # None if the rank holds the whole tensor
    shape: Shape  # of the whole, as the model gives it; stacked experts are often flattened into a matrix
    may_be_fused: bool  # the libraries' layers give one range for outputs that lie in several, such as gate and up


def describe(model: Any, tensors: dict[str, paddle.Tensor]) -> dict[int, Shard]:
    """Return the shard of each of `tensors` that the model describes, by the tensor's id."""
    owners = list(filter(_has_own_method, model.sublayers(include_self=True)))
    described = {id(each) for layer in owners for each in layer.state_dict().values()}
    own = {id(each) for layer in owners for each in layer.parameters(include_sublayers=False)}
    if not lineage.describes_itself(model):
        tensors = {name: tensor for name, tensor in tensors.items() if id(tensor) in described}
    if not tensors or not hasattr(model, "sharded_state_dict"):
        return {}
    try:
        entries = model.sharded_state_dict()
    except Exception as error:  # the run can still be saved, with each rank's part as a tensor of its own
        logger.warning(f"The model's sharded_state_dict() failed, so it may not move to another layout: {error!r}")
        return {}
    # An entry may hold a reshaped view, and its key may have another expert's number.
    keys = defaultdict(list)
    for key, entry in entries.items():
        keys[entry.local_tensor.name].append(key)
    shards = {}
    for name, tensor in tensors.items():
        found = keys.get(tensor.name, [name])
        if found[0] in entries and (shard := _read(name, tensor, found, entries[found[0]], is_own=id(tensor) in own)):
            shards[id(tensor)] = shard
    return shards


def _has_own_method(layer: Any) -> bool:
    return lineage.is_scripts(getattr(type(layer), "sharded_state_dict", type))


def _read(name: str, tensor: paddle.Tensor, keys: list[str], entry: Any, *, is_own: bool) -> Shard | None:
    """Return the shard of the tensor that has these keys, or None if its entry does not fit it."""
    local, whole = tuple(entry.local_shape), tuple(entry.global_shape)
    axes = [axis for axis, size in enumerate(local) if size != whole[axis]]
    is_reshaped = local != tuple(tensor.shape)
    if prod(local) != prod(tensor.shape) or len(axes) > 1 or (is_reshaped and any(axes)):
        return None
    if number := _EXPERT_NUMBER.search(keys[0]):
        among_all = str(int(number[0]) + getattr(entry, "global_expert_id_offset", 0))
        name, *keys = (_EXPERT_NUMBER.sub(among_all, each, 1) for each in (name, *keys))
    if not axes:
        # A layer that marks an axis as split, and does not describe it, has only inherited the method.
        return None if getattr(tensor, "split_axis", None) is not None else Shard(name, tuple(keys), None, whole, False)
    (axis,) = axes
    size = tensor.shape[axis]
    start, total = (count * size // local[axis] for count in (entry.global_offset[axis], whole[axis]))
    return Shard(
        name, tuple(keys), Cut(axis, total, ((start, start + size),)), whole, axis == tensor.ndim - 1 and not is_own
    )
