"""This module runs a script on several ranks of this machine, through paddle.distributed.launch."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

PROJECT = Path(__file__).resolve().parent.parent
# The launcher picks ports seconds before its workers open them. In its own range, any connection may take one first.
QUIET_PORTS = "20000:29999"


class LaunchError(RuntimeError):
    """A job failed, ran out of time, or ended before it could be killed."""


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def _kill(process: "subprocess.Popen[bytes]") -> None:
    """SIGKILL the launcher and its workers, which it puts into process groups of their own."""
    with contextlib.suppress(psutil.NoSuchProcess):
        launcher = psutil.Process(process.pid)
        for member in [launcher, *launcher.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


def launch(
    command: Sequence[object],
    ranks: int,
    logs: Path,
    *,
    device: str = "cpu",
    timeout: float = 300,
    kill_when: Callable[[], bool] | None = None,
) -> None:
    """Run `command` to its end, or kill it as soon as `kill_when` holds. Raise if neither happens."""
    logs.mkdir(parents=True, exist_ok=True)
    logs.chmod(0o700)  # the launcher writes the whole environment there
    paths = os.pathsep.join(filter(None, [str(PROJECT), os.environ.get("PYTHONPATH")]))
    environment = {"PORT_RANGE": QUIET_PORTS, **os.environ, "PYTHONPATH": paths}
    options = ["--master", f"127.0.0.1:{_free_port()}", "--host", "127.0.0.1", "--log_dir", str(logs)]
    if device == "cpu":
        options += ["--nproc_per_node", str(ranks)]
        environment |= {"PADDLE_DISTRI_BACKEND": "gloo", "OMP_NUM_THREADS": "1"}
        # The launcher takes this for a sign of GPUs, even if it is empty.
        environment.pop("CUDA_VISIBLE_DEVICES", None)
        if sys.platform == "linux":
            environment["GLOO_SOCKET_IFNAME"] = "lo"
    else:
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(ranks)))).split(",")
        options += ["--devices", ",".join(gpus[:ranks])]
        # Without these, not even two unbroken runs agree bit for bit.
        environment |= {"FLAGS_cudnn_deterministic": "1", "FLAGS_embedding_deterministic": "1"}

    output = logs / "launcher.log"
    with output.open("wb") as file:
        words = [sys.executable, "-m", "paddle.distributed.launch", *options, *map(str, command)]
        process = subprocess.Popen(words, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
    deadline = time.monotonic() + timeout
    try:
        while process.poll() is None and time.monotonic() < deadline:
            if kill_when and kill_when():
                return
            time.sleep(0.01)
    finally:
        status = process.poll()
        if status is None:
            _kill(process)
    if status != 0 or kill_when:
        problem = f"ran for over {timeout:g} s" if status is None else f"ended with status {status}"
        tail = "\n".join(output.read_text(errors="replace").splitlines()[-40:])
        raise LaunchError(
            f"{tail}\nThe job {problem}{' before it could be killed' * (status == 0)}. Logs are in {logs}."
        )
