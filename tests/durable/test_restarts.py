"""llm_examples/run_unattended.sh, with the real launcher."""

import importlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from paddle_resume.cpu_fleet import free_port
from tests.kit.forks import on_ranks
from tests.kit.shells import EXAMPLES, LATE_LISTENER, has_ended, program, readable_by_others, started, wait_until

# Each rank imports Paddle twice, which is nearly all that this costs.
RANKS = 2 if os.environ.get("EVERY_KILL") else 1
FLAGS = (
    "--sharding stage1 " * (RANKS > 1) + "--device cpu --max_steps 6 --save_steps 2 --logging_steps 1 --report_to none"
)
FLAGS += " --hidden_size 16 --num_layers 1 --sequence_length 8 --per_device_train_batch_size 2 --disable_tqdm true"

KILLED_ONCE = """
import os, pathlib, signal, train_llama

def on_step_end(self, args, state, control, **kwargs):
    mark = pathlib.Path(__file__).with_name("killed")
    if state.global_step == 3 and args.process_index == args.world_size - 1 and not mark.exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)

train_llama.Journal.on_step_end = on_step_end
train_llama.main()
"""
WITHOUT_EXEC = '#!/bin/sh\n"$PYTHON" script.py "$@"\nexit $?\n'


def flags(out):
    return [*FLAGS.split(), "--output_dir", str(out), "--journal", f"{out}-journal"]


def unattended(folder, ranks, source, *words, nodes=1, shell=False, **variables):
    (folder / "script.py").write_text(source)
    entry = program(folder / "script.sh", WITHOUT_EXEC) if shell else folder / "script.py"
    options = f"--master 127.0.0.1:{free_port()} --nnodes {nodes} --nproc_per_node {ranks} --log_dir logs"
    return started(folder, [EXAMPLES / "run_unattended.sh", *options.split(), entry, *words], **variables)


def unbroken(out):
    sys.path.insert(0, str(EXAMPLES))
    sys.argv[1:] = flags(out)
    importlib.import_module("train_llama").main()


def outcome(out):
    tensors = {path.name: path.read_bytes() for path in out.glob("checkpoint-6/[mo]*.safetensors")}
    assert len(tensors) == 2 * RANKS
    return tensors, set(Path(f"{out}-journal/rank-0.jsonl").read_text().splitlines())


def test_the_job_comes_back_after_a_worker_is_killed_and_ends_bit_identical(tmp_path):
    with unattended(tmp_path, RANKS, KILLED_ONCE, *flags(tmp_path / "out")) as process:
        assert process.wait(600) == 0
    output = (tmp_path / "output").read_text(errors="replace")
    assert output.count("the job failed") == 1
    assert f"Resuming from {tmp_path}/out/checkpoint-2" in output
    on_ranks(RANKS, unbroken, tmp_path / "unbroken")
    assert outcome(tmp_path / "out") == outcome(tmp_path / "unbroken")


@pytest.mark.parametrize(("shell", "number"), [(False, signal.SIGINT), (True, signal.SIGTERM)], ids=["Ctrl-C", "shell"])
def test_a_signal_goes_past_the_launcher_and_the_job_asks_to_be_queued_again(tmp_path, shell, number):
    variables = {"TIME_LIMIT_MINUTES": "60", "A_KEY": "dummy-key-of-this-test"}
    with unattended(tmp_path, 1, LATE_LISTENER, "--resume_from_checkpoint=Auto", shell=shell, **variables) as process:
        wait_until((tmp_path / "started").exists, process)
        os.killpg(process.pid, number)
        (tmp_path / "signalled").touch()
        assert process.wait(100) == 75
    heard, helper_status, words = json.loads((tmp_path / "heard").read_text())
    assert heard == signal.SIGUSR1, "the launcher's own signal, which starts its 30 seconds, is SIGTERM"
    assert "Terminating with signal" not in (tmp_path / "output").read_text()
    assert helper_status is None, "a program that the rank has started would die of the signal"
    assert words[1:-1] == ["--resume_from_checkpoint", "auto", "--save_on_signal", "true", "--time_limit_minutes"]
    assert 50 < float(words[-1]) <= 60
    assert readable_by_others(tmp_path, variables["A_KEY"]) == []


def test_the_second_ctrl_c_ends_the_ranks_in_the_middle_of_their_save(tmp_path):
    with unattended(tmp_path, 1, LATE_LISTENER, shell=True, SLOW_SAVE="1") as process:
        wait_until((tmp_path / "started").exists, process)
        rank = psutil.Process(int((tmp_path / "pid").read_text()))
        os.killpg(process.pid, signal.SIGINT)
        wait_until((tmp_path / "asked").exists, process)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(100) == 130
    wait_until(lambda: has_ended(rank))


def test_a_sigterm_to_every_process_waits_for_a_rank_whose_shell_it_has_ended(tmp_path):
    with unattended(tmp_path, 1, LATE_LISTENER, shell=True, SLOW_SAVE="1") as process:
        wait_until((tmp_path / "started").exists, process)
        rank = psutil.Process(int((tmp_path / "pid").read_text()))
        shell, launcher = rank.parents()[:2]
        process.terminate()
        wait_until((tmp_path / "asked").exists, process)
        for each in (rank, shell, launcher):
            each.terminate()
        wait_until(lambda: has_ended(launcher))
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(1.5)
        (tmp_path / "signalled").touch()
        assert process.wait(100) == 75
    assert (tmp_path / "heard").exists()


@pytest.mark.parametrize(
    ("words", "variables", "private"),
    [
        ("", {}, "log"),
        ("--nnodes=1 --log_dir=old", {}, "old"),
        ("--log_dir unused", {"PADDLE_LOG_DIR": "new/logs"}, "new/logs"),
        ("--log_dir .", {}, "launcher"),
    ],
)
def test_the_log_folder_is_private_and_no_other_changes_its_mode(tmp_path, words, variables, private):
    (tmp_path / "old").mkdir()
    (tmp_path / "old/envlog.0").touch()
    for folder in (tmp_path, tmp_path / "old"):
        folder.chmod(0o755)
    python = program(tmp_path / "python", '#!/bin/sh\nmkdir out; echo "$PADDLE_LOG_DIR" >told\n')
    command = [EXAMPLES / "run_unattended.sh", *words.split(), "train.py", "--log_dir", "the-scripts-own"]
    with started(tmp_path, command, PYTHON=str(python), **variables) as process:
        assert process.wait(60) == 0
    folders = [tmp_path, *(path for path in tmp_path.rglob("*") if path.is_dir())]
    assert [path for path in folders if path.stat().st_mode & 0o777 != 0o755] == [tmp_path / private]
    assert (tmp_path / private).stat().st_mode & 0o777 == 0o700
    assert private != "launcher" or Path((tmp_path / "told").read_text().strip()) == tmp_path / private


@pytest.mark.long
def test_a_signal_ends_a_launcher_that_is_still_waiting_for_other_nodes(tmp_path):
    with unattended(tmp_path, 1, "", nodes=2) as process:
        wait_until(lambda: b"Waiting peer" in (tmp_path / "output").read_bytes(), process)
        process.terminate()
        assert process.wait(120) == 75


@pytest.mark.parametrize(
    "words", ["--resume_from_checkpoint old", "--resume_from_checkpoint=old", "--time_limit_minutes 5"]
)
def test_a_flag_that_the_script_would_overrule_is_refused(tmp_path, words):
    with unattended(tmp_path, 1, "", *words.split()) as process:
        assert process.wait(60) == 2
    assert "each " in (tmp_path / "output").read_text()


@pytest.mark.parametrize("variable", ["MAX_RESTARTS", "TIME_LIMIT_MINUTES"])
def test_a_bad_setting_is_named(tmp_path, variable):
    with unattended(tmp_path, 1, "", **{variable: "1.5"}) as process:
        assert process.wait(60) == 2
    assert "must be whole numbers" in (tmp_path / "output").read_text()
