"""Opt-in patches that let Fleet's real classes train on the CPU, for demos and tests."""

import functools
import socket
from collections.abc import Callable
from typing import Any

import paddle
from paddle import _C_ops
from paddle.base import core
from paddle.distributed import collective

_STORE_TIMEOUT_SECONDS = 120


def enable() -> bool:
    """Apply the patches, unless Paddle runs on an accelerator. Returns whether they are in force.

    Call it before `TrainingArguments` are made or `fleet.init` runs. All ranks must be on one machine.
    """
    if paddle.device.get_device() != "cpu":
        return False
    _patch()
    return True


@functools.cache
def _patch() -> None:
    collective._new_process_group_impl = _with_own_store(collective._new_process_group_impl)
    setattr(_C_ops, "adamw_", _through_master_weight(getattr(_C_ops, "adamw_")))  # noqa: B009, B010
    setattr(_C_ops, "squared_l2_norm", _in_float32(getattr(_C_ops, "squared_l2_norm")))  # noqa: B009, B010


def _with_own_store(create: Callable[..., Any]) -> Callable[..., Any]:
    """Gloo's sub-groups hang while connecting if they share the world's store."""
    stores = []  # a group does not keep its store alive

    def create_group(backend: str, store: Any, rank: int, size: int, *args: Any, **kwargs: Any) -> Any:
        if backend == "gloo" and (group := kwargs.get("group_id")):
            key = f"paddle_resume/port/{group}"
            port = free_port() if rank == 0 else int(store.get(key))
            # The server listens before its port is known, since a client that comes early waits for seconds.
            own = core.TCPStore("127.0.0.1", port, rank == 0, 1, timeout=_STORE_TIMEOUT_SECONDS)
            if rank == 0:
                store.set(key, str(port))
            store = own
            stores.append(store)
        return create(backend, store, rank, size, *args, **kwargs)

    return create_group


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def _through_master_weight(adamw: Callable[..., Any]) -> Callable[..., Any]:
    """The CPU's AdamW has no half-precision kernel: update the master weight, and round it."""
    master_at, multi_precision_at = 6, -3  # among the arguments after the weight and its gradient

    def update(weight: paddle.Tensor, gradient: paddle.Tensor, *args: Any) -> Any:
        master = args[master_at]
        if master is None:
            return adamw(weight, gradient, *args)
        plain = list(args)
        plain[master_at], plain[multi_precision_at] = None, False
        result = adamw(master, gradient.astype(master.dtype), *plain)
        with paddle.no_grad():
            weight.copy_(master.astype(weight.dtype), True)
        return result

    return update


def _in_float32(norm: Callable[[paddle.Tensor], paddle.Tensor]) -> Callable[[paddle.Tensor], paddle.Tensor]:
    """Nor has the norm that gradient clipping takes."""
    return lambda tensor: norm(tensor.astype("float32") if tensor.element_size() < 4 else tensor)
