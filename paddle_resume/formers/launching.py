"""This module starts a job's ranks with the host's launcher, passes signals on to them, and returns their status."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import types
from pathlib import Path
from typing import NoReturn

import psutil
from paddleformers.cli import cli, launcher

from paddle_resume.cli.output import WRONG_USE, tell
from paddle_resume.errors import CheckpointError, Diverged, Preempted
from paddle_resume.formers import job

_STOPPING = (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGINT)
_prctl, _PR_SET_PDEATHSIG = ctypes.CDLL(None).prctl, 1
_ON_CPU = {
    "PADDLE_DISTRI_BACKEND": "gloo",
    "CUDA_VISIBLE_DEVICES": "0",
    "POD_IP": "127.0.0.1",
    # The launcher's own range overlaps the ports of outgoing connections.
    "PORT_RANGE": "20000:29999",
}


class _LaunchRequest(BaseException):
    """This carries the command and the environment with which the host was about to start its launcher."""


def _host_command() -> tuple[list[str], dict[str, str]]:
    """Return how the host would launch the job. It finds the devices, and sets many variables for each kind."""

    def intercept(command: list[str], env: dict[str, str]) -> NoReturn:
        raise _LaunchRequest(command, env)

    cli.subprocess = types.SimpleNamespace(Popen=intercept)
    try:
        cli.main()
    except _LaunchRequest as request:
        return request.args
    raise CheckpointError("This version of PaddleFormers does not start its launcher as 1.2 does. Install 1.2.")


def _launch() -> subprocess.Popen[bytes]:
    command, environment = _host_command()
    script = command.index(launcher.__file__)
    # The launcher writes the whole environment into its log folder, with any keys.
    Path(command[command.index("--log_dir") + 1]).mkdir(mode=0o700, parents=True, exist_ok=True)
    # With this level, the launcher gives the other ranks 30 seconds and not 3 once one has exited.
    options = [*command[1:script], "--elastic_level", "1"]
    rank = [str(Path(__file__).with_name("rank.py")), *command[script + 1 :]]
    # A launcher that is signalled soon kills its ranks, so it gets a session of its own, which Ctrl-C does not reach.
    return subprocess.Popen(
        [sys.executable, *options, *rank], env=environment, start_new_session=True, preexec_fn=_end_with_parent
    )


def _end_with_parent() -> None:
    """Have the launcher stop its ranks if this command is killed. They would hold the run's lock against a restart."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _supervise(process: subprocess.Popen[bytes]) -> int:
    """Wait for the launcher, and return the job's exit status. The first signal asks the ranks to save and stop."""
    received: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        received.append(number)
        is_urgent = received.count(signal.SIGINT) > 1
        with contextlib.suppress(psutil.NoSuchProcess):
            parent = psutil.Process(process.pid)
            # A launcher that still waits for other nodes has no ranks.
            for target in [parent, *parent.children(recursive=True)] if is_urgent else parent.children() or [parent]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    target.send_signal(signal.SIGKILL if is_urgent else signal.SIGTERM)

    for number in _STOPPING:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, pass_on)
    status = process.wait()
    if received.count(signal.SIGINT) > 1:
        return 128 + signal.SIGINT
    # A rank that had not begun to train dies of the signal, and the job must be queued again all the same.
    if received and status not in (0, Diverged.STATUS):
        return Preempted.STATUS
    return status if status >= 0 else 128 - status


def main() -> int:
    """Run the job that sys.argv names, as `train FILE [KEY=VALUE ...]`."""
    try:
        if job.is_on_cpu(job.read_settings()):
            os.environ.update(_ON_CPU | dict(os.environ))
        return _supervise(_launch())
    except (CheckpointError, OSError) as error:
        tell(f"Error: {error}")
        return WRONG_USE


if __name__ == "__main__":
    sys.exit(main())
