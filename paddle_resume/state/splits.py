"""This module finds out how tensor parallel has cut a weight. Where nothing tells, `declare_split` says it."""

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.utils import sequence_parallel_utils

from paddle_resume.core.pieces import MAX_BOXES, Cut, cut_evenly
from paddle_resume.errors import CheckpointError
from paddle_resume.state import conversion
from paddle_resume.state.shards import Shard
from paddle_resume.state.topology import GroupRank

_SPLIT = "_paddle_resume_split"  # the attribute in which a parameter keeps its declaration

# These layers split their weight evenly. A column-parallel layer is not listed, since its weight may be fused.
_EVENLY_CUT = (
    meta_parallel.VocabParallelEmbedding,
    meta_parallel.RowParallelLinear,
    sequence_parallel_utils.RowSequenceParallelLinear,
)


class Split(NamedTuple):
    """A split is a declared tensor-parallel axis, with the relative sizes of its fused blocks."""

    axis: int
    blocks: tuple[int, ...]


def declare_split(parameter: paddle.Tensor, axis: int, blocks: Sequence[int] = (1,)) -> None:
    """Say that tensor parallel splits `parameter` evenly along `axis`.

    A fused weight is several `blocks` side by side, each split on its own. Give their relative sizes,
    such as (1, 1) for gate and up.
    """
    if not isinstance(parameter, paddle.Tensor):
        raise CheckpointError(f"declare_split takes a parameter, not a {type(parameter).__name__}.")
    if not (isinstance(axis, Integral) and -parameter.ndim <= axis < parameter.ndim):
        raise CheckpointError(f"declare_split: a parameter of shape {parameter.shape} has no axis {axis!r}.")
    sizes = tuple(blocks) if isinstance(blocks, Sequence) else ()
    are_valid = 0 < len(sizes) <= MAX_BOXES and all(isinstance(size, Integral) and size > 0 for size in sizes)
    if not are_valid or any(parameter.shape[axis] * size % sum(sizes) for size in sizes):
        raise CheckpointError(
            f"declare_split: the {parameter.shape[axis]} elements of axis {axis} cannot be cut into blocks of the "
            f"relative sizes {blocks!r}. Pass positive whole numbers, such as (1, 1)."
        )
    setattr(parameter, _SPLIT, Split(int(axis) % parameter.ndim, tuple(map(int, sizes))))


def split_of(tensor: paddle.Tensor) -> Split | None:
    """Return the split that the script has declared for a tensor, or None."""
    return getattr(tensor, _SPLIT, None)


def is_split(tensor: paddle.Tensor) -> bool:
    """Return True if tensor parallel splits the tensor. Fleet treats any other tensor as a replica."""
    return bool(getattr(tensor, "is_distributed", False) or split_of(tensor))


class Splits:
    """This class finds out how tensor parallel has cut a weight.

    No one source tells it for all weights. It asks the script's declaration, then what the model says of itself, then
    the model's table of mappings, and last the weight's layer.
    """

    def __init__(
        self, model: paddle.nn.Layer, names: dict[int, str], group: GroupRank, shards: Mapping[int, Shard]
    ) -> None:
        self._model = model
        self._shards = shards
        self._group = group
        self._names = names
        layers = model.sublayers(include_self=True)
        self._owners = {id(p): layer for layer in reversed(layers) for p in layer.parameters(include_sublayers=False)}
        self._mapped = next((layer for layer in layers if hasattr(type(layer), "_get_tensor_parallel_mappings")), None)
        self._vocabulary = getattr(getattr(self._mapped, "config", None), "vocab_size", None)

    @functools.cached_property
    def _actions(self) -> dict[str, Callable[[Any], Any]]:
        if self._mapped is None or (config := copy.copy(getattr(self._mapped, "config", None))) is None:
            return {}
        config.tensor_parallel_rank, config.tensor_parallel_degree = self._group
        config.tensor_model_parallel_size = self._group.degree  # its name in PaddleFormers
        with contextlib.suppress(NotImplementedError):
            return dict(self._mapped._get_tensor_parallel_mappings(config, is_split=True))
        return {}

    @functools.cached_property
    def _fusions(self) -> dict[str, conversion.Blocks]:
        return conversion.find_blocks(conversion.rules_of(self._model))

    def blocks(self, tensor: paddle.Tensor) -> conversion.Blocks | None:
        """Return the blocks of a layer's outputs by the model's conversion rules, or None if those do not tell."""
        # A bias or a LoRA matrix has the outputs of its layer's weight.
        weight = getattr(self._owners.get(id(tensor)), "weight", tensor)
        return self._fusions.get(conversion.short_name(self._names.get(id(weight), "")))

    def cut(self, tensor: paddle.Tensor) -> Cut | None:
        """Return this rank's cut of a split tensor, or None if the split is not known or the model denies it."""
        if declared := split_of(tensor):
            return cut_evenly(declared.axis, tensor.shape[declared.axis], *self._group, declared.blocks)
        shard = self._shards.get(id(tensor))
        if shard and not shard.may_be_fused:
            return shard.cut
        if shard and (blocks := self.blocks(tensor)):
            return cut_evenly(tensor.ndim - 1, tensor.shape[-1], *self._group, blocks)
        if action := self._action(tensor):
            return next(filter(None, (self._probe(action, tensor, axis) for axis in range(tensor.ndim))), None)
        if (axis := tensor.ndim - 1 if shard else getattr(tensor, "split_axis", None)) is None:
            return None
        size, owner = tensor.shape[axis], self._owners.get(id(tensor))
        # A bias or a LoRA matrix is cut as its layer's weight is.
        weight = getattr(owner, "weight", tensor)
        if weight is not tensor and is_split(weight):
            cut = self.cut(weight)
            return cut._replace(axis=axis) if cut and weight.shape[cut.axis] == size else None
        gathers = getattr(owner, "gather_output", False)
        is_head = size * self._group.degree == self._vocabulary and not hasattr(owner, "gather_output")
        if isinstance(owner, _EVENLY_CUT) or gathers or is_head:
            return cut_evenly(axis, size, *self._group)
        return cut_evenly(axis, size, *self._group, blocks) if (blocks := self.blocks(tensor)) else None

    def _action(self, tensor: paddle.Tensor) -> Callable[[Any], Any] | None:
        """Return the model's own function for splitting a tensor. Its table leaves out the start of names."""
        words = self._names.get(id(tensor), "").split(".")
        return next(filter(None, (self._actions.get(".".join(words[start:])) for start in range(len(words)))), None)

    def _probe(self, action: Callable[[Any], Any], tensor: paddle.Tensor, axis: int) -> Cut | None:
        """Let the model's function split a row of positions along `axis`, and return the cut that it makes, or None."""
        size = tensor.shape[axis]
        row = [-1 if index == axis else 1 for index in range(tensor.ndim)]
        try:
            taken = np.asarray(action(np.arange(size * self._group.degree).reshape(row)))
        except Exception:  # it cuts along another axis, or does more than cut
            return None
        if taken.shape != np.empty(size).reshape(row).shape:
            return None
        positions = taken.reshape(-1)
        runs = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
        ranges = tuple((int(run[0]), int(run[-1]) + 1) for run in runs)
        return Cut(axis, size * self._group.degree, ranges) if len(ranges) <= MAX_BOXES else None
