"""What resume_from_checkpoint accepts, and what it says to the rest."""

import os
import pickle
import shutil
from functools import partial

import paddle
import pytest

from paddle_resume import (
    CheckpointError,
    CheckpointNotFoundError,
    DamagedCheckpointError,
    IncompatibleCheckpointError,
    get_last_checkpoint,
)
from tests.kit import data, models
from tests.kit.files import flip_bit, saved_tensors
from tests.kit.runs import assert_exact, assert_same_tensors, build, checkpoints, names_in, run, run_stock, weights_of

OPTIONS = {"save_steps": 5}
LLAMA = {"model": models.llama, "data": data.Tokens, "max_steps": 2, "save_steps": 2}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder, run(folder, **OPTIONS)


@pytest.fixture
def unbroken(saved):
    return saved[1]


@pytest.fixture
def out(saved, tmp_path):
    """A run's folder with checkpoint-5 and checkpoint-10."""
    return shutil.copytree(saved[0], tmp_path / "my run")


@pytest.mark.parametrize("value", ["auto", " AUTO\r\n", True, "True", "{out}", "{out}/", "~/my run"])
def test_the_newest_checkpoint(out, unbroken, value, monkeypatch):
    monkeypatch.setenv("HOME", str(out.parent))
    assert_exact(run(out, value if value is True else value.format(out=out), **OPTIONS), unbroken, 10)


@pytest.mark.parametrize("spell", [lambda path: path, str, "{}/".format, " {} ".format, os.path.relpath])
def test_one_checkpoint(out, unbroken, spell):
    assert_exact(run(out, spell(out / "checkpoint-5"), **OPTIONS), unbroken, 5)


@pytest.mark.parametrize("value", [None, False, "", "False", "NONE"])
def test_a_fresh_start_warns_of_the_checkpoints_that_are_there(out, value, log):
    assert run(out, value, max_steps=1).first_step == 0
    assert any(line.startswith("WARNING") and "holds checkpoint-5 and checkpoint-10" in line for line in log)


def test_the_flag_decides_unless_the_script_does(out, log):
    assert run(out, resume_from_checkpoint="auto", **OPTIONS).first_step == 10
    assert run(out, out / "checkpoint-5", resume_from_checkpoint="auto", **OPTIONS).first_step == 5
    assert run(out, None, resume_from_checkpoint="auto", **OPTIONS).first_step == 0
    assert sum("--resume_from_checkpoint auto is ignored" in line for line in log) == 1


@pytest.mark.parametrize(
    ("typed", "given", "is_ignored"),
    [
        ("checkpoint-5", "auto", True),
        ("checkpoint-5", "checkpoint-10", True),
        ("checkpoint-5", None, True),
        ("False", "auto", True),
        ("checkpoint-10/", "auto", False),
        ("AUTO", "checkpoint-10", False),
    ],
)
def test_a_value_that_was_typed_is_never_ignored_without_a_word(out, typed, given, is_ignored):
    typed, given = (f"{out}/{value}" if "checkpoint" in str(value) else value for value in (typed, given))
    result = run(out, given, resume_from_checkpoint=typed, **OPTIONS)
    assert any(f"--resume_from_checkpoint {typed} is ignored" in warning for warning in result.warnings) == is_ignored


def test_nor_is_a_path_when_auto_finds_nothing(out, tmp_path):
    result = run(tmp_path / "new", "auto", resume_from_checkpoint=str(out), max_steps=1)
    assert any("is ignored" in warning and "starts fresh" in warning for warning in result.warnings)


def test_only_auto_accepts_an_empty_folder(tmp_path):
    with pytest.raises(CheckpointNotFoundError, match=r'holds no checkpoint.*"auto"'):
        run(tmp_path, True)
    assert run(tmp_path, "auto", max_steps=1).first_step == 0


@pytest.mark.parametrize("typed", ["{out}/checkpoint-50", "{out}/chekpoint-5", "checkpoint-5", "latest", "a\0b"])
def test_a_mistyped_path_lists_the_checkpoints_that_exist(out, typed):
    with pytest.raises(CheckpointError) as caught:
        run(out, typed.format(out=out))
    assert "\0" in typed or f"does not exist. {out} holds checkpoint-5 and checkpoint-10; pass" in str(caught.value)


def test_a_file_or_a_number_is_refused(out):
    with pytest.raises(CheckpointNotFoundError, match="is a file"):
        run(out, out / "checkpoint-5/manifest.json")
    with pytest.raises(CheckpointError, match="resume_from_checkpoint is 5"):
        run(out, 5)


def test_newest_means_saved_last(out, unbroken):
    run(out, out / "checkpoint-5", max_steps=7, save_steps=7)
    os.utime(out / "checkpoint-7", (0, 0))
    assert get_last_checkpoint(out) == str(out / "checkpoint-7")
    assert run(out, "auto").first_step == 7


DAMAGE = {
    "weights": lambda folder: flip_bit(next(folder.glob("model-*")), -3),
    "moments": lambda folder: flip_bit(next(folder.glob("optimizer-*")), -3),
    "state": lambda folder: flip_bit(next(folder.glob("state-*")), -3),
    "manifest": lambda folder: flip_bit(folder / "manifest.json", 200),
    "no manifest": lambda folder: (folder / "manifest.json").unlink(),
    "no moments": lambda folder: next(folder.glob("optimizer-*")).unlink(),
    "empty": lambda folder: os.truncate(next(folder.glob("state-*")), 0),
    "swapped": lambda folder: shutil.copy(next(folder.parent.glob("checkpoint-5/model-*")), folder),
    "header": lambda folder: flip_bit(next(folder.glob("optimizer-*")), 3),
    "truncated": lambda folder: os.truncate(next(folder.glob("model-*")), 100),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_passed_over_and_kept(out, unbroken, damage, log):
    DAMAGE[damage](out / "checkpoint-10")
    content = names_in(out / "checkpoint-10")
    with pytest.raises(DamagedCheckpointError, match=r'checkpoint-10/\S+ .*"auto"'):
        run(out, out / "checkpoint-10")
    assert get_last_checkpoint(out) == str(out / "checkpoint-5"), "the damage is known by now"

    log.clear()
    assert_exact(run(out, "auto", save_total_limit=1, **OPTIONS), unbroken, 5)
    assert any(line.startswith("WARNING DAMAGED") and "checkpoint-10/" in line for line in log)
    (kept,) = out.glob("damaged-checkpoint-10-*")
    assert names_in(kept) == ["DAMAGED.txt", *content]
    assert get_last_checkpoint(out, verify=True) == str(out / "checkpoint-10")


def test_a_checkpoint_that_was_found_damaged_never_counts_until_it_is_mended(out):
    DAMAGE["moments"](out / "checkpoint-10")
    run(out, "auto", max_steps=6, save_steps=6)
    # This later job does not read checkpoint-10.
    run(out, "auto", max_steps=7, save_steps=7, save_total_limit=3)
    assert [path.name[11:] for path in checkpoints(out)] == ["5", "6", "7", "10"]
    DAMAGE["moments"](out / "checkpoint-10")  # flips the bit back
    run(out, out / "checkpoint-10", max_steps=11, save_steps=11, save_total_limit=2)
    assert [path.name[11:] for path in checkpoints(out)] == ["10", "11"]


def test_damage_that_get_last_checkpoint_found_does_not_count_either(out):
    DAMAGE["moments"](out / "checkpoint-10")
    run(out, get_last_checkpoint(out, verify=True), max_steps=6, save_steps=6, save_total_limit=2)
    assert [path.name[11:] for path in checkpoints(out)] == ["5", "6", "10"]


def test_a_swapped_manifest_is_named(out, log):
    shutil.copy(out / "checkpoint-5/manifest.json", out / "checkpoint-10")
    assert run(out, "auto", save_strategy="no").first_step == 5
    assert any("the manifest of checkpoint-10 is that of another step" in line for line in log)


def test_a_half_loaded_checkpoint_leaves_no_trace(tmp_path):
    # At step 10 the layer `late` has optimizer state and a gradient, and at step 5 it has neither.
    unbroken = run(tmp_path, model=models.Net, **OPTIONS)
    DAMAGE["moments"](tmp_path / "checkpoint-10")
    loaded = run(tmp_path, "auto", max_steps=5)
    assert "late.weight/moment1" in unbroken.moments
    assert_same_tensors(loaded.weights | loaded.moments, saved_tensors(tmp_path / "checkpoint-5"))
    assert loaded.trainer.model.late.weight.grad is None


def test_a_run_that_went_back_keeps_its_new_saves(out):
    run(out, out / "checkpoint-5", max_steps=7, save_steps=1, save_total_limit=2)
    assert names_in(out) == ["checkpoint-6", "checkpoint-7"]


def test_if_all_are_damaged_even_auto_stops(out):
    DAMAGE["moments"](out / "checkpoint-10")
    DAMAGE["manifest"](out / "checkpoint-5")
    with pytest.raises(DamagedCheckpointError, match=r"Every checkpoint.*checkpoint-5/manifest.*checkpoint-10/optim"):
        run(out, "auto")


def test_an_edited_side_file_is_named_and_does_no_harm(out, unbroken, log):
    (out / "checkpoint-10/trainer_state.json").write_text("{}")
    assert_exact(run(out, "auto", **OPTIONS), unbroken, 10)
    assert any("trainer_state.json changed" in line for line in log)


def test_another_model_or_optimizer_is_refused_by_name(tmp_path):
    run(tmp_path, model=models.Smooth, max_steps=2)
    with pytest.raises(
        IncompatibleCheckpointError, match=r"(?s)not in the checkpoint: calls, first.bias, first.weight.*only in the"
    ):
        run(tmp_path, "auto")
    with pytest.raises(IncompatibleCheckpointError, match=r"layers.0.weight \(saved F32\[4, 8\], now F32\[4, 9\]\)"):
        run(tmp_path, "auto", model=partial(models.Smooth, 9))
    for kind, message in [("Momentum", "weight/velocity"), ("SGD", "only in the checkpoint: .*/moment1")]:
        optimizers = lambda model, kind=kind: (getattr(paddle.optimizer, kind)(parameters=model.parameters()), None)  # noqa: E731
        with pytest.raises(IncompatibleCheckpointError, match=f"(?s){message}.*--ignore_load_lr_and_optim"):
            run(tmp_path, "auto", model=models.Smooth, optimizers=optimizers)


def test_an_optimizer_with_state_is_refused_after_one_without(tmp_path):
    run(tmp_path, max_steps=2, optimizers=lambda model: (paddle.optimizer.SGD(parameters=model.parameters()), None))
    with pytest.raises(IncompatibleCheckpointError, match="it is AdamW, and the checkpoint's was SGD"):
        run(tmp_path, "auto")


def loads_weights_only(folder, out, **options):
    """The weights with which training begins."""
    result = run(out, folder, ignore_load_lr_and_optim=True, learning_rate=0.0, **options)
    assert result.first_step == 0
    return result.weights


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"safe_serialization": True},
        {"max_shard_size": "4KB"},
        {"safe_serialization": True, "max_shard_size": "4KB"},
    ],
    ids=str,
)
def test_a_folder_of_weights_needs_the_flag(tmp_path, how):
    model = models.llama()
    model.save_pretrained(str(tmp_path / "weights"), **how)
    with pytest.raises(IncompatibleCheckpointError, match=r"only weights.*from_pretrained.*--ignore_load_lr_and_optim"):
        run(tmp_path / "out", tmp_path / "weights", **LLAMA)
    assert_same_tensors(loads_weights_only(tmp_path / "weights", tmp_path / "out", **LLAMA), weights_of(model))
    with pytest.raises(IncompatibleCheckpointError, match=r"not in the checkpoint: calls, first.bias, first.weight"):
        loads_weights_only(tmp_path / "weights", tmp_path / "out")


def test_a_folder_with_an_adapter_loads_with_the_flag(tmp_path):
    options = LLAMA | {"model": models.lora}
    trained = run(tmp_path / "a", **options)
    trained.trainer.save_model(str(tmp_path / "adapter"))
    assert_same_tensors(loads_weights_only(tmp_path / "adapter", tmp_path / "b", **options), trained.weights)


def test_a_pickle_of_weights_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "model_state.pdparams").write_bytes(pickle.dumps({"first.weight": Payload()}))
    with pytest.raises(DamagedCheckpointError, match="mkdir"):
        loads_weights_only(tmp_path, tmp_path / "out")
    assert not (tmp_path / "ran").exists()


def test_auto_never_starts_fresh_over_a_stock_run(tmp_path):
    stock = run_stock(tmp_path, **LLAMA)
    assert run(tmp_path, "auto", **LLAMA).first_step == 2
    assert_same_tensors(loads_weights_only(tmp_path / "checkpoint-2", tmp_path / "new", **LLAMA), stock.weights)


def test_a_stock_checkpoint_of_the_same_step_is_moved_aside_whole(tmp_path, log):
    run_stock(tmp_path, **LLAMA)
    before = {path.name: path.read_bytes() for path in tmp_path.glob("checkpoint-2/*")}
    options = LLAMA | {"max_steps": 4, "save_total_limit": 1, "use_async_save": True}
    loads_weights_only(tmp_path / "checkpoint-2", tmp_path, **options)
    assert {path.name: path.read_bytes() for path in tmp_path.glob("stock-checkpoint-2-*/*")} == before
    assert any("Starting fresh, although" in line for line in log)


def test_a_scripts_weights_beside_a_save_that_never_committed_are_no_checkpoint(tmp_path):
    paddle.save({}, str(tmp_path / "checkpoint-1/ema_model.pdparams"))
    assert run(tmp_path, "auto", max_steps=1).first_step == 0


def test_a_checkpoints_path_means_that_one_even_if_it_holds_others(out):
    shutil.move(out / "checkpoint-10", out / "checkpoint-5")
    assert run(out, out / "checkpoint-5", save_strategy="no").first_step == 5


def test_another_optimizer_with_the_same_slots_is_named(out, log):
    run(out, "auto", optimizers=lambda model: (paddle.optimizer.Lamb(parameters=model.parameters()), None))
    assert any("it is Lamb, and the checkpoint's was AdamW" in line for line in log)


def test_ignoring_the_optimizer_at_save_and_at_load(tmp_path):
    trained = run(tmp_path / "a", ignore_save_lr_and_optim=True, **LLAMA)
    (checkpoint,) = checkpoints(tmp_path / "a")
    assert not list(checkpoint.glob("optimizer*"))
    with pytest.raises(IncompatibleCheckpointError, match=r"only weights.*from_pretrained.*--ignore_load_lr_and_optim"):
        run(tmp_path / "a", "auto", **LLAMA)

    run(tmp_path / "b", **LLAMA)
    expected = build(tmp_path / "expected", **LLAMA).trainer
    expected.model.set_state_dict(trained.weights)
    expected.train()
    for source in ("a", "b"):
        result = run(tmp_path / "c", tmp_path / source, ignore_load_lr_and_optim=True, **LLAMA)
        assert_same_tensors(result.weights, weights_of(expected.model))
