"""A real Trainer keeps the checkpoint that its user would want, through copies, going back, NaN and failing disks."""

import errno
import json
import os
import shutil
import threading
from functools import partial
from pathlib import Path
from unittest import mock

import paddle
import paddle.distributed as dist
import pytest

from paddle_resume import (
    CheckpointError,
    CheckpointNotFoundError,
    SaveError,
    ShardingIO,
    Trainer,
    UnreadableCheckpointError,
    get_last_checkpoint,
)
from paddle_resume.storage import FolderStore
from tests.kit import data, models, s3
from tests.kit.forks import on_ranks
from tests.kit.hosted import stock
from tests.kit.manifests import signed
from tests.kit.nodes import listing, run_on
from tests.kit.preempting import at
from tests.kit.runs import assert_exact, checkpoints, names_in, run, run_stock

EVERY_2 = {"save_steps": 2, "max_steps": 8}


def steps_in(out):
    return [int(path.name.removeprefix("checkpoint-")) for path in checkpoints(out)]


def said(result, text):
    return any(text in warning for warning in result.warnings)


def crash_after(step, out, resume, **options):
    with pytest.raises(ZeroDivisionError):
        run(out, resume, callbacks=[at("on_step_begin", step, lambda: 1 / 0)], **EVERY_2 | options)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder, run(folder, **EVERY_2)


@pytest.fixture
def out(saved, tmp_path):
    """A run's folder with the steps 2, 4, 6 and 8."""
    return shutil.copytree(saved[0], tmp_path / "out")


# Which checkpoint is the newest.


def as_first_release(run):
    for path in run.glob("*/manifest.json"):
        content = json.loads(path.read_text())
        del content["history"], content["non_finite"]
        path.write_bytes(signed(content))


@pytest.mark.parametrize("is_old", [False, True], ids=["with a history", "of the first release"])
def test_the_checkpoint_that_a_run_began_from_is_not_its_newest(tmp_path, is_old):
    base, out = tmp_path / "base", tmp_path / "out"
    run(base, max_steps=5)
    run(out, base, max_steps=8, save_steps=2)
    shutil.copytree(base / "checkpoint-5", out / "checkpoint-5")
    if is_old:
        as_first_release(out)
    resumed = run(out, "auto", max_steps=10, save_steps=2, save_total_limit=2)
    assert (resumed.first_step, said(resumed, "it is not known whether checkpoint-5")) == (8, is_old)
    assert steps_in(out) == [5] * is_old + [8, 10]


def test_another_runs_checkpoints_are_named_and_neither_resumed_nor_deleted(tmp_path):
    out, other = tmp_path / "out", tmp_path / "other"
    run(out, max_steps=2)
    run(other, max_steps=9)
    for name in ("checkpoint-4", "checkpoint-9"):
        shutil.copytree(other / name, out / name)
    resumed = run(out, "auto", max_steps=4, save_total_limit=1)
    assert (resumed.first_step, said(resumed, "checkpoint-9 and checkpoint-4 came before or after")) == (2, True)
    (aside,) = out.glob("other-checkpoint-4-*")
    assert (aside / "manifest.json").read_bytes() == (other / "checkpoint-4/manifest.json").read_bytes()
    assert (steps_in(out), get_last_checkpoint(out)) == ([4, 9], str(out / "checkpoint-4"))


def test_going_back_sticks_although_the_job_dies_before_its_first_save(out, saved):
    crash_after(5, out, out / "checkpoint-4")
    assert get_last_checkpoint(out) == str(out / "checkpoint-4")
    crash_after(5, out, "auto")
    resumed = run(out, "auto", **EVERY_2)
    assert_exact(resumed, saved[1], 4)
    assert said(resumed, "checkpoint-8 is passed over")
    assert names_in(out) == names_in(saved[0]), "the note goes when no abandoned checkpoint is left"


def test_naming_the_abandoned_checkpoint_returns_to_it(out):
    crash_after(5, out, out / "checkpoint-4")
    crash_after(8, out, out / "checkpoint-8", max_steps=10)
    assert get_last_checkpoint(out) == str(out / "checkpoint-8")


def test_going_back_to_a_checkpoint_elsewhere_stops_auto_until_it_is_named_again(out, saved):
    crash_after(5, out, saved[0] / "checkpoint-4")
    shutil.rmtree(out / "checkpoint-4")
    with pytest.raises(CheckpointNotFoundError, match=f"told to resume from '{saved[0]}/checkpoint-4'"):
        run(out, "auto", **EVERY_2)
    crash_after(5, out, saved[0] / "checkpoint-4", save_steps=1)
    assert run(out, "auto", **EVERY_2).first_step == 5


@pytest.mark.parametrize("save_steps", [2, 4])
def test_going_back_sticks_although_the_disk_is_lost_too(tmp_path, store, saved, save_steps):
    options = EVERY_2 | {"checkpoint_mirror": store.url, "save_steps": save_steps}
    store.copy_in(*checkpoints(saved[0]))
    crash_after(5, tmp_path / "lost", f"{store.url}/checkpoint-4", checkpoint_mirror=store.url)
    s3.wait_for_uploads()
    assert_exact(run(tmp_path / "new", "auto", save_total_limit=2, **options), saved[1], 4)
    uploaded = json.loads(store.read(f"{store.folders()[-1]}/manifest.json"))
    assert uploaded["history"] == json.loads((tmp_path / "new/checkpoint-8/manifest.json").read_text())["history"]
    assert len(store.folders()) == 2, "the note and the abandoned saves are gone"


def test_going_back_on_another_disk_sticks_when_the_job_returns_to_the_first(tmp_path, store, saved):
    options = {"checkpoint_mirror": store.url}
    run(tmp_path / "first", **EVERY_2 | options)
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    crash_after(5, tmp_path / "second", tmp_path / "second/checkpoint-4", save_steps=5, **options)
    s3.wait_for_uploads()
    resumed = run(tmp_path / "first", "auto", **EVERY_2 | options)
    assert_exact(resumed, saved[1], 5)
    assert not said(resumed, "is not known")


def test_a_job_that_saves_nothing_leaves_no_note(out):
    run(out, out / "checkpoint-4", max_steps=5, save_strategy="no")
    assert get_last_checkpoint(out) == str(out / "checkpoint-8")


@pytest.mark.parametrize("first", [run, run_stock])
def test_rotation_deletes_abandoned_checkpoints_before_the_one_gone_back_to(tmp_path, first):
    options = {"model": models.llama, "data": data.Tokens}
    first(tmp_path, **EVERY_2 | options)
    crash_after(3, tmp_path, tmp_path / "checkpoint-2", save_steps=1, save_total_limit=3, **options)
    assert steps_in(tmp_path) == [2, 3, 8]


def test_a_fallback_after_going_back_does_not_reach_the_abandoned_steps(out):
    crash_after(5, out, out / "checkpoint-4", save_steps=1)
    (out / "checkpoint-5/manifest.json").write_text("")
    assert get_last_checkpoint(out) == str(out / "checkpoint-4")


@pytest.mark.parametrize("away", [Path.rename, lambda out, _: shutil.rmtree(out)], ids=["moved", "deleted"])
def test_a_job_whose_folder_is_gone_does_not_save_into_its_successors(tmp_path, away):
    out = tmp_path / "out"
    run(tmp_path / "new", max_steps=2)
    old = ShardingIO(models.Smooth())
    old.save(out, 10)
    away(out, tmp_path / "out.old")
    (tmp_path / "new").rename(out)
    for step in (11, 12):
        with pytest.raises(SaveError, match=r"no longer the folder that this job locked|Another job has saved"):
            old.save(out, step, total_limit=1)
    old.close()
    assert names_in(out) == ["checkpoint-1", "checkpoint-2"]


def test_a_job_whose_lock_was_deleted_takes_it_again(tmp_path):
    io = ShardingIO(models.Smooth())
    io.save(tmp_path, 1)
    (tmp_path / ".lock").unlink()
    io.save(tmp_path, 2, total_limit=1)
    assert (tmp_path / ".lock").exists()
    io.close()
    assert names_in(tmp_path) == ["checkpoint-2"]


@pytest.mark.parametrize("steps", [[8], [2, 4, 6, 8]])
def test_auto_stops_at_a_link_to_a_disk_that_is_away(out, steps):
    for step in steps:
        shutil.rmtree(out / f"checkpoint-{step}")
        (out / f"checkpoint-{step}").symlink_to(f"../unmounted/checkpoint-{step}")
    with pytest.raises(UnreadableCheckpointError, match=r"checkpoint-. is a link to \.\./unmounted"):
        run(out, "auto", **EVERY_2)


def test_a_half_copied_checkpoint_is_named(out):
    for path in (out / "checkpoint-8").iterdir():
        if not path.name.startswith(("config", "model-")):
            path.unlink()
    resumed = run(out, "auto", **EVERY_2)
    assert (resumed.first_step, said(resumed, "checkpoint-8 is passed over")) == (6, True)


def test_a_branch_from_a_copy_of_the_folder_does_not_displace_the_run(tmp_path):
    out = tmp_path / "out"
    run(out, **EVERY_2)
    branch = shutil.copytree(out, tmp_path / "branch")
    run(branch, branch / "checkpoint-2", max_steps=3)
    shutil.copytree(branch / "checkpoint-3", out / "checkpoint-3")
    resumed = run(out, "auto", max_steps=9, save_total_limit=2)
    assert (resumed.first_step, said(resumed, "whether checkpoint-3"), steps_in(out)) == (8, True, [3, 8, 9])


def test_nor_does_another_runs_stock_checkpoint(tmp_path):
    out, options = tmp_path / "out", {"model": models.llama, "data": data.Tokens, "save_steps": 2}
    run(out, max_steps=2, **options)
    run_stock(tmp_path / "other", max_steps=6, **options)
    shutil.copytree(tmp_path / "other/checkpoint-6", out / "checkpoint-6")
    resumed = run(out, "auto", max_steps=4, save_total_limit=1, **options)
    assert (resumed.first_step, said(resumed, "whether checkpoint-6"), steps_in(out)) == (2, True, [4, 6])


def test_nor_does_the_first_checkpoint_on_a_new_disk_with_a_mirror(tmp_path, store):
    run(tmp_path / "base", max_steps=5)
    run(tmp_path / "lost", tmp_path / "base", max_steps=8, save_steps=4, checkpoint_mirror=store.url)
    shutil.copytree(tmp_path / "base/checkpoint-5", tmp_path / "new/checkpoint-5")
    assert run(tmp_path / "new", "auto", max_steps=9, checkpoint_mirror=store.url).first_step == 8


def test_auto_does_not_start_fresh_where_a_resume_from_elsewhere_died(tmp_path, saved):
    crash_after(5, tmp_path, saved[0] / "checkpoint-4")
    with pytest.raises(CheckpointNotFoundError, match="told to resume from"):
        run(tmp_path, "auto", **EVERY_2)
    assert run(tmp_path, False, **EVERY_2).first_step == 0
    assert names_in(tmp_path) == names_in(saved[0])


def test_a_note_does_not_hold_up_a_folder_that_was_emptied_after_later_saves(out):
    crash_after(5, out, out / "checkpoint-4", save_steps=1)
    for path in checkpoints(out):
        shutil.rmtree(path)
    assert run(out, "auto", max_steps=1).first_step == 0


def test_a_load_goes_back_only_if_the_loop_says_so(tmp_path):
    io = ShardingIO(models.Smooth())
    for step in (1, 2):
        io.save(tmp_path, step)
    io.load(tmp_path / "checkpoint-1")
    assert io.load(tmp_path).step == 2
    io.load(tmp_path / "checkpoint-1")
    io.record_resume(tmp_path)
    assert io.load(tmp_path).step == 1


# What rotation may delete.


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
    assert (resumed.first_step, said(resumed, "checkpoint-8, layers.0.weight holds NaN")) == (4, True)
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


def failing_reads(pattern, count):
    left, real = [count], Path.open

    def failing(path, *args, **kwargs):
        if path.match(pattern) and left[0]:
            left[0] -= 1
            raise OSError(errno.EIO, "Input/output error")
        return real(path, *args, **kwargs)

    return mock.patch.object(Path, "open", failing)


@pytest.mark.parametrize(
    "pattern", ["checkpoint-8/optimizer-*", "checkpoint-8/manifest.json", "checkpoint-2/manifest.json"]
)
def test_a_read_error_is_tried_again_and_is_never_damage(out, pattern):
    resume = partial(run, out, "auto", max_steps=9, save_strategy="no")
    with failing_reads(pattern, 1):
        assert resume().first_step == 8
    with failing_reads(pattern, 1000):
        if "checkpoint-8" in pattern:
            with pytest.raises(UnreadableCheckpointError, match="Input/output error"):
                resume()
        else:
            assert (resumed := resume()).first_step == 8
            assert said(resumed, "checkpoint-2 is passed over")
    assert not list(out.rglob("DAMAGED*"))


# What a file system must offer.


def test_a_file_system_that_cannot_rename_folders_is_refused_before_the_first_step(tmp_path, monkeypatch):
    rename = os.rename

    def like_a_flat_bucket(old, new):
        if os.path.isdir(old) and os.listdir(old):
            raise OSError(errno.EMFILE, "Too many open files")
        rename(old, new)

    monkeypatch.setattr(os, "rename", like_a_flat_bucket)
    with pytest.raises(SaveError, match=r"cannot rename a folder.*--checkpoint_mirror"):
        run(tmp_path, callbacks=[at("on_step_begin", 0, pytest.fail)])
    assert names_in(tmp_path) == []


def save_behind_a_lookup_cache(out):
    """As on NFS, rank 1 takes a name for absent until it has listed the folder above."""
    listed, real_stat, real_listdir = set(), os.stat, os.listdir

    def stat(path, *args, **kwargs):
        if str(path).startswith(str(out)) and out.parent not in listed:
            raise FileNotFoundError(errno.ENOENT, "No such file or directory")
        return real_stat(path, *args, **kwargs)

    dist.init_parallel_env()
    io = ShardingIO(models.Smooth())
    if dist.get_rank():
        os.stat, os.listdir = stat, lambda path: (listed.add(Path(path)), real_listdir(path))[1]
    return io.save(out, 1).name


def test_a_rank_that_remembers_the_folder_as_absent_looks_again(tmp_path):
    assert on_ranks(2, save_behind_a_lookup_cache, tmp_path / "out") == ["checkpoint-1"] * 2
