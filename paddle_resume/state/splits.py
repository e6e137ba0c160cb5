"""Finding out how tensor parallel has cut a weight. No one source tells it for all."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.utils import sequence_parallel_utils

from paddle_resume.core.pieces import MAX_BOXES
from paddle_resume.core.places import Cut, even_cut
from paddle_resume.state import declarations
from paddle_resume.state.topology import Seat

# Not among them is a column-parallel layer that keeps its output split, since it may be a fused one.
_EVENLY_CUT = (
    meta_parallel.VocabParallelEmbedding,
    meta_parallel.RowParallelLinear,
    sequence_parallel_utils.RowSequenceParallelLinear,
)


def is_split(tensor: paddle.Tensor) -> bool:
    """Fleet itself treats any other tensor as a replica, and overwrites it with the first rank's."""
    return bool(getattr(tensor, "is_distributed", False) or declarations.split_of(tensor))


class Splits:
    def __init__(self, model: paddle.nn.Layer, names: dict[int, str], seat: Seat) -> None:
        self._seat = seat
        self._names = names
        layers = model.sublayers(include_self=True)
        self._owners = {id(p): layer for layer in reversed(layers) for p in layer.parameters(include_sublayers=False)}
        self._actions: dict[str, Callable[[Any], Any]] = {}
        self._vocabulary = None
        described = next((layer for layer in layers if hasattr(type(layer), "_get_tensor_parallel_mappings")), None)
        if (config := copy.copy(getattr(described, "config", None))) is not None and described is not None:
            config.tensor_parallel_rank, config.tensor_parallel_degree = seat
            config.tensor_model_parallel_size = seat.degree  # its name in PaddleFormers
            self._vocabulary = getattr(config, "vocab_size", None)
            try:
                self._actions = described._get_tensor_parallel_mappings(config, is_split=True)
            except NotImplementedError:
                self._actions = {}

    def cut(self, tensor: paddle.Tensor) -> Cut | None:
        """None if the split is not known."""
        if declared := declarations.split_of(tensor):
            return even_cut(declared.axis, tensor.shape[declared.axis], *self._seat, declared.blocks)
        if action := self._action(tensor):
            return next(filter(None, (self._probe(action, tensor, axis) for axis in range(tensor.ndim))), None)
        if (axis := getattr(tensor, "split_axis", None)) is None:
            return None
        size, owner = tensor.shape[axis], self._owners.get(id(tensor))
        # A bias or a LoRA matrix is cut as its layer's weight is.
        weight = getattr(owner, "weight", tensor)
        if weight is not tensor and is_split(weight):
            cut = self.cut(weight)
            return cut._replace(axis=axis) if cut and weight.shape[cut.axis] == size else None
        gathers = getattr(owner, "gather_output", False)
        is_head = size * self._seat.degree == self._vocabulary and not hasattr(owner, "gather_output")
        return even_cut(axis, size, *self._seat) if isinstance(owner, _EVENLY_CUT) or gathers or is_head else None

    def _action(self, tensor: paddle.Tensor) -> Callable[[Any], Any] | None:
        """The model's table leaves out the start of names."""
        words = self._names.get(id(tensor), "").split(".")
        return next(filter(None, (self._actions.get(".".join(words[start:])) for start in range(len(words)))), None)

    def _probe(self, action: Callable[[Any], Any], tensor: paddle.Tensor, axis: int) -> Cut | None:
        """Let the model's own function split a row of positions, and see which ones it leaves to this rank."""
        size = tensor.shape[axis]
        row = [-1 if index == axis else 1 for index in range(tensor.ndim)]
        try:
            taken = np.asarray(action(np.arange(size * self._seat.degree).reshape(row)))
        except Exception:  # it cuts along another axis, or does more than cut
            return None
        if taken.shape != np.empty(size).reshape(row).shape:
            return None
        positions = taken.reshape(-1)
        runs = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
        ranges = tuple((int(run[0]), int(run[-1]) + 1) for run in runs)
        return Cut(axis, size * self._seat.degree, ranges) if len(ranges) <= MAX_BOXES else None
