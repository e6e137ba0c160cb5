"""The layouts under test, and a way to put their tensors together that owes nothing to our pieces."""

import functools
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import paddle.distributed as dist
from paddle.distributed.sharding import group_sharded_parallel
from paddlenlp.transformers.conversion_utils import ConversionMixin

from tests.kit import llms
from tests.kit.forks import job

GLOBAL_BATCH = 12
# Stage 3 would slice no weight of a tiny model.
dist.sharding.group_sharded_parallel = functools.partial(group_sharded_parallel, segment_size=100)


class Layout(NamedTuple):
    ranks: int
    flags: dict

    def options(self):
        """The flags, with a global batch that is the same everywhere."""
        sharing = [value for name, value in self.flags.items() if name in _SHARE_SAMPLES]
        data_ranks = self.ranks // int(np.prod(sharing))
        pipelined = "pipeline_parallel_degree" in self.flags
        size = 3 if pipelined else 2 if GLOBAL_BATCH // data_ranks % 2 == 0 and data_ranks > 1 else 12 // data_ranks
        batch = {"per_device_train_batch_size": size, "gradient_accumulation_steps": GLOBAL_BATCH // data_ranks // size}
        return batch | self.flags


_SHARE_SAMPLES = (
    "tensor_parallel_degree",
    "pipeline_parallel_degree",
    "sep_parallel_degree",
    "context_parallel_degree",
)
# split_param asks for main gradients, and those for mixed precision, which at O1 leaves the CPU in float32.
MAIN_GRAD = {"bf16": True, "fp16_opt_level": "O1", "amp_master_grad": True}
TENSOR = {"tensor_parallel_degree": 2}
PIPELINE = {
    "pipeline_parallel_degree": 2,
    "pipeline_parallel_config": "disable_batch_p2p_comm disable_partial_send_recv",
}


def sharded(stage, config="", **more):
    main_grad = MAIN_GRAD if "split_param" in config else {}
    return {"sharding": f"stage{stage}", "sharding_parallel_config": config} | main_grad | more


LAYOUTS = {
    "one process": Layout(1, {}),
    "data": Layout(2, {}),
    "stage 1": Layout(2, sharded(1)),
    "tensor": Layout(2, TENSOR),
    "split_param": Layout(3, sharded(1, "split_param")),
    "pipeline": Layout(2, PIPELINE),
    "stage 3": Layout(3, sharded(3)),
    "stage 1, fusion and overlap": Layout(2, sharded(1, "enable_stage1_tensor_fusion enable_stage1_overlap")),
    "tensor x split_param": Layout(4, TENSOR | sharded(1, "split_param")),
    "stage 2": Layout(2, sharded(2)),
    "tensor x pipeline": Layout(4, TENSOR | PIPELINE),
    "split_param, overlap": Layout(2, sharded(1, "split_param enable_stage1_overlap enable_stage1_allgather_overlap")),
    "data x stage 1": Layout(4, sharded(1, sharding_parallel_degree=2)),
    "stage 2, overlap": Layout(2, sharded(2, "enable_stage2_overlap")),
    "pipeline x split_param, overlap": Layout(
        4,
        sharded(1, "split_param")
        | PIPELINE
        | {"pipeline_parallel_config": PIPELINE["pipeline_parallel_config"] + " enable_sharding_comm_overlap"},
    ),
    "stage 1, broadcast overlap": Layout(2, sharded(1, "enable_stage1_broadcast_overlap")),
    "tensor x stage 1": Layout(4, TENSOR | sharded(1)),
    "data x stage 3": Layout(4, sharded(3, sharding_parallel_degree=2)),
    "tensor x stage 2": Layout(4, TENSOR | sharded(2)),
    "data x split_param": Layout(4, sharded(1, "split_param enable_release_grads", sharding_parallel_degree=2)),
}


def on_layout(layout, work):
    """What `work()` returns on each rank."""
    ended = job(layout.ranks, work)
    assert all(rank.status == 0 for rank in ended), (layout, [rank for rank in ended if rank.status])
    return [rank.result for rank in ended]


def _optimizer_tensors(optimizer):
    """From Paddle's own state_dict: (the generated name of the parameter, the slot, the array)."""
    state = optimizer.state_dict()
    for owner, tensor in state.get("master_weights", {}).items():
        yield owner.removeprefix("slice@"), "master", tensor.numpy()
    for key, tensor in state.items():
        for slot in ("moment1", "moment2", "beta1_pow_acc", "beta2_pow_acc"):
            if f"_{slot}_" in key:
                yield (
                    key.removeprefix("slice@").partition(f"_{slot}_")[0].partition("_fp32_master")[0],
                    slot,
                    tensor.numpy(),
                )


def local_state(trainer):
    """One rank's weights and optimizer state, for `put_together`."""
    model = getattr(trainer.model, "model", None) if hasattr(trainer.model, "lora_config") else trainer.model
    tensors = model.state_dict()
    if hasattr(trainer.model, "lora_config"):
        tensors = {name: tensor for name, tensor in tensors.items() if "lora" in name}
    names = {tensor.name: name for name, tensor in reversed(tensors.items())}
    arrays = {}
    for name in names.values():
        tensor = tensors[name]
        if not hasattr(tensor, "fw_storage"):
            arrays[name, ""] = tensor.numpy()
        elif tensor.fw_storage is not None:
            arrays[name, ""] = tensor.fw_storage.numpy()
    fused = {
        buffer.name: buffer for buffers in getattr(trainer.optimizer, "_rank2fused", {}).values() for buffer in buffers
    }
    for owner, slot, array in _optimizer_tensors(trainer.optimizer):
        if owner not in fused:
            arrays[names[owner], slot] = array
            continue
        for name in names.values():
            start = (tensors[name].data_ptr() - fused[owner].data_ptr()) // fused[owner].element_size()
            if 0 <= start < fused[owner].size:
                arrays[name, slot] = array if "pow" in slot else array[start : start + tensors[name].size]
    groups = llms.groups()
    seat = (groups.get_model_parallel_rank(), groups.get_sharding_parallel_rank()) if groups else (0, 0)
    merges = {}
    if groups and groups.get_model_parallel_world_size() > 1:
        merges = {
            name: _merge_options(model, name, tensors[name]) for name in names.values() if tensors[name].is_distributed
        }
    return seat, arrays, {name: tensors[name].shape for name in names.values()}, merges


def _merge_options(model, name, tensor):
    """The axis and the number of fused blocks, from PaddleNLP's table for the weight or for the adapter's base."""
    actions = model._get_tensor_parallel_mappings(model.config, is_split=False) if hasattr(model, "config") else {}
    base = name.replace("lora_B", "weight")
    keys = ConversionMixin._resolve_prefix_keys(actions.keys(), [base], ignore_error=True)
    options = actions[next(iter(keys))].keywords if keys else {}
    return tensor.split_axis, 2 if options.get("is_naive_2fuse") else 1


def put_together(states, aliases=None):
    """Whole tensors by name. Flat slices are joined in the order of the ranks, and replicas must be equal."""
    slices, shapes, merges = defaultdict(dict), {}, {}
    for (tensor_rank, sharding_rank), arrays, local_shapes, local_merges in states:
        for (name, slot), array in arrays.items():
            held = slices[name, slot].setdefault(tensor_rank, {}).setdefault(sharding_rank, array)
            assert held.tobytes() == array.tobytes(), f"replicas of {name} {slot} differ"
        shapes |= local_shapes
        merges |= local_merges
    whole = {}
    for (name, slot), of_tensor_ranks in slices.items():
        shape = [1] if "pow" in slot else shapes[name]
        parts = [_unsharded(of_tensor_ranks[rank], shape) for rank in sorted(of_tensor_ranks)]
        if name in merges and "pow" not in slot:
            axis, blocks = merges[name]
            joined = np.concatenate(
                [np.split(part, blocks, axis)[block] for block in range(blocks) for part in parts], axis
            )
        else:
            joined = _the_one(parts)
        whole[f"{name}/{slot}".rstrip("/")] = joined
    return whole


def _unsharded(arrays, shape):
    arrays = [arrays[rank] for rank in sorted(arrays)]
    if all(list(array.shape) == list(shape) for array in arrays) and len({array.tobytes() for array in arrays}) == 1:
        return arrays[0]
    return np.concatenate([array.reshape(-1) for array in arrays])[: int(np.prod(shape))].reshape(shape)


def _the_one(replicas):
    assert len({replica.tobytes() for replica in replicas}) == 1
    return replicas[0]
