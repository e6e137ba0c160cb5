"""The parsers of stock files agree with pickle and safetensors, and raise nothing but our errors on any bytes."""

import contextlib
import enum
import json
import pickle
import random
import tempfile
import tracemalloc
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpies
from safetensors.numpy import save

from paddle_resume import CheckpointError, DamagedCheckpointError, IncompatibleCheckpointError
from paddle_resume.formats import STOCK, WEIGHTS
from paddle_resume.formats.stock import pickles, values

pytestmark = pytest.mark.quick

ARRAYS = st.dictionaries(
    st.text("abc.", min_size=1, max_size=4),
    numpies.arrays(
        st.sampled_from(["?", "u1", "i4", "i8", "u2", "f2", "f4", "f8"]), numpies.array_shapes(min_dims=0, min_side=0)
    ),
    max_size=4,
)


class Stage(enum.Enum):
    FIRST = "stage1"


@contextlib.contextmanager
def folder_of(files):
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        yield Path(folder)


def read_all(folder):
    checkpoint = STOCK.open(folder)
    pieces = [piece.whole() for section in ("model", "optimizer") for piece in checkpoint.pieces(section)]
    return {str(piece.key): (piece.shape, checkpoint.read(piece).tobytes()) for piece in pieces}


@given(ARRAYS, st.sampled_from([2, 3, 4, "safetensors"]), st.booleans(), st.booleans())
def test_arrays_are_read_as_they_were_written(arrays, protocol, transposed, named):
    if protocol == "safetensors":
        files = {"model.safetensors": save(arrays)}
    else:
        arrays = {name: array.T if transposed else array for name, array in arrays.items()}
        state = OrderedDict((name, ("generated", array) if named else array) for name, array in arrays.items())
        files = {"model_state.pdparams": pickle.dumps(state, protocol)}
    with folder_of(files) as folder:
        assert read_all(folder) == {name: (array.shape, array.tobytes()) for name, array in arrays.items()}


def sharded(names=("w", "w_scale"), keys=("w_moment1_0", "w_scale_moment1_0")):
    """The files of a checkpoint in which two ranks have a slice each of two weights' state."""
    weights = {"a": np.ones((2, 3), "f4"), "b": np.ones(3, "f4")}
    arguments = SimpleNamespace(sharding=[Stage.FIRST], sharding_parallel_config="split_param", tags={"x"})
    arguments.sharding_parallel_degree = 2
    pickled = {
        "model_state.pdparams": weights | {"StructuredToParameterName@@": dict(zip(weights, names, strict=True))},
        "optimizer.shard00.pdopt": {keys[0]: np.arange(4, dtype="f4")},
        "optimizer.shard01.pdopt": {keys[0]: np.arange(4, 8, dtype="f4"), keys[1]: np.arange(4, dtype="f4")},
        "scheduler.pdparams": {"last_epoch": 2, "last_lr": np.float64(0.5)},
        "training_args.bin": arguments,
    }
    meta = {"sharding_metas": {"tp00_pp00": {"structure_name_mapping": {}, "param_meta": {"b": [[3], 5, False]}}}}
    return {name: pickle.dumps(value, 4) for name, value in pickled.items()} | {
        "trainer_state.json": json.dumps({"global_step": 2, "epoch": 0.5, "best_model_checkpoint": "a/b"}).encode(),
        "model_meta.json": json.dumps(meta).encode(),
    }


def test_slices_are_joined_without_their_padding_even_if_one_name_starts_another():
    with folder_of(sharded()) as folder:
        found = read_all(folder)
        assert STOCK.open(folder).read_state()["scheduler"] == [{"last_epoch": 2, "last_lr": 0.5}]
    assert found["a/moment1"] == ((2, 3), np.arange(6, dtype="f4").tobytes())
    assert found["b/moment1"] == ((3,), np.arange(3, dtype="f4").tobytes())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"keys": ("w_mean_0", "w_scale_mean_0")}, "w_scale_mean_0 may belong to any of a and b"),
        ({"names": ("w_scale", "w")}, "the slices of a/moment1 do not add up to its 6 elements"),
    ],
)
def test_a_doubtful_name_is_refused(options, words):
    with folder_of(sharded(**options)) as folder, pytest.raises(IncompatibleCheckpointError, match=words):
        STOCK.open(folder)


def indexed(file="model-00001-of-00001.safetensors"):
    index = json.dumps({"weight_map": {"a": file}}).encode()
    return {"model-00001-of-00001.safetensors": save({"a": np.ones(2, "f4")}), "model.safetensors.index.json": index}


@pytest.mark.parametrize("file", ["../model.safetensors", "/model.safetensors", ".."])
def test_an_index_names_no_file_outside_its_folder(file):
    with folder_of(indexed(file)) as folder, pytest.raises(DamagedCheckpointError, match="outside its folder"):
        STOCK.open(folder)


@given(st.sampled_from([sharded(), indexed()]), st.data(), st.binary(max_size=3), st.booleans())
def test_any_bytes_anywhere_are_read_or_get_an_error_that_names_the_folder(files, data, noise, cut):
    name = data.draw(st.sampled_from(sorted(files)))
    at = data.draw(st.integers(0, len(files[name]) - 1))
    spoilt = files[name][:at] + noise + files[name][at + len(noise) :] * (not cut)
    with folder_of(files | {name: spoilt}) as folder:
        assert STOCK.describe(folder).path == folder
        assert [fault for fault in STOCK.verify(folder).faults if str(folder) not in fault.problem] == []
        try:
            read_all(folder)
            outcome = folder
        except CheckpointError as error:
            outcome = error
        assert str(folder) in str(outcome)


def test_values_that_would_exhaust_the_reader_are_not_followed(tmp_path):
    wide = [0]
    for _ in range(12):
        wide = [wide] * 100
    (tmp_path / "training_args.bin").write_bytes(pickle.dumps(SimpleNamespace(wide=wide, seed=3)))
    assert values.read_flags(tmp_path) == {"wide": "<list>", "seed": 3}
    deep_key = pickle.EMPTY_DICT + pickle.NONE + pickle.TUPLE1 * 200_000 + pickle.NONE + pickle.SETITEM + pickle.STOP
    (tmp_path / "deep").write_bytes(deep_key)
    assert pickles.load(tmp_path / "deep") == {}


def test_a_pickle_is_listed_without_being_held_in_memory(tmp_path):
    path = tmp_path / "optimizer.pdopt"
    path.write_bytes(pickle.dumps({"w": np.zeros(4 << 20, "f4")}, 4))
    tracemalloc.start()
    try:
        assert [each.bytes for each in WEIGHTS.list_contents(tmp_path).tensors] == [16 << 20]
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


class ByName(enum.Enum):
    """Pickled as Python 3.11.2 does it."""

    FULL_SHARD, EPOCH = "stage3", "epoch"

    def __reduce_ex__(self, protocol):
        return getattr, (type(self), self.name)


def test_a_member_of_an_enum_may_be_pickled_by_name():
    arguments = SimpleNamespace(sharding=[ByName.FULL_SHARD], save_strategy=ByName.EPOCH)
    with folder_of({"training_args.bin": pickle.dumps(arguments)}) as folder:
        assert values.read_flags(folder) == {"sharding": ["stage3"], "save_strategy": "epoch"}


class GeneratorState:
    def __init__(self, offset):
        self.offset = offset

    def __getstate__(self):
        return 0, 42, self.offset, [1, 2]


def test_of_the_devices_that_a_rank_saw_it_goes_on_with_the_one_that_it_drew_from():
    devices = [GeneratorState(offset) for offset in (0, 0, 4000, 0)]
    saved = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": devices[0], "cuda": devices}
    data = pickle.dumps(saved, protocol=3).replace(__name__.encode(), b"paddle.base.libpaddle")
    with folder_of({"rng_state.pth": data}) as folder:
        assert values.read_generators(folder, 1, "gpu")[0]["paddle/gpu"] == (42, 4000, bytes([1, 2]))
