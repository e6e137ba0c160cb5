"""A model's weights and buffers by name, and the files that describe the model."""

import copy
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import paddle

from paddle_resume.lineage import is_a, opens_as_hugging_face
from paddle_resume.state import pipeline
from paddle_resume.state.wrappers import model_chain


def is_expert(tensor: paddle.Tensor) -> bool:
    return bool(getattr(tensor, "no_sync", False))


def is_parameter(tensor: paddle.Tensor) -> bool:
    return isinstance(tensor, paddle.base.framework.EagerParamBase)


class ModelState:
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
        """The index through which from_pretrained finds the weights, if it can use them."""
        if opens_as_hugging_face(self._model):
            return None
        if not self._is_peft:
            return "model.safetensors.index.json"
        return "peft_model.safetensors.index.json" if self._is_lora and self.adapter_only else None

    def find_base(self, saved: Collection[str]) -> None:
        """An adapter's base is its frozen matrices, but for those that a checkpoint holds because they were trained.

        Frozen vectors are not part of it: they are tiny, and BatchNorm's statistics are among them.
        """
        tensors = self.tensors() if self.adapter_only else {}
        frozen = (tensor for name, tensor in tensors.items() if tensor.stop_gradient and name not in saved)
        self._base = {id(tensor) for tensor in frozen if is_parameter(tensor) and tensor.ndim > 1}

    def exclude_from_base(self, trained: Iterable[paddle.Tensor]) -> None:
        """A callback may unfreeze a part of the base for a while."""
        if self._base:
            self._base -= set(map(id, trained))

    def state_dict(self) -> dict[str, paddle.Tensor]:
        # Hooks and overrides may hand out copies, and loading into those would restore nothing.
        return pipeline.renamed(self.layer, dict(paddle.nn.Layer.state_dict(self.layer, use_hook=False)))

    def tensors(self) -> dict[str, paddle.Tensor]:
        """Each tensor once. Tied weights go by their first name."""
        first: dict[int, tuple[str, paddle.Tensor]] = {}
        for name, tensor in self.state_dict().items():
            first.setdefault(id(tensor), (name, tensor))
        return dict(first.values())

    def aliases(self) -> dict[str, str]:
        """Each further name of a tied weight, with its first. A load needs none of them, but an export does."""
        first: dict[int, str] = {}
        names = {name: first.setdefault(id(tensor), name) for name, tensor in self.state_dict().items()}
        return {alias: name for alias, name in names.items() if alias != name}

    def is_base(self, tensor: paddle.Tensor) -> bool:
        return id(tensor) in self._base

    def running_values(self) -> dict[str, paddle.Tensor]:
        """The tensors that a forward pass may change: buffers and BatchNorm's statistics."""
        return {
            name: tensor
            for name, tensor in self.tensors().items()
            if not is_parameter(tensor) or (tensor.stop_gradient and name.endswith(("_mean", "_variance")))
        }

    def frozen(self) -> dict[str, bool]:
        return {name: tensor.stop_gradient for name, tensor in self.tensors().items() if is_parameter(tensor)}

    def freeze(self, frozen: Mapping[str, bool]) -> None:
        for name, tensor in self.tensors().items():
            if name in frozen:
                tensor.stop_gradient = frozen[name]

    def loaded(self) -> None:
        """PiSSA would derive the adapter anew in the first forward pass."""
        if self._is_lora and not self.adapter_only:
            for layer in self._model.sublayers():
                if getattr(layer, "pissa", False):
                    layer.apply_pissa = True

    def write_description(self, folder: Path) -> None:
        """What from_pretrained needs beside the weights."""
        model = self._model
        if self._is_lora:
            model.lora_config.save_pretrained(str(folder))
            model = model.model
        elif self._is_peft:
            # These adapters open only from their own pickles.
            model.save_pretrained(str(folder), is_main_process=True)
        if is_a(model, "PretrainedModel"):
            config = copy.deepcopy(model.config)
            config.architectures = [type(model).__name__.removesuffix("Pipe")]
            floats = (parameter for parameter in model.parameters() if parameter.is_floating_point())
            config.dtype = next((str(parameter.dtype).removeprefix("paddle.") for parameter in floats), config.dtype)
            config.save_pretrained(str(folder))
            if model.can_generate():
                model.generation_config.save_pretrained(str(folder))
