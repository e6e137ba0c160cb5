"""The pieces that each rank would hold of two very large models, in bf16 with AdamW. No tensor is allocated."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import NamedTuple

from paddle_resume.core.pieces import MASTER, Piece, Place, Shape, Span, cut_evenly


class Weight(NamedTuple):
    name: str
    shape: Shape
    layer: int
    split: int | None = None  # the axis that tensor parallel cuts
    blocks: int = 1
    expert: int | None = None


def _ends(vocabulary: int, hidden: int, layers: int) -> Iterator[Weight]:
    yield Weight("model.embed_tokens.weight", (vocabulary, hidden), 0, 0)
    yield Weight("model.norm.weight", (hidden,), layers - 1)
    yield Weight("lm_head.weight", (hidden, vocabulary), layers - 1, 1)


def _mlp(prefix: str, hidden: int, width: int, layer: int, expert: int | None = None) -> Iterator[Weight]:
    yield Weight(f"{prefix}.gate_up_fused_proj.weight", (hidden, 2 * width), layer, 1, 2, expert)
    yield Weight(f"{prefix}.down_proj.weight", (width, hidden), layer, 0, 1, expert)


def _attention(prefix: str, hidden: int, layer: int) -> Iterator[Weight]:
    yield Weight(f"{prefix}.self_attn.qkv_proj.weight", (hidden, hidden + 2048), layer, 1)
    yield Weight(f"{prefix}.self_attn.o_proj.weight", (hidden, hidden), layer, 0)
    yield from (Weight(f"{prefix}.{name}_layernorm.weight", (hidden,), layer) for name in ("input", "post_attention"))


def _dense() -> Iterator[Weight]:
    yield from _ends(128256, 8192, 80)
    for layer in range(80):
        yield from _attention(f"model.layers.{layer}", 8192, layer)
        yield from _mlp(f"model.layers.{layer}.mlp", 8192, 28672, layer)


def _mixture() -> Iterator[Weight]:
    yield from _ends(129280, 7168, 56)
    for layer in range(56):
        prefix = f"model.layers.{layer}"
        yield from _attention(prefix, 7168, layer)
        yield Weight(f"{prefix}.mlp.gate.weight", (7168, 256), layer)
        yield from _mlp(f"{prefix}.mlp.shared_experts", 7168, 2048, layer)
        for expert in range(256):
            yield from _mlp(f"{prefix}.mlp.experts.{expert}", 7168, 1920, layer, expert)


MODELS = {"70B dense": list(_dense()), "600B MoE": list(_mixture())}


@dataclass(frozen=True)
class Job:
    model: str
    sharding: str  # "stage 1", "split_param" or "stage 3"
    ranks: int
    tensor: int = 1
    pipeline: int = 1
    experts: int = 1

    @property
    def shards(self) -> int:
        return self.ranks // (self.tensor * self.pipeline * self.experts)

    def __str__(self) -> str:
        degrees = {"tensor": self.tensor, "pipeline": self.pipeline, "expert": self.experts, self.sharding: self.shards}
        return ", ".join(f"{name} x{degree}" for name, degree in degrees.items() if degree > 1)


@cache
def _places(job: Job, tensor_rank: int, stage: int, expert_rank: int) -> list[tuple[Place, int]]:
    """With the number of elements of each."""
    weights = MODELS[job.model]
    layers, found = 1 + max(weight.layer for weight in weights), []
    for weight in weights:
        if weight.layer * job.pipeline // layers != stage:
            continue
        if weight.expert is not None and weight.expert * job.experts // 256 != expert_rank:
            continue
        place, size = Place(weight.name, weight.shape, expert=None if weight.expert is None else expert_rank), 1
        if weight.split is not None:
            size = job.tensor
            local = weight.shape[weight.split] // size
            place = place.cut(cut_evenly(weight.split, local, tensor_rank, size, (1,) * weight.blocks))
        found.append((place, prod(weight.shape) // size))
    return found


def _spans(job: Job, sizes: list[int], shard: int) -> Iterator[Span]:
    """Of each weight, the elements whose optimizer state one rank of the sharding group holds."""
    if job.sharding == "stage 1":
        yield from ((0, size * (index % job.shards == shard)) for index, size in enumerate(sizes))
    elif job.sharding == "stage 3":
        for size in sizes:
            part = -(-size // job.shards)
            yield (min(shard * part, size), min((shard + 1) * part, size)) if size > 2**20 else (0, size)
    else:
        # Paddle fills buffers of 256 MB, and cuts each into equal slices.
        buffers: list[list[int]] = [[]]
        for size in sizes:
            buffers += [[]] * (2 * sum(buffers[-1]) >= 256 << 20)
            buffers[-1].append(size)
        for buffer in buffers:
            part = -(-sum(buffer) // job.shards)
            start = shard * part
            for size in buffer:
                yield min(max(start, 0), size), min(max(start + part, 0), size)
                start -= size


def pieces(job: Job, rank: int) -> list[Piece]:
    rest, tensor_rank = divmod(rank, job.tensor)
    rest, expert_rank = divmod(rest, job.experts)
    stage, shard = divmod(rest, job.shards)
    places, held = _places(job, tensor_rank, stage, expert_rank), []
    for (place, _), span in zip(places, _spans(job, [size for _, size in places], shard), strict=True):
        held.append(place.piece("model", "BF16", span=span if job.sharding == "stage 3" else None))
        if span[0] < span[1]:
            held += (place.piece("optimizer", "F32", slot, span) for slot in (MASTER, "moment1", "moment2"))
            held += (place.summary("F32", (1,), slot) for slot in ("beta1_pow_acc", "beta2_pow_acc"))
    return held
