"""Every format keeps the same contract. A new format adds a function that writes a folder, and a line in CASES.

The folders of PaddleNLP's formats are written here with pickle and safetensors, as two sharding ranks leave them.
"""

import json
import pickle
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from msgspec.structs import replace
from safetensors.numpy import save_file

from paddle_resume import DamagedCheckpointError, formats
from paddle_resume.core.pieces import Box
from paddle_resume.formats.base import Format
from tests.kit import command

pytestmark = pytest.mark.quick

STEP = 7
GENERATOR = np.random.default_rng(0)
WEIGHTS = {
    "a": GENERATOR.normal(size=(6, 8)).astype("float32"),
    "b": GENERATOR.normal(size=(3, 4)).astype(ml_dtypes.bfloat16),
}
MOMENTS = {name: GENERATOR.normal(size=array.shape).astype("float32") for name, array in WEIGHTS.items()}
EVERYTHING = WEIGHTS | {f"{name}/moment1": array for name, array in MOMENTS.items()}


def write_native(run):
    return command.save(run, STEP, EVERYTHING, cut=command.fused)


def write_stock(run, pickles):
    folder = run / f"checkpoint-{STEP}"
    folder.mkdir()
    flags = SimpleNamespace(sharding="stage1", sharding_parallel_degree=2)
    for name, value in (pickles | {"scheduler.pdparams": {"last_epoch": STEP}, "training_args.bin": flags}).items():
        (folder / name).write_bytes(pickle.dumps(value, 4))
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": STEP}))
    return folder


def as_paddle_saves(*names):
    """Paddle pickles bfloat16 as uint16, and adds the names that it generated for the weights."""
    arrays = {name: WEIGHTS[name].view("uint16") if WEIGHTS[name].itemsize == 2 else WEIGHTS[name] for name in names}
    return arrays | {"StructuredToParameterName@@": {name: f"linear_{name}.w_0" for name in names}}


def optimizer_shards():
    return {
        f"optimizer.shard{rank:02}.pdopt": {f"linear_{name}.w_0_moment1_0": array}
        for rank, (name, array) in enumerate(MOMENTS.items())
    }


def write_default(run):
    return write_stock(run, optimizer_shards() | {"model_state.pdparams": as_paddle_saves(*WEIGHTS)})


def write_sharding_io(run):
    weights = {f"model_state.shard{rank:02}.pdparams": as_paddle_saves(name) for rank, name in enumerate(WEIGHTS)}
    folder = write_stock(run, optimizer_shards() | weights)
    (folder / "model_meta.json").write_text(json.dumps({"sharding_metas": {"tp00_pp00": {}}}))
    return folder


def write_unified(run):
    folder = write_stock(run, {})
    moments = {f"{name}/moment1_0": array for name, array in MOMENTS.items()}
    for stem, arrays in (("model", WEIGHTS), ("optimizer", moments)):
        index = {name: f"{stem}-{number:05}-of-00002.safetensors" for number, name in enumerate(arrays, 1)}
        for name, file in index.items():
            save_file({name: arrays[name]}, folder / file)
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return folder


def write_weights(run):
    (run / "final").mkdir()
    save_file(WEIGHTS, run / "final/model.safetensors")
    return run / "final"


class Case(NamedTuple):
    format: Format
    name: str
    write: Callable[[Path], Path]
    tensors: dict = EVERYTHING
    step: int | None = STEP


CASES = [
    Case(formats.NATIVE, "paddle_resume", write_native),
    Case(formats.STOCK, "stock default", write_default),
    Case(formats.STOCK, "stock sharding_io", write_sharding_io),
    Case(formats.STOCK, "stock unified", write_unified),
    Case(formats.WEIGHTS, "weights", write_weights, WEIGHTS, step=None),
]


@pytest.fixture(params=CASES, ids=lambda case: case.name)
def case(request):
    return request.param


@pytest.fixture
def folder(case, tmp_path):
    return case.write(tmp_path)


def tensor_files(folder):
    found = [path for pattern in ("*.safetensors", "model*.pdparams", "*.pdopt") for path in folder.glob(pattern)]
    assert found
    return found


def test_every_format_has_a_case():
    assert {case.format for case in CASES} == set(formats.FORMATS)


def test_a_format_claims_only_its_own_folders(case, folder, tmp_path):
    assert [each for each in formats.FORMATS if each.claims(folder)] == [case.format] == [formats.detect(folder)]
    assert case.format.is_committed(folder) == (case.step is not None)
    (tmp_path / "empty").mkdir()
    (folder / "manifest.json.pending").touch()
    for other in (tmp_path, tmp_path / "empty", tmp_path / "absent", tensor_files(folder)[0], folder):
        assert (case.format.claims(other), case.format.is_committed(other)) == (False, False), other
        assert formats.describe(other).format is None


def test_describe_gives_the_format_and_the_saved_step(case, folder):
    copy = folder.rename(folder.with_name("copy"))
    info = case.format.describe(copy)
    assert (info.path, info.format, info.step, info.fault) == (copy, case.name, case.step, None)
    assert info.has_manifest == case.format.open(copy).has_manifest == case.format.verify(copy).has_checksums


def test_any_truncated_file_is_named_by_describe_verify_and_open(case, folder):
    for path in tensor_files(folder):
        content = path.read_bytes()
        path.write_bytes(content[:-5])
        info = case.format.describe(folder)
        assert (info.format, info.step, type(info.fault)) == (case.name, case.step, DamagedCheckpointError)
        assert str(path) in str(info.fault)
        findings = case.format.verify(folder)
        assert [fault.file for fault in findings.faults] == [path.name]
        assert str(path) in findings.obstacle
        with pytest.raises(DamagedCheckpointError, match=path.name):
            case.format.open(folder)
        path.write_bytes(content)


def test_verify_passes_an_intact_folder_and_changes_nothing(case, folder):
    before = command.snapshot(folder)
    findings = case.format.verify(folder, finite=True)
    assert (findings.faults, findings.non_finite, findings.obstacle) == ([], {}, None)
    assert findings.bytes >= sum(array.nbytes for array in case.tensors.values())
    assert command.snapshot(folder) == before


def test_the_contents_list_every_tensor(case, folder):
    listed = sorted((each.dtype, each.shape, each.bytes) for each in case.format.list_contents(folder).tensors)
    assert listed == sorted((array.dtype.name, array.shape, array.nbytes) for array in case.tensors.values())


def test_open_gives_the_whole_tensors(case, folder):
    checkpoint = case.format.open(folder)
    pieces = {str(key): piece for key, piece in checkpoint.whole_tensors().items()}
    assert (checkpoint.step, pieces.keys()) == (case.step, case.tensors.keys())
    for name, piece in pieces.items():
        np.testing.assert_array_equal(
            checkpoint.read_array(piece).reshape(piece.shape), case.tensors[name], strict=True
        )


def test_reading_a_range_gives_that_slice(case, folder):
    checkpoint = case.format.open(folder)
    for key, piece in checkpoint.whole_tensors().items():
        array = case.tensors[str(key)]
        assert checkpoint.read(replace(piece, span=(3, 10))).tobytes() == array.reshape(-1)[3:10].tobytes()
        assert checkpoint.read(replace(piece, boxes=(Box((1, 1), (2, 3)),))).tobytes() == array[1:3, 1:4].tobytes()
