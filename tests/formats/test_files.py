"""Tensor files, the manifest and encoded values: what is written comes back, and damage is found."""

import base64
import codecs
import json
import subprocess
import sys
from collections import Counter, OrderedDict, deque
from pathlib import Path

import msgspec
import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from safetensors.numpy import load_file

from paddle_resume import CheckpointError, DamagedCheckpointError, IncompatibleCheckpointError, SaveError
from paddle_resume.core import manifest, values
from paddle_resume.core.manifest import BLOCK_SIZE, FORMAT_VERSION
from paddle_resume.core.pieces import Piece
from paddle_resume.formats import NATIVE
from paddle_resume.formats.checkpoint import DTYPES
from paddle_resume.formats.tensor_file import write_tensors
from paddle_resume.storage import FolderStore
from tests.kit.files import flip_bit
from tests.kit.manifests import junk, mutated, signed
from tests.kit.stores import payload, save, save_to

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


def manifest_of(run, version):
    return (save_to(FolderStore(run), 1, 1, format_version=version) / "manifest.json").read_bytes()


@pytest.fixture(scope="module", params=range(1, FORMAT_VERSION + 1))
def text(request, tmp_path_factory):
    return manifest_of(tmp_path_factory.mktemp("run"), request.param)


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
    with pytest.raises(IncompatibleCheckpointError, match=rf"format version {FORMAT_VERSION + 1}.*Upgrade"):
        decode(signed({"format_version": FORMAT_VERSION + 1}))


def test_a_manifest_with_a_second_version_is_damaged(text):
    body = text.partition(b"\n")[2][:-1] + b',"format_version":7}'
    with pytest.raises(DamagedCheckpointError, match="two format versions"):
        decode(b'{"checksum":"%s",\n%s' % (manifest.checksum(body).encode(), body))


@pytest.mark.parametrize("name", ["../secret", "/etc/passwd", "a/../../b", "..\\b", ""])
@pytest.mark.parametrize("table", ["files", "side_files"])
def test_a_manifest_cannot_point_out_of_its_folder(text, table, name):
    content = json.loads(text)
    content[table][name] = {"size": 0, "xxh3": [] if content["format_version"] == 1 else ""}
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
def test_a_manifest_of_version_1_must_add_up(tmp_path, change, message):
    content = json.loads(manifest_of(tmp_path, 1))
    change(content)
    with pytest.raises(DamagedCheckpointError, match=message):
        decode(signed(content))


def column(kind, *numbers):
    return base64.b64encode(np.array(numbers, kind).tobytes()).decode()


THREE_ROWS = {"files": column("<u4", 0, 0, 1), "offsets": column("<u8", 0, 0, 0)}


@pytest.mark.parametrize(
    ("form", "columns", "message"),
    [
        ({}, {"offsets": column("<u8", 0, 10**6)}, "value lies outside"),
        ({}, {"offsets": column("<u8", 2**64 - 1, 0)}, "weight lies outside"),
        ({"shape": [2**60]}, {}, "lies outside"),
        ({"shape": [2**62, 2**62]}, {}, "lies outside"),
        ({"shape": [0]}, {"file_names": ["../secret", "manifest.json"]}, "lies outside '../secret'"),
        ({"span": [0, 2]}, {}, "pieces of weight hold 2 elements"),
        ({}, THREE_ROWS | {"patterns": [[0, 0], [1]]}, "pieces of weight hold 8 elements"),
        ({"span": [0, 2]}, THREE_ROWS | {"patterns": [[0, 0], [1]]}, "pieces of weight overlap"),
        ({"name": "weight"}, {}, "a form has a name"),
        ({}, {"patterns": [[0], [2]]}, "form that is not listed"),
        ({}, {"patterns": [[0, 1], []]}, "pattern is empty"),
        ({}, {"patterns": [[0], [-1]]}, ">= 0"),
        ({}, {"names": [["weight", 0], ["value", 2]]}, "pattern that is not listed"),
        ({}, {"names": [["weight", 0], ["weight", 1]]}, "listed twice"),
        ({}, THREE_ROWS, "not those of 2 pieces"),
        ({}, {"offsets": "AAAA"}, "not those of 2 pieces"),
        ({}, {"files": column("<u4", 0, 2)}, "file that is not listed"),
        ({}, {"files": "?"}, "base64"),
    ],
)
def test_a_manifest_of_version_2_must_add_up(tmp_path, form, columns, message):
    content = json.loads(manifest_of(tmp_path, 2))
    content["pieces"]["forms"][0] |= form
    content["pieces"] |= columns
    with pytest.raises(DamagedCheckpointError, match=message):
        decode(signed(content))


@pytest.mark.parametrize("sums", [[], ["0" * 16] * 2, ["0" * 14], ["z" * 16], "", "AAAA", column("<u8", 1, 2)])
def test_a_file_needs_one_checksum_for_each_block(text, sums):
    content = json.loads(text)
    next(iter(content["files"].values()))["xxh3"] = sums
    with pytest.raises(DamagedCheckpointError):
        decode(signed(content))


def test_too_many_pieces_are_neither_written_nor_read(text, monkeypatch):
    content = decode(text)
    monkeypatch.setattr(manifest, "MAX_PIECES", 1)
    with pytest.raises(SaveError, match="limit is 1"):
        manifest.encode(content)
    with pytest.raises(DamagedCheckpointError, match="over 1 pieces"):
        decode(text)


def test_a_copy_of_a_manifest_keeps_its_version_and_its_identity(text):
    assert manifest.encode(decode(text)) == text
    content = json.loads(text)
    told = msgspec.json.encode([content["global_step"], content["saved_at"], content["files"]])
    assert decode(text).identity == manifest.checksum(told)


def test_a_release_that_reads_only_version_1_finds_the_version_and_no_damage(text):
    """Such a release checks the first line against the rest, and then looks up the version in the JSON."""
    first, _, rest = text.partition(b"\n")
    assert first == b'{"checksum":"%s",' % xxhash.xxh3_64_hexdigest(rest).encode()
    assert json.loads(text)["format_version"] == decode(text).format_version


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
