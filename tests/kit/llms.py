"""Tiny PaddleNLP models, built for whatever layout Fleet has been set up with."""

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.utils.sequence_parallel_utils import register_sequence_parallel_allreduce_hooks

from paddle_resume import ShardingIO
from tests.kit import hosted

transformers, peft = hosted.module("transformers"), hosted.module("peft")

SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 16,
    "seq_length": 8,
    "tensor_parallel_output": False,
    "initializer_range": 0.2,
}
FUSED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}


def groups():
    return getattr(fleet.fleet, "_hcg", None)


def _build(family, *, virtual=1, splits_sequences=False, **changes):
    config = getattr(transformers, f"{family}Config")(**SIZES | changes)
    for name in FUSED.keys() & changes.keys():  # the constructor drops these
        setattr(config, name, changes[name])
    pipelined = False
    if hosted.IS_FORMERS:
        config.fuse_rms_norm = False  # it has no kernel for the CPU
        config.tensor_model_parallel_size = groups().get_model_parallel_world_size() if groups() else 1
        config.tensor_parallel_degree = config.tensor_model_parallel_size
    if groups():
        config.tensor_parallel_degree = groups().get_model_parallel_world_size()
        config.tensor_parallel_rank = groups().get_model_parallel_rank()
        pipelined = groups().get_pipe_parallel_world_size() > 1
    if config.tensor_parallel_degree > 1:
        config.sequence_parallel = splits_sequences
        tracker = fleet.meta_parallel.get_rng_state_tracker()
        tracker.add("model_parallel_rng", int(paddle.randint(1000, 10**6, [])) + config.tensor_parallel_rank)
    config.virtual_pp_degree = virtual if pipelined else 1
    model = getattr(transformers, f"{family}ForCausalLM{'Pipe' * pipelined}")(config)
    if config.sequence_parallel:
        register_sequence_parallel_allreduce_hooks(model, 1, False)
    return model


def llama(**changes):
    return _build("Llama", **{"num_key_value_heads": 2} | changes)


def qwen2(**changes):
    return _build("Qwen2", **{"num_key_value_heads": 2, "pad_token_id": 0} | changes)


def gpt(dropout=0.0, **changes):
    return _build(
        "GPT", hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout, ignore_index=-100, **changes
    )


def qwen2_moe():
    # Its gate counts on older Paddles, in which the sum of int32 is int32.
    paddle.cumsum = lambda x, axis=None, dtype=None: paddle.tensor.cumsum(x, axis, dtype or x.dtype)
    sizes = {"num_experts": 4, "moe_intermediate_size": 6, "shared_expert_intermediate_size": 6}
    model = _build("Qwen2Moe", num_key_value_heads=2, num_experts_per_tok=2, pad_token_id=0, **sizes)
    for layer in model.qwen2_moe.layers:
        # It starts as a constant, which leaves the routing to rounding.
        layer.mlp.gate.weight.set_value(paddle.randn(layer.mlp.gate.weight.shape))
        # Paddle 3.3 lets a gradient of ones through the boolean mask, whatever the batch size.
        layer.mlp.gate.register_forward_post_hook(lambda gate, inputs, out: (*out[:2], out[2].detach(), *out[3:]))
    average_expert_gradients(model, layer.mlp.expert_parallel_degree)
    return model


def average_expert_gradients(model, degree):
    """An expert gets the sum of the ranks' gradients, and all else their mean. That would differ between degrees."""

    def average(gradient):
        gradient.detach().scale_(1 / degree)

    for parameter in model.parameters():
        if getattr(parameter, "no_sync", False):
            parameter.register_hook(average)


def lora(base_folder):
    """An adapter on every kind of parallel layer, over a base that a folder gives on any layout."""
    base = llama(**FUSED)
    ShardingIO(base).load(base_folder, weights_only=True)
    targets = [".*qkv_proj.*", ".*gate_up_fused_proj.*", ".*down_proj.*"]
    model = peft.LoRAModel(base, peft.LoRAConfig(target_modules=targets, r=2, lora_dropout=0.0, dtype="float32"))
    model.mark_only_lora_as_trainable()
    return model
