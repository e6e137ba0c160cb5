"""This module recognises fused weights, whose blocks lie side by side, so that rows cannot be added at their end."""

import re

import paddle

from paddle_resume.state import conversion
from paddle_resume.state.splits import split_of

# Without tensor parallel, the hosts' models show a fusion by nothing but these names.
_FUSED_NAME = re.compile(r"fused|qkv|kv_|query_key_value|gate_up|up_gate|c_attn|in_proj|w_pack|h_to_4h", re.IGNORECASE)


def is_fused(model: paddle.nn.Layer, name: str, tensor: paddle.Tensor, axis: int) -> bool:
    """Return True if an axis of the model's tensor `name` consists of several blocks, such as gate and up."""
    if declared := split_of(tensor):
        return declared.axis == axis and len(declared.blocks) > 1
    short = conversion.short_name(name)
    if axis != tensor.ndim - 1 or short.endswith("lora_A"):  # only a layer's outputs are fused
        return False
    return bool(_FUSED_NAME.search(short)) or len(conversion.find_blocks(conversion.rules_of(model)).get(short, ())) > 1
