"""This module replaces gloo's send and receive, for pipelines of more than two stages.

Paddle tags a gloo message with a count of the group's operations. That count differs between a middle stage and its
neighbours, which then wait for ever. So the messages go through the group's key-value store instead.
"""

import base64
import functools
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.base import core
from paddle.distributed.fleet.meta_parallel.pp_utils import p2p_communication


class _Task(NamedTuple):
    wait: Callable[[], None]


class _Channel:
    """One rank's sends and receives within one group. Each message has a numbered key in the store."""

    def __init__(self, store: Any, rank: int) -> None:
        self._store = store
        self._rank = rank
        self._counts: Counter[tuple[int, int]] = Counter()

    def _next_key(self, source: int, target: int) -> str:
        self._counts[source, target] += 1
        return f"paddle_resume/message/{source}/{target}/{self._counts[source, target]}"

    def send(self, tensor: paddle.Tensor, target: int, sync_op: bool = True) -> _Task:
        self._store.set(self._next_key(self._rank, target), base64.b64encode(tensor.numpy().tobytes()).decode())
        return _Task(lambda: None)

    def recv(self, tensor: paddle.Tensor, source: int, sync_op: bool = True) -> _Task:
        key = self._next_key(source, self._rank)

        @functools.cache
        def fetch() -> None:
            array = np.frombuffer(base64.b64decode(self._store.get(key)), tensor.numpy().dtype)
            self._store.set(key, "-")  # frees the memory, since a store cannot delete a key
            tensor.detach().copy_(paddle.to_tensor(array.reshape(tensor.shape)), True)

        if sync_op:
            fetch()
        return _Task(fetch)


_channels: dict[Any, _Channel] = {}


def register(group: Any, store: Any) -> None:
    """Route the group's sends and receives through `store`, if gloo's own would hang."""
    # Where Paddle can only send and receive in batches, two neighbours send at once, and gloo's sends block.
    if group.size() > 2 or not hasattr(p2p_communication, "_p2p_ops"):
        _channels[group] = _Channel(store, group.rank())


def patch() -> None:
    """Make gloo's process groups use the channels that `register` sets up."""
    for name in ("send", "recv"):
        setattr(core.ProcessGroupGloo, name, _prefer_channel(name, getattr(core.ProcessGroupGloo, name)))


def _prefer_channel(name: str, direct: Callable[..., Any]) -> Callable[..., Any]:
    def call(group: Any, *args: Any) -> Any:
        return getattr(_channels[group], name)(*args) if group in _channels else direct(group, *args)

    return call
