"""This module builds the collectives that gloo lacks from those that it has, and connects gloo's groups."""

import contextlib
import functools
import os
import socket
import stat
from collections.abc import Callable
from typing import Any

import paddle
from paddle.base import core
from paddle.distributed import collective

from paddle_resume.cpu_fleet import point_to_point

_STORE_TIMEOUT_SECONDS = 120
_BLOCKING = ("all_gather", "all_reduce", "all_to_all_single", "broadcast", "recv", "reduce", "send")


def patch() -> None:
    """Add the missing collectives to gloo's process groups, and change how Paddle creates a group."""
    collective._new_process_group_impl = _with_own_store(collective._new_process_group_impl)
    core.ProcessGroupGloo.reduce_scatter_tensor = _reduce_scatter
    core.ProcessGroupGloo.all_to_all_single = _all_to_all
    for name in _BLOCKING:
        setattr(core.ProcessGroupGloo, f"{name}_on_calc_stream", functools.partialmethod(_blocking, name))


def _blocking(group: Any, name: str, *args: Any) -> Any:
    """Run a collective and wait for it. The CPU has no streams, so this stands in for the compute stream."""
    return getattr(group, name)(*args, True)


def _reduce_scatter(group: Any, out: paddle.Tensor, whole: paddle.Tensor, operation: Any, sync_op: bool = True) -> Any:
    summed = whole.clone()
    task = group.all_reduce(summed, operation, True)
    out.copy_(summed.reshape([group.size(), *out.shape])[group.rank()], True)
    return task


def _all_to_all(
    group: Any,
    out: paddle.Tensor,
    sent: paddle.Tensor,
    out_sizes: list[int],
    sent_sizes: list[int],
    sync_op: bool = True,
) -> Any:
    if out_sizes or sent_sizes:
        raise NotImplementedError("On the CPU, all-to-all takes only parts of equal size.")
    count = group.size()
    everything = paddle.empty([count * sent.size], sent.dtype)
    task = group.all_gather(sent.contiguous().reshape([-1]), everything)
    mine = everything.reshape([count, count, -1])[:, group.rank()]
    out.copy_(mine.contiguous().reshape(out.shape), True)
    return task


def _with_own_store(create: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `create` to give each sub-group its own store. Sub-groups that share the world's hang while connecting."""
    stores = []  # a group does not keep its store alive

    def create_group(backend: str, store: Any, rank: int, size: int, *args: Any, **kwargs: Any) -> Any:
        # With more ranks than cores, gloo's thread would preempt the one whose lock it then spins for.
        with contextlib.suppress(AttributeError, OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        if rank == 0:
            _disconnect_once()
        if backend == "gloo" and (group := kwargs.get("group_id")):
            key = f"paddle_resume/port/{group}"
            port = free_port() if rank == 0 else int(store.get(key))
            # The server listens before its port is known, since a client that comes early waits for seconds.
            own = core.TCPStore("127.0.0.1", port, rank == 0, 1, timeout=_STORE_TIMEOUT_SECONDS)
            if rank == 0:
                store.set(key, str(port))
            store = own
            stores.append(store)
        _disable_nagle()
        created = create(backend, store, rank, size, *args, **kwargs)
        if backend == "gloo":
            point_to_point.register(created, store)
        return created

    return create_group


@functools.cache
def _disconnect_once() -> None:
    """Connect to a throwaway store and disconnect, so that the first disconnection does not come during exit().

    A store's log takes a lock the first time that a client leaves, and aborts if exit() has destroyed that lock.
    """
    port = free_port()
    server = core.TCPStore("127.0.0.1", port, True, 0, timeout=_STORE_TIMEOUT_SECONDS)
    with socket.create_connection(("127.0.0.1", port), _STORE_TIMEOUT_SECONDS) as client:
        client.shutdown(socket.SHUT_WR)
        client.recv(1)
    del server


def _disable_nagle() -> None:
    """Set TCP_NODELAY on all open sockets. The store sends a message in parts, each of which would wait 40 ms."""
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with socket.socket(fileno=os.dup(descriptor)) as connection:
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def free_port() -> int:
    """Return a TCP port on the loopback address that is free at this moment."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])
