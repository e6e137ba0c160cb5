"""llm_examples/run_unattended.sh, with the real launcher."""

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from llm_examples.launching import QUIET_PORTS
from paddle_resume.cpu_fleet import free_port
from tests.kit.forks import kill_tree, on_ranks

PROJECT = Path(__file__).parents[2]
EXAMPLES = PROJECT / "llm_examples"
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
# Without Paddle, which takes seconds to import. It stands for a script that is on its way to train().
LATE_LISTENER = """
import json, pathlib, signal, sys, time

here = pathlib.Path(__file__)
here.with_name("started").touch()
while not here.with_name("signalled").exists():
    time.sleep(0.01)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGTERM])
heard = signal.sigwait([signal.SIGUSR1, signal.SIGTERM])
here.with_name("heard").write_text(json.dumps([heard, sys.argv[1:]]))
sys.exit(75)
"""


def flags(out):
    return [*FLAGS.split(), "--output_dir", str(out), "--journal", f"{out}-journal"]


@contextlib.contextmanager
def unattended(folder, ranks, source, *words, nodes=1, **variables):
    (folder / "script.py").write_text(source)
    command = [EXAMPLES / "run_unattended.sh", "--master", f"127.0.0.1:{free_port()}", "--host", "127.0.0.1"]
    command += [
        "--nnodes",
        str(nodes),
        "--nproc_per_node",
        str(ranks),
        "--log_dir",
        folder / "logs",
        folder / "script.py",
        *words,
    ]
    variables |= {"PYTHON": sys.executable, "PYTHONPATH": f"{PROJECT}:{EXAMPLES}"}
    variables |= {"PADDLE_DISTRI_BACKEND": "gloo", "GLOO_SOCKET_IFNAME": "lo", "PORT_RANGE": QUIET_PORTS}
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"} | variables
    with (folder / "output").open("wb") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    try:
        yield process
    finally:
        kill_tree(process)
        print((folder / "output").read_text(errors="replace")[-5000:])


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


def test_a_signal_goes_past_the_launcher_and_the_job_asks_to_be_queued_again(tmp_path):
    with unattended(tmp_path, 1, LATE_LISTENER, "--resume_from_checkpoint=Auto", TIME_LIMIT_MINUTES="60") as process:
        deadline = time.monotonic() + 300
        while not (tmp_path / "started").exists() and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.02)
        process.terminate()
        (tmp_path / "signalled").touch()
        assert process.wait(300) == 75
    heard, words = json.loads((tmp_path / "heard").read_text())
    assert heard == signal.SIGUSR1, "the launcher's own signal, which starts its 30 seconds, is SIGTERM"
    assert words[1:-1] == ["--resume_from_checkpoint", "auto", "--save_on_signal", "true", "--time_limit_minutes"]
    assert 50 < float(words[-1]) <= 60


@pytest.mark.long
def test_a_signal_ends_a_launcher_that_is_still_waiting_for_other_nodes(tmp_path):
    with unattended(tmp_path, 1, "", nodes=2) as process:
        deadline = time.monotonic() + 300
        while b"Waiting peer" not in (tmp_path / "output").read_bytes() and time.monotonic() < deadline:
            time.sleep(0.1)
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
