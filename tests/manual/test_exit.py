"""The end of a process that serves Fleet's store."""

import os
import subprocess
import sys

import pytest

# C's exit handlers run last to first. So these close a client's connection once Paddle's own have run, and then wait.
SCRIPT = """
import ctypes, socket
libc, client = ctypes.CDLL(None), socket.socket()
for function, argument in (libc.sleep, 1), (libc.close, client.fileno()):
    libc["__cxa_atexit"](function, ctypes.c_void_p(argument), None)

import paddle
from paddle_resume import cpu_fleet
cpu_fleet.enable()
store = paddle.base.core.TCPStore("127.0.0.1", port := cpu_fleet.free_port(), True, 1)
ctypes.pythonapi.Py_IncRef(ctypes.py_object(store))  # as with Fleet's, its thread outlives Python
paddle.distributed.collective._new_process_group_impl("gloo", store, 0, 1, "world", None)
client.connect(("127.0.0.1", port))
client.detach()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs glibc's exit handlers")
def test_a_client_that_leaves_during_the_servers_exit_does_not_abort_it():
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "PADDLE_TRAINER_ID": "0"}
    assert subprocess.run([sys.executable, "-c", SCRIPT], env=environment, timeout=120, check=False).returncode == 0
