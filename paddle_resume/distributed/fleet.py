"""This module runs the coordinator's collectives over Paddle's process group."""

import pickle
import struct
from collections.abc import Mapping
from typing import TypeVar

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_resume import watchdog
from paddle_resume.core.pieces import Bytes
from paddle_resume.distributed.coordinator import Coordinator, Sizes

T = TypeVar("T")

_LENGTH = struct.Struct("<Q")
_SHORT = 504  # a value of up to this many bytes travels with its length


class FleetCoordinator(Coordinator):
    """The coordinator of all ranks of the running job."""

    def rank(self) -> int:
        return int(dist.get_rank())

    def world_size(self) -> int:
        return int(dist.get_world_size())

    def gather(self, value: T) -> list[T]:
        # Every long wait for a save or an upload is a loop of short gathers, and has a time limit of its own.
        watchdog.report_progress()
        # Paddle's all_gather_object always takes two rounds, and makes a copy for each rank.
        if self.world_size() == 1:
            return [value]
        body = pickle.dumps(value)
        heads = self._all_gather(_LENGTH.pack(len(body)) + body[:_SHORT], _LENGTH.size + _SHORT)
        longest = max(_LENGTH.unpack_from(head)[0] for head in heads)
        bodies = [head[_LENGTH.size :] for head in heads] if longest <= _SHORT else self._all_gather(body, longest)
        return [pickle.loads(sent) for sent in bodies]

    def _all_gather(self, message: bytes, size: int) -> list[memoryview]:
        received = paddle.empty([self.world_size() * size], "uint8")
        dist.stream.all_gather(received, paddle.to_tensor(np.frombuffer(message.ljust(size, b"\0"), np.uint8)))
        return [row.data for row in received.numpy().reshape(-1, size)]

    def broadcast(self, value: T, source: int) -> T:
        # A gather would pad every rank's message to the length of this one.
        sent = [value]
        if self.world_size() > 1:
            dist.broadcast_object_list(sent, source)
        return sent[0]

    def exchange(self, outgoing: Mapping[int, Bytes], sizes: Sizes) -> dict[int, Bytes]:
        # Gloo and Paddle 2's BKCL have no all-to-all, and a send or a receive would put gloo's ranks out of step.
        if dist.get_backend() in ("GLOO", "BKCL"):
            return self._exchange_by_broadcasts(outgoing, sizes)
        me, everyone = self.rank(), range(self.world_size())
        # Paddle 2 takes neither bytes nor an empty part, so each part is padded to at least one 32-bit word.
        sent = [sizes.get((me, to), 0) // 4 + 1 for to in everyone]
        expected = [sizes.get((sender, me), 0) // 4 + 1 for sender in everyone]
        words = np.zeros(sum(sent), np.int32)
        for to, data in outgoing.items():
            words[sum(sent[:to]) :].view(np.uint8)[: data.size] = data
        received = paddle.empty([sum(expected)], "int32")
        dist.stream.alltoall_single(received, paddle.to_tensor(words), out_split_sizes=expected, in_split_sizes=sent)
        arrived = np.split(received.numpy(), np.cumsum(expected)[:-1])
        return {sender: arrived[sender].view(np.uint8)[:size] for (sender, to), size in sizes.items() if to == me}

    def _exchange_by_broadcasts(self, outgoing: Mapping[int, Bytes], sizes: Sizes) -> dict[int, Bytes]:
        arrived = {}
        for (sender, to), size in sorted(sizes.items()):
            message = paddle.to_tensor(outgoing[to]) if sender == self.rank() else paddle.empty([size], "uint8")
            dist.broadcast(message, sender)
            if to == self.rank():
                arrived[sender] = message.numpy()
        return arrived


ranks = FleetCoordinator()
