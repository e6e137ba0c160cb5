"""A rollback is decided for good: after a kill or a lost disk, "auto" never returns to the abandoned steps."""

import itertools
import os
import shutil
import signal
import sys
from functools import partial

import paddle.distributed as dist
import pytest

from paddle_resume import get_last_checkpoint
from tests.kit import command, runs
from tests.kit.diverging import NAN, assert_same_end, harmed
from tests.kit.forks import in_new_process, job
from tests.kit.hosted import stock
from tests.kit.nodes import disk_of
from tests.kit.preempting import at

# Step 7 diverges. The margin abandons checkpoint-6, and the next save is that of step 10.
OPTIONS = {"max_steps": 12, "save_steps": 2, "init_seed": 0}
ROLLING = OPTIONS | {"on_divergence": "rollback", "rollback_margin": 1, "trainer": harmed({7: NAN})}
SKIPPED = [[6, 8]]


class Crash(Exception):
    pass


def crash():
    raise Crash


def crash_after_the_rollback(out, resume="auto", **options):
    with pytest.raises(Crash):
        runs.run(out, resume, callbacks=[at("on_step_end", 9, crash)], **ROLLING | options)


@pytest.fixture
def oracle(tmp_path):
    return runs.run(tmp_path / "oracle", skip_data_intervals=SKIPPED, **OPTIONS)


@pytest.mark.parametrize("finds_it_itself", [False, True])
def test_the_decision_holds_although_the_fault_does_not_come_again(tmp_path, oracle, finds_it_itself):
    out = tmp_path / "out"
    crash_after_the_rollback(out)
    assert runs.steps_in(out) == [2, 4, 6]
    for _ in range(2):
        crash_after_the_rollback(out, get_last_checkpoint(out) if finds_it_itself else "auto", trainer=runs.Trainer)
    resumed = runs.run(out, "auto", **OPTIONS)
    assert resumed.first_step == 4
    assert_same_end(resumed, oracle)


def test_the_decision_follows_the_run_into_another_folder(tmp_path, oracle):
    crash_after_the_rollback(tmp_path / "out")
    assert_same_end(runs.run(tmp_path / "new", tmp_path / "out", **OPTIONS), oracle)


def test_inspect_shows_a_rollback_at_once_and_in_every_later_checkpoint(tmp_path):
    crash_after_the_rollback(tmp_path)
    expected = [{"step": 7, "reason": "the loss was nan", "first": 6, "last": 8}]
    assert command.ok("inspect", tmp_path)["rollbacks"] == expected
    assert command.ok("latest", tmp_path)["global_step"] == 4
    assert "by a rollback" in command.run("inspect", tmp_path / "checkpoint-6").out
    runs.run(tmp_path, "auto", save_total_limit=1, **ROLLING)
    assert runs.names_in(tmp_path) == ["checkpoint-12"]
    assert "at step 7, the loss was nan; skips steps 6 to 8" in command.run("inspect", tmp_path).out


def test_a_fallback_never_reaches_the_abandoned_checkpoint(tmp_path, oracle):
    out = tmp_path / "out"
    runs.run(out, **ROLLING)
    for step in (12, 10, 4):
        next(out.glob(f"checkpoint-{step}/optimizer-*.safetensors")).unlink()
    resumed = runs.run(out, "auto", **OPTIONS)
    assert resumed.first_step == 2
    assert_same_end(resumed, oracle)


def test_a_user_who_names_the_abandoned_checkpoint_overrules_the_rollback(tmp_path):
    crash_after_the_rollback(out := tmp_path / "out")
    with pytest.raises(Crash):
        runs.run(out, out / "checkpoint-6", callbacks=[at("on_step_end", 7, crash)], **OPTIONS)
    runs.assert_exact(runs.run(out, "auto", **OPTIONS), runs.run(tmp_path / "plain", **OPTIONS), 6)


def test_a_fresh_start_in_the_same_folder_skips_nothing(tmp_path):
    crash_after_the_rollback(out := tmp_path / "out")
    with pytest.raises(Crash):
        runs.run(out, callbacks=[at("on_step_end", 3, crash)], **OPTIONS)
    runs.assert_exact(runs.run(out, "auto", **OPTIONS), runs.run(tmp_path / "plain", **OPTIONS), 2)


def test_the_mirror_learns_of_a_rollback_before_the_next_save(tmp_path, oracle, store):
    class Patient(stock.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            result.trainer._train_session._mirroring._uploader.wait(60)

    result = runs.build(
        tmp_path / "lost", callbacks=[Patient, at("on_step_end", 9, crash)], checkpoint_mirror=store.url, **ROLLING
    )
    with pytest.raises(Crash):
        result.trainer.train("auto")
    assert [each["global_step"] for each in command.ok("list", store.url)["checkpoints"]] == [4, 2, 6]
    shutil.rmtree(tmp_path / "lost")
    resumed = runs.run(tmp_path / "new", "auto", checkpoint_mirror=store.url, **OPTIONS)
    assert resumed.first_step == 4
    assert_same_end(resumed, oracle)


def train(folder, nodes, has_snapshots, **options):
    flags = {"sharding": "stage1", "use_async_save": True, "save_on_each_node": len(set(nodes)) > 1}
    with disk_of(folder, nodes) as disk:
        flags |= {"snapshot_dir": str(disk / "memory")} if has_snapshots else {}
        return runs.run(disk / "out", "auto", **ROLLING | flags | options)


def die_at(operation, folder, nodes, has_snapshots):
    """Kill all ranks at a change to the disk between the divergence and the end of the first save after it."""
    count = itertools.count()

    def audit(event, details):
        writes = event == "open" and str(folder) in str(details[0]) and details[2] & (os.O_WRONLY | os.O_RDWR)
        changes = writes or event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link")
        if changes and dist.get_rank() == len(nodes) - 1 and next(count) == operation:
            os.kill(0, signal.SIGKILL)

    class Arm(stock.TrainerCallback):
        def on_optimizer_end(self, args, state, control, **kwargs):
            if state.global_step == 6:
                sys.addaudithook(audit)

    try:
        train(folder, nodes, has_snapshots, callbacks=[Arm, at("on_step_end", 11, crash)], use_async_save=False)
    except Crash:
        return


def resume_all(folders, *case):
    return [train(folder, *case, init_seed=9) for folder in folders]


def kill_everywhere(root, stride, *case):
    ranks, folders = len(case[0]), []
    oracle = partial(train, root / "oracle", *case, on_divergence="ignore", skip_data_intervals=SKIPPED)
    for operation in itertools.count(0, 1 if os.environ.get("EVERY_KILL") else stride):
        folders.append(root / str(operation))
        ended = job(ranks, partial(die_at, operation, folders[-1], *case))
        if ended[-1].status != -signal.SIGKILL:
            assert [rank.status for rank in ended] == [0] * ranks, ended
            break
    return job(ranks, oracle)[0].result, job(ranks, partial(resume_all, folders, *case))[0].result


@pytest.mark.long
@pytest.mark.parametrize(("stride", "nodes", "has_snapshots"), [(2, "a", False), (7, "a", True), (5, "ab", False)])
def test_after_a_kill_at_any_point_of_a_rollback_auto_ends_on_the_same_bits(tmp_path, stride, nodes, has_snapshots):
    oracle, resumed = in_new_process(kill_everywhere, tmp_path, stride, nodes, has_snapshots)
    print(f"{len(resumed) - 1} kills, and resumes from {[result.first_step for result in resumed]}")
    # Some kills come before the decision is written, some after it, and some after the next commit.
    assert {6, 10} < {result.first_step for result in resumed}
    for result in resumed:
        assert_same_end(result, oracle)
