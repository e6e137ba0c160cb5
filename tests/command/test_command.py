"""list, inspect, verify, diff, latest and prune, on checkpoints that are made from numpy arrays."""

import fcntl
import shutil

import ml_dtypes
import numpy as np
import pytest

from paddle_resume import CheckpointNotFoundError, DamagedCheckpointError, get_last_checkpoint, open_checkpoint
from paddle_resume.storage import lock
from tests.kit.command import flat, fused, ok, piece_of, run, save, snapshot, whole
from tests.kit.files import flip_bit

pytestmark = pytest.mark.quick

MODEL = "model-00001-of-00002.safetensors"


def tensors():
    draw = np.random.RandomState(0).randn
    return {
        "layers.2.weight": draw(6, 8).astype("float32"),
        "layers.10.weight": draw(5, 4).astype(ml_dtypes.bfloat16),
        "count": np.array(2**60, "int64"),
        "empty": np.zeros([0], "float32"),
        "layers.2.weight/moment1": draw(6, 8).astype("float32"),
    }


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr("paddle_resume.formats.checkpoint.CHUNK", 7)


@pytest.fixture
def out(tmp_path):
    """Steps 1 to 5, of which 2 is the best."""
    for step in range(1, 6):
        best = min(step, 2)
        metadata = {
            "consumed_samples": 1000 * step,
            "best": {"name": f"checkpoint-{best}", "metric": best / 10},
            "arguments": {"metric_for_best_model": "accuracy", "save_total_limit": 4},
        }
        history = [{"step": at, "eval_loss": 9.0, "eval_accuracy": 0.2 if at == 2 else 0.1} for at in range(step + 1)]
        save(tmp_path / "out", step, metadata=metadata, files={"trainer_state.json": {"log_history": history}})
    return tmp_path / "out"


def steps_in(out):
    return sorted(int(path.name.partition("-")[2]) for path in out.iterdir())


@pytest.mark.parametrize("cut", [whole, flat, fused])
def test_the_reader_gives_whole_tensors_from_any_cut(tmp_path, cut):
    saved = tensors()
    drifted = piece_of("count", saved["count"], rank=1), np.array(1)
    save(tmp_path, 3, saved, cut=cut, more=[drifted], metadata={"note": 1})
    checkpoint = open_checkpoint(f" {tmp_path}/ ")
    assert (checkpoint.path, checkpoint.step, checkpoint.metadata) == (tmp_path / "checkpoint-3", 3, {"note": 1})
    assert list(checkpoint.tensors) == ["count", "empty", "layers.2.weight", "layers.10.weight", list(saved)[-1]]
    for name, array in saved.items():
        info, read = checkpoint.tensors[name], checkpoint.read(name)
        assert (info.section, info.dtype, info.shape) == (
            "optimizer" if "/" in name else "model",
            array.dtype,
            array.shape,
        )
        assert (read.dtype, read.shape, read.tobytes()) == (array.dtype, array.shape, array.tobytes())


def test_the_reader_names_what_is_wrong(out):
    with pytest.raises(KeyError, match="nearest names are weight"):
        open_checkpoint(out).read("weigth")
    with pytest.raises(CheckpointNotFoundError, match=r"does not exist\. .* holds checkpoint-5"):
        open_checkpoint(out / "checkpoint-6")
    flip_bit(out / "checkpoint-5" / MODEL, -1)
    with pytest.raises(DamagedCheckpointError, match=MODEL):
        open_checkpoint(out).read("weight")


def test_list_marks_the_best_and_what_auto_takes(out):
    (out / "checkpoint-5" / MODEL).unlink()
    (out / "checkpoint-6").mkdir()
    report = ok("list", out)
    assert [(each["global_step"], each["state"], each["auto"], each["best"]) for each in report["checkpoints"]] == [
        (5, "damaged", False, False),
        (4, "sound", True, False),
        (3, "sound", False, False),
        (2, "sound", False, True),
        (1, "sound", False, False),
        (6, "unfinished", False, False),
    ]
    best = report["checkpoints"][3]
    assert best["bytes"] == sum(path.stat().st_size for path in (out / "checkpoint-2").iterdir())
    assert best["age_seconds"] > 365 * 86400
    printed = run("list", out).out
    row = next(line for line in printed.splitlines() if line.startswith("checkpoint-2"))
    assert all(cell in row for cell in ("2,000", "2 ranks (sharding stage 3 x2)", "eval_accuracy 0.2", "best"))
    assert f"{MODEL} is missing" in printed
    assert report["auto"] == get_last_checkpoint(out)


def test_latest_is_the_last_saved_that_is_sound_to_the_bit(out):
    shutil.rmtree(out / "checkpoint-3")
    save(out, 3, sequence=6)
    assert run("latest", out) == (0, f"{out}/checkpoint-3\n", "")
    flip_bit(out / "checkpoint-3" / MODEL, -1)
    printed = run("latest", out)
    assert printed.out == f"{out}/checkpoint-5\n"
    assert "checkpoint-3 is passed over" in printed.err
    assert ok("latest", out, "--quick") == {"path": f"{out}/checkpoint-3", "global_step": 3}
    assert run("list", out, "--verify", "--json").json["auto"] == f"{out}/checkpoint-5"
    assert run("list", out, "--verify").status == 1
    assert get_last_checkpoint(out, verify=True) == f"{out}/checkpoint-5"
    # That left a note, as a resume does.
    assert ok("latest", out, "--quick")["global_step"] == 5
    assert ok("list", out)["checkpoints"][0]["state"] == "damaged"


def test_latest_prints_no_path_if_there_is_none(tmp_path):
    assert run("latest", tmp_path)[:2] == (2, "")
    assert ok("list", tmp_path)["checkpoints"] == []
    flip_bit(save(tmp_path, 1) / MODEL, -1)
    assert run("latest", tmp_path)[:2] == (1, "")


def test_inspect_lists_tensors_and_sizes(tmp_path):
    saved = tensors()
    path = save(tmp_path, 7, saved, cut=fused)
    report = ok("inspect", tmp_path, "--tensors")
    assert (report["global_step"], report["layout"]["tensor_parallel"], report["parameters"]) == (7, 2, 48 + 20 + 1)
    assert (report["sizes"]["model"], report["sizes"]["optimizer"]) == (48 * 4 + 20 * 2 + 8, 48 * 4)
    assert {each["name"]: (each["dtype"], each["shape"]) for each in report["tensors"]} == {
        name: (array.dtype.name, list(array.shape)) for name, array in saved.items()
    }
    assert "layers.10.weight bfloat16 [5, 4] 40 B" in " ".join(run("inspect", path, "--tensors").out.split())
    (path / MODEL).unlink()
    printed = run("inspect", path, "--json")
    assert (printed.status, printed.json["state"], printed.json["global_step"]) == (1, "damaged", 7)


def test_verify_finds_a_flipped_bit_anywhere(tmp_path):
    path = save(tmp_path, 1, tensors(), cut=fused, files={"config.json": {}})
    assert ok("verify", path)["ok"]
    for file in sorted(path.iterdir()):
        for position in (0, file.stat().st_size // 2, -1):
            flip_bit(file, position)
            printed = run("verify", tmp_path, "--json")
            flip_bit(file, position)
            (result,) = printed.json["checkpoints"]
            assert (printed.status, [fault["file"] for fault in result["faults"]]) == (1, [file.name])
            assert result["resumable"] == (file.name == "config.json")


def test_verify_names_the_tensors_that_are_lost(tmp_path):
    path = save(tmp_path, 1, {name: np.zeros(5 << 18, "float32") for name in "abc"})
    flip_bit(path / MODEL, 13 << 20)
    (path / "state-00001-of-00002.safetensors").unlink()
    faults = run("verify", path, "--json").json["checkpoints"][0]["faults"]
    assert [fault["tensors"] for fault in faults] == [["c"], ["scaler"]]
    with (path / MODEL).open("r+b") as file:
        file.truncate(9 << 20)
    printed = run("verify", path).out
    assert f"has {9 << 20} bytes" in printed
    assert "Affected: b and c" in printed


def test_verify_finds_nan_and_infinity_when_asked(tmp_path):
    saved = tensors()
    saved["layers.10.weight"][0] = [np.nan, np.inf, 1, -np.inf]
    saved["layers.2.weight/moment1"][5, 7] = np.nan
    path = save(tmp_path, 1, saved, cut=fused)
    assert run("verify", path).status == 0
    printed = run("verify", path, "--finite", "--json")
    assert printed.status == 1
    assert printed.json["checkpoints"][0]["non_finite"] == [
        {"tensor": "layers.10.weight", "nan": 1, "infinite": 2},
        {"tensor": "layers.2.weight/moment1", "nan": 1, "infinite": 0},
    ]


def test_diff_sees_through_layouts(tmp_path):
    saved = tensors()
    saved["layers.2.weight"][0, 0] = np.nan
    a = save(tmp_path / "a", 1, saved, cut=flat, metadata={"arguments": {"seed": 1, "output_dir": "a"}})
    b = save(tmp_path / "b", 1, saved, cut=fused, metadata={"arguments": {"seed": 2, "output_dir": "b"}})
    report = ok("diff", a, b.parent)
    assert (report["same"], report["tensors"]["compared"], report["arguments"]) == (True, 5, {"seed": {"a": 1, "b": 2}})
    later = save(tmp_path / "b", 2, saved, cut=fused)
    printed = run("diff", a, later)
    assert printed.status == 1
    assert "global_step  1 -> 2 (+1)" in printed.out
    assert run("diff", a, later, "--weights-only").status == 0


def test_diff_says_by_how_much(tmp_path):
    old, new = tensors(), tensors()
    new["layers.2.weight"][1:4, 3] += [0.25, -0.5, 0.125]
    new["layers.10.weight"] = new["layers.10.weight"].astype("float32")
    a, b = save(tmp_path / "a", 1, old, cut=flat), save(tmp_path / "b", 1, new, cut=fused)
    changed, retyped = run("diff", a, b, "--json").json["tensors"]["different"]
    x, y = (each["layers.2.weight"].astype(float) for each in (old, new))
    assert (changed["differing_elements"], changed["max_abs"]) == (3, np.abs(x - y).max())
    assert changed["relative"] == pytest.approx(np.linalg.norm(x - y) / max(map(np.linalg.norm, (x, y))), rel=1e-12)
    assert (retyped["dtypes"], retyped["max_abs"]) == (["bfloat16", "float32"], 0)
    assert [run("diff", a, b, "--tolerance", most).status for most in ("0.4", " 6E-1")] == [1, 0]

    new = tensors() | {"count": old["count"] + 1, "empty": np.zeros([2], "float32"), "extra": old["count"]}
    new["layers.2.weight"][0, 0] = np.nan
    c = save(tmp_path / "c", 1, new)
    found = run("diff", a, c, "--tolerance", "0.5", "--json").json["tensors"]
    assert {each["name"]: each["max_abs"] for each in found["different"]} == {
        "count": 1,
        "empty": None,
        "layers.2.weight": "nan",
    }
    assert (found["only_in_a"], found["only_in_b"]) == ([], ["extra"])
    assert "float32[0] -> float32[2]" in run("diff", a, c).out


def test_diff_compares_what_ranks_keep_of_their_own_and_the_scaler(tmp_path):
    own = np.full(4, 3, np.float32)
    a, b = save(tmp_path / "a", 1), save(tmp_path / "b", 1, more=[(piece_of("weight", own, rank=1), own)])
    (found,) = run("diff", a, b, "--json").json["tensors"]["different"]
    assert (found["name"], found["max_abs"]) == ("weight@rank1", 2)
    printed = run("diff", a, save(tmp_path / "c", 1, state={"scaler": {"scale": np.array([8.0])}}), "--json")
    assert (printed.status, printed.json["state"]) == (1, {"scaler.scale": {"a": None, "b": [8.0]}})


def test_looking_writes_nothing(out):
    flip_bit(out / "checkpoint-5" / MODEL, -1)
    (out / "checkpoint-4" / MODEL).unlink()
    before = snapshot(out)
    for name in ("list", "inspect", "verify", "latest", "prune"):
        assert run(name, out).out
    assert run("diff", out, out / "checkpoint-1").status == 1
    assert run("export", out, out.parent / "export").status == 1
    assert snapshot(out) == before


def test_prune_shows_first_and_keeps_the_newest_and_the_best(out):
    assert ok("prune", out)["delete"] == [f"{out}/checkpoint-1"], "the run's own limit"
    assert "Would delete 2 checkpoints" in run("prune", out, "--keep", "3").out
    assert steps_in(out) == [1, 2, 3, 4, 5]
    ok("prune", out, "--keep", "3", "--yes")
    assert steps_in(out) == [2, 4, 5]
    ok("prune", out, "--save_total_limit", "1", "-y")
    assert steps_in(out) == [2, 5]


def test_prune_does_not_take_a_flipped_bit_for_sound(out):
    flip_bit(out / "checkpoint-5" / MODEL, -1)
    (out / "checkpoint-1").rename(out.parent / "elsewhere")
    (out / "checkpoint-1").symlink_to(out.parent / "elsewhere")
    ok("prune", out, "--keep", "1", "--yes")
    assert steps_in(out) == [1, 2, 4, 5]
    for step in (2, 4):
        flip_bit(out / f"checkpoint-{step}" / MODEL, -1)
    assert run("prune", out, "--keep", "1", "--yes").status == 1
    assert steps_in(out) == [1, 2, 4, 5]


def test_prune_leaves_a_running_job_alone(out, monkeypatch):
    monkeypatch.setattr(lock, "PATIENCE_SECONDS", 0)
    with (out / ".lock").open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        printed = run("prune", out, "--keep", "1", "--yes")
        assert (printed.status, "Nothing was deleted" in printed.err) == (2, True)
        assert len(ok("prune", out, "--keep", "1")["delete"]) == 3
    assert len(list(out.glob("checkpoint-*"))) == 5
