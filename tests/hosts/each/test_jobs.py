"""`paddle-resume train` runs a job of PaddleFormers as the stock command does, and brings it back."""

import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

from paddle_resume.cpu_fleet import free_port
from tests.kit import hosted, runs
from tests.kit.files import flip_bit
from tests.kit.forks import kill_tree

if not hosted.IS_FORMERS:
    pytest.skip("PaddleFormers alone has such jobs", allow_module_level=True)

from paddle_resume.formers import job
from tests.kit.jobs import STAGES, final_model, train


@pytest.mark.parametrize(("stage", "count"), [("SFT", 1), *((stage, 2) for stage in STAGES)])
def test_a_job_ends_as_the_stock_one_and_comes_back_past_a_damaged_checkpoint(folder, stage, count):
    stock_warnings = train(folder, count, *STAGES[stage], "output_dir=stock", is_stock=True)
    assert set(train(folder, count, *STAGES[stage])) <= set(stock_warnings)
    runs.assert_same_tensors(final_model(folder / "out"), final_model(folder / "stock"))

    for step in (4, 8):
        shutil.copytree(folder / f"out/checkpoint-{step}", folder / f"again/checkpoint-{step}")
    flip_bit(next((folder / "again/checkpoint-8").glob("optimizer-*")), -1)
    warnings = train(folder, count, *STAGES[stage], "output_dir=again")
    assert any("DAMAGED CHECKPOINT" in warning for warning in warnings)
    runs.assert_same_tensors(final_model(folder / "again"), final_model(folder / "stock"))


def test_a_file_as_people_save_it_may_hold_our_flags_and_a_file_of_the_users_own(folder):
    (folder / "own.py").write_text("open('registered', 'w').close()")
    text = (folder / "sft.yaml").read_text() + "save_keep_every: 2\ncustom_register_path: own.py\n"
    (folder / "sft.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    train(folder, 1, "save_steps=1", "save_total_limit=1", "max_steps=5")
    assert [path.name for path in runs.checkpoints(folder / "out")] == ["checkpoint-2", "checkpoint-4", "checkpoint-5"]
    assert (folder / "registered").exists()


def test_zero_cost_checkpoints_become_background_saves(folder):
    warnings = train(folder, 2, "enable_zero_cost_checkpoint=true")
    assert any("replaced by paddle_resume's background save" in warning for warning in warnings)
    assert '"use_async_save":true' in (folder / "out/checkpoint-8/manifest.json").read_text().replace(" ", "")


@pytest.fixture
def start(folder):
    """This function starts the real command."""
    started = []

    def start(count, *overrides):
        environment = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count))), "MASTER_PORT": str(free_port())}
        with (folder / "output").open("w") as output:
            command = [sys.executable, "-m", "paddle_resume", "train", "sft.yaml", *overrides]
            started.append(subprocess.Popen(command, cwd=folder, env=os.environ | environment, stderr=output))
        return started[-1]

    yield start
    for process in started:
        kill_tree(process)


# The user's own file makes each rank note that it has reached a step, and wait there for the test.
HOLD = """
import os, time
from paddleformers.trainer import DefaultFlowCallback

def hold(self, args, state, control, **more):
    if state.global_step == {step}:
        open(f"held-{{os.getpid()}}", "w").close()
        while not os.path.exists("go"):
            time.sleep(0.05)

DefaultFlowCallback.on_step_begin = hold
"""


def hold_at(folder, step, start, count):
    """Start the command, and return it with the ids of its ranks once they stand at the beginning of `step`."""
    for leftover in [*folder.glob("held-*"), *folder.glob("go")]:
        leftover.unlink()
    (folder / f"hold{step}.py").write_text(HOLD.format(step=step))
    process, deadline = start(count, f"custom_register_path=hold{step}.py"), time.monotonic() + 300
    while len(held := list(folder.glob("held-*"))) < count:
        assert process.poll() is None, (folder / "output").read_text()
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return process, [int(path.name.removeprefix("held-")) for path in held]


@pytest.mark.parametrize("count", [1, 2])
def test_the_same_command_brings_the_job_back_after_sigterm_and_after_a_kill(folder, start, count):
    train(folder, count, "output_dir=stock", is_stock=True)
    process, _ = hold_at(folder, 2, start, count)
    process.terminate()
    time.sleep(1)  # for the signal to be passed on
    (folder / "go").touch()
    assert process.wait(120) == 75
    assert [path.name for path in runs.checkpoints(folder / "out")] == ["checkpoint-3"]

    process, ranks = hold_at(folder, 6, start, count)
    for pid in ranks:
        os.kill(pid, signal.SIGKILL)
    assert process.wait(120) not in (0, 75)
    assert start(count).wait(300) == 0
    runs.assert_same_tensors(final_model(folder / "out"), final_model(folder / "stock"))
    assert (folder / "paddleformers_dist_log").stat().st_mode & 0o077 == 0


def test_the_ranks_save_and_end_if_the_command_is_killed(folder, start):
    process, ranks = hold_at(folder, 2, start, 1)
    rank = psutil.Process(*ranks)
    process.kill()
    time.sleep(1)  # for the launcher to signal its rank
    (folder / "go").touch()
    rank.wait(120)
    assert [path.name for path in runs.checkpoints(folder / "out")] == ["checkpoint-3"]


def test_a_json_file_may_begin_with_a_byte_order_mark(tmp_path, monkeypatch):
    (tmp_path / "job.json").write_text('{"max_steps": 3,\r\n"save_steps": 1}', encoding="utf-8-sig")
    monkeypatch.setattr(sys, "argv", ["rank", "train", str(tmp_path / "job.json"), "save_steps=2"])
    assert job.read_settings() == {"max_steps": 3, "save_steps": 2}


def test_a_mistyped_key_is_named_before_any_rank_starts(folder, start):
    assert start(1, "save_step=3").wait(120) == 2
    assert "no setting 'save_step' (did you mean 'save_steps'?)" in (folder / "output").read_text()
    assert not (folder / "paddleformers_dist_log").exists()


# DeepSeek's pretraining loads its first weights in this way.
FIRST_WEIGHTS = """
from paddleformers.cli.train.sft import workflow

def halve(model):
    for weight in model.parameters():
        weight.set_value(weight / 2)

class Own(workflow.SFTTrainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.resume_from_custom_func = halve

workflow.SFTTrainer = Own
"""


def test_a_function_that_loads_the_first_weights_leaves_a_resumed_job_alone(folder):
    (folder / "own.py").write_text(FIRST_WEIGHTS)
    train(folder, 1, "custom_register_path=own.py", "output_dir=stock", is_stock=True)
    train(folder, 1, "custom_register_path=own.py")
    train(folder, 1, "custom_register_path=own.py", "output_dir=again", "resume_from_checkpoint=out/checkpoint-4")
    for name in ("out", "again"):
        runs.assert_same_tensors(final_model(folder / name), final_model(folder / "stock"))
