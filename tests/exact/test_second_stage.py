"""--init_from trains as the stock Trainer does with the same weights and moments, and --ignore_data_skip warns."""

import json
import shutil
from functools import partial

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file

from paddle_resume import CheckpointError, ShardingIO
from tests.kit import command, data, models, runs
from tests.kit.hosted import stock

EVALUATED = {"evaluation_strategy": "steps", "eval_steps": 2, "save_steps": 2, "metric_for_best_model": "loss"}
FIRST = EVALUATED | {"model": models.Dropping, "max_steps": 4}
SECOND = EVALUATED | {
    "model": models.Dropping,
    "data": partial(data.Points, 32),
    "sampler": "paddle",  # the two Trainers' default orders differ
    "max_steps": 6,
    "learning_rate": 0.005,
    "seed": 9,
}


def first_stage(out, run=runs.run, **options):
    # Paddle's optimizer state goes by generated names, which the guard makes the same in each run.
    with paddle.utils.unique_name.guard():
        return run(out, **FIRST | options)


def by_hand(out, first, *, with_moments=True, **options):
    """Run the second stage under the stock Trainer, which gets the first one's state through plain Paddle."""

    class Set(stock.TrainerCallback):
        def on_train_begin(self, args, state, control, model, optimizer, lr_scheduler, **kwargs):
            model.set_state_dict(first.trainer.model.state_dict())
            if with_moments:
                moments = first.trainer.optimizer.state_dict()
                optimizer.set_state_dict(moments | {"LR_Scheduler": lr_scheduler.state_dict()})

    with paddle.utils.unique_name.guard():
        return runs.run_stock(out, callbacks=[Set], **SECOND | options)


@pytest.mark.parametrize(
    ("run", "options"),
    [(runs.run, {}), (runs.run_stock, {}), (runs.run, {"model": models.Half, "bf16": True, "fp16_opt_level": "O2"})],
    ids=["ours", "stock", "bf16"],
)
def test_a_second_stage_is_a_stock_run_with_the_same_weights_and_moments(tmp_path, run, options):
    first = first_stage(tmp_path / "one", run, **options)
    second = runs.run(tmp_path / "two", "auto", init_from=f" {tmp_path / 'one'}/\r", **SECOND | options)
    oracle = by_hand(tmp_path / "oracle", first, **options)
    runs.assert_exact(second, oracle, 0)
    assert second.trainer.state.best_metric == oracle.trainer.state.best_metric
    assert second.trainer.state.best_model_checkpoint.startswith(str(tmp_path / "two"))
    assert not second.warnings


@pytest.mark.parametrize("kind", ["export", "average", "checkpoint"])
def test_weights_alone_begin_a_stage_with_a_fresh_optimizer(tmp_path, kind):
    first = first_stage(tmp_path / "one")
    if kind == "export":
        command.ok("export", tmp_path / "one", tmp_path / "weights")
    elif kind == "average":
        command.ok("average", tmp_path / "one", "--last", "2", "--output", tmp_path / "weights")
        first.trainer.model.set_state_dict(load_file(next(tmp_path.glob("weights/*.safetensors"))))
    else:
        ShardingIO(first.trainer.model).save(tmp_path / "weights", 4, weights_only=True)
    second = runs.run(tmp_path / "two", "auto", init_from=str(tmp_path / "weights"), **SECOND)
    runs.assert_exact(second, by_hand(tmp_path / "oracle", first, with_moments=False), 0)
    assert runs.warned(second, "holds only weights", "optimizer starts fresh")


def test_the_same_command_goes_on_in_the_new_run(tmp_path):
    def dying_at(step):
        class Die(stock.TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                if state.global_step == step:
                    raise InterruptedError

        return [Die]

    first_stage(tmp_path / "one")
    options = SECOND | {"init_from": str(tmp_path / "one" / "checkpoint-4")}
    unbroken = runs.run(tmp_path / "unbroken", "auto", **options)
    for step in (1, 3):  # before the first save, and after it
        with pytest.raises(InterruptedError):
            runs.run(tmp_path / "two", "auto", callbacks=dying_at(step), **options)
    shutil.rmtree(tmp_path / "one")
    resumed = runs.run(tmp_path / "two", "auto", **options)
    runs.assert_exact(resumed, unbroken, 2)
    assert not resumed.warnings
    other = runs.run(tmp_path / "two", "auto", **options | {"init_from": "elsewhere"})
    assert runs.warned(other, "--init_from elsewhere is not read")


def test_a_new_run_takes_no_scheduler_generator_or_history(tmp_path):
    def build(rate):
        model, scheduler = paddle.nn.Linear(2, 2), paddle.optimizer.lr.StepDecay(rate, 1)
        optimizer = paddle.optimizer.Adam(scheduler, parameters=model.parameters())
        return ShardingIO(model, optimizer), scheduler

    io, scheduler = build(0.5)
    scheduler.step()
    io.save(tmp_path / "one", 7)
    io, scheduler = build(0.25)
    np.random.seed(3)
    io.load(tmp_path / "one", new_run=True)
    assert (scheduler(), np.random.rand()) == (0.25, np.random.RandomState(3).rand())
    manifest = (io.save(tmp_path / "two", 1) / "manifest.json").read_text()
    io, _ = build(0.25)
    io.load(tmp_path / "one")
    descendant = (io.save(tmp_path / "three", 8) / "manifest.json").read_text()
    start = json.loads((tmp_path / "one/checkpoint-7/manifest.json").read_text())["history"]["start"]
    assert (start in manifest, start in descendant) == (False, True)


@pytest.mark.parametrize(
    ("path", "flags", "message"),
    [
        ("one/checkpoint-9", {}, r"--init_from: .*checkpoint-9 does not exist.*checkpoint-4; pass one of them\.$"),
        ("one/checkpoint-2", {}, "--init_from: .* is missing"),
        ("two/", {}, "lies in --output_dir"),
        ("one/../two/checkpoint-4", {}, "lies in --output_dir"),
        ("S3://key:secret@bucket/run", {}, "not a URL. Copy the checkpoint"),
        ("one", {"ignore_load_lr_and_optim": True}, "Leave one out"),
    ],
)
def test_a_bad_path_is_refused_before_the_host_sets_anything_up(tmp_path, monkeypatch, path, flags, message):
    monkeypatch.chdir(tmp_path)
    first_stage("one")
    next(tmp_path.glob("one/checkpoint-2/model-*")).unlink()
    trainer = runs.build("two", init_from=path, **SECOND | flags).trainer
    with pytest.raises(CheckpointError, match=message) as refusal:
        trainer.train("auto")
    assert trainer.optimizer is None
    assert "secret" not in str(refusal.value)


def test_ignore_data_skip_says_what_it_costs(tmp_path):
    def warning(out, source, **options):
        result = runs.run(tmp_path / out, tmp_path / source, **FIRST | {"ignore_data_skip": True} | options)
        return len(result.steps), "".join(each for each in result.warnings if "--init_from" in each)

    first_stage(tmp_path / "one")
    in_epochs = {"max_steps": -1, "num_train_epochs": 1}
    for length, asked in (12, 3), (40, 10):
        steps, text = warning(f"epochs-{length}", "one", data=partial(data.Points, length), **in_epochs)
        assert steps < asked
        assert f"trains {steps} of {asked} steps" in text
        assert "repeated" not in text
    assert "may end on the weights of" in warning("best", "one", max_steps=6, load_best_model_at_end=True)[1]
    text = warning("one", "one", max_steps=6)[1]
    assert "16 samples are repeated" in text
    assert "count towards" not in text
    assert warning("one", "one", max_steps=8, ignore_data_skip=False) == (2, "")
