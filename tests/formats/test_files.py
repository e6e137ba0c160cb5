"""Tensor files, the manifest and encoded values: what is written comes back, and damage is found."""

import codecs
import json
import subprocess
import sys
from collections import Counter, OrderedDict, deque
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from safetensors.numpy import load_file

from paddle_resume import CheckpointError, DamagedCheckpointError, IncompatibleCheckpointError, SaveError
from paddle_resume.core import manifest, values
from paddle_resume.core.manifest import BLOCK_SIZE
from paddle_resume.core.pieces import Piece
from paddle_resume.formats import NATIVE
from paddle_resume.formats.checkpoint import DTYPES
from paddle_resume.formats.tensor_file import write_tensors
from tests.kit.files import flip_bit
from tests.kit.manifests import junk, mutated, signed
from tests.kit.stores import payload, save

pytestmark = pytest.mark.quick

TENSORS = {
    "odd": ("U8", np.arange(3, dtype=np.uint8)),
    "large": ("F32", np.arange(BLOCK_SIZE // 2 + 5, dtype=np.float32)),
    "scalar": ("I64", np.array(7)),
    "empty": ("F16", np.zeros((0, 2), np.float16)),
    '../"名"\n': ("F16", np.ones((2, 2), np.float16)),
}
CONTENTS = [(Piece("model", name, dtype, array.shape), array) for name, (dtype, array) in TENSORS.items()]


def test_we_and_the_safetensors_library_read_what_was_written(tmp_path):
    checkpoint = NATIVE.open(save(tmp_path, 1, 1, CONTENTS))
    theirs = load_file(next(checkpoint.path.glob("model-*")))
    for piece, array in CONTENTS:
        np.testing.assert_array_equal(theirs[piece.name], array, strict=True)
        assert checkpoint.read(piece).tobytes() == array.tobytes()


@pytest.mark.parametrize("position", [0, 20, BLOCK_SIZE - 1, BLOCK_SIZE, 2 * BLOCK_SIZE + 1, -1])
def test_a_flipped_bit_is_found_in_the_block_that_holds_it(tmp_path, position):
    path = next(save(tmp_path, 1, 1, CONTENTS).glob("model-*"))
    flip_bit(path, position)
    start = position % path.stat().st_size // BLOCK_SIZE * BLOCK_SIZE
    with pytest.raises(DamagedCheckpointError, match=f"{path.name} does not match its checksum in bytes {start} "):
        NATIVE.open(path.parent).read(CONTENTS[1][0])


def test_a_range_is_read_without_the_rest_of_its_file(tmp_path):
    path = next(save(tmp_path, 1, 1, CONTENTS).glob("model-*"))
    flip_bit(path, BLOCK_SIZE + 1)
    piece = msgspec.structs.replace(CONTENTS[1][0], span=(5, 9))
    assert NATIVE.open(path.parent).read(piece).view(np.float32).tolist() == [5, 6, 7, 8]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return (save(tmp_path_factory.mktemp("run"), 1, 1) / "manifest.json").read_bytes()


def decode(data):
    return manifest.decode(data, Path("manifest.json"))


def test_every_flipped_bit_and_every_truncation_of_a_manifest_is_found(text):
    flipped = (text[:at] + bytes([text[at] ^ 1 << bit]) + text[at + 1 :] for at in range(len(text)) for bit in range(8))
    for damaged in (*flipped, *(text[:at] for at in range(len(text)))):
        with pytest.raises(DamagedCheckpointError):
            decode(damaged)


def test_a_manifest_survives_an_editor(text):
    assert decode(codecs.BOM_UTF8 + text.replace(b"\n", b"\r\n") + b"\r\n") == decode(text)


def test_a_newer_format_is_refused_by_name(text):
    with pytest.raises(IncompatibleCheckpointError, match=r"format version 2.*Upgrade"):
        decode(signed({"format_version": 2}))


def test_a_manifest_with_a_second_version_is_damaged(text):
    body = text.partition(b"\n")[2][:-1] + b',"format_version":7}'
    with pytest.raises(DamagedCheckpointError, match="two format versions"):
        decode(b'{"checksum":"%s",\n%s' % (manifest.checksum(body).encode(), body))


@pytest.mark.parametrize("name", ["../secret", "/etc/passwd", "a/../../b", "..\\b", ""])
@pytest.mark.parametrize("table", ["files", "side_files"])
def test_a_manifest_cannot_point_out_of_its_folder(text, table, name):
    content = json.loads(text)
    content[table][name] = {"size": 0, "xxh3": []}
    with pytest.raises(DamagedCheckpointError, match="not a file inside"):
        decode(signed(content))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content["pieces"][0].update(offset=10**6), "lies outside"),
        (lambda content: content["pieces"][0]["piece"].update(shape=[2**60]), "lies outside"),
        (lambda content: content["pieces"][0]["piece"].update(span=[0, 2]), "hold 2 elements"),
        (lambda content: content["pieces"].append(content["pieces"][0]), "hold 8 elements"),
    ],
)
def test_a_manifest_must_add_up(text, change, message):
    content = json.loads(text)
    change(content)
    with pytest.raises(DamagedCheckpointError, match=message):
        decode(signed(content))


@given(st.data(), junk)
def test_a_manifest_with_anything_anywhere_is_read_or_refused(text, data, value):
    try:
        outcome = decode(mutated(data, text, value))
    except CheckpointError as error:
        outcome = error
    assert isinstance(outcome, manifest.Manifest) or "manifest.json" in str(outcome)


keys = st.none() | st.booleans() | st.integers() | st.integers(min_value=2**64) | st.text() | st.binary()
leaves = (
    keys | st.floats() | st.sampled_from("?BifdF").flatmap(lambda kind: arrays(kind, st.sampled_from([(), 0, (2, 2)])))
)
nested = st.recursive(
    leaves | st.floats(width=32).map(np.float32),
    lambda inner: st.one_of(
        *(st.lists(inner, max_size=3).map(kind) for kind in (list, tuple, lambda items: deque(items, 4))),
        *(st.dictionaries(keys | st.tuples(keys), inner, max_size=3).map(kind) for kind in (dict, OrderedDict)),
        st.sets(keys, max_size=1),
        st.lists(keys, max_size=3).map(Counter),
    ),
    max_leaves=8,
)


@given(nested)
def test_values_come_back_as_they_were(value):
    result = values.decode(values.encode(value, "it"), "it")
    with np.printoptions(floatmode="unique"):
        assert (type(result), repr(result)) == (type(value), repr(value))


@given(st.sampled_from(["array", "scalar", "int", "deque", "dict", "set", "tensor", "x"]), st.lists(junk, max_size=3))
def test_a_malformed_value_is_read_or_refused(tag, rest):
    try:
        data = msgspec.msgpack.encode([tag, *rest])
    except OverflowError:
        return
    try:
        outcome = values.decode(data, "it")
    except DamagedCheckpointError as error:
        outcome = error
    assert isinstance(outcome, DamagedCheckpointError | int | deque | dict | set)


def test_values_hold_no_objects_and_no_endless_nesting():
    endless = []
    endless.append(endless)
    for value, message in [(endless, "nests over 32"), (np.array([print]), "ndarray"), ({"f": print}, "builtin")]:
        with pytest.raises(SaveError, match=message):
            values.encode(value, "it")
    for data in (msgspec.msgpack.encode(["array", "O", [1], b"\0" * 8]), b"\x92\xa4list\x91" * 100_000 + b"\x00"):
        with pytest.raises(DamagedCheckpointError):
            values.decode(data, "it")


def test_finding_a_checkpoint_imports_no_paddle(tmp_path):
    path = save(tmp_path, 3, 1)
    script = "import sys, paddle_resume; print(paddle_resume.get_last_checkpoint(sys.argv[1]), 'paddle' in sys.modules)"
    output = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, check=True)
    assert output.stdout.split() == [str(path), "False"]


@given(
    st.sampled_from(["F16", "BF16", "F32", "F64"]),
    st.lists(st.sampled_from([0.0, -0.0, 1.5, -6e4, np.inf, -np.inf, np.nan, -np.nan]), min_size=1, max_size=4),
    st.sampled_from(["", "master", "moment2"]),
    st.booleans(),
)
def test_the_writer_finds_divergence_as_numpy_does(tmp_path_factory, dtype, numbers, slot, is_trained):
    array = np.array(numbers, DTYPES[dtype])
    piece = Piece("optimizer" if slot else "model", "w", dtype, array.shape, slot)
    written = write_tensors(tmp_path_factory.mktemp("file") / "file", [payload(piece, array, is_trained)])
    is_bad = np.isnan(array) if slot == "moment2" else np.isnan(array) | (array == np.inf)
    assert written.non_finite == [str(piece.key)] * bool(is_trained and is_bad.any())
