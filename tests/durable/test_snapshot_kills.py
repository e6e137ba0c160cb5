"""Snapshots on real ranks: SIGKILL at the operations of a snapshot, a lost node, and another layout."""

import contextlib
import itertools
import os
import shutil
import signal
import sys
from functools import partial

import paddle.distributed as dist
import pytest
from paddlenlp import trainer as stock

from paddle_resume.engine.buffers import Staged
from tests.kit import data, models, runs
from tests.kit.forks import in_new_process, job, on_ranks
from tests.kit.layouts import SMOOTH
from tests.kit.nodes import disk_of

OPTIONS = {"max_steps": 7, "save_steps": 2, "sharding": "stage1", "use_async_save": True}
# (each rank's node, whose operations are counted, the stride between the kills)
CASES = [("a", 0, 1), ("aa", 0, 5), ("ab", 1, 5)]


def train(folder, nodes, **options):
    """The ranks share output_dir, and see only the memory of their own node."""
    with disk_of(folder / "memory", nodes) as memory:
        return runs.run(folder / "out", "auto", snapshot_dir=str(memory), **OPTIONS | {"init_seed": 0} | options)


class Outlived(Exception):
    pass


def die_at(operation, folder, nodes, victim):
    """Kill all ranks within the snapshot of step 5, which reuses a slot."""
    count = itertools.count()

    def tick():
        if dist.get_rank() == victim and next(count) == operation:
            os.kill(0, signal.SIGKILL)

    def audit(event, details):
        changes = event == "open" and str(folder) in str(details[0]) and details[2] & (os.O_WRONLY | os.O_RDWR)
        if changes or event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link"):
            tick()

    class Arm(stock.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 5:
                complete = Staged.complete
                Staged.complete = lambda self: (tick(), complete(self), tick())[1]
                sys.addaudithook(audit)
            if state.global_step == 6:
                raise Outlived

    class Patient(runs.Trainer):
        def training_step(self, *args, **kwargs):
            self._train_session._io.wait_for_snapshot()  # as with a step that is longer than a snapshot
            return super().training_step(*args, **kwargs)

    with contextlib.suppress(Outlived):
        train(folder, nodes, callbacks=[Arm], trainer=Patient, save_steps=3)


def resume_all(folders, nodes):
    return [train(folder, nodes, init_seed=9) for folder in folders]


def kill_everywhere(root, nodes, victim, stride):
    unbroken = job(len(nodes), partial(train, root / "unbroken", nodes))[0].result
    folders = []
    for operation in itertools.count(0, 1 if os.environ.get("EVERY_KILL") else stride):
        folder = root / str(operation)
        ended = job(len(nodes), partial(die_at, operation, folder, nodes, victim))
        folders.append(folder)
        if ended[victim].status != -signal.SIGKILL:
            assert [rank.status for rank in ended] == [0] * len(nodes), ended
            break
    return unbroken, job(len(nodes), partial(resume_all, folders, nodes))[0].result


@pytest.mark.long
@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_kill_within_a_snapshot_leaves_it_or_the_one_before(tmp_path, case):
    unbroken, resumed = in_new_process(kill_everywhere, tmp_path, *case)
    first_steps = [result.first_step for result in resumed]
    print(f"{len(resumed)} kills, and resumes from {first_steps}")
    assert len(first_steps) > 3
    assert set(first_steps) == {4, 5}
    for result in resumed:
        runs.assert_exact(result, unbroken, result.first_step)
    assert list(tmp_path.glob("*/memory/*/*")) == []


class Crash(Exception):
    pass


class CrashAfter5(stock.TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 5:
            raise Crash


def train_smoothly(folder, nodes, crashes=False, **options):
    options = SMOOTH | {"per_device_train_batch_size": 8 // len(nodes), "use_async_save": False} | options
    try:
        return train(folder, nodes, callbacks=[CrashAfter5] * crashes, **options)
    except Crash:
        return None


@pytest.mark.parametrize(
    ("sharding", "before", "after", "first"),
    [
        ("stage1", "ab", "ba", 5),
        ("stage1", "aa", "a", 5),
        ("", "ab", "ac", 5),  # each node has a copy of everything
        ("stage1", "ab", "ac", 4),
    ],
)
def test_other_nodes_take_the_snapshot_if_they_still_hold_all_of_it(tmp_path, sharding, before, after, first):
    options = {"sharding": sharding, "model": models.llama, "data": data.Tokens}
    unbroken = on_ranks(2, partial(train_smoothly, tmp_path / "unbroken", before, **options))[0]
    on_ranks(2, partial(train_smoothly, tmp_path, before, crashes=True, **options))
    for lost in set(before) - set(after):
        shutil.rmtree(tmp_path / "memory" / lost)
    resumed = on_ranks(len(after), partial(train_smoothly, tmp_path, after, init_seed=9, **options))[0]
    assert resumed.first_step == first
    assert any("falls back" in warning for warning in resumed.warnings) == (first == 4)
    runs.assert_close_tensors(resumed.weights, unbroken.weights)
