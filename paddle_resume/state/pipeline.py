"""Names for a pipeline stage's tensors that do not depend on how the stages were cut."""

from collections.abc import Iterator
from typing import Any

import paddle
from paddle.distributed.fleet.meta_parallel import PipelineLayer, SharedLayerDesc

from paddle_resume.distributed import ranks
from paddle_resume.state import topology


def renamed(model: Any, tensors: dict[str, paddle.Tensor]) -> dict[str, paddle.Tensor]:
    if not isinstance(model, PipelineLayer):
        return tensors
    if type(model).state_dict is not PipelineLayer.state_dict:
        # PaddleNLP's pipeline models give the names that the model has on one card.
        own = set(map(id, tensors.values()))
        named = {name: tensor for name, tensor in model.state_dict().items() if id(tensor) in own}
        seen = set(map(id, named.values()))
        return named | {name: tensor for name, tensor in tensors.items() if id(tensor) not in seen}
    return {_without_chunk(model, name): tensor for name, tensor in tensors.items()}


def _without_chunk(model: Any, name: str) -> str:
    """With virtual stages, a layer goes by its chunk's first layer and its place in the chunk."""
    words = name.split(".")
    if model.get_num_virtual_stages() > 1 and len(words) > 2 and words[0].isdigit() and words[1].isdigit():
        return ".".join([str(int(words[0]) + int(words[1])), *words[2:]])
    return name


def _shared(model: Any) -> Iterator[tuple[tuple[str, str], paddle.Tensor]]:
    """The tensors of shared layers, each with what all stages call it."""
    for description in model._layers_desc:
        if isinstance(description, SharedLayerDesc) and description.layer_name in model.shared_layers:
            key, layer = description.layer_name, model.shared_layers[description.layer_name]
            attributes = description.shared_weight_attr
            for attribute in [attributes] if isinstance(attributes, str) else attributes:
                if (tensor := getattr(layer, attribute, None)) is not None:
                    yield (key, attribute), tensor
            yield from (((key, name), tensor) for name, tensor in layer.state_dict().items())


def tied_copies(model: Any, names: dict[int, str]) -> dict[str, str]:
    """Collective. For each tensor that an earlier stage holds too, the name that it has on the first."""
    stage, stages = topology.pipeline_seat()
    if stages == 1:
        return {}
    shared = _shared(model) if isinstance(model, PipelineLayer) else ()
    own = {key: names[id(tensor)] for key, tensor in shared if id(tensor) in names}
    copies: dict[str, str] = {}
    for earlier, theirs in sorted(ranks.gather((stage, own)), key=lambda report: report[0]):
        for key in (key for key in own if key in theirs and earlier < stage):
            copies.setdefault(own[key], theirs[key])
    return copies
