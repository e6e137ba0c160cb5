"""This module has small hand-written models, which build themselves for the layout that Fleet has set up."""

import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer, SharedLayerDesc

from paddle_resume import declare_experts, declare_split
from tests.kit import hosted
from tests.kit.llms import average_expert_gradients, groups


class Cast(nn.Linear):
    """This layer computes in float32, since the CPU has no half-precision matmul."""

    def forward(self, x):
        with paddle.amp.auto_cast(False):
            y = x @ self.weight.astype("float32")
            return y if self.bias is None else y + self.bias.astype("float32")


def _loss(output, labels):
    with paddle.amp.auto_cast(False):
        return ((output - labels.astype("float32")) ** 2).mean()


class Gated(nn.Layer):
    """Under tensor parallel, this model splits a fused weight by hand."""

    def __init__(self, declared=True, width=48, dtype="float32", blocks=2):
        super().__init__()
        self.group = groups() and groups().get_model_parallel_group()
        degree = self.group.nranks if self.group else 1
        self.gate_up = Cast(4, 2 * width // degree, bias_attr=False)
        self.down = Cast(width // degree, 7, bias_attr=False)
        self.last = Cast(7, 1)
        self.to(dtype=dtype)  # on the CPU, paddle.amp.decorate leaves a model as it is
        for weight, axis, count in [(self.gate_up.weight, 1, 2), (self.down.weight, 0, 1)] * (degree > 1):
            weight.set_value((weight.astype("float32") * (1 + 0.1 * self.group.rank)).astype(dtype))
            weight.is_distributed, weight.true_split = True, (axis, count)
            if declared:
                declare_split(weight, axis, (1,) * min(count, blocks))

    def forward(self, x, labels):
        with paddle.amp.auto_cast(False):
            gate, up = self.gate_up(x.astype("float32")).chunk(2, -1)
            hidden = self.down(gate.tanh() * up)
            if self.group and self.group.nranks > 1:
                hidden = mp_ops._mp_allreduce(hidden, group=self.group)
            output = self.last(hidden.tanh())
        return _loss(output, labels), output


class Mixture(nn.Layer):
    """Every sample visits all of twelve experts, which each rank numbers from 0: in a list, or along an axis."""

    def __init__(self, stacked=False, declared=True):
        super().__init__()
        self.group = groups().get_data_parallel_group() if groups() else dist.is_initialized() and dist.get_group()
        rank, self.degree = (self.group.rank, self.group.nranks) if self.group and self.group.nranks > 1 else (0, 1)
        count = 12 // self.degree
        self.first = rank * count
        self.shared = nn.Linear(4, 5)
        self.experts = nn.LayerList([] if stacked else [nn.Linear(5, 1) for _ in range(count)])
        self.stack = self.create_parameter([count, 5, 1]) if stacked else None
        for parameter in [self.stack] if stacked else self.experts.parameters():
            parameter.set_value(parameter + 0.1 * rank)
            parameter.no_sync = self.degree > 1
        if declared:
            declare_experts(self.stack if stacked else self.experts, self.first, 12)
        average_expert_gradients(self, self.degree)

    def _exchange(self, tensor):
        if self.degree == 1:
            return tensor
        return hosted.module("transformers.moe_layer")._AllToAll.apply(tensor, self.group)

    def forward(self, x, labels):
        everyones = self._exchange(paddle.stack([self.shared(x)] * self.degree))
        outputs = [expert(everyones) for expert in self.experts] or [everyones @ each for each in self.stack.unbind()]
        # The weights tell the experts apart, so that a mix-up changes the loss.
        summed = sum(output.tanh() / (1 + number) for number, output in enumerate(outputs, self.first))
        output = self._exchange(summed).sum(0)
        return _loss(output, labels), output


class PerToken(nn.Layer):
    """No token looks at another, so a sequence can be cut between ranks in any way."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(32, 6), nn.Tanh(), nn.Linear(6, 32))
        # Fleet adds up the gradients of a sequence's parts.
        self.parts = groups().get_sep_parallel_world_size() if groups() else 1

    def forward(self, input_ids, labels):
        loss = nn.functional.cross_entropy(self.layers(input_ids), labels)
        return (loss / self.parts + (loss - loss / self.parts).detach(),)


class Chain(PipelineLayer):
    """This is Fleet's own kind of pipeline, with a weight that its first and last layer share."""

    def __init__(self, virtual=None, cuts="layer:Linear"):
        shared = SharedLayerDesc("ends", nn.Linear, None, "weight", 4, 4, bias_attr=False)
        super().__init__(
            [shared, *(LayerDesc(nn.Linear, 4, 4) for _ in range(4)), shared],
            topology=groups().topology(),
            seg_method=cuts,
            loss_fn=_loss,
            num_virtual_pipeline_stages=virtual,
        )

    @staticmethod
    def _prepare_pipeline_inputs_func(batches):
        return [[batch[key] for batch in batches] for key in ("x", "labels")]
