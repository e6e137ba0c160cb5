"""--hang_timeout ends a rank that makes no progress, and leaves alone one that is only slow."""

import ctypes
import os
import time
from functools import partial
from unittest import mock

import pytest

from paddle_resume.storage import FolderStore
from tests.durable import test_restarts
from tests.durable.test_restarts import flags, unattended, unbroken
from tests.kit import models, runs
from tests.kit.forks import in_new_process, job, on_ranks
from tests.kit.preempting import at

LIMIT = 2  # seconds; what must not count as a hang lasts longer


def hold_the_gil():
    ctypes.PyDLL(None).pause()


def hang(folder, event, step):
    os.dup2(os.open(folder / "errors", os.O_WRONLY | os.O_CREAT), 2)
    callbacks = [at("on_step_end", 2, lambda: os.fork() or os._exit(0)), at(event, step, hold_the_gil)]
    runs.run(folder / "out", hang_timeout=0.5, callbacks=callbacks, checkpoint_timeout=2, use_async_save=True)


@pytest.mark.parametrize(("event", "step"), [("on_step_begin", 3), ("on_save", 3), ("on_step_begin", 0)])
def test_a_rank_that_is_stuck_with_the_gil_prints_its_stacks_and_exits(tmp_path, event, step):
    (ended,) = in_new_process(partial(job, 1, partial(hang, tmp_path, event, step), timeout=60))
    assert ended.status == 1
    assert "Timeout (" in (errors := (tmp_path / "errors").read_text())
    assert "in hold_the_gil" in errors


def be_slow(out):
    def wait():
        time.sleep(1.5 * LIMIT * (runs.paddle.distributed.get_rank() == 0))

    class Slow(models.Smooth):
        def forward(self, x, labels):
            time.sleep(0 if self.training else LIMIT / 3)
            return super().forward(x, labels)

    class SavesMore(runs.Trainer):
        def _save_checkpoint(self, *arguments, **more):
            super()._save_checkpoint(*arguments, **more)
            wait()

    def write_slowly(*arguments):
        wait()
        return write(*arguments)

    write = FolderStore.write
    callbacks = [at(event, step, wait) for event, step in (("on_step_begin", 0), ("on_save", 2), ("on_train_end", 3))]
    evaluation = {"evaluation_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 1}
    with mock.patch.object(FolderStore, "write", write_slowly):
        result = runs.run(
            out, hang_timeout=LIMIT, model=Slow, callbacks=callbacks, max_steps=3, save_steps=2, **evaluation
        )
    runs.run(out / "more", hang_timeout=LIMIT, trainer=SavesMore, max_steps=3, save_steps=2)
    time.sleep(1.5 * LIMIT)
    return result.steps[-1][0]


@pytest.mark.long
def test_start_up_long_evaluations_long_saves_and_the_time_after_training_are_no_hang(tmp_path):
    assert on_ranks(2, be_slow, tmp_path) == [3, 3]


STOPPED_ONCE = test_restarts.KILLED_ONCE.replace("SIGKILL", "SIGSTOP")


@pytest.mark.long
def test_a_job_with_a_stopped_rank_is_restarted_and_ends_bit_identical(tmp_path):
    with unattended(tmp_path, 2, STOPPED_ONCE, *flags(tmp_path / "out"), "--hang_timeout", "4") as process:
        assert process.wait(600) == 0
    output = (tmp_path / "output").read_text(errors="replace")
    assert output.count("the job failed with status 1") == 1
    assert "Timeout (0:00:04" in output
    assert f"Resuming from {tmp_path}/out/checkpoint-2" in output
    on_ranks(2, unbroken, tmp_path / "unbroken")
    ours, theirs = (
        {path.name: path.read_bytes() for path in tmp_path.glob(f"{run}/checkpoint-6/[mo]*.safetensors")}
        for run in ("out", "unbroken")
    )
    assert len(ours) > 1
    assert ours == theirs


DIVERGES = """
import train_llama

compute_loss = train_llama.Trainer.compute_loss
train_llama.Trainer.compute_loss = lambda self, *given: compute_loss(self, *given) / (self.state.global_step != 2)
train_llama.main()
"""


@pytest.mark.long
def test_the_restart_script_does_not_restart_a_run_that_has_diverged(tmp_path):
    with unattended(tmp_path, 2, DIVERGES, *flags(tmp_path / "out"), "--on_divergence", "stop") as process:
        assert process.wait(600) == 65
    output = (tmp_path / "output").read_text(errors="replace")
    assert f"diverged at step 3: the loss was inf. The last good checkpoint is {tmp_path}/out/checkpoint-2." in output
    assert "Restart" not in output
