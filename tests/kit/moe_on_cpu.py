"""A job names this file in custom_register_path, to train ERNIE 4.5 MoE on the CPU.

Only the routing is replaced: every expert sees all tokens of its group, and the gate weighs the results. The
parameters, their names and their ranks are the host's.
"""

import paddle
import paddle.distributed as dist
from paddleformers.transformers.ernie4_5_moe.modeling import Ernie4_5_MoeSparseMoeBlock as Block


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


def mix(block, tokens, shares):
    held = ((number, expert) for number, expert in enumerate(block.experts) if expert is not None)
    return sum(expert(tokens) * shares[:, number : number + 1] for number, expert in held)


def mix_over_ranks(block, tokens, shares):
    dist.all_gather_object(counts := [], len(tokens), block.group)
    before, after = sum(counts[: block.rank]), sum(counts[block.rank + 1 :])
    padded = (paddle.nn.functional.pad(each, [before, after, 0, 0]) for each in (tokens, shares))
    mixed = mix(block, *(SumOverRanks.apply(each, block.group) for each in padded))
    return SumOverRanks.apply(mixed, block.group)[before : before + len(tokens)]


def forward(block, hidden):
    tokens = hidden.flatten(0, -2)
    logits = tokens @ block.gate.weight
    shares = paddle.nn.functional.softmax(logits)
    mixed = (mix_over_ranks if block.world_size > 1 else mix)(block, tokens, shares)
    return (mixed + block.shared_experts(tokens)).reshape(hidden.shape), shares, None, logits


Block.forward = forward
