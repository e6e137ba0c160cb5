"""One rank is asked to stop, and all save the same step."""

import contextlib
import multiprocessing
import os
import signal
import time
from functools import partial

import paddle
import paddle.distributed as dist
import psutil
import pytest

from paddle_resume import Trainer
from paddle_resume.storage import FolderStore
from paddle_resume.trainer.interruptions import Signals
from tests.kit import data
from tests.kit.forks import on_ranks
from tests.kit.preempting import Evaluated, at, in_evaluation, send, stopped, with_clock
from tests.kit.runs import assert_exact, names_in, run

PLAIN = {"sharding": "stage1", "max_steps": 5, "save_strategy": "no", "model": Evaluated}
PLAIN |= {"evaluation_strategy": "steps", "eval_steps": 4, "per_device_eval_batch_size": 2}
ON = PLAIN | {"save_on_signal": True}


def by_signal(out):
    return stopped(out, callbacks=[at("on_step_begin", 1, partial(send, signal.SIGUSR1, rank=1))], **ON)


def during_a_save(out):
    write = FolderStore.write

    def signalled(*args):
        send(rank=1)
        write(*args)

    FolderStore.write = signalled
    try:
        return stopped(out, **ON | {"save_strategy": "steps", "save_steps": 2})
    finally:
        FolderStore.write = write


def during_an_evaluation(out):
    return stopped(out, **ON | {"model": in_evaluation(1, partial(send, rank=1))})


class Known(Trainer):
    def train(self):
        Known.last = self
        return super().train()


def through_a_worker(out):
    """The signal reaches nothing but a worker of one rank's loader."""

    def signal_the_workers():
        workers = multiprocessing.active_children()
        assert workers
        if dist.get_rank() == 1:
            os.kill(workers[0].pid, signal.SIGTERM)
            while not Known.last._train_session.signals.pending and workers[0].is_alive():
                time.sleep(0.01)

    callbacks = [at("on_step_begin", 0, signal_the_workers)]
    step = stopped(out, trainer=Known, callbacks=callbacks, dataloader_num_workers=1, **ON)
    assert not multiprocessing.active_children()
    return step


def by_ctrl_c(out):
    """A terminal signals the workers too. The SIGTERM shows when a worker has dealt with its SIGINT."""

    def press():
        (worker,) = multiprocessing.active_children()
        for pid, number in [(os.getpid(), signal.SIGINT), (worker.pid, signal.SIGINT), (worker.pid, signal.SIGTERM)]:
            os.kill(pid, number)
        while Known.last._train_session.signals.pending != signal.SIGTERM and worker.is_alive():
            time.sleep(0.01)
        assert worker.is_alive()

    signal.signal(signal.SIGINT, signal.default_int_handler)
    return stopped(out, trainer=Known, callbacks=[at("on_step_begin", 0, press)], dataloader_num_workers=1, **ON)


def by_rank_0s_clock(out):
    own_clocks = with_clock(lambda step: 3600 * step * (1, 100)[dist.get_rank()])
    return stopped(out, trainer=own_clocks, time_limit_minutes=5 * 60, use_async_save=True, **PLAIN)


CASES = {by_signal: 2, during_a_save: 2, during_an_evaluation: 4, through_a_worker: 1, by_rank_0s_clock: 3}
CASES |= {by_ctrl_c: 1}


def stop_and_resume(folder):
    # As in the stock Trainer, starting workers draws a random number, so they make another run.
    unbroken = [run(folder / "unbroken", dataloader_num_workers=workers, **PLAIN) for workers in (0, 1)]
    found = {}
    for case in CASES:
        out, workers = folder / case.__name__, int(case in (through_a_worker, by_ctrl_c))
        step, held = case(out), names_in(out)
        found[case.__name__] = step, held, run(out, "auto", dataloader_num_workers=workers, **ON), unbroken[workers]
    return found


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return on_ranks(2, stop_and_resume, tmp_path_factory.mktemp("preempted"))


@pytest.mark.parametrize("case", CASES)
def test_all_ranks_stop_at_one_step_and_the_resume_is_exact(found, case):
    for rank in found:
        step, held, resumed, unbroken = rank[case.__name__]
        assert (step, held) == (CASES[case], [f"checkpoint-{CASES[case]}"])
        assert_exact(resumed, unbroken, step)
        evaluated = [[log for log in each.logs if "eval_loss" in log[1]] for each in (resumed, unbroken)]
        assert evaluated[0] == evaluated[1] != []


def exit_slowly(out):
    step = stopped(out, callbacks=[at("on_step_end", 1)], save_on_signal=True, max_steps=3)
    send()  # as the launcher does, once another rank has exited
    time.sleep(0.1)
    return step


def test_a_rank_that_is_slow_to_exit_after_a_stop_survives_the_launchers_signal(tmp_path):
    assert on_ranks(1, exit_slowly, tmp_path) == [1]


def end_with_a_worker(orderly):
    """As after an evaluation that was broken off. A forked rank runs no exit handlers by itself."""
    with Signals().caught():
        batches = iter(paddle.io.DataLoader(data.Points(), collate_fn=data.collate, num_workers=1))
        next(batches)
    if orderly:
        multiprocessing.util._exit_function()
        assert batches._workers[0].exitcode == 0
    return batches._workers[0].pid


@pytest.mark.parametrize("orderly", [True, False], ids=["exit", "kill"])
def test_a_loaders_worker_neither_holds_up_its_rank_nor_outlives_it(orderly):
    (pid,) = on_ranks(1, end_with_a_worker, orderly, timeout=90)
    with contextlib.suppress(psutil.NoSuchProcess):
        worker, deadline = psutil.Process(pid), time.monotonic() + 30
        while worker.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                worker.kill()
                pytest.fail("the worker is still running")
            time.sleep(0.05)
