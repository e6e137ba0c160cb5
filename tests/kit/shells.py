"""Running the shell scripts of llm_examples, and watching their processes."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from llm_examples.launching import QUIET_PORTS
from tests.kit.forks import kill_tree

PROJECT = Path(__file__).parents[2]
EXAMPLES = PROJECT / "llm_examples"
# Without Paddle, which takes seconds to import. It stands for a script that is on its way to train().
LATE_LISTENER = """
import json, os, pathlib, signal, subprocess, sys, time

def wait_for(condition):
    while not condition():
        time.sleep(0.01)

heard = []
if "SLOW_SAVE" in os.environ:
    signal.signal(signal.SIGTERM, lambda number, frame: heard.append(number))
    signal.signal(signal.SIGUSR1, lambda number, frame: pathlib.Path("asked").touch())
helper = subprocess.Popen(["sleep", "300"], preexec_fn=lambda: signal.signal(signal.SIGUSR1, signal.SIG_DFL))
pathlib.Path("pid").write_text(str(os.getpid()))
pathlib.Path("started").touch()
wait_for(pathlib.Path("signalled").exists)
for number in signal.SIGUSR1, signal.SIGTERM:
    signal.signal(number, lambda number, frame: heard.append(number))
wait_for(lambda: heard)
time.sleep(0.1)
pathlib.Path("heard").write_text(json.dumps([heard[0], helper.poll(), sys.argv[1:]]))
helper.kill()
sys.exit(75)
"""


@contextlib.contextmanager
def started(folder, command, **variables):
    """Start a command in `folder` as a shell starts a foreground job, with its own process group and with Ctrl-C."""

    def as_in_a_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.umask(0o022)

    variables |= {"PYTHONPATH": f"{PROJECT}:{EXAMPLES}", "POD_IP": variables.get("POD_IP", "127.0.0.1")}
    variables |= {"PADDLE_DISTRI_BACKEND": "gloo", "GLOO_SOCKET_IFNAME": "lo", "PORT_RANGE": QUIET_PORTS}
    environment = {"PYTHON": sys.executable} | {
        name: value
        for name, value in (os.environ | variables).items()
        if value and name != "CUDA_VISIBLE_DEVICES" and not name.lower().endswith("_proxy")
    }
    with (folder / "output").open("wb") as output:
        options = {"cwd": folder, "env": environment, "start_new_session": True, "preexec_fn": as_in_a_terminal}
        process = subprocess.Popen(command, stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        kill_tree(process)
        print((folder / "output").read_text(errors="replace")[-5000:])


def program(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


def wait_until(condition, process=None):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        assert process is None or process.poll() is None
        time.sleep(0.02)


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def readable_by_others(folder, text):
    """Return the files under `folder` that hold `text`, and that no folder on the way to them hides."""
    holders = [path for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]
    assert holders, "the launcher no longer records the environment"
    hiding = [path for path in folder.rglob("*") if not path.stat().st_mode & 0o077]
    return [path for path in holders if not any(path.is_relative_to(each) for each in hiding)]
