"""This module reads a PaddleFormers model's rules for converting its weights to Hugging Face's layout.

A rule is a line such as `layers.$LAYER_ID.mlp.up_gate_proj.weight -> gate_proj.weight, up_proj.weight, fused_ffn`.
The rules are the only place where such a model says which of its weights are fused, and how.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

Blocks = tuple[int, ...]

# Each rank holds its part of gate beside its part of up. Query, key and value lie head by head, so they cut evenly.
_FUSIONS: dict[str, Blocks] = {"fused_ffn": (1, 1), "fused_qkv": (1,)}


def short_name(name: str) -> str:
    """Return the last two words of a weight's name, which all layers and pipeline stages share."""
    return ".".join(name.strip().removesuffix("^T").split(".")[-2:])


def rules_of(model: Any) -> list[str]:
    """Return the rules of the first layer in the model that has any."""
    layers = model.sublayers(include_self=True)
    owner = next((layer for layer in layers if hasattr(type(layer), "_gen_inv_aoa_config")), None)
    return [] if owner is None else list(owner._gen_inv_aoa_config(owner.config)["aoa_statements"])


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
