"""Whatever a checkpoint's files say, a resume works or raises a CheckpointError."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_resume import CheckpointError, ShardingIO
from tests.kit import models
from tests.kit.manifests import junk, mutated
from tests.kit.runs import assert_same_tensors, run, weights_of

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "150"))
OPTIONS = {"model": models.Smooth, "max_steps": 2, "save_steps": 2}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder / "checkpoint-2", run(folder, **OPTIONS)


@settings(max_examples=EXAMPLES)
@given(st.data(), junk | st.integers(0, 3) | st.sampled_from(["model", "state", "U8", "I32", [1], [0, 1]]))
def test_a_manifest_with_anything_anywhere(saved, data, value):
    with tempfile.TemporaryDirectory() as folder:
        path = shutil.copytree(saved[0], Path(folder, "checkpoint-2")) / "manifest.json"
        # The hundred recorded flags are only ever printed.
        path.write_bytes(mutated(data, path.read_bytes(), value, lambda holder: "output_dir" not in holder))
        try:
            outcome = run(folder, path.parent, save_strategy="no", **OPTIONS).first_step
        except CheckpointError as error:
            outcome = error
    assert outcome == 2 or folder in str(outcome)


@pytest.fixture(scope="module", params=[False, True], ids=["pickle", "safetensors"])
def weights(request, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("weights"), models.llama()
    model.save_pretrained(str(folder), safe_serialization=request.param)
    return next(folder.glob("model*")), model


@settings(max_examples=EXAMPLES)
@given(st.integers(0, 600), st.binary(min_size=1, max_size=3), st.booleans())
def test_a_weights_file_with_any_bytes_in_its_header(weights, position, noise, cut):
    source, model = weights
    content, before = source.read_bytes(), weights_of(model)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, source.name).write_bytes(content[:position] + noise + content[position + len(noise) :] * (not cut))
        try:
            outcome = ShardingIO(model).load(folder, weights_only=True).path
        except CheckpointError as error:
            outcome = error
            assert_same_tensors(weights_of(model), before)
    assert folder in str(outcome)
