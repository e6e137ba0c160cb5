"""Checkpoints that a release wrote keep opening. The fixtures are never written again.

The folder of each of RUNS holds a checkpoint, and the last one of the same unbroken run. Versions 1 and 2 differ only
in the manifest, so their fixtures have the same tensor files.
"""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from paddle_resume import get_last_checkpoint
from paddle_resume.core.manifest import FORMAT_VERSION
from paddle_resume.data.fingerprints import fingerprint
from tests.kit import data, models
from tests.kit.files import saved_tensors
from tests.kit.layouts import LAYOUTS, train, whole
from tests.kit.parallel_models import Gated
from tests.kit.runs import assert_close_tensors, assert_same_tensors, checkpoints, run, warned
from tests.kit.schedulers import scheduled

FIXTURES = Path(__file__).parents[1] / "fixtures"
COMMON = {"per_device_train_batch_size": 3, "adam_epsilon": 1e-3, "max_steps": 4, "save_steps": 2}
LEFT_OVER = COMMON | {"gradient_accumulation_steps": 3, "save_strategy": "epoch"}
RUNS = {
    "left-over-sampler": LEFT_OVER | {"sampler": "unknown"},
    "left-over-stream": LEFT_OVER | {"data": data.Stateful},
    "adapter": COMMON | {"model": models.lora, "data": data.Tokens, "optimizers": scheduled("cosine")},
    # This one was written by two ranks, under sharding stage 1.
    "sharded": COMMON | {"model": models.Smooth, "gradient_accumulation_steps": 2},
    # The same on a disk each. The two nodes' folders were then copied into one.
    "nodes": COMMON | {"model": models.Smooth, "gradient_accumulation_steps": 2},
}


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("name", RUNS)
def test_a_released_checkpoint_loads_whole_and_trains_on_as_it_did(tmp_path, version, name):
    folder = FIXTURES / f"format-{version}" / name
    middle, last = checkpoints(folder)
    assert get_last_checkpoint(folder, verify=True) == str(last)

    loaded = run(tmp_path, last, **RUNS[name])
    held = {name.removeprefix("model."): tensor for name, tensor in (loaded.weights | loaded.moments).items()}
    is_base = {
        name: "adapter" in folder.name and tensor.ndim > 1 and "lora" not in name for name, tensor in held.items()
    }
    assert_same_tensors({name: tensor for name, tensor in held.items() if not is_base[name]}, saved_tensors(last))
    # Another processor may round differently.
    resumed = run(tmp_path, middle, **RUNS[name])
    assert [step for step, *_ in resumed.steps] == [3, 4]
    assert_close_tensors(resumed.weights, loaded.weights)
    assert not warned(resumed, "base model")


def test_a_released_adapter_still_tells_another_base_and_takes_a_new_rate(tmp_path):
    options = RUNS["adapter"] | {"optimizers": scheduled("cosine", 0.001), "learning_rate": 0.001}
    saved = FIXTURES / "format-1/adapter/checkpoint-2"
    resumed = run(tmp_path / "a", saved, **options | {"model": partial(models.lora, base_seed=8)})
    assert warned(resumed, "base model")
    assert resumed.steps == run(tmp_path / "b", **options).steps[2:]


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_released_checkpoint_of_boxes_spans_and_master_weights_loads_whole(tmp_path, version):
    """Four ranks wrote it, under tensor parallel and split_param. Beside it is what they held, put together."""
    folder = FIXTURES / f"format-{version}" / "split"
    options = {"model": partial(Gated, dtype="bfloat16"), "bf16": True, "fp16_opt_level": "O2"}
    resumed = train(tmp_path, LAYOUTS["one process"], folder, data=partial(data.Points, 60), **options)
    assert_same_tensors(whole([resumed], "start"), load_file(folder / "whole.safetensors"))
    assert [step for step, *_ in resumed.steps] == [3, 4]


def test_fingerprints_stay_as_checkpoints_hold_them():
    """With another hash, every resume of such a checkpoint would take its data for other data."""
    sample = {"ids": np.arange(6, dtype="int32").reshape(2, 3), "text": "a", "tags": {"x", "y"}, "weight": 0.5}
    assert fingerprint([sample]) == 15069049343027446084
