"""This module defines a mixture-of-experts layer whose experts are spread over all ranks."""

from typing import Any

import paddle
import paddle.distributed as dist
from paddle import nn

from paddle_resume import declare_experts

CHOSEN = 2  # experts for each token


def _all_to_all(sent: paddle.Tensor) -> paddle.Tensor:
    received = paddle.empty_like(sent)
    dist.stream.alltoall_single(received, sent.contiguous(), None, None, dist.get_group(), True, True)
    return received


class _Exchange(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context: Any, sent: paddle.Tensor) -> paddle.Tensor:
        return _all_to_all(sent)

    @staticmethod
    def backward(context: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        return _all_to_all(gradient)


class Mixture(nn.Layer):
    """A layer of experts that drops no token, so that its result does not depend on the number of ranks."""

    def __init__(self, width: int, total: int) -> None:
        super().__init__()
        self.degree = dist.get_world_size()
        own = total // self.degree
        first = dist.get_rank() * own
        self.router = nn.Linear(width, total, bias_attr=False)
        # Every rank draws the weights of all experts, so that one seed gives one model at any degree.
        drawn = [nn.Sequential(nn.Linear(width, width), nn.Silu(), nn.Linear(width, width)) for _ in range(total)]
        self.experts = nn.LayerList(drawn[first : first + own])
        # Each rank numbers its experts from 0. This is what lets a checkpoint move to another degree.
        declare_experts(self.experts, first=first, total=total)
        for parameter in self.experts.parameters():
            parameter.no_sync = self.degree > 1

    def _exchange(self, tensor: paddle.Tensor) -> paddle.Tensor:
        return _Exchange.apply(tensor) if self.degree > 1 else tensor

    def forward(self, hidden: paddle.Tensor) -> paddle.Tensor:
        tokens = hidden.flatten(0, -2)
        scores = nn.functional.softmax(self.router(tokens))
        routed = (scores >= scores.topk(CHOSEN)[0][:, -1:]).astype(scores.dtype).detach()
        sent = routed.T.unsqueeze(-1) * tokens
        received = self._exchange(sent.reshape([self.degree, len(self.experts), *tokens.shape]))
        outputs = paddle.stack([expert(received[:, index]) for index, expert in enumerate(self.experts)], axis=1)
        returned = self._exchange(outputs).reshape(sent.shape)
        return ((scores * routed).T.unsqueeze(-1) * returned).sum(0).reshape(hidden.shape)
