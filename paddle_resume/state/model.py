"""This module names a model's weights and buffers, and writes the files that describe the model.

A tensor's name is the same on every layout: it does not depend on wrappers, or on how a pipeline's stages are cut.
"""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import paddle
from paddle.distributed.fleet.meta_parallel import PipelineLayer, SharedLayerDesc

from paddle_resume.distributed.fleet import ranks
from paddle_resume.lineage import is_a, opens_as_hugging_face
from paddle_resume.state import topology
from paddle_resume.state.wrappers import model_chain


def is_expert(tensor: paddle.Tensor) -> bool:
    """Return True if Fleet does not synchronise the tensor's gradients, which is how experts are marked."""
    return bool(getattr(tensor, "no_sync", False))


def is_parameter(tensor: paddle.Tensor) -> bool:
    return isinstance(tensor, paddle.base.framework.EagerParamBase)


class ModelState:
    """This class is a view of a model without Fleet's wrappers. For an adapter, it knows which tensors are the base."""

    def __init__(self, model: paddle.nn.Layer) -> None:
        self._model = model = model_chain(model)[-1]
        # Adapter files use the base model's names, without the wrapper's "model.".
        self.layer = model.model if is_a(model, "LoRAModel", "VeRAModel", "LoKrModel") else model
        self._is_lora = is_a(model, "LoRAModel")
        self._is_peft = self._is_lora or is_a(model, "VeRAModel", "LoKrModel", "PrefixModelForCausalLM")
        # PiSSA and LoRA-GA rewrite the base model, so the script cannot provide it again.
        rewritten = self._is_lora and any(getattr(self._model.lora_config, way, False) for way in ("pissa", "loraga"))
        self.adapter_only = self._is_peft and not rewritten
        self._base: set[int] = set()
        self.find_base(())

    @property
    def index_name(self) -> str | None:
        """The name of the index through which from_pretrained finds the weights, or None if it cannot use them."""
        if opens_as_hugging_face(self._model):
            return None
        if not self._is_peft:
            return "model.safetensors.index.json"
        return "peft_model.safetensors.index.json" if self._is_lora and self.adapter_only else None

    def find_base(self, saved: Collection[str]) -> None:
        """Take an adapter's frozen matrices for its base, except those in `saved`, which were trained at some time.

        Frozen vectors are not part of the base: they are tiny, and BatchNorm's statistics are among them.
        """
        tensors = self.tensors() if self.adapter_only else {}
        frozen = (tensor for name, tensor in tensors.items() if tensor.stop_gradient and name not in saved)
        self._base = {id(tensor) for tensor in frozen if is_parameter(tensor) and tensor.ndim > 1}

    def exclude_from_base(self, trained: Iterable[paddle.Tensor]) -> None:
        """Have these tensors saved from now on. A callback may unfreeze a part of the base for a while."""
        if self._base:
            self._base -= set(map(id, trained))

    def state_dict(self) -> dict[str, paddle.Tensor]:
        """Return the model's own tensors under all their names."""
        # Hooks and overrides may return copies, and loading into those would restore nothing.
        return _rename_stage_tensors(self.layer, dict(paddle.nn.Layer.state_dict(self.layer, use_hook=False)))

    def tensors(self) -> dict[str, paddle.Tensor]:
        """Return each tensor once, by name. A tied weight goes by its first name."""
        first: dict[int, tuple[str, paddle.Tensor]] = {}
        for name, tensor in self.state_dict().items():
            first.setdefault(id(tensor), (name, tensor))
        return dict(first.values())

    def names(self) -> dict[int, str]:
        """Return the first name of each tensor, by the tensor's id."""
        return {id(tensor): name for name, tensor in self.tensors().items()}

    def aliases(self) -> dict[str, str]:
        """Return the first name of a tied weight, by each of its other names. Only an export needs them."""
        first: dict[int, str] = {}
        names = {name: first.setdefault(id(tensor), name) for name, tensor in self.state_dict().items()}
        return {alias: name for alias, name in names.items() if alias != name}

    def is_base(self, tensor: paddle.Tensor) -> bool:
        return id(tensor) in self._base

    def running_values(self) -> dict[str, paddle.Tensor]:
        """Return the tensors that a forward pass may change: buffers and BatchNorm's statistics."""
        return {
            name: tensor
            for name, tensor in self.tensors().items()
            if not is_parameter(tensor) or (tensor.stop_gradient and name.endswith(("_mean", "_variance")))
        }

    def frozen(self) -> dict[str, bool]:
        """Return for each parameter whether it is frozen."""
        return {name: tensor.stop_gradient for name, tensor in self.tensors().items() if is_parameter(tensor)}

    def freeze(self, frozen: Mapping[str, bool]) -> None:
        """Freeze or unfreeze the parameters that `frozen` names."""
        for name, tensor in self.tensors().items():
            if name in frozen:
                tensor.stop_gradient = frozen[name]

    def loaded(self) -> None:
        """Note that the weights were loaded, or PiSSA would derive the adapter anew in the first forward pass."""
        if self._is_lora and not self.adapter_only:
            for layer in self._model.sublayers():
                if getattr(layer, "pissa", False):
                    layer.apply_pissa = True

    def write_description(self, folder: Path) -> None:
        """Write the files that from_pretrained needs beside the weights."""
        model = self._model
        if self._is_lora:
            model.lora_config.save_pretrained(str(folder))
            model = model.model
        elif self._is_peft:
            # These adapters open only from their own pickles.
            model.save_pretrained(str(folder), is_main_process=True)
        if is_a(model, "PretrainedModel"):
            # All of PaddleFleet's models have one class, and their `config` is not the one that built them.
            config = copy.deepcopy(getattr(model, "config_to_save", model.config))
            if not hasattr(model, "config_to_save"):
                config.architectures = [type(model).__name__.removesuffix("Pipe")]
            floats = (parameter for parameter in model.parameters() if parameter.is_floating_point())
            config.dtype = next((str(parameter.dtype).removeprefix("paddle.") for parameter in floats), config.dtype)
            config.save_pretrained(str(folder))
            if model.can_generate() and getattr(model, "generation_config", None) is not None:
                model.generation_config.save_pretrained(str(folder))


def _rename_stage_tensors(model: Any, tensors: dict[str, paddle.Tensor]) -> dict[str, paddle.Tensor]:
    """Return a pipeline stage's tensors under names that do not depend on how the stages were cut."""
    if not isinstance(model, PipelineLayer):
        return tensors
    if type(model).state_dict is not PipelineLayer.state_dict:
        # PaddleNLP's pipeline models give the names that the model has on one device.
        own = set(map(id, tensors.values()))
        named = {name: tensor for name, tensor in model.state_dict().items() if id(tensor) in own}
        seen = set(map(id, named.values()))
        return named | {name: tensor for name, tensor in tensors.items() if id(tensor) not in seen}
    return {_without_chunk(model, name): tensor for name, tensor in tensors.items()}


def _without_chunk(model: Any, name: str) -> str:
    """Return a name with the layer's global number. Virtual stages give a chunk's first layer and an offset."""
    words = name.split(".")
    if model.get_num_virtual_stages() > 1 and len(words) > 2 and words[0].isdigit() and words[1].isdigit():
        return ".".join([str(int(words[0]) + int(words[1])), *words[2:]])
    return name


def _shared_tensors(model: Any) -> Iterator[tuple[tuple[str, str], paddle.Tensor]]:
    """Yield the tensors of a pipeline's shared layers, each with a key that is the same on all stages."""
    for description in model._layers_desc:
        if isinstance(description, SharedLayerDesc) and description.layer_name in model.shared_layers:
            key, layer = description.layer_name, model.shared_layers[description.layer_name]
            attributes = description.shared_weight_attr
            for attribute in [attributes] if isinstance(attributes, str) else attributes:
                if (tensor := getattr(layer, attribute, None)) is not None:
                    yield (key, attribute), tensor
            yield from (((key, name), tensor) for name, tensor in layer.state_dict().items())


def find_tied_copies(model: Any, names: dict[int, str]) -> dict[str, str]:
    """Return the name on the first stage of each tensor that an earlier stage holds too. Call on all ranks."""
    stage, stages = topology.pipeline_parallel()
    if stages == 1:
        return {}
    shared = _shared_tensors(model) if isinstance(model, PipelineLayer) else ()
    own = {key: names[id(tensor)] for key, tensor in shared if id(tensor) in names}
    copies: dict[str, str] = {}
    for earlier, theirs in sorted(ranks.gather((stage, own)), key=lambda report: report[0]):
        for key in (key for key in own if key in theirs and earlier < stage):
            copies.setdefault(own[key], theirs[key])
    return copies
