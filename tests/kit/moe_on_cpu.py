"""A job names this file in custom_register_path, to train ERNIE 4.5 MoE on the CPU.

Only the routing is replaced: every expert sees all tokens of its group, and the gate weighs the results. The
parameters, their names and their ranks are the host's.
"""

from functools import partial

import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddleformers.transformers.ernie4_5_moe.modeling import Ernie4_5_MoeSparseMoeBlock as Block
from paddleformers.utils import moe_hybrid_parallel_optimizer


class SumOverRanks(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, tensor, group):
        context.group = group
        dist.all_reduce(total := tensor.clone(), group=group)
        return total

    @staticmethod
    def backward(context, gradient):
        dist.all_reduce(total := gradient.clone(), group=context.group)
        return total


def on_all_tokens(work, group, *inputs):
    """Give each rank's `work` the rows of the whole group, and return the sum of the results for its own rows."""
    dist.all_gather_object(counts := [], len(inputs[0]), group)
    before, after = sum(counts[: group.rank]), sum(counts[group.rank + 1 :])
    padded = (paddle.nn.functional.pad(each, [before, after, 0, 0]) for each in inputs)
    result = work(*(SumOverRanks.apply(each, group) for each in padded))
    return SumOverRanks.apply(result, group)[before : before + len(inputs[0])]


def mix(block, tokens, shares):
    held = ((number, expert) for number, expert in enumerate(block.experts) if expert is not None)
    return sum(expert(tokens) * shares[:, number : number + 1] for number, expert in held)


def mix_over_ranks(block, tokens, shares):
    if block.is_mp_moe:  # the ranks have the same tokens
        mixed = mix(block, *(mp_ops._c_identity(each, block.group) for each in (tokens, shares)))
        return mp_ops._mp_allreduce(mixed, group=block.group)
    return on_all_tokens(partial(mix, block), block.group, tokens, shares)


def forward(block, hidden):
    tokens = hidden.flatten(0, -2)
    logits = tokens @ block.gate.weight
    shares = paddle.nn.functional.softmax(logits)
    mixed = (mix_over_ranks if block.world_size > 1 else mix)(block, tokens, shares)
    return (mixed + block.shared_experts(tokens)).reshape(hidden.shape), shares, None, logits


Block.forward = forward


def build(block, config, layer_idx):
    """With expert_model_parallel_size, spread and mark the experts as the host's layers for GPUs do."""
    groups = getattr(fleet.fleet, "_hcg", None)
    if is_spread := hasattr(groups, "expert_parallel_group"):
        config.moe_group = groups.expert_parallel_group
    host_build(block, config, layer_idx)
    for parameter in block.experts.parameters() if is_spread else ():
        parameter.color = {"color": "moe_expert", "group": groups.expert_grad_comm_group}
        parameter.is_moe_param = parameter.is_distributed = True


host_build, Block.__init__ = Block.__init__, build
# Paddle 3.3 lacks this class, and the host passes None to isinstance().
moe_hybrid_parallel_optimizer.MuonShardingOptimizer = type("Missing", (), {})
