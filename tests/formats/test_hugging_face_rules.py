"""`export --format hf` applies a checkpoint's conversion rules as numpy would, and refuses rules that do not fit."""

import json
import tempfile
import tracemalloc
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from safetensors import deserialize, safe_open

from paddle_resume.core import values
from paddle_resume.core.pieces import Piece
from paddle_resume.formats.export import rule_record, tensors
from tests.kit import command

pytestmark = pytest.mark.quick

TYPES = {"F32": np.float32, "F16": np.float16, "BF16": bfloat16, "I64": np.int64}
MATRIX = np.arange(32, dtype=np.float32).reshape(4, 8)


def save(folder, arrays, rules, folded=(), **options):
    return command.save(folder / "run", 1, arrays, state=rule_record.pack(rules, folded), **options)


def export(folder, *options):
    command.ok("export", folder / "run", folder / "hf", "--format", "hf", *options)
    found = [entry for file in (folder / "hf").glob("*.safetensors") for entry in deserialize(file.read_bytes())]
    return {name: np.frombuffer(each["data"], TYPES[each["dtype"]]).reshape(each["shape"]) for name, each in found}


def refusal(folder):
    printed = command.run("export", folder / "run", folder / "hf", "--format", "hf")
    assert printed.status in (1, 2)
    assert not (folder / "hf").exists()
    return printed.err


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape), name
        assert found[name].tobytes() == array.tobytes(), name


@st.composite
def programs(draw):
    """Saved arrays, rules, and what numpy makes of them."""
    shape, noise = draw(st.lists(st.sampled_from([2, 4, 6]), min_size=1, max_size=3)), np.random.default_rng(0)
    saved = {f"saved.{index}": noise.normal(size=shape).astype(np.float32) for index in range(3)}
    live, rules = dict(saved), []
    for step in range(draw(st.integers(3, 12))):
        name = draw(st.sampled_from(sorted(live)))
        array, axis = live.pop(name), draw(st.integers(0, len(shape) - 1))
        if draw(st.booleans()):
            name, array = f"{name}^T", array.T
        kind = draw(st.sampled_from(["split", "join", "split", "join", "permute", "cast"]))
        if kind == "split":
            count = draw(st.sampled_from([count for count in (2, 3, 1) if array.shape[axis] % count == 0]))
            results, option = np.split(array, count, axis), f"axis={axis}"
        elif kind == "join":
            form = array.dtype, np.delete(array.shape, axis).tolist()
            fits = [key for key, each in live.items() if (each.dtype, np.delete(each.shape, axis).tolist()) == form]
            others = draw(st.permutations(fits))[:2]
            results, option = [np.concatenate([array, *map(live.pop, others)], axis)], f"axis={axis}"
            name = ", ".join([name, *others])
        elif kind == "permute":
            order = draw(st.permutations(range(len(shape))))
            results, option = [array.transpose(order)], f'permute="{order}"'
        else:
            dtype = draw(st.sampled_from(["bfloat16", "float16", "float32"]))
            results, option = [array.astype(np.float32).astype(dtype)], f"dtype='{dtype}'"
        made = {f"made.{step}.{index}": result for index, result in enumerate(results)}
        rules.append(f"{name} -> {', '.join(made)}, {option}")
        live |= made
    return saved, rules, live


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(programs(), st.sampled_from([command.whole, command.flat]), st.sampled_from([1, 10, 1000]))
def test_any_chain_of_rules_gives_what_numpy_gives(program, cut, chunk):
    saved, rules, expected = program
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(tensors, "CHUNK", chunk):
        save(Path(folder), saved, rules, cut=cut)
        assert_same(export(Path(folder)), expected)


def test_what_no_rule_names_is_kept_as_it_is(tmp_path):
    kept = {"a.scale": np.array(2.5, np.float32), "a.none": np.empty((0, 3), np.float32), "a.ids": np.arange(3)}
    save(tmp_path, kept | {"a.b": MATRIX, "a.cache": MATRIX}, ["a.b^T -> c.d", "a.cache -> _"], cut=command.flat)
    assert_same(export(tmp_path), kept | {"c.d": MATRIX.T})


def test_a_new_type_comes_from_the_master_weights_and_overrides_the_rules(tmp_path):
    master = MATRIX + np.float32(0.001)
    arrays = {"a.b": master.astype(bfloat16), "a.b/master": master, "a.ids": np.arange(3)}
    rules = ["a.b -> c.d, dtype='float16'", "c.d^T -> c.d"]
    save(tmp_path, arrays, rules, cut=command.fused, files={"config.json": {"torch_dtype": "bfloat16"}})
    assert_same(export(tmp_path, "--dtype", "fp32"), {"c.d": master.T, "a.ids": np.arange(3)})
    assert json.loads((tmp_path / "hf/config.json").read_text())["torch_dtype"] == "float32"
    assert safe_open(tmp_path / "hf/model.safetensors", "numpy").metadata() == {"format": "pt"}


def test_an_export_holds_few_tensors_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr("paddle_resume.formats.block_writer._IN_FLIGHT", 0)  # its blocks are large beside these tensors
    stack = np.ones((32, 512, 512), np.float32)
    targets = ", ".join(f"experts.{number}" for number in range(len(stack)))
    save(tmp_path, {"mlp.experts.weight": stack}, [f"mlp.experts.weight -> {targets}, axis=0"], ["experts.weight"])
    export(tmp_path)  # which imports the command's modules
    tracemalloc.start()
    try:
        command.ok("export", tmp_path / "run", tmp_path / "again", "--format", "hf")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert stack[0].nbytes < peak < stack.nbytes / 2


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        (["a.gone -> c.d"], "there is no tensor a.gone"),
        (["a.b"], "no name of a tensor"),
        (["a.* -> c.d, axis=0"], "no name of a tensor"),
        (["a.$LAYER_ID_OFFSET -> c.$LAYER_ID_OFFSET"], "unknown or repeated placeholder"),
        (["a.b -> c.d, fused_in_proj, axis=0"], "the macro fused_in_proj is not known"),
        (["a.b -> c.d, scale=2"], "the options are not known"),
        (["a.b -> c.d, c.e"], "the options are not known"),
        (["a.b -> c.d, dtype='int8'"], "the options are not known"),
        (["a.ids -> c.d, dtype='float32'"], "I64 cannot be cast"),
        (["a.b -> c.d, c.e, c.f, axis=1"], "cannot be cut into 3 along axis 1"),
        (["a.b -> c.d, c.e, axis=2"], "cannot be joined along axis 2"),
        (["a.b, a.b^T -> c.d, axis=0"], "F32 [4, 8], F32 [8, 4] cannot be joined"),
        (["a.b -> c.d, dtype='float16'", "a.b, c.d -> c.d, axis=0"], "F32 [4, 8], F16 [4, 8] cannot be joined"),
        (['a.b -> c.d, permute="[0, 0]"'], "no order of the axes"),
        (["a.b -> c.q, c.k, c.v, fused_qkv, num_heads=3, num_key_value_groups=2"], "3 heads do not form 2 groups"),
        ([f"a.b -> c.q, c.k, c.v, fused_qkv, num_heads={10**15}, num_key_value_groups=1"], "cannot be cut"),
        (["a.b -> c.d, c.e, c.f, fused_ffn"], "takes one tensor to 2"),
        (["a.b, a.b -> a.b, axis=0"] * 64, "over 65536 parts"),
        ([f"a.b -> c.{number}" for number in range(20)], "over 8 times the model"),
        (["a.b -> _", "a.ids -> _"], "they leave nothing"),
    ],
)
def test_rules_that_do_not_fit_are_refused_with_the_cause(tmp_path, rules, cause):
    save(tmp_path, {"a.b": MATRIX, "a.ids": np.arange(3)}, rules)
    assert cause in refusal(tmp_path)


@pytest.mark.parametrize(
    "record",
    [None, "text", {}, {"text": "a.b -> c.d"}, {"text": b"a.b"}, {"text": zlib.compress(b"a.b -> c.d")[:-2]}],
)
def test_a_malformed_record_is_refused(tmp_path, record):
    command.save(tmp_path / "run", 1, {"a.b": MATRIX}, state={"conversion_rules": record})
    assert "The conversion rules in" in refusal(tmp_path)


def test_rules_that_differed_between_ranks_are_refused(tmp_path):
    other = np.frombuffer(values.encode(rule_record.pack(["a.b^T -> c.d"], ())["conversion_rules"], "rules"), np.uint8)
    own_copy = Piece("state", "conversion_rules", "U8", other.shape, rank=1)
    save(tmp_path, {"a.b": MATRIX}, ["a.b -> c.d"], more=[(own_copy, other)])
    assert "they differed between the ranks" in refusal(tmp_path)


def test_a_checkpoint_without_rules_is_refused_with_a_way_out(tmp_path):
    command.save(tmp_path / "run", 1)
    assert "holds no rules for Hugging Face's layout" in refusal(tmp_path)
