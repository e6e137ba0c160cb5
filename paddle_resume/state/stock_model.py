"""This module tells the reader of stock checkpoints what their files do not say about the model."""

import pickle
import re
from typing import Any

import numpy as np
import paddle

from paddle_resume.core.layout import Layout
from paddle_resume.core.pieces import Cut
from paddle_resume.distributed.fleet import ranks
from paddle_resume.formats.stock.tensors import Buffer, Model, Rule
from paddle_resume.state import topology
from paddle_resume.state.model import is_expert
from paddle_resume.state.sharding import Stage1
from paddle_resume.state.splits import Splits, is_split, split_of
from paddle_resume.state.topology import GroupRank
from paddle_resume.state.training import TrainingState


def _rule(cut: Cut) -> Rule:
    return Rule(cut.axis, tuple(stop - start for start, stop in cut.ranges))


class _SavedSplits(Splits):
    """This class finds out how a model that is whole now was split when it was saved. Its layers no longer tell."""

    def rule(self, tensor: paddle.Tensor) -> Rule | None:
        """Return how tensor parallel had split a tensor, or None if it had not or the split is not known."""
        if declared := split_of(tensor):
            return Rule(*declared)
        if action := self._action(tensor):
            for axis in range(tensor.ndim):
                local = [size // self._group.degree if at == axis else size for at, size in enumerate(tensor.shape)]
                if all(local) and (cut := self._probe(action, np.broadcast_to(0, local), axis)):
                    return _rule(cut)
            return None
        owner = self._owners.get(id(tensor))
        if (weight := getattr(owner, "weight", tensor)) is not tensor and weight is not None:
            # A bias or a LoRA matrix is cut as its layer's weight is, if it shares the axis that is cut.
            if not tensor.ndim or (rule := self.rule(weight)) is None:
                return None
            axis = tensor.ndim - 1 if rule.axis else 0
            shares = (rule.axis or tensor.ndim > 1) and tensor.shape[axis] == weight.shape[rule.axis]
            return Rule(axis, rule.blocks) if shares else None
        if isinstance(owner, paddle.nn.Embedding):
            return Rule(0, (1,))
        return Rule(tensor.shape.index(self._vocabulary), (1,)) if tensor.shape.count(self._vocabulary) == 1 else None


def _stock_names(layer: Any) -> dict[str, paddle.Tensor]:
    """Return the tensors by the names that the stock Trainer saves them under.

    Prefix tuning saves its encoder alone, and a plain pipeline names its layers by its own stages.
    """
    encoder = getattr(layer, "prefix_encoder", None)
    return dict(layer.state_dict() if encoder is None else encoder.state_dict())


def _is_transposed(layer: Any, name: str, tensor: paddle.Tensor) -> bool:
    """Return True if PaddleFormers stores the tensor as Hugging Face does. A model lists such layers by patterns."""
    patterns = getattr(layer, "transpose_weight_keys", None) or ()
    return (
        tensor.ndim == 2 and "lora" not in name and any(re.search(rf"(^|\.){each}\.weight$", name) for each in patterns)
    )


def _buffers(sharding: Stage1, names: dict[int, str]) -> list[Buffer]:
    """Return where tensor fusion has put the weights in this rank's flat buffers."""
    return [
        Buffer(int(tensor.size), tuple((names[id(each)], offset, tuple(each.shape)) for each, offset, _ in members))
        for tensor, members in sharding.holders(None)
        if all(member.span and id(member.parameter) in names for member in members)
    ]


def _describe_own_part(state: TrainingState, saved: Layout) -> Model:
    """Describe the tensors that this rank holds."""
    tensors, group, saved_degree = state.model.tensors(), topology.tensor_parallel(), saved.tensor_parallel
    names, shards = state.model.names(), state.places.shards
    model = Model()
    splits = Splits(state.model.layer, names, group, shards) if min(group.degree, saved_degree) > 1 else None
    past = (
        _SavedSplits(state.model.layer, names, GroupRank(0, saved_degree), shards)
        if group.degree == 1 < saved_degree
        else None
    )
    first = {}
    for name, tensor in tensors.items():
        place = state.places.of(name, tensor)
        if shard := shards.get(id(tensor)):
            model.aliases |= {key: place.name for key in shard.keys if key != place.name}
            model.reshaped |= {place.name: (shard.shape, place.shape)} if len(shard.shape) != len(place.shape) else {}
            if (known := splits or past) and (blocks := known.blocks(tensor)):
                model.outputs[place.name] = blocks
        model.base |= {place.name} if state.model.is_base(tensor) else set()
        model.transposed |= {name} if _is_transposed(state.model.layer, name, tensor) else set()
        while place.fallback:
            place = place.fallback
        # A later stage's copy of a tied weight goes by the first stage's name.
        first[id(tensor)], shape = place.name, list(tensor.shape)
        rule = past and past.rule(tensor)
        if splits and is_split(tensor) and (cut := splits.cut(tensor)):
            rule, shape[cut.axis] = _rule(cut), cut.size
        model.shapes[place.name] = None if splits and is_split(tensor) and not rule else tuple(shape)
        model.rules |= {place.name: rule} if rule else {}
        model.experts |= {place.name} if is_expert(tensor) else set()
        model.generated[name] = tensor.name
    for name, tensor in (_stock_names(state.model.layer) | state.model.state_dict()).items():
        if first.get(id(tensor), name) != name:
            model.aliases.setdefault(name, first[id(tensor)])
    if isinstance(state.sharding, Stage1) and saved == state.layout:
        sharder = topology.rank_in(topology.hybrid_groups().get_sharding_parallel_group())
        model.buffers[group.rank, topology.pipeline_parallel().rank, sharder.rank] = _buffers(state.sharding, names)
    return model


def describe_model(state: TrainingState, saved: Layout) -> Model:
    """Describe the whole model, for reading a stock checkpoint from the layout `saved`. Call on all ranks."""
    with ranks.together():
        own = pickle.dumps(_describe_own_part(state, saved))
    parts = ranks.gather_distinct([own])
    model = Model()
    for blob in dict.fromkeys(blob for blobs in reversed(parts) for blob in blobs):
        model.add(pickle.loads(blob))
    return model
