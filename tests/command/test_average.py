"""`average` gives what numpy gives, from any cut and format, and refuses what must not be averaged."""

import json
import pickle
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from ml_dtypes import bfloat16
from safetensors import deserialize
from safetensors.numpy import load_file, save_file

from paddle_resume.formats.export import rule_record
from paddle_resume.storage import FolderStore
from tests.formats import test_contract as formats
from tests.kit.command import PROJECT, flat, fused, ok, piece_of, run, save, snapshot, whole
from tests.kit.files import flip_bit, saved_tensors
from tests.kit.stores import Job

pytestmark = pytest.mark.quick

TYPES = {"F32": np.float32, "F16": np.float16, "BF16": bfloat16, "I64": np.int64}
FIXTURES = PROJECT / "tests/fixtures"


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr("paddle_resume.formats.checkpoint.CHUNK", 7)
    monkeypatch.setattr("paddle_resume.formats.average.mean._BLOCK", 3)


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "mean"


def tensors(step):
    draw = np.random.RandomState(step).randn
    master = draw(6, 8).astype("float32")
    return {
        "full": draw(5, 4).astype("float32"),
        "full/moment1": draw(5, 4).astype("float32"),
        "half": master.astype(bfloat16),
        "half/master": master,
        "no_master": draw(9).astype("float16"),
        "frozen": np.random.RandomState(0).randn(50).astype("float32"),
        "count": np.array(2**60 + step, "int64"),
        "empty": np.zeros([0], "float32"),
    }


def three(tmp_path, **options):
    return [
        save(tmp_path / "out", step, tensors(step), cut=cut, **options)
        for step, cut in enumerate((whole, flat, fused), 1)
    ]


def read(folder):
    found = [entry for file in folder.glob("*.safetensors") for entry in deserialize(file.read_bytes())]
    return {name: np.frombuffer(each["data"], TYPES[each["dtype"]]).reshape(each["shape"]) for name, each in found}


def mean_of(arrays, weights=None):
    return np.average([array.astype("float64") for array in arrays], axis=0, weights=weights)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=3e-7, atol=3e-7)


def refusal(dest, *words, status=2):
    printed = run("average", *words, "--output", dest)
    assert printed.status == status, printed
    assert not dest.exists()
    return printed.err


@pytest.mark.parametrize(
    ("typed", "weights"),
    [(None, None), ("1,2,5", (1, 2, 5)), (" [0.5, 1e-1 3,] ", (5, 1, 30)), ("1e308,1e308,1e308", None)],
)
def test_the_mean_of_any_cuts_is_numpys_and_comes_from_master_weights(tmp_path, dest, typed, weights):
    paths = three(tmp_path)
    before = snapshot(tmp_path / "out")
    report = ok("average", *paths, "-o", f"{dest}/", "--dtype", "FP32", *(["--weights", typed] if typed else []))
    found = read(dest)
    assert found.keys() == {name for name in tensors(0) if "/" not in name}
    for name, source in {"full": "full", "half": "half/master", "no_master": "no_master"}.items():
        assert found[name].dtype == np.float32
        assert_close(found[name], mean_of([tensors(step)[source] for step in (1, 2, 3)], weights))
    assert found["frozen"].tobytes() == tensors(0)["frozen"].tobytes()
    assert [each["masters"] for each in report["sources"]] == [1, 1, 1]
    assert snapshot(tmp_path / "out") == before


def test_many_checkpoints_each_get_their_own_share(tmp_path, dest):
    steps = range(1, 11)
    for step in steps:
        save(tmp_path / "out", step, tensors(step))
    ok("average", tmp_path / "out", "--last", 10, "--weights", ",".join(map(str, steps)), "--output", dest)
    assert_close(read(dest)["full"], mean_of([tensors(step)["full"] for step in steps], steps))


def test_the_saved_types_stay_and_are_rounded_to_once(tmp_path, dest):
    ok("average", *three(tmp_path), "--output", dest, "--shard-size", "100")
    found = read(dest)
    assert len(list(dest.glob("*.safetensors"))) > 1
    assert {name: array.dtype for name, array in found.items()} == {name: tensors(0)[name].dtype for name in found}
    expected = mean_of([tensors(step)["half/master"] for step in (1, 2, 3)])
    assert found["half"].tobytes() == expected.astype(bfloat16).tobytes()


def test_integers_and_side_files_come_from_the_highest_step(tmp_path, dest):
    files = {"config.json": {"tensor_parallel_degree": 2}, "trainer_state.json": {}}
    paths = [save(tmp_path / "out", step, tensors(step), files=files | {"vocab.txt": str(step)}) for step in (1, 3, 2)]
    (note,) = ok("average", *paths, "--output", dest)["notes"]
    assert read(dest)["count"] == 2**60 + 3
    assert "values of count," in note
    assert sorted(path.name for path in dest.iterdir()) == ["config.json", "model.safetensors", "vocab.txt"]
    assert ((dest / "vocab.txt").read_text(), json.loads((dest / "config.json").read_text())) == ("3", {})


def test_the_mean_can_be_in_hugging_faces_layout(tmp_path, dest):
    paths = three(tmp_path, state=rule_record.pack(["half^T -> turned"], ()))
    ok("average", *paths, "--output", dest, "--format", "HF", "--dtype", "float32")
    assert_close(read(dest)["turned"], mean_of([tensors(step)["half/master"].T for step in (1, 2, 3)]))


@pytest.mark.parametrize("kind", ["default", "sharding_io", "unified", "weights"])
def test_a_stock_folder_is_averaged_with_ours_and_leaves_its_own_files_behind(tmp_path, dest, kind):
    (tmp_path / "stock").mkdir()
    stock = getattr(formats, f"write_{kind}")(tmp_path / "stock")
    (stock / "config.json").write_text("{}")
    ours = {name: np.ones_like(array) for name, array in formats.WEIGHTS.items()}
    report = ok("average", save(tmp_path / "out", 0, ours, cut=fused), stock, "-o", dest, "--dtype", "float32")
    for name, array in formats.WEIGHTS.items():
        assert_close(read(dest)[name], mean_of([ours[name], array]))
    assert (report["files"], report["notes"]) == (["config.json", "model.safetensors"], [])


@pytest.mark.parametrize("can_be_read", [True, False])
def test_stock_master_weights_are_used_or_else_a_note_says_so(tmp_path, dest, can_be_read):
    masters = [np.full((3, 4), value, "float32") for value in (1.001, 3.002)]
    for at, master in enumerate(masters):
        (tmp_path / str(at)).mkdir()
        shard = formats.write_default(tmp_path / str(at)) / "optimizer.shard01.pdopt"
        state = pickle.loads(shard.read_bytes()) | {"master_weights": {"linear_b.w_0": master}}
        shard.write_bytes(pickle.dumps(state | ({} if can_be_read else {"stray_moment1_0": master}), 4))
    notes = ok("average", tmp_path / "0", tmp_path / "1", "-o", dest, "--dtype", "float32")["notes"]
    assert_close(read(dest)["b"], mean_of(masters if can_be_read else [formats.WEIGHTS["b"]]))
    assert sum("master weights" in note for note in notes) == 2 * (not can_be_read)


def test_stock_tensor_parallel_parts_are_refused(tmp_path, dest):
    (tmp_path / "stock").mkdir()
    for rank in (0, 1):
        (tmp_path / f"stock/model_state.tp0{rank}.pdparams").write_bytes(pickle.dumps(formats.as_paddle_saves("a"), 4))
    assert "parts of a join. Resume" in refusal(dest, tmp_path / "stock", save(tmp_path / "out", 1))


def test_a_tied_weight_is_one_weight_under_either_name(tmp_path, dest):
    ours = save(tmp_path / "out", 1, {"embed": np.ones(4, "float32")}, state={"aliases": {"head": "embed"}})
    (tmp_path / "other").mkdir()
    save_file({"head": np.full(4, 2, "float32")}, tmp_path / "other/model.safetensors")
    ok("average", ours, tmp_path / "other", "-o", dest)
    assert {name: array.tolist() for name, array in read(dest).items()} == {"embed": [1.5] * 4}


def test_the_ranks_that_drifted_apart_in_any_input_are_noted(tmp_path, dest):
    own = np.zeros(4, "float32")
    paths = save(tmp_path / "out", 1, more=[(piece_of("weight", own, rank=1), own)]), save(tmp_path / "out", 2)
    assert "ranks held different values of weight" in ok("average", *paths, "-o", dest)["notes"][-1]


@pytest.mark.parametrize("name", ["format-1/adapter", "format-2/adapter", "format-2/sharded", "format-2/nodes"])
def test_the_checkpoints_of_real_runs_are_averaged(dest, name):
    saved = [saved_tensors(FIXTURES / name / f"checkpoint-{step}") for step in (2, 4)]
    report = ok("average", FIXTURES / name, "--last", 2, "--weights", "1,3", "--output", dest)
    found = read(dest)
    assert found.keys() == {key for key in saved[0] if "/" not in key}
    for key, array in found.items():
        assert_close(array, mean_of([each[key] for each in saved], (1, 3)))
    assert not any("base model" in note for note in report["notes"])


@pytest.mark.parametrize(
    ("other", "named"),
    [
        ({"weight": np.ones(4, "float32"), "bias": np.ones(1, "float32")}, "only the second has bias"),
        ({"renamed": np.ones(4, "float32")}, "only the first has weight"),
        ({"weight": np.ones((2, 2), "float32")}, "weight (float32[4] and float32[2, 2])"),
        ({"weight": np.ones(4, "int64")}, "weight (float32[4] and int64[4])"),
    ],
)
def test_different_models_are_refused_by_name(tmp_path, dest, other, named):
    error = refusal(dest, save(tmp_path / "a", 1), save(tmp_path / "a", 2), last := save(tmp_path / "b", 3, other))
    assert named in error
    assert str(last) in error


def adapter(folder, shard="", hashed=1, shape=(4, 4), alpha=8):
    base = {"same": [[2], "", 0], "embed": [list(shape), shard, hashed]}
    return save(folder, 1, state={"base_model": base}, files={"lora_config.json": {"lora_alpha": alpha}})


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"hashed": 2}, "differ in embed."),
        ({"shape": (4, 8), "shard": "[0:2]"}, "differ in embed."),
        ({"alpha": 4}, "lora_alpha is 8 and 4"),
    ],
)
def test_adapters_on_different_bases_or_scales_are_refused(tmp_path, dest, change, named):
    assert named in refusal(dest, adapter(tmp_path / "a"), adapter(tmp_path / "b", **change))


@pytest.mark.parametrize(("change", "is_noted"), [({}, False), ({"shard": "[0:2]", "hashed": 2}, True)])
def test_a_base_that_cannot_be_compared_is_noted(tmp_path, dest, change, is_noted):
    report = ok("average", adapter(tmp_path / "a"), adapter(tmp_path / "b", **change), "--output", dest)
    assert any("one base model" in note for note in report["notes"]) == is_noted
    assert "peft_model.safetensors.index.json" in report["files"]


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("where", [1, 2, 3])
def test_a_value_that_is_not_finite_is_refused_with_its_checkpoint(tmp_path, dest, bad, where):
    paths = [
        save(tmp_path / "out", step, {"w": np.array([0, bad if step == where else 1], "float32")}) for step in (1, 2, 3)
    ]
    assert f"In {paths[where - 1]}, w holds NaN or infinity" in refusal(dest, *paths)


def test_a_shared_mask_and_the_largest_numbers_are_kept(tmp_path, dest):
    paths = [
        save(tmp_path / "out", step, {"w": np.array([-np.inf, sign * 3e38, step], "float32")})
        for step, sign in ((1, 1), (2, -1))
    ]
    ok("average", *paths, "--output", dest)
    assert read(dest)["w"].tolist() == [-np.inf, 0, 1.5]


def test_damage_stops_the_average_until_it_is_recorded(tmp_path, dest):
    paths = [save(tmp_path / "out", step) for step in (1, 2, 3)]
    flip_bit(next(paths[1].glob("model-*")), -1)
    assert str(paths[1]) in refusal(dest, *paths, status=1)
    assert "verify --record" in refusal(dest, tmp_path / "out", "--last", 2, status=1)
    run("verify", tmp_path / "out", "--record")
    assert "checkpoint-2" in ok("average", tmp_path / "out", "--last", 2, "-o", dest)["notes"][0]
    assert read(dest)["weight"].tolist() == [2] * 4


def test_a_named_checkpoint_with_recorded_damage_is_refused_even_if_its_weights_are_intact(tmp_path, dest):
    paths = three(tmp_path)
    flip_bit(next(paths[0].glob("optimizer-*")), 9)
    run("verify", paths[0], "--record")
    assert "checksum" in refusal(dest, *paths, status=1)


def test_last_takes_no_abandoned_branch_and_nothing_that_is_not_finite(tmp_path, dest):
    out = tmp_path / "out"
    first = Job(out)
    for step in (1, 2, 3, 6):
        first.save(step, (step, 0))
    second = Job(out, FolderStore(out).get("checkpoint-2"), by_hand=True)
    assert [each["global_step"] for each in ok("average", out, "--last", 2, "-o", tmp_path / "back")["sources"]] == [
        1,
        2,
    ]
    second.save(4, (np.nan, 0))
    second.save(5, (5, 7))
    shutil.copytree(out / "checkpoint-2", out / "checkpoint-9")

    assert "only checkpoint-1, checkpoint-2 and checkpoint-5" in refusal(dest, out, "--last", 4)
    assert "NaN" in refusal(dest, out / "checkpoint-4", out / "checkpoint-5")
    report = ok("average", out, "--last", 3, "--weights", "1,2,4", "--output", dest)
    assert_close(read(dest)["weight"], [(1 + 2 * 2 + 4 * 5) / 7, 4])
    assert report["notes"][0] == "Passed over, as damaged or not finite: checkpoint-4."


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("out", "--last N"),
        ("out --last 1", "--last"),
        ("out/checkpoint-1 --last 2", "folder of its run"),
        ("out out --last 2", "one run"),
        ("out out/checkpoint-2/", "named twice"),
        ("out missing", "does not exist"),
        ("out --last 2 --weights 1,2,3", "each of the 2"),
        *((f"out --last 2 --weights {bad}", "1,2,1") for bad in ("1,0", "1,-1", "1,nan", "1,inf", "a,b", "1,,2")),
        ("out --last 2 --format unified", "weights"),
    ],
)
def test_a_wrong_use_says_the_way_out(tmp_path, dest, monkeypatch, words, advice):
    monkeypatch.chdir(tmp_path)
    for step in (1, 2):
        save(tmp_path / "out", step)
    assert advice in refusal(dest, *words.split())


def test_no_input_is_overwritten_but_an_earlier_result_may_be(tmp_path, dest):
    paths = three(tmp_path)
    ok("average", *paths, "--output", dest)
    before = snapshot(tmp_path)
    for target in (dest, dest / "inner", paths[0], tmp_path / "out"):
        printed = run("average", paths[0], dest, "--output", target, "--overwrite")
        assert (printed.status, "overlap" in printed.err) == (2, True)
    assert "--overwrite" in run("average", *paths, "--output", dest).err
    assert snapshot(tmp_path) == before
    ok("average", *paths[:2], "--output", dest, "--overwrite")
    assert_close(read(dest)["full"], mean_of([tensors(step)["full"] for step in (1, 2)]))


def test_a_bucket_is_averaged_and_named_by_its_url(tmp_path, dest, store):
    store.copy_in(*(save(tmp_path / "out", step) for step in (1, 2, 4)))
    for words in ([store.url, "--last", 2], [f"{store.url}/checkpoint-2", store.url]):
        report = ok("average", *words, "--output", dest, "--overwrite")
        assert [each["path"] for each in report["sources"]] == [f"{store.url}/checkpoint-{step}" for step in (2, 4)]
        assert read(dest)["weight"].tolist() == [3] * 4


def test_memory_does_not_grow_with_the_model(tmp_path, dest, monkeypatch):
    monkeypatch.undo()
    for step in (1, 2):
        save(tmp_path / "out", step, {str(at): np.full(1 << 18, step, "float32") for at in range(128)})
    tracemalloc.start()
    try:
        ok("average", tmp_path / "out", "--last", 2, "--output", dest)
        assert tracemalloc.get_traced_memory()[1] < 64 << 20  # half of one input
    finally:
        tracemalloc.stop()


def test_paddle_is_not_needed(tmp_path, dest):
    script = "import sys; sys.modules['paddle'] = None; from paddle_resume.cli import main; sys.exit(main())"
    paths = [save(tmp_path / "out", step) for step in (1, 2)]
    subprocess.run([sys.executable, "-c", script, "average", *paths, "-o", dest], check=True, timeout=60)
    assert load_file(dest / "model.safetensors")["weight"].tolist() == [1.5] * 4
