"""This module has the tiny models that tests train."""

import random

import numpy as np
import paddle
from paddle import nn
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

from tests.kit import hosted


class Net(nn.Layer):
    """This model has one of everything that a resume can get wrong."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 8)
        self.norm = nn.BatchNorm1D(8)
        self.late = nn.Linear(8, 8)  # like a rarely chosen expert, it has a gradient only now and then
        self.never = nn.Linear(2, 2)
        self.last = nn.Linear(8, 1)
        self.register_buffer("calls", paddle.zeros([], "int64"))

    def forward(self, x, labels):
        hidden = self.first(x)
        hidden = hidden + self.norm(paddle.concat([hidden, hidden * 0.5]))[: len(x)]
        hidden = nn.functional.dropout(hidden, 0.2, training=self.training)
        with get_rng_state_tracker().rng_state("local_seed"):
            hidden = nn.functional.dropout(hidden, 0.2, training=self.training)
        # Evaluation draws too.
        hidden = hidden * (1 + 0.01 * random.random() + 0.01 * np.random.rand()) + 0.001 * int(self.calls)
        if int(self.calls) in (6, 10, 11, 20):
            hidden = self.late(hidden)
        if self.training:
            self.calls = self.calls + 1
        output = self.last(hidden.tanh())
        return ((output - labels) ** 2).mean(), output


class Smooth(nn.Layer):
    """This model draws nothing and keeps no statistics, so all layouts compute the same function."""

    def __init__(self, width=8):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 7), nn.Tanh(), nn.Linear(7, 1))

    def forward(self, x, labels):
        output = self.layers(x)
        return ((output - labels) ** 2).mean(), output


class Dropping(Smooth):
    """Each rank draws its own dropout masks, and has no other state of its own."""

    def forward(self, x, labels):
        with get_rng_state_tracker().rng_state("local_seed"):
            return super().forward(nn.functional.dropout(x, 0.2, training=self.training), labels)


class Wide(Smooth):
    """This model is large enough to be saved from views of its tensors, and over several checksum blocks."""

    def __init__(self):
        super().__init__(width=150_000)


class Half(Smooth):
    def __init__(self, width=8):
        super().__init__(width)
        self.to(dtype="bfloat16")

    def forward(self, x, labels):
        # The CPU has no half-precision matmul.
        with paddle.amp.auto_cast(False):
            for layer in self.layers[::2]:
                x = (x.astype("float32") @ layer.weight.astype("float32") + layer.bias.astype("float32")).tanh()
            return ((x - labels) ** 2).mean(), x


class Experts(nn.Layer):
    """This model spreads six experts over `degree` ranks. Gloo has no all-to-all, so each rank routes to its own."""

    def __init__(self, numbering, rank=0, degree=1, width=8):
        super().__init__()
        self.shared = nn.Sequential(nn.Linear(4, width), nn.Linear(width, 8))
        self.last = nn.Linear(8, 1)
        self.experts = nn.LayerList()
        self.register_buffer("routed", paddle.zeros([1]))
        for index in range(6):
            if index * degree // 6 == rank:
                expert = nn.Linear(8, 8)
                expert.weight.set_value(expert.weight + 0.1 * index)
                for parameter in expert.parameters():
                    parameter.no_sync = degree > 1
                self.experts.append(expert)
            elif numbering == "global":
                self.experts.append(None)

    def forward(self, x, labels):
        hidden = self.shared(x)
        self.routed.set_value(self.routed + x.abs().sum())
        hidden = sum(expert(hidden).tanh() for expert in self.experts if expert is not None)
        output = self.last(nn.functional.dropout(hidden, 0.1, training=self.training)) + 0.001 * self.routed.clone()
        return ((output - labels) ** 2).mean(), output


def llama(**changes):
    classes = hosted.module("transformers")
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    sizes |= {"fuse_rms_norm": False} if hosted.IS_FORMERS else {}  # it has no kernel for the CPU
    config = classes.LlamaConfig(**sizes, num_attention_heads=2, max_position_embeddings=16, **changes)
    return classes.LlamaForCausalLM(config)


def lora(base_seed=7, **changes):
    """Return a new adapter on a base model that is the same every time."""
    peft = hosted.module("peft")
    state = paddle.get_rng_state()
    paddle.seed(base_seed)
    base = llama()
    paddle.set_rng_state(state)
    config = peft.LoRAConfig(
        target_modules=[".*q_proj.*", ".*v_proj.*"], r=2, lora_dropout=0.2, dtype="float32", **changes
    )
    model = peft.LoRAModel(base, config)
    model.mark_only_lora_as_trainable()
    return model
