"""A small model that follows PaddleFleet's conventions, since that package needs a GPU.

It is a pipeline even on one rank. Its parallel layers are its own, and only sharded_state_dict() tells their split.
Experts are stacked, and described as matrices. The tied head changes its name with the number of stages. The conversion
rules hang on the instance, `config` is not the configuration to save, and dropout draws from a tracker of its own.
"""

import contextlib
import sys
import zlib
from types import SimpleNamespace

import numpy as np
import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer, SharedLayerDesc
from paddle.distributed.flex_checkpoint.dcp.sharded_weight import build_sharded_state_dict, shard_weight
from paddleformers.transformers import PretrainedConfig, PretrainedModel

from tests.kit.moe_on_cpu import on_all_tokens

VOCABULARY, HIDDEN, INNER, EXPERTS, LAYERS = 16, 8, 12, 4, 2
RULES = [
    "model.layers.$LAYER_ID.mlp.up_gate_proj.weight -> model.layers.$LAYER_ID.mlp.gate_proj.weight, "
    "model.layers.$LAYER_ID.mlp.up_proj.weight, fused_ffn"
]


def of_paddlefleet(method):
    method.__module__ = "paddlefleet.layers"
    return method


def _tensor_group():
    return fleet.get_hybrid_communicate_group().get_model_parallel_group()


def _parameter(layer, label, shape, group, axis=0, blocks=1):
    """Return this rank's part of a weight that is the same on every layout."""
    whole = np.random.default_rng(zlib.crc32(label.encode())).normal(0, 0.3, shape).astype("float32")
    rank, count = (group.rank, group.nranks) if group else (0, 1)
    own = np.concatenate([np.split(block, count, axis)[rank] for block in np.split(whole, blocks, axis)], axis)
    parameter = layer.create_parameter(own.shape, default_initializer=nn.initializer.Assign(own))
    parameter.is_distributed = count > 1
    return parameter


class Tracker:
    def __init__(self):
        generator = paddle.base.core.Generator()
        generator.manual_seed(2718 + paddle.distributed.get_rank())
        self.states_ = {"model-parallel-rng": generator.get_state()}

    @contextlib.contextmanager
    def fork(self):
        generator = paddle.base.core.default_cpu_generator()
        outside = generator.get_state()
        generator.set_state(self.states_["model-parallel-rng"])
        yield
        self.states_["model-parallel-rng"] = generator.get_state()
        generator.set_state(outside)


class Split(nn.Layer):
    def __init__(self, label, shape, axis, blocks=1):
        super().__init__()
        self.axis, self.group = axis, _tensor_group()
        self.weight = _parameter(self, label, shape, self.group, axis, blocks)

    def spread(self, x):
        return mp_ops._c_identity(x, self.group) if self.group.nranks > 1 else x

    def summed(self, x):
        return mp_ops._mp_allreduce(x, group=self.group) if self.group.nranks > 1 else x

    @of_paddlefleet
    def sharded_state_dict(self, structured_name_prefix=""):
        rules = {"weight": self.axis} if self.group.nranks > 1 else None
        return build_sharded_state_dict({"weight": self.weight}, rules, structured_name_prefix)


class Embedding(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embed_tokens = Split("embedding", (VOCABULARY, HIDDEN), 0)

    @property
    def embedding_weight(self):
        return self.embed_tokens.weight

    def forward(self, ids):
        table = self.embed_tokens
        own = nn.functional.one_hot(ids.flatten(), VOCABULARY).chunk(table.group.nranks, -1)[table.group.rank]
        return table.summed(own @ table.weight)


class Head(Split):
    def __init__(self):
        super().__init__("embedding", (VOCABULARY, HIDDEN), 0)

    @property
    def embedding_weight(self):
        return self.weight

    def forward(self, x):
        logits = self.spread(x) @ self.weight.T
        return mp_ops._c_concat(logits, self.group) if self.group.nranks > 1 else logits


class GroupedExperts(nn.Layer):
    def __init__(self, label):
        super().__init__()
        groups = fleet.get_hybrid_communicate_group()
        self.group = getattr(groups, "expert_parallel_group", None)
        self.weight1 = _parameter(self, label + "1", (EXPERTS, HIDDEN, INNER), self.group)
        self.weight2 = _parameter(self, label + "2", (EXPERTS, INNER, HIDDEN), self.group)
        for parameter in self.parameters() if self.group else ():
            parameter.color = {"color": "moe_expert", "group": groups.expert_grad_comm_group}
            parameter.no_sync = parameter.is_moe_param = True

    def mix(self, x, shares):
        first = len(self.weight1) * (self.group.rank if self.group else 0)
        each = paddle.tanh(x.unsqueeze(0) @ self.weight1) @ self.weight2
        return (each * shares.T[first : first + len(each)].unsqueeze(-1)).sum(0)

    def forward(self, x, shares):
        return on_all_tokens(self.mix, self.group, x, shares) if self.group else self.mix(x, shares)

    @of_paddlefleet
    def sharded_state_dict(self, structured_name_prefix=""):
        matrices = {}
        for name, stack in self.state_dict().items():
            matrices[structured_name_prefix + name] = matrix = stack.reshape([-1, stack.shape[-1]])
            matrix.name = stack.name
        if self.group is None:
            return build_sharded_state_dict(matrices)
        return {key: shard_weight(key, matrix, 0, self.group) for key, matrix in matrices.items()}


class Block(nn.Layer):
    def __init__(self, number, dropout, tracker):
        super().__init__()
        self.dropout, self.tracker, self.mlp = dropout, tracker, nn.Layer()
        self.mlp.up_gate_proj = Split(f"up{number}", (HIDDEN, 2 * INNER), 1, blocks=2)
        self.mlp.down_proj = Split(f"down{number}", (INNER, HIDDEN), 0)
        self.mlp.router = _parameter(self, f"router{number}", (HIDDEN, EXPERTS), None)
        self.mlp.grouped_gemm_experts = GroupedExperts(f"experts{number}")

    def forward(self, x):
        mlp = self.mlp
        gate, up = (mlp.up_gate_proj.spread(x) @ mlp.up_gate_proj.weight).chunk(2, -1)
        with self.tracker.fork():
            inner = nn.functional.dropout(nn.functional.silu(gate) * up, self.dropout)
        x = x + mlp.down_proj.summed(inner @ mlp.down_proj.weight)
        return x + mlp.grouped_gemm_experts(x, nn.functional.softmax(x @ mlp.router))


def _loss(logits, labels):
    return nn.functional.cross_entropy(logits, labels.flatten())


class FleetGPTModel(PipelineLayer):
    def __init__(self, dropout):
        tracker, groups = Tracker(), fleet.get_hybrid_communicate_group()
        sys.modules["paddlefleet.tensor_parallel.random"] = SimpleNamespace(_CUDA_RNG_STATE_TRACKER=tracker)
        blocks = [LayerDesc(Block, number, dropout, tracker) for number in range(LAYERS)]
        if (stages := groups.get_pipe_parallel_world_size()) > 1:
            first, last = (SharedLayerDesc("embed", kind, None, "embedding_weight") for kind in (Embedding, Head))
        else:
            first, last = Embedding(), Head()
            last.weight = first.embedding_weight
        PipelineLayer.__init__(self, [first, *blocks, last], num_stages=stages, loss_fn=_loss)
        self.prefixes = {"0": "model.embedding", str(LAYERS + 1): "model.lm_head"}
        self.prefixes |= {str(number + 1): f"model.layers.{number}" for number in range(LAYERS)}
        self.prefixes["embed"] = "model.shared_head" if groups.get_stage_id() else "model.embedding"

    def _renamed(self, entries):
        parts = {key: key.removeprefix("shared_layers.").partition(".") for key in entries}
        return {f"{self.prefixes[head]}.{rest}": entries[key] for key, (head, _, rest) in parts.items()}

    def state_dict(self, *args, **kwargs):
        return self._renamed(nn.Layer.state_dict(self, *args, **kwargs))

    @of_paddlefleet
    def sharded_state_dict(self, *args, **kwargs):
        entries = self._renamed(nn.Layer.sharded_state_dict(self, *args, **kwargs))
        for key, entry in entries.items():
            entry.key = key
        return entries


class GPTModel(FleetGPTModel, PretrainedModel):
    """PaddleFormers makes this class without its constructor, and copies the built model onto it."""


def build(dropout):
    model = GPTModel.__new__(GPTModel)
    vars(model).update(vars(FleetGPTModel(dropout)))
    model.config = SimpleNamespace(vocab_size=VOCABULARY)
    model.config_to_save = PretrainedConfig(architectures=["SmallForCausalLM"])
    model._gen_inv_aoa_config = lambda config: {"aoa_statements": list(RULES)}
    model._prepare_pipeline_inputs_func = lambda batches: [[each[key] for each in batches] for key in ("ids", "labels")]
    return model
