"""Retention in a Trainer and in ShardingIO."""

import shutil
import threading

import paddle
import pytest

from paddle_resume import CheckpointError, ShardingIO
from tests.kit.runs import checkpoints, names_in, run, steps_in

EVALUATED = {"evaluation_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}


def test_the_flags_combine_and_hold_across_a_resume(tmp_path):
    options = EVALUATED | {"save_total_limit": 2, "save_keep_every": 4, "save_keep_best": 2, "max_steps": 10}
    options |= {"greater_is_better": True, "use_async_save": True}
    losses = {step: log["eval_loss"] for step, log in run(tmp_path, **options).logs if "eval_loss" in log}
    best = sorted(losses, key=losses.get)[-2:]
    assert set(best) - {4, 8, 9, 10}, "the rule has something to do"
    assert steps_in(tmp_path) == sorted({4, 8, 9, 10, *best})

    later = run(tmp_path, "auto", **options | {"max_steps": 12})
    losses |= {step: log["eval_loss"] for step, log in later.logs if "eval_loss" in log}
    assert names_in(tmp_path) == sorted(f"checkpoint-{n}" for n in {4, 8, 11, 12, *sorted(losses, key=losses.get)[-2:]})


def test_a_deletion_that_hangs_holds_up_no_save(tmp_path, monkeypatch):
    release, remove, released = threading.Event(), shutil.rmtree, []

    def slow_disk(folder, *args, **kwargs):
        released.append(release.wait(20))
        remove(folder, *args, **kwargs)

    io = ShardingIO(paddle.nn.Linear(2, 2))
    io.prepare(tmp_path)
    monkeypatch.setattr(shutil, "rmtree", slow_disk)
    for step, loss in enumerate([3, 1, float("nan"), 2, 4, 5], 1):
        io.save(tmp_path, step, keep_best=1, keep_every=4, metric=("loss", loss))
    assert steps_in(tmp_path) == [2, 4, 6]
    release.set()
    io.close()
    assert released == [True] * 3
    assert names_in(tmp_path) == ["checkpoint-2", "checkpoint-4", "checkpoint-6"]


@pytest.mark.parametrize(
    ("flags", "message"), [({"save_keep_every": -2}, "--save_keep_every must"), ({"save_keep_best": 1}, "to rank")]
)
def test_bad_flags_are_refused_before_the_first_step(tmp_path, flags, message):
    with pytest.raises(CheckpointError, match=message):
        run(tmp_path, **flags)
    assert not checkpoints(tmp_path)
