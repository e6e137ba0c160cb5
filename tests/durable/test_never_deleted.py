"""Rotation keeps the checkpoint that a user would want, through NaN, failed saves and several savers."""

import errno
import threading
from pathlib import Path
from unittest import mock

import paddle
import paddle.distributed as dist
import pytest

from paddle_resume import (
    CheckpointError,
    SaveError,
    ShardingIO,
    Trainer,
)
from paddle_resume.storage import FolderStore
from tests.kit import models, s3
from tests.kit.forks import on_ranks
from tests.kit.hosted import stock
from tests.kit.nodes import listing, run_on
from tests.kit.preempting import at
from tests.kit.runs import names_in, run, steps_in, warned

EVERY_2 = {"save_steps": 2, "max_steps": 8}


def test_savers_in_one_process_rotate_each_others_saves(tmp_path):
    io = ShardingIO(model := models.Smooth())
    for step in (1, 3, 5):
        io.save(tmp_path, step, total_limit=2)
        ShardingIO(model).save(tmp_path, step + 1, total_limit=2)
    io.save(tmp_path, 7, total_limit=2)
    assert steps_in(tmp_path) == [6, 7]


def test_the_mirror_rotates_a_diverged_save_of_a_lost_disk(tmp_path, store):
    options = {"model": models.Smooth, "save_total_limit": 1, "checkpoint_mirror": store.url, "save_steps": 3}
    run(tmp_path / "lost", callbacks=[Poison, at("on_step_end", 6, s3.wait_for_uploads)], max_steps=6, **options)
    assert store.folders() == ["checkpoint-3", "checkpoint-6"]
    assert run(tmp_path / "new", "auto", max_steps=7, **options | {"save_steps": 7}).first_step == 3
    assert [name for name in store.folders() if name.startswith("checkpoint")] == ["checkpoint-7"]


class Masked(models.Smooth):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", paddle.to_tensor([-float("inf"), float("nan")]))


class Poison(stock.TrainerCallback):
    """From step 5 on, the last rank's weights are NaN, and training goes on."""

    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step >= 5 and dist.get_rank() == dist.get_world_size() - 1:
            weight = model.parameters()[0]
            weight.set_value(paddle.full_like(weight, float("nan")))

    def on_step_begin(self, args, state, control, model, **kwargs):
        weight = model.parameters()[0]
        weight.set_value(paddle.nan_to_num(weight))


@pytest.mark.parametrize("background", [False, True])
def test_the_newest_finite_checkpoint_stays_and_is_resumed(tmp_path, background):
    options = EVERY_2 | {"model": Masked, "use_async_save": background, "save_total_limit": 1}
    run(tmp_path, callbacks=[Poison], **options)
    assert steps_in(tmp_path) == [4, 8]
    resumed = run(tmp_path, "auto", **options)
    assert (resumed.first_step, warned(resumed, "checkpoint-8, layers.0.weight holds NaN")) == (4, True)
    assert steps_in(tmp_path) == [8]


def poisoned_on_one_node(folder):
    options = EVERY_2 | {"model": models.Smooth, "save_total_limit": 1, "sharding": "stage1"}
    run_on(folder, "ab", callbacks=[Poison], **options)
    dist.barrier()
    held = listing(folder)
    dist.barrier()
    return held, run_on(folder, "ba", "auto", **options).first_step


def test_every_node_keeps_its_part_of_the_newest_finite_checkpoint(tmp_path):
    for held, first_step in on_ranks(2, poisoned_on_one_node, tmp_path):
        kept = {disk: [name for name in names if name.startswith("checkpoint")] for disk, names in held.items()}
        assert (kept, first_step) == ({disk: ["checkpoint-4", "checkpoint-8"] for disk in "ab"}, 4)


def sliced_weights_with_nan(out):
    """SGD has no state that would give the NaN away."""

    class Diverging(Trainer):
        def create_optimizer(self, lr_scheduler=None):
            rate = paddle.optimizer.lr.LambdaDecay(0.1, lambda step: float("nan"))
            self.optimizer = paddle.optimizer.SGD(rate, parameters=self.model.parameters())

    run(out, model=models.Wide, sharding="stage3", trainer=Diverging, max_steps=1)
    return FolderStore(out).get("checkpoint-1").non_finite


def test_nan_is_found_in_the_slices_of_stage_3(tmp_path):
    assert "layers.2.weight" in on_ranks(2, sliced_weights_with_nan, tmp_path)[0], (
        "the one that is large enough to slice"
    )


def test_with_no_finite_checkpoint_the_newest_is_named_and_taken(tmp_path, log):
    io = ShardingIO(model := models.Smooth())
    model.parameters()[1].set_value(paddle.full([8], float("inf")))
    for step in (1, 2, 3):
        io.save(tmp_path, step, total_limit=2)
    assert (steps_in(tmp_path), io.load(tmp_path).step) == ([2, 3], 3)
    assert any("checkpoint-3, layers.0.bias holds NaN or infinity. No finite" in line for line in log)


def test_a_score_of_nan_is_never_the_best(tmp_path):
    scores = {2: float("nan"), 4: 0.5, 6: 0.1, 8: float("nan"), 10: 0.6}

    class Scored(Trainer):
        def evaluate(self, *args, **kwargs):
            return super().evaluate(*args, **kwargs) | {"eval_loss": scores[self.state.global_step]}

    options = {"evaluation_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss", "max_steps": 10}
    state = run(tmp_path, trainer=Scored, save_total_limit=2, **EVERY_2 | options).trainer.state
    assert (Path(state.best_model_checkpoint).name, steps_in(tmp_path)) == ("checkpoint-6", [6, 10])


def test_a_save_that_was_reported_as_failed_deletes_nothing_when_it_commits_after_all(tmp_path):
    io, released, commit, writers = ShardingIO(models.Smooth(), timeout=1), threading.Event(), FolderStore.commit, []
    io.save(tmp_path, 1)

    def stalling(*args):
        writers.append(threading.current_thread())
        return commit(*args), released.wait(60)

    with mock.patch.object(FolderStore, "commit", stalling), pytest.raises(SaveError, match="did not finish"):
        io.save(tmp_path, 2, total_limit=1)
    released.set()
    writers[0].join(60)
    assert steps_in(tmp_path) == [1, 2]


def test_a_failed_save_leaves_no_empty_folder(tmp_path):
    failing = mock.patch.object(FolderStore, "write", side_effect=OSError(errno.EIO, "gone"))
    with failing, pytest.raises(SaveError):
        run(tmp_path, callbacks=[at("on_save", 0)], use_async_save=True, **EVERY_2)
    assert names_in(tmp_path) == []


@pytest.mark.parametrize(
    "spell",
    [
        lambda path: path,
        lambda path: [path],
        str,
        lambda path: path.name,
        lambda path: [f" {path}/", None],
        lambda _: 1,
    ],
)
def test_keep_takes_names_paths_and_steps(tmp_path, spell):
    io = ShardingIO(models.Smooth())
    first = io.save(tmp_path, 1)
    for step in (2, 3):
        io.save(tmp_path, step, total_limit=2, keep=spell(first))
    assert steps_in(tmp_path) == [1, 3]
    with pytest.raises(CheckpointError, match="keep takes"):
        io.save(tmp_path, 4, total_limit=1, keep=[[first]])
