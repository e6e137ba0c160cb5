"""This module joins the ranks' tensors into whole ones without using our pieces, as an independent answer."""

import re
from collections import defaultdict

import numpy as np

from tests.kit import hosted, llms


def _optimizer_tensors(optimizer):
    """Yield the parameter's generated name, the slot and the array for each tensor in Paddle's own state_dict."""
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


def _whole_name(model, name):
    if match := hasattr(model, "first") and hasattr(model, "stack") and re.match(r"experts\.(\d+)(.*)", name):
        return f"experts.{model.first + int(match[1])}{match[2]}"
    if match := re.match(r"(\d+)\.(\d+)(.*)", name):  # a virtual stage's first layer, and the place in that stage
        return f"{int(match[1]) + int(match[2])}{match[3]}"
    return name


def local_state(trainer):
    """Return one rank's weights and optimizer state, for `put_together`."""
    model = getattr(trainer.model, "model", None) if hasattr(trainer.model, "lora_config") else trainer.model
    tensors = {_whole_name(model, name): tensor for name, tensor in model.state_dict().items()}
    if hasattr(trainer.model, "lora_config"):
        tensors = {name: tensor for name, tensor in tensors.items() if "lora" in name}
    names = {tensor.name: name for name, tensor in reversed(tensors.items())}
    if getattr(getattr(model, "config", None), "tie_word_embeddings", False) and getattr(model, "shared_layers", None):
        embedding = next(name for name in model._sequential_layers if name["name_prefix"])["name_prefix"]
        tensors[f"{embedding}.embed_tokens.weight"] = tied = next(iter(model.shared_layers.values())).embedding_weight
        names[tied.name] = f"{embedding}.embed_tokens.weight"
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
    shard = (groups.get_model_parallel_rank(), groups.get_sharding_parallel_rank()) if groups else (0, 0)
    merges = {}
    if groups and groups.get_model_parallel_world_size() > 1:
        merges = {
            name: _merge_options(model, name, tensors[name]) for name in names.values() if tensors[name].is_distributed
        }
    if getattr(model, "stack", None) is not None:
        shard, merges = (model.first, shard[1]), {"stack": (0, 1)}
    return shard, arrays, {name: tensors[name].shape for name in names.values()}, merges


def _merge_options(model, name, tensor):
    """Return the split axis and the number of fused blocks, from PaddleNLP's table for the weight or its base."""
    if hasattr(tensor, "true_split"):
        return tensor.true_split
    actions = model._get_tensor_parallel_mappings(model.config, is_split=False)
    base = name.replace("lora_B", "weight")
    keys = hosted.module("transformers.conversion_utils").ConversionMixin._resolve_prefix_keys(
        actions.keys(), [base], ignore_error=True
    )
    options = actions[next(iter(keys))].keywords if keys else {}
    return tensor.split_axis, 2 if options.get("is_naive_2fuse") else 1


def put_together(states):
    """Return whole tensors by name. Flat slices are joined in the order of the ranks, and replicas must be equal."""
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
