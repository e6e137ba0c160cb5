"""A job goes on from the stock job's checkpoints, and the stock job goes on from an export of ours."""

import pickle
import re
import shutil

import pytest

from paddle_resume import get_last_checkpoint, log
from tests.kit import command, hosted, runs

if not hosted.IS_FORMERS:
    pytest.skip("PaddleFormers alone has such jobs", allow_module_level=True)

from tests.kit import jobs
from tests.kit.jobs import LAYOUTS, MOE, STAGES, final_model, train

FROM_STOCK = ["output_dir=ours", "resume_from_checkpoint=out/checkpoint-4"]
TIED = ["model_name_or_path=./tied", "max_grad_norm=0", "packing=true"]
CASES = {
    "tensor": ("tensor", []),
    "tied pipeline": ("pipeline", TIED),
    "experts": ("experts", MOE),
    "LoRA": ("sharding", STAGES["LoRA"]),
}


@pytest.mark.parametrize("case", CASES)
def test_flex_checkpoints_go_both_ways(folder, case):
    layout, overrides = CASES[case]
    train(folder, *LAYOUTS[layout], *overrides, is_stock=True)
    expected = final_model(folder / "out")
    train(folder, 1, *overrides, *FROM_STOCK, "output_dir=moved")
    runs.assert_close_tensors(final_model(folder / "moved"), expected)

    train(folder, *LAYOUTS[layout], *overrides, *FROM_STOCK, "save_steps=6")
    runs.assert_same_tensors(final_model(folder / "ours"), expected)
    export = "export", folder / "ours/checkpoint-6", folder / "back/checkpoint-6", "--format", "flex"
    if case == "LoRA":
        assert "needs its base model too" in command.run(*export).err
        assert not (folder / "back/checkpoint-6").exists()
        return
    command.ok(*export)
    assert command.ok("verify", folder / "back")
    train(folder, *LAYOUTS[layout], *overrides, "output_dir=back", is_stock=True)
    runs.assert_same_tensors(final_model(folder / "back"), expected)


@pytest.mark.parametrize("form", ["unified_checkpoint", "sharding_io"])
def test_the_other_formats_resume_with_their_transposed_weights(folder, form):
    # The last step's model shows a wrong load, although the host loads the first one wrongly in these formats.
    overrides = [*LAYOUTS["sharding"], f"save_checkpoint_format={form}", f"load_checkpoint_format={form}"]
    train(folder, *overrides, is_stock=True)
    train(folder, *overrides, *FROM_STOCK)
    runs.assert_same_tensors(final_model(folder / "ours"), final_model(folder / "out"))


@pytest.mark.parametrize("layout", ["one", "sharding"])
def test_a_dataset_with_a_length_keeps_the_stock_order(folder, layout):
    # An epoch has 20 steps. The loss is a mean for each batch, so only batches of one sample can be dealt anew.
    settings = ["dataset_type=map", "max_steps=24", "per_device_train_batch_size=1"]
    overrides = [*LAYOUTS[layout], *settings]
    train(folder, *overrides, is_stock=True)
    train(folder, *overrides, *FROM_STOCK)
    train(folder, *overrides, "output_dir=again", "resume_from_checkpoint=ours/checkpoint-8")
    train(folder, *overrides, "output_dir=fresh")
    for name in ("ours", "again", "fresh"):
        runs.assert_same_tensors(final_model(folder / name), final_model(folder / "out"))
    other = LAYOUTS["sharding" if layout == "one" else "one"]
    train(folder, *other, *settings, "output_dir=moved", "resume_from_checkpoint=fresh/checkpoint-8")
    runs.assert_close_tensors(final_model(folder / "moved"), final_model(folder / "out"))


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = jobs.fill(tmp_path_factory.mktemp("stock"))
    train(folder, *LAYOUTS["sharding"], is_stock=True)
    return folder


@pytest.fixture
def run(stock, tmp_path):
    """A copy of the stock job's checkpoints."""
    for step in (4, 8):
        shutil.copytree(stock / f"out/checkpoint-{step}", tmp_path / f"out/checkpoint-{step}")
    return tmp_path / "out"


def test_the_same_command_takes_over_a_stock_run_that_was_killed_in_a_save(stock, run):
    shutil.rmtree(run / "checkpoint-8/optimizer_state")
    warnings = train(stock, 1, f"output_dir={run}")
    assert any("DAMAGED CHECKPOINT" in warning and "checkpoint-8" in warning for warning in warnings)
    runs.assert_close_tensors(final_model(run), final_model(stock / "out"))


@pytest.mark.parametrize("is_cut", [False, True], ids=["missing", "short"])
@pytest.mark.parametrize(
    "name",
    [
        *("model_state/1_0.distcp", "model_state/0.metadata", "optimizer_state/0_0.distcp", "master_weight/0.metadata"),
        *("scheduler.pdparams", "rng_state_1.pth", "trainer_state.bin", "training_args.bin"),
    ],
)
def test_a_flex_checkpoint_with_a_missing_or_short_file_is_passed_over_by_name(run, caplog, name, is_cut):
    path = run / "checkpoint-8" / name
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]) if is_cut else path.unlink()
    log.logger.addHandler(caplog.handler)  # once a Trainer is made, its records no longer reach the root logger
    try:
        assert get_last_checkpoint(run) == str(run / "checkpoint-4")
    finally:
        log.logger.removeHandler(caplog.handler)
    assert re.search(f"DAMAGED CHECKPOINT.*{path.stem}", caplog.text, re.DOTALL)


class Call:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("name", ["model_state/0_0.distcp", "model_state/0.metadata", "trainer_state.bin"])
def test_reading_a_flex_checkpoint_runs_no_code(run, name):
    (run / "checkpoint-8" / name).write_bytes(pickle.dumps({"weight": Call(run / "ran")}))
    assert command.run("verify", run / "checkpoint-8").status == 1
    assert not (run / "ran").exists()


def test_the_commands_read_a_flex_checkpoint(stock, tmp_path):
    found = command.ok("inspect", stock / "out")
    assert (found["format"], found["global_step"], found["max_steps"]) == ("stock flex", 8, 8)
    train(stock, *LAYOUTS["sharding"], f"output_dir={tmp_path}")
    assert "Same: " in command.run("diff", stock / "out/checkpoint-4", tmp_path / "checkpoint-4").out
    assert command.run("diff", stock / "out/checkpoint-4", tmp_path / "checkpoint-8").status == 1
