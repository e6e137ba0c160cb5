"""Real ranks that start in a fraction of a second, by forking a process that has imported Paddle but never used it."""

import contextlib
import faulthandler
import functools
import multiprocessing
import os
import pickle
import signal
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil
from paddle.distributed import parallel

from paddle_resume.cpu_fleet import free_port
from tests.kit import devices


@functools.cache
def _parent():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def on_ranks(count, function, *arguments, timeout=240):
    """What `function(*arguments)` returns on each of `count` ranks."""
    ended = _parent().submit(job, count, functools.partial(function, *arguments), timeout=timeout).result()
    assert all(rank.status == 0 for rank in ended), str([rank for rank in ended if rank.status])
    return [rank.result for rank in ended]


def in_new_process(function, *arguments):
    """For a function that calls `job` itself."""
    return on_ranks(1, function, *arguments, timeout=3000)[0]


def attempt(action):
    """The error that `action` raises, in a form that can be compared between ranks."""
    try:
        action()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def kill_tree(process):
    """SIGKILL a launcher that still runs, and its workers, which it puts into process groups of their own."""
    if process.poll() is None:
        launcher = psutil.Process(process.pid)
        for member in [launcher, *launcher.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()


@dataclass
class Ended:
    status: int  # negative: killed by that signal
    result: object  # what the function returned, or its error as text


def _listens(port):
    return any(socket.laddr.port == port and socket.status == "LISTEN" for socket in psutil.net_connections("tcp"))


def _be_rank(rank, ports, group, work, result, timeout):
    status = 1
    try:
        os.setpgid(0, group)
        multiprocessing.set_start_method("fork", force=True)  # for loaders, as in a script
        # A rank that hangs says where, and ends even as an orphan.
        faulthandler.register(signal.SIGALRM, file=2, chain=True)
        signal.alarm(timeout - 1)
        endpoints = [f"127.0.0.1:{port}" for port in ports[1:]]
        if len(endpoints) > 1:
            os.environ.update(
                PADDLE_MASTER=f"127.0.0.1:{ports[0]}",
                PADDLE_TRAINER_ID=str(rank),
                PADDLE_RANK_IN_NODE=str(rank),
                PADDLE_TRAINERS_NUM=str(len(endpoints)),
                PADDLE_TRAINER_ENDPOINTS=",".join(endpoints),
                PADDLE_CURRENT_ENDPOINT=endpoints[rank],
                PADDLE_DISTRI_BACKEND=devices.BACKEND,
                GLOO_SOCKET_IFNAME="lo",
            )
            parallel._global_parallel_env = None  # Paddle read the environment at import
            while rank and not _listens(ports[0]):  # a client that comes early waits for seconds
                time.sleep(0.01)
        assert parallel.get_world_size() == len(endpoints)
        try:
            outcome, status = devices.run_as_rank(rank, work, result.parent.with_name("mail")), 0
        except Exception as error:
            traceback.print_exc()
            outcome = f"{type(error).__name__}: {error}"
        result.write_bytes(pickle.dumps(outcome))
        # A rank that exits early can crash the others.
        deadline = time.monotonic() + 5
        while len(os.listdir(result.parent)) < len(endpoints) and time.monotonic() < deadline:
            time.sleep(0.005)
    finally:
        os._exit(status)


def job(count, work, *, meanwhile=None, grace=0.3, timeout=240):
    """Run `work()` on `count` ranks. As a launcher does, kill the others `grace` seconds after one was killed."""
    ports, pids, statuses = [free_port() for _ in range(count + 1)], [], {}
    with tempfile.TemporaryDirectory() as results:
        paths = [Path(results, "results", str(rank)) for rank in range(count)]
        paths[0].parent.mkdir()
        for rank in range(count):
            if not (pid := os.fork()):
                _be_rank(rank, ports, pids[0] if pids else 0, work, paths[rank], timeout)
            pids.append(pid)
            with contextlib.suppress(OSError):
                os.setpgid(pid, pids[0])
        deadline = time.monotonic() + timeout
        if meanwhile:
            meanwhile(pids)
        while running := [pid for pid in pids if pid not in statuses]:
            for pid in running:
                if time.monotonic() > deadline:
                    os.kill(pid, signal.SIGKILL)
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    statuses[pid] = os.waitstatus_to_exitcode(status)
                    if statuses[pid]:
                        deadline = min(deadline, time.monotonic() + (grace if statuses[pid] < 0 else 30))
            time.sleep(0.005)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pids[0], signal.SIGKILL)  # the ranks' own children
        outcomes = [pickle.loads(data) if path.exists() and (data := path.read_bytes()) else None for path in paths]
    return [Ended(statuses[pid], outcome) for pid, outcome in zip(pids, outcomes, strict=True)]
