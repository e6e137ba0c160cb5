"""SIGKILL at the file-system operations of a save, a rotation and a replacement, in a real Trainer.

One process is killed at every operation. Of those on two ranks, `make test-long` takes a sample, and
`make test-kills` all. Two ranks share a disk, or have one each. `make test` runs the cases in `SAMPLE`.
"""

import itertools
import os
import shutil
import signal
import sys
from functools import partial

import paddle.distributed as dist
import pytest
from paddlenlp import trainer as stock

from paddle_resume.core import manifest
from paddle_resume.formats import tensor_file
from tests.kit.forks import in_new_process, job
from tests.kit.nodes import run_on
from tests.kit.runs import assert_exact

OPTIONS = {"max_steps": 4, "save_total_limit": 1, "sharding": "stage1"}
# (each rank's disk, whose operations are counted, whether all ranks die with it, async)
CASES = [
    (seats, victim, everyone, background)
    for seats, victim, everyone in [("a", 0, False), *itertools.product(["aa"], (0, 1), (False, True))]
    for background in (False, True)
] + [("ab", 0, False, True), ("ab", 1, False, False), ("ab", 1, True, True)]
SAMPLE = [("aa", 0, True, True), ("ab", 1, True, True)]


def stride_of(case):
    seats, victim, *_ = case
    return 1 if seats == "a" or os.environ.get("EVERY_KILL") else 7 if (seats, victim) == ("aa", 1) else 13


def train(out, seats, *resume, **options):
    return run_on(out, seats, *resume, save_on_each_node=len(set(seats)) > 1, **OPTIONS, **options)


def saves_of_step_2(disk):
    return {manifest.read(path).identity for path in disk.glob("*checkpoint-2/manifest.json")}


class StopAt(stock.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop |= state.global_step == self.step

    def on_epoch_end(self, args, state, control, **kwargs):
        control.should_save = self.step == 2  # a second save of that step, which replaces the first


def die_at(operation, out, seats, victim, everyone, background):
    """From checkpoint-1: save step 2, rotate step 1 away, and replace step 2."""
    count = itertools.count()

    def tick():
        if dist.get_rank() == victim and next(count) == operation:
            os.kill(0 if everyone else os.getpid(), signal.SIGKILL)

    def audit(event, details):
        changes = event == "open" and str(out) in str(details[0]) and details[2] & (os.O_WRONLY | os.O_RDWR)
        if changes or event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir"):
            tick()

    class Arm(stock.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            fsync, write = os.fsync, tensor_file.BlockWriter.write
            os.fsync = lambda descriptor: (tick(), fsync(descriptor))
            tensor_file.BlockWriter.write = lambda self, data: (self.size > 0 or tick(), write(self, data))
            sys.addaudithook(audit)

        def on_checkpoint_committed(self, args, state, control, **kwargs):
            os.close(os.open(f"{out.parent}/{out.name[:-4]}.committed", os.O_CREAT))

    train(out, seats, "auto", callbacks=[partial(StopAt, 2), Arm], use_async_save=background)


def resume_all(outs, seats):
    resumed = []
    for out in outs:
        resumed.append(train(out, seats, "auto"))
        if dist.get_world_size() > 1:
            dist.barrier()
    return resumed


def start(folder, seats):
    train(folder / "first", seats, callbacks=[partial(StopAt, 1)])
    return train(folder / "unbroken", seats)


def kill_everywhere(folder, selected):
    found = {}
    for seats in sorted({case[0] for case in selected}):
        ranks = len(seats)
        unbroken = [rank.result for rank in job(ranks, partial(start, folder / seats, seats))]
        for index, case in enumerate(case for case in CASES if case[0] == seats):
            if case not in selected:
                continue
            outs, before = [], []
            stride = stride_of(case)
            for operation in itertools.count(index % stride, stride):
                out = shutil.copytree(folder / f"{seats}/first", folder / f"{seats}/{index}-{operation}.out")
                ended = job(ranks, partial(die_at, operation, out, *case))
                if ended[case[1]].status != -signal.SIGKILL:
                    assert [rank.status for rank in ended] == [0] * ranks, ended
                    break
                outs.append(out)
                committed = bool(set.intersection(*map(saves_of_step_2, out.iterdir())))
                before.append((committed, out.with_suffix(".committed").exists()))
            resumed = [rank.result for rank in job(ranks, partial(resume_all, outs, seats[::-1]))]
            found[case] = unbroken, resumed, before, [os.listdir(disk) for out in outs for disk in out.iterdir()]
    return found


@pytest.fixture(scope="module")
def found(request, tmp_path_factory):
    selected = [item.callspec.params["case"] for item in request.session.items if item.module is request.module]
    return in_new_process(kill_everywhere, tmp_path_factory.mktemp("kills"), selected)


@pytest.mark.parametrize(
    "case", [case if case in SAMPLE else pytest.param(case, marks=pytest.mark.long) for case in CASES], ids=str
)
def test_auto_resumes_from_the_last_commit_and_ends_bit_identical(found, case):
    unbroken, resumed, before, left = found[case]
    print(f"{len(before)} kills")
    assert len(before) >= (20 if case[:2] == ("aa", 1) else 50) // stride_of(case)
    assert {committed for committed, _ in before} == {False, True}
    for expected, results in zip(unbroken, resumed, strict=True):
        for result, (committed, announced) in zip(results, before, strict=True):
            assert committed or not announced
            assert_exact(result, expected, 2 if committed else 1)
    assert left == [["checkpoint-4"]] * len(before) * len(set(case[0])), "no staging folder and no lock is left"
