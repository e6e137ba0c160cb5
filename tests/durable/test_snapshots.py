"""A job that crashes loses at most a step, and takes no snapshot that is not the newest state of its own run."""

import collections
import errno
import os
import shutil
import time
from functools import partial

import numpy as np
import pytest
from paddlenlp import trainer as stock

from paddle_resume import CheckpointError, Preempted, SaveError
from paddle_resume.engine.buffers import Staged
from paddle_resume.trainer.commits import Commits
from tests.kit import data, models, runs
from tests.kit.files import flip_bit
from tests.kit.runs import assert_exact, names_in

STEPS = {"max_steps": 12, "save_steps": 4}


class Crash(Exception):
    pass


class CrashAfter(stock.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            raise Crash


def train(folder, resume="auto", out="out", **options):
    return runs.run(folder / out, resume, **STEPS | {"snapshot_dir": str(folder / "memory"), "init_seed": 0} | options)


def crash(folder, step, *resume, callbacks=(), **options):
    with pytest.raises(Crash):
        train(folder, *resume, callbacks=[partial(CrashAfter, step), *callbacks], **options)


def snapshots(folder):
    return sorted((folder / "memory").glob("*/checkpoint-*"), key=lambda path: int(path.name.partition("-")[2]))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return runs.run(tmp_path_factory.mktemp("unbroken"), **STEPS)


@pytest.mark.parametrize("background", [False, True])
def test_a_run_that_crashes_again_and_again_ends_as_the_unbroken_one_and_leaves_nothing(tmp_path, unbroken, background):
    for step in (1, 2, 4, 7, 10):
        crash(tmp_path, step, use_async_save=background, init_seed=0 if step == 1 else step)
        assert snapshots(tmp_path)[-1].name == f"checkpoint-{step}"
    assert snapshots(tmp_path)[-1].parent.stat().st_mode & 0o077 == 0
    resumed = train(tmp_path, init_seed=5)
    assert_exact(resumed, unbroken, 10)
    assert resumed.warnings == []
    assert names_in(tmp_path / "memory") == []
    assert names_in(tmp_path / "out") == ["checkpoint-12", "checkpoint-4", "checkpoint-8"]


def test_checkpoints_from_before_and_after_a_snapshot_are_rotated_as_one_run(tmp_path):
    crash(tmp_path, 6, save_total_limit=1)
    assert train(tmp_path, save_total_limit=1).warnings == []
    assert names_in(tmp_path / "out") == ["checkpoint-12"]


def test_snapshots_follow_their_interval_and_need_no_checkpoints(tmp_path, unbroken):
    crash(tmp_path, 7, snapshot_steps=3, save_strategy="no")
    assert_exact(train(tmp_path, save_strategy="no", init_seed=5), unbroken, 6)


def test_a_snapshot_fires_no_event_and_takes_turns_between_two_slots(tmp_path):
    events, files = collections.Counter(), set()

    class Watch(stock.TrainerCallback):
        def on_save(self, *args, **kwargs):
            events["on_save"] += 1

        def on_checkpoint_committed(self, *args, **kwargs):
            events["committed"] += 1

        def on_step_end(self, args, state, control, **kwargs):
            # An open file keeps its number from being used again.
            if state.global_step > 2:
                files.update(os.open(path, os.O_RDONLY) for path in tmp_path.glob("memory/*/slot-*-optimizer"))

    crash(tmp_path, 11, callbacks=[Watch], model=models.Smooth)
    numbers = {os.fstat(file).st_ino for file in files}
    collections.deque(map(os.close, files))
    assert events == {"on_save": 2, "committed": 2}
    assert numbers == {next(each.glob("optimizer-*")).stat().st_ino for each in snapshots(tmp_path)}
    assert len(numbers) == 2


def test_a_damaged_snapshot_gives_way_to_the_one_before_and_then_to_the_checkpoint(tmp_path, unbroken):
    for count, step in ((1, 6), (2, 4)):
        crash(folder := tmp_path / str(count), 7)
        for snapshot in snapshots(folder)[-count:]:
            flip_bit(next(snapshot.glob("optimizer-*")), -1)
        resumed = train(folder, init_seed=5)
        assert_exact(resumed, unbroken, step)
        assert sum("DAMAGED CHECKPOINT" in warning for warning in resumed.warnings) == count


def test_damaged_snapshots_do_not_hold_up_a_run_that_has_no_checkpoint(tmp_path, unbroken):
    crash(tmp_path, 3)
    for snapshot in snapshots(tmp_path):
        flip_bit(next(snapshot.glob("optimizer-*")), -1)
    resumed = train(tmp_path)
    assert_exact(resumed, unbroken, 0)
    assert sum("is damaged, and is passed over" in warning for warning in resumed.warnings) == 2


def test_a_snapshot_stands_in_for_a_damaged_checkpoint_of_its_step(tmp_path, unbroken):
    crash(tmp_path, 8)
    flip_bit(next(tmp_path.glob("out/checkpoint-8/optimizer-*")), -1)
    assert_exact(train(tmp_path, init_seed=5), unbroken, 8)


def test_a_snapshot_is_never_the_best_checkpoint(tmp_path):
    best = {"evaluation_strategy": "steps", "eval_steps": 4, "load_best_model_at_end": True, "do_eval": True}
    crash(tmp_path, 5, **best)
    flip_bit(tmp_path / "out/checkpoint-4/manifest.json", -9)
    resumed = train(tmp_path, **best, max_steps=7)
    assert resumed.first_step == 5
    assert resumed.trainer.state.best_model_checkpoint is None


def test_a_script_that_names_its_checkpoint_hears_that_a_snapshot_is_dropped(tmp_path):
    crash(tmp_path, 7)
    resumed = train(tmp_path, tmp_path / "out/checkpoint-4")
    assert resumed.first_step == 4
    assert "snapshot of step 7 is dropped" in resumed.warnings[0]


@pytest.mark.parametrize("event", ["on_epoch_end", "on_step_begin"])
@pytest.mark.parametrize("flags", [{}, {"snapshot_dir": "", "use_async_save": True, "save_steps": 1}], ids=str)
def test_a_callback_that_changes_the_moments_waits_for_their_copy(tmp_path, monkeypatch, event, flags):
    def halve(self, args, state, control, optimizer, **kwargs):
        for moment in optimizer._accumulators["moment1"].values():
            moment.scale_(0.5)

    options = {"model": models.Wide, "data": partial(data.Points, 8), "max_steps": 3, **flags}  # two steps an epoch
    options["callbacks"] = [type("Halve", (stock.TrainerCallback,), {event: halve})]
    expected = runs.run(tmp_path / "unbroken", **options | {"snapshot_dir": "", "save_strategy": "no"})
    monkeypatch.setattr(Staged, "complete", lambda self, real=Staged.complete: (time.sleep(0.2), real(self))[1])
    with pytest.raises(Crash):
        train(tmp_path, **options | {"callbacks": [*options["callbacks"], partial(CrashAfter, 2)]})
    resumed = train(tmp_path, **options)
    assert resumed.first_step == 2
    runs.assert_same_tensors(resumed.moments, expected.moments)


def test_snapshots_that_are_not_finite_are_passed_over(tmp_path, unbroken):
    class Diverge(stock.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            if state.global_step == 7:
                model.parameters()[0].set_value(model.parameters()[0] * np.nan)

    crash(tmp_path, 7, callbacks=[Diverge])
    resumed = train(tmp_path)
    assert_exact(resumed, unbroken, 6)
    assert "step 7 holds NaN" in resumed.warnings[0]


def test_on_a_new_node_the_run_falls_back_and_says_so(tmp_path, unbroken):
    crash(tmp_path, 7)
    shutil.rmtree(tmp_path / "memory")
    resumed = train(tmp_path)
    assert_exact(resumed, unbroken, 4)
    assert "no whole snapshot" in resumed.warnings[0]


@pytest.mark.parametrize(("step", "doomed", "first"), [(3, "*", 0), (7, "checkpoint-*", 0), (8, "checkpoint-8", 4)])
@pytest.mark.parametrize("interval", [1, 3])
def test_deleting_checkpoints_goes_back_in_spite_of_the_snapshots(tmp_path, interval, step, doomed, first):
    crash(tmp_path, step, snapshot_steps=interval)
    for path in (tmp_path / "out").glob(doomed):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert train(tmp_path).first_step == first
    assert names_in(tmp_path / "memory") == []


def test_a_copy_of_the_run_takes_none_of_its_snapshots_and_leaves_them_alone(tmp_path):
    crash(tmp_path, 7)
    shutil.copytree(tmp_path / "out", tmp_path / "copy")
    assert train(tmp_path, out="copy").first_step == 4
    assert train(tmp_path).first_step == 7


@pytest.mark.parametrize("takes_snapshots", [False, True])
def test_going_back_by_hand_abandons_the_snapshots(tmp_path, takes_snapshots):
    crash(tmp_path, 11)
    crash(tmp_path, 5, tmp_path / "out/checkpoint-4", **{} if takes_snapshots else {"snapshot_dir": ""})
    assert train(tmp_path).first_step == (5 if takes_snapshots else 4)


def test_a_fresh_start_beside_old_checkpoints_does_not_pass_for_their_future(tmp_path):
    train(tmp_path, max_steps=4)
    crash(tmp_path, 7, False, save_strategy="no")
    resumed = train(tmp_path)
    assert resumed.first_step == 4
    assert "was not trained from checkpoint-4" in resumed.warnings[0]


def test_a_restore_within_the_run_abandons_the_snapshots(tmp_path):
    class GoBack(stock.TrainerCallback):
        has_gone_back = False

        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 7 and not self.has_gone_back:
                self.has_gone_back = True
                built.trainer._train_session.restore(tmp_path / "out/checkpoint-4")
            elif self.has_gone_back:
                raise Crash

    built = runs.build(tmp_path / "out", snapshot_dir=str(tmp_path / "memory"), callbacks=[GoBack], **STEPS)
    with pytest.raises(Crash):
        built.trainer.train()
    assert train(tmp_path).first_step == 4


def test_no_snapshot_gets_ahead_of_a_checkpoint_that_must_be_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(Commits, "poll", lambda self: None)  # as if the disk took its time
    crash(tmp_path, 7, use_async_save=True, save_keep_every=4)
    assert snapshots(tmp_path)[-1].name == "checkpoint-3"


def test_a_stop_at_a_checkpoint_gives_the_memory_back(tmp_path):
    class Stop(stock.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 6:
                (tmp_path / "out/STOP").touch()

    with pytest.raises(Preempted):
        train(tmp_path, callbacks=[Stop], save_minutes=600)
    assert names_in(tmp_path / "memory") == []
    assert names_in(tmp_path / "out") == ["checkpoint-4", "checkpoint-6"]


def test_a_folder_with_room_for_the_weights_alone_is_refused_before_the_first_step(tmp_path, unbroken, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=3 * sum(each.nbytes for each in unbroken.weights.values()))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(SaveError, match=r"Snapshots need at least .* --shm-size"):
        train(tmp_path, callbacks=[partial(CrashAfter, 0)])


def test_a_folder_that_fills_up_later_is_an_error(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", refuse)
    with pytest.raises(SaveError, match=r"cannot take a snapshot.*No space"):
        train(tmp_path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"snapshot_dir": "", "snapshot_steps": 2}, "needs --snapshot_dir"),
        ({"snapshot_steps": -1}, "positive whole number"),
        ({"snapshot_dir": "s3://bucket/run"}, "not a URL"),
        ({"snapshot_dir": __file__}, "Cannot write to --snapshot_dir"),
    ],
)
def test_bad_flags_are_named(tmp_path, flags, message):
    with pytest.raises(CheckpointError, match=message):
        train(tmp_path, **flags)


def test_a_folder_as_people_type_it(tmp_path):
    crash(tmp_path, 7, snapshot_dir=f" {tmp_path}/memory/\r")
    assert train(tmp_path).first_step == 7
