"""This module reads a PaddleFormers model's rules for converting its weights to Hugging Face's layout.

A rule is a line such as `layers.$LAYER_ID.mlp.up_gate_proj.weight -> gate_proj.weight, up_proj.weight, fused_ffn`.
The rules are the only place where such a model says which of its weights are fused, and how. A checkpoint records them
as text, so that a save resolves nothing and an export needs no Paddle.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from paddle_resume.formats.export import rule_record

Blocks = tuple[int, ...]

# Each rank holds its part of gate beside its part of up. Query, key and value lie head by head, so they cut evenly.
_FUSIONS: dict[str, Blocks] = {"fused_ffn": (1, 1), "fused_qkv": (1,)}
# With one of these settings, the host's save_pretrained does more than apply the rules.
_BEYOND_RULES = ("using_sonic_moe", "mtp_num_layers")


def short_name(name: str) -> str:
    """Return the last two words of a weight's name, which all layers and pipeline stages share."""
    return ".".join(name.strip().removesuffix("^T").split(".")[-2:])


def _has_rules(layer: Any) -> bool:
    # PaddleFleet's models share one class, and get their rules as an attribute.
    return "_gen_inv_aoa_config" in vars(layer) or hasattr(type(layer), "_gen_inv_aoa_config")


def _generate(owner: Any, config: Any) -> list[str]:
    return list(owner._gen_inv_aoa_config(config)["aoa_statements"])


def rules_of(model: Any) -> list[str]:
    """Return the rules of the first layer in the model that has any, or none if the layer fails to give them."""
    owner = next(filter(_has_rules, model.sublayers(include_self=True)), None)
    try:
        return [] if owner is None else _generate(owner, owner.config)
    except Exception:  # training needs no rules, and `record` keeps the cause
        return []


def record(model: Any) -> dict[str, Any]:
    """Return the values that an export to Hugging Face's layout needs, or that tell it why there can be none."""
    if not _has_rules(model):
        return {}
    try:
        rules = _generate(model, model.config)
        if obstacle := _find_obstacle(model, rules):
            return rule_record.pack_obstacle(obstacle)
        return rule_record.pack(rules, _find_folded(model))
    except Exception as error:  # only the export may fail
        return rule_record.pack_obstacle(f"asking the model for them raised {type(error).__name__}: {error}")


def _find_obstacle(model: Any, rules: list[str]) -> str | None:
    """Return why the rules alone would not convert a checkpoint's whole tensors, or None."""
    if setting := next((name for name in _BEYOND_RULES if getattr(model.config, name, None)), None):
        return f"with {setting}, the rules are only a part of the conversion"
    if getattr(model.config, "tensor_model_parallel_size", 1) > 1:
        whole = copy.copy(model.config)
        whole.tensor_model_parallel_size = 1
        if _generate(model, whole) != rules:
            return "they depend on the tensor-parallel degree"
    return None


def _find_folded(model: Any) -> Iterator[str]:
    """Yield the short names of the stacks of experts that their layers present to the rules as matrices."""
    # Paddle's own walk over the layers is several times slower, which shows with thousands of experts.
    for key, layer in model._sub_layers.items():
        if layer is None:
            continue
        yield from _find_folded(layer)
        stacks = {name: each for name, each in layer._parameters.items() if each is not None and each.ndim > 2}
        for name, shard in (layer.sharded_state_dict() if stacks else {}).items():
            if name in stacks and len(shard.local_shape) != stacks[name].ndim:
                if tuple(shard.local_shape[1:]) != (stacks[name].shape[-1],):
                    raise ValueError(f"{key}.{name} is reshaped to {list(shard.local_shape)}")
                yield f"{key}.{name}"


def find_blocks(rules: Iterable[str]) -> dict[str, Blocks]:
    """Return by short name the relative sizes of each weight's blocks, unless the rules leave doubt about it."""
    found: dict[str, set[Blocks | None]] = defaultdict(set)
    for rule in rules:
        sources, _, rest = rule.partition("->")
        words = [word.strip() for word in rest.split(",") if "=" not in word]
        is_plain = len(words) == 1 and "," not in sources
        for source in sources.split(","):
            found[short_name(source)].add((1,) if is_plain else next(filter(None, map(_FUSIONS.get, words)), None))
    return {name: blocks for name, (blocks, *others) in found.items() if blocks and not others}
