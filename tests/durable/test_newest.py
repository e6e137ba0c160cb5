"""A real Trainer resumes the checkpoint that its user would want, through copies, going back and read errors."""

import errno
import json
import shutil
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

from paddle_resume import (
    CheckpointNotFoundError,
    SaveError,
    ShardingIO,
    UnreadableCheckpointError,
    get_last_checkpoint,
)
from tests.kit import data, models, s3
from tests.kit.manifests import signed
from tests.kit.preempting import at
from tests.kit.runs import assert_exact, checkpoints, names_in, run, run_stock, steps_in, warned

EVERY_2 = {"save_steps": 2, "max_steps": 8}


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
    assert (resumed.first_step, warned(resumed, "it is not known whether checkpoint-5")) == (8, is_old)
    assert steps_in(out) == [5] * is_old + [8, 10]


def test_another_runs_checkpoints_are_named_and_neither_resumed_nor_deleted(tmp_path):
    out, other = tmp_path / "out", tmp_path / "other"
    run(out, max_steps=2)
    run(other, max_steps=9)
    for name in ("checkpoint-4", "checkpoint-9"):
        shutil.copytree(other / name, out / name)
    resumed = run(out, "auto", max_steps=4, save_total_limit=1)
    assert (resumed.first_step, warned(resumed, "checkpoint-9 and checkpoint-4 came before or after")) == (2, True)
    (aside,) = out.glob("other-checkpoint-4-*")
    assert (aside / "manifest.json").read_bytes() == (other / "checkpoint-4/manifest.json").read_bytes()
    assert (steps_in(out), get_last_checkpoint(out)) == ([4, 9], str(out / "checkpoint-4"))


def test_going_back_sticks_although_the_job_dies_before_its_first_save(out, saved):
    crash_after(5, out, out / "checkpoint-4")
    assert get_last_checkpoint(out) == str(out / "checkpoint-4")
    crash_after(5, out, "auto")
    resumed = run(out, "auto", **EVERY_2)
    assert_exact(resumed, saved[1], 4)
    assert warned(resumed, "checkpoint-8 is passed over")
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
    assert not warned(resumed, "is not known")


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
    assert (resumed.first_step, warned(resumed, "checkpoint-8 is passed over")) == (6, True)


def test_a_branch_from_a_copy_of_the_folder_does_not_displace_the_run(tmp_path):
    out = tmp_path / "out"
    run(out, **EVERY_2)
    branch = shutil.copytree(out, tmp_path / "branch")
    run(branch, branch / "checkpoint-2", max_steps=3)
    shutil.copytree(branch / "checkpoint-3", out / "checkpoint-3")
    resumed = run(out, "auto", max_steps=9, save_total_limit=2)
    assert (resumed.first_step, warned(resumed, "whether checkpoint-3"), steps_in(out)) == (8, True, [3, 8, 9])


def test_nor_does_another_runs_stock_checkpoint(tmp_path):
    out, options = tmp_path / "out", {"model": models.llama, "data": data.Tokens, "save_steps": 2}
    run(out, max_steps=2, **options)
    run_stock(tmp_path / "other", max_steps=6, **options)
    shutil.copytree(tmp_path / "other/checkpoint-6", out / "checkpoint-6")
    resumed = run(out, "auto", max_steps=4, save_total_limit=1, **options)
    assert (resumed.first_step, warned(resumed, "whether checkpoint-6"), steps_in(out)) == (2, True, [4, 6])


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
            assert warned(resumed, "checkpoint-2 is passed over")
    assert not list(out.rglob("DAMAGED*"))
