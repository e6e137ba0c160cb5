"""Going on from the stock Trainer's checkpoints in one process, and a run's folder that holds both kinds."""

import json
import os
import pickle
import re
import shutil
from functools import partial

import paddle
import pytest
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker
from paddlenlp import trainer as stock

from paddle_resume import DamagedCheckpointError, IncompatibleCheckpointError, Trainer, get_last_checkpoint
from paddle_resume.manager import CheckpointManager, Retention
from paddle_resume.storage import FolderStore
from tests.kit import data, models
from tests.kit.runs import assert_same_tensors, checkpoints, names_in, run, run_stock
from tests.kit.scaling import scaled
from tests.kit.stocks import assert_goes_on, generated_names


class Untracked(models.Net):
    """Without Fleet, the stock Trainer does not save the streams of Fleet's tracker."""

    def forward(self, x, labels):
        get_rng_state_tracker().reset()
        get_rng_state_tracker().add("local_seed", 1)
        return super().forward(x, labels)


SMOOTH = {"model": models.Smooth, "logging_steps": 1}
NET = {
    "model": Untracked,
    "sampler": "paddle",
    "logging_steps": 1,
}  # dropout, BatchNorm, and a layer that seldom has a gradient
LEFT_OVER = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 3, "num_train_epochs": 3}
RUNS = {
    "every generator": NET | {"evaluation_strategy": "steps", "eval_steps": 4, "save_steps": 2},
    "default order": SMOOTH | {"num_train_epochs": 3, "save_steps": 6},
    "default order in workers": SMOOTH | {"dataloader_num_workers": 1, "save_steps": 8},
    "left-over batches": NET | LEFT_OVER,
    "saves by epoch": NET | {"save_strategy": "epoch", "evaluation_strategy": "epoch"},
    "stream": SMOOTH | {"data": data.Stream, "max_steps": 14, "save_steps": 3},
    "stateful stream": SMOOTH | {"data": data.Stateful, "max_steps": 9, "save_steps": 4},
    "stream in workers": SMOOTH | {"data": data.Stream, "max_steps": 5, "save_steps": 3, "dataloader_num_workers": 2},
    "unified": {"model": models.llama, "data": data.Tokens, "logging_steps": 1, "max_steps": 3, "save_steps": 2}
    | {"unified_checkpoint": True},
}


def assert_exact(resumed, unbroken, step):
    assert_goes_on(resumed, unbroken, step)
    assert_same_tensors(resumed.weights, unbroken.weights)
    assert_same_tensors(resumed.moments, unbroken.moments)


def step_of(checkpoint):
    return int(str(checkpoint).rpartition("-")[2])


@pytest.mark.parametrize("name", RUNS)
def test_from_every_stock_checkpoint_the_run_ends_where_the_stock_run_does(tmp_path, name, log):
    options = RUNS[name]
    unbroken = run_stock(tmp_path / "stock", **options)
    assert checkpoints(tmp_path / "stock")
    for checkpoint in checkpoints(tmp_path / "stock"):
        resumed = run(tmp_path / "ours", checkpoint, **options | {"save_strategy": "no"})
        assert_exact(resumed, unbroken, step_of(checkpoint))
    assert not [line for line in log if "DATA ORDER CHANGED" in line]


def test_left_over_batches_before_a_save_at_an_epochs_end_are_trained_again(tmp_path, log):
    options = SMOOTH | LEFT_OVER | {"save_strategy": "epoch"}
    unbroken = run_stock(tmp_path, **options)
    resumed = run(tmp_path / "ours", tmp_path / "checkpoint-2", **options)
    assert resumed.batches == [batch for batch in unbroken.batches if batch[0] >= 2]
    assert_same_tensors(resumed.weights, unbroken.weights)
    assert [line for line in log if "carried batches over the end of an epoch" in line], "dropout would differ"


def test_the_loss_scale_goes_on(tmp_path):
    options = SMOOTH | {"fp16": True, "save_steps": 4}
    unbroken = run(tmp_path, trainer=scaled(stock.Trainer), arguments=stock.TrainingArguments, **options)
    resumed = run(tmp_path / "ours", tmp_path / "checkpoint-4", trainer=scaled(Trainer), **options)
    assert resumed.trainer.scales == unbroken.trainer.scales[4:] == [32, 32, 16, 16, 16, 32, 32, 32]
    assert_exact(resumed, unbroken, 4)


@pytest.mark.parametrize(
    ("saved", "resumed", "words"),
    [
        ({"data": partial(data.Points, noisy=True)}, {}, "DATA ORDER CHANGED.*numpy's global generator"),
        ({}, {"data": partial(data.Points, 30)}, "DATA ORDER CHANGED.*does not fit an epoch of 8 batches"),
        ({"sampler": "random"}, {"sampler": "random"}, "order cannot be confirmed. The run skips 16 samples"),
    ],
)
def test_the_log_says_where_the_order_cannot_be_rebuilt(tmp_path, log, saved, resumed, words):
    run_stock(tmp_path, **SMOOTH | saved, save_steps=4)
    result = run(tmp_path / "ours", tmp_path / "checkpoint-4", **SMOOTH | resumed, save_strategy="no")
    assert result.first_step == 4
    assert [line for line in log if line.startswith("WARNING") and re.search(words, line)]


OPTIONS = SMOOTH | {"save_steps": 2}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    with generated_names():
        return folder, run_stock(folder, **OPTIONS)


@pytest.fixture
def out(saved, tmp_path):
    """A stock run that was stopped after checkpoint-6."""
    return shutil.copytree(saved[0], tmp_path / "run", ignore=shutil.ignore_patterns("checkpoint-8", "checkpoint-1?"))


def stop_at(step):
    class Stop(stock.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop = state.global_step >= step

    return {"callbacks": [Stop]}


def test_auto_takes_the_newest_and_a_later_resume_keeps_the_order(out, saved):
    shutil.rmtree(out / "checkpoint-6")
    assert run(out, "auto", **OPTIONS | stop_at(5) | {"save_steps": 5}).first_step == 4
    assert_exact(run(out, "auto", **OPTIONS), saved[1], 5)


def test_a_runs_folder_means_its_checkpoints_even_with_the_final_model_in_it(out, saved, tmp_path):
    for name in ("model_state.pdparams", "trainer_state.json", "training_args.bin"):
        shutil.copy(out / "checkpoint-2" / name, out)
    resumed = run(tmp_path / "new", out, **OPTIONS)
    assert_exact(resumed, saved[1], 6)
    losses = [logged["loss"] for step, logged in saved[1].logs if step > 6 and "loss" in logged]
    assert resumed.train_loss == pytest.approx(sum(losses) / 6), "the mean leaves out the steps whose loss is lost"


def cut(path):
    path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.parametrize(
    "spoil",
    [
        lambda folder: cut(folder / "optimizer.pdopt"),
        lambda folder: [(folder / name).unlink() for name in ("optimizer.pdopt", "scheduler.pdparams")],
        lambda folder: [path.unlink() for path in folder.iterdir() if not path.name.startswith(("model", "training_"))],
        lambda folder: (folder / "rng_state.pth").write_bytes(pickle.dumps({"python": print})),
    ],
    ids=["cut short", "no optimizer yet", "only weights yet", "found only by the load"],
)
def test_a_half_written_checkpoint_is_passed_over_and_kept(out, saved, log, spoil):
    spoil(out / "checkpoint-6")
    assert get_last_checkpoint(out, verify=True) == str(out / "checkpoint-4")
    log.clear()
    assert_exact(run(out, "auto", **OPTIONS | {"save_steps": 5, "save_total_limit": 1}), saved[1], 4)
    assert [line for line in log if "DAMAGED CHECKPOINT" in line and "checkpoint-6" in line]
    assert names_in(out) == ["checkpoint-10", "checkpoint-6"]


def test_a_half_written_checkpoint_that_is_asked_for_is_an_error_but_its_weights_load(out, tmp_path):
    cut(out / "checkpoint-6/optimizer.pdopt")
    with pytest.raises(DamagedCheckpointError, match=r"optimizer.pdopt cannot be read: it is cut short.*\"auto\""):
        run(out, out / "checkpoint-6", **OPTIONS)
    still = OPTIONS | {"ignore_load_lr_and_optim": True, "learning_rate": 0.0, "max_steps": 1}
    weights = paddle.load(str(out / "checkpoint-6/model_state.pdparams"), return_numpy=True)
    assert_same_tensors(run(tmp_path / "new", out / "checkpoint-6", **still).weights, weights)


def test_a_save_that_the_stock_trainer_had_only_begun_is_moved_aside_whole(out):
    newest = checkpoints(out)[-1]
    (newest / "trainer_state.json").unlink()
    left = names_in(newest)
    run(out, "auto", **OPTIONS)
    assert [names_in(path) for path in out.glob(f"stock-{newest.name}-*")] == [left]
    assert not list(newest.glob("*.pd*"))


def test_a_named_checkpoint_that_was_stripped_to_its_weights_is_not_called_damaged(out):
    for path in [*out.glob("checkpoint-6/optimizer*"), *out.glob("checkpoint-6/rng*")]:
        path.unlink()
    with pytest.raises(IncompatibleCheckpointError, match="holds only weights"):
        run(out, out / "checkpoint-6", **OPTIONS)


def test_stock_checkpoints_are_rotated_like_ours(out):
    CheckpointManager(FolderStore(out)).rotate(Retention(total_limit=1))
    assert names_in(out) == ["checkpoint-2", "checkpoint-4", "checkpoint-6"], "none of ours is committed yet"
    run(out, "auto", **OPTIONS | stop_at(8), save_total_limit=3)
    assert names_in(out) == ["checkpoint-4", "checkpoint-6", "checkpoint-8"]


def test_the_stock_runs_best_checkpoint_is_kept_and_loaded_at_the_end(tmp_path):
    # The rate is so high that the first evaluation stays the worst, which is what this run is after.
    options = OPTIONS | {"evaluation_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    options |= {"metric_for_best_model": "loss", "greater_is_better": True}
    unbroken = run_stock(tmp_path / "stock", **options)
    best = step_of(unbroken.trainer.state.best_model_checkpoint)
    assert best < 8
    out = shutil.copytree(tmp_path / "stock", tmp_path / "moved", ignore=shutil.ignore_patterns("checkpoint-1?"))
    assert run(out, "auto", **options | stop_at(10), save_total_limit=1).first_step == 8
    resumed = run(out, "auto", **options, save_total_limit=1)
    assert set(names_in(out)) == {f"checkpoint-{best}", "checkpoint-12"}
    assert_same_tensors(resumed.weights, unbroken.weights)


def test_the_newest_is_the_last_saved_after_a_roll_back_and_after_a_return_to_the_stock_trainer(out, saved):
    every_step = OPTIONS | {"save_steps": 1}
    run(out, out / "checkpoint-2", **every_step | stop_at(3))
    assert get_last_checkpoint(out) == str(out / "checkpoint-3")
    with generated_names():
        run_stock(out, out / "checkpoint-4", **every_step | stop_at(5))
    assert get_last_checkpoint(out) == str(out / "checkpoint-5")
    assert run(out, "auto", **every_step | stop_at(7)).first_step == 5
    shutil.rmtree(out / "checkpoint-4")
    shutil.copytree(saved[0] / "checkpoint-4", out / "checkpoint-4")
    (state := out / "checkpoint-4/trainer_state.json").write_text(json.dumps(json.loads(state.read_text())))
    assert get_last_checkpoint(out) == str(out / "checkpoint-7"), "an old one from a backup is not the newest"


def renamed(state, old, new):
    return {key.replace(old, new): value for key, value in state.items()}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda state, first, second: renamed(state, first, "stray"), "stray_moment1_0 belongs to no weight"),
        (
            lambda state, first, second: renamed(renamed(renamed(state, first, "?"), second, first), "?", second),
            r"another shape or type: layers.0.weight/moment1 \(saved F32\[8, 7\], now F32\[4, 8\]\)",
        ),
        (
            lambda state, first, second: {key: state[key] for key in state if not key.startswith(f"{first}_moment2")},
            "not in the checkpoint: layers.0.weight/moment2",
        ),
    ],
    ids=["no owner", "swapped", "a slot is missing"],
)
def test_state_that_does_not_match_its_generated_name_is_refused(out, change, words):
    names = pickle.loads((out / "checkpoint-6/model_state.pdparams").read_bytes())["StructuredToParameterName@@"]
    path = out / "checkpoint-6/optimizer.pdopt"
    state = change(pickle.loads(path.read_bytes()), names["layers.0.weight"], names["layers.2.weight"])
    path.write_bytes(pickle.dumps(state))
    with pytest.raises(IncompatibleCheckpointError, match=f"(?s){words}.*--ignore_load_lr_and_optim"):
        run(out, "auto", **OPTIONS)


@pytest.mark.parametrize(
    "name", ["model_state.pdparams", "optimizer.pdopt", "scheduler.pdparams", "rng_state.pth", "training_args.bin"]
)
def test_no_pickle_of_a_checkpoint_runs_code(out, tmp_path, name):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = out / "checkpoint-6" / name
    content = pickle.loads(path.read_bytes())
    (content if isinstance(content, dict) else vars(content)).update(extra=Payload())
    path.write_bytes(pickle.dumps(content))
    # The flags may hold objects of any class, so there an unknown one is no damage.
    assert run(out, "auto", **OPTIONS | stop_at(0)).first_step == (6 if name == "training_args.bin" else 4)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("newest", ["ours", "stock"])
def test_the_data_order_is_that_of_the_checkpoint_that_the_load_falls_back_to(tmp_path, newest):
    # The stock order makes 2 steps of an epoch, and ours 3.
    options = SMOOTH | {"data": partial(data.Points, 20), "gradient_accumulation_steps": 2, "num_train_epochs": 4}
    unbroken = {"stock": run_stock(tmp_path / "stock", **options), "ours": run(tmp_path / "ours", **options)}
    older, out = "stock" if newest == "ours" else "ours", tmp_path / "out"
    shutil.copytree(tmp_path / older / "checkpoint-3", out / "checkpoint-3")
    # Only a read of the tensors finds the damage. The newer checkpoint is ours, in either order.
    run(out, tmp_path / newest / "checkpoint-4", **options | {"save_steps": 7 if newest == "ours" else 5})
    (file,) = checkpoints(out)[-1].glob("model-*")
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    resumed = run(out, "auto", **options)
    assert_goes_on(resumed, unbroken[older], 3)
    assert_same_tensors(resumed.weights, unbroken[older].weights)


def test_a_stock_checkpoint_without_optimizer_state_is_named_as_such(tmp_path):
    run_stock(tmp_path, **OPTIONS, max_steps=2, ignore_save_lr_and_optim=True)
    with pytest.raises(IncompatibleCheckpointError, match=r"checkpoint-2 holds only weights"):
        run(tmp_path, "auto", **OPTIONS)
