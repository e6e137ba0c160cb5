"""This module sends tensors and bytes from the rank that read them to the ranks that need them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_resume.core.pieces import Bytes
from paddle_resume.distributed import ranks
from paddle_resume.state.tensors import SMALL, LiveTensor, assign, cpu_bytes

Sizes = Mapping[tuple[int, int], int]  # the bytes of each message, by its sender and its receiver

_PACKET_BYTES = 16 << 20


def _goes_directly(live: LiveTensor) -> bool:
    """Return True if the tensor is large, and the backend can send it: it takes only some types, on its device."""
    tensor = live.tensor
    on_device = tensor.place._equals(paddle.framework._current_expected_place_())
    return on_device and live.piece.dtype in ("F32", "F16", "BF16") and tensor.size > SMALL and tensor.is_contiguous()


def broadcast(lives: Sequence[LiveTensor], source: int, group: Any) -> None:
    """Give a group's ranks the values that `lives` have on its rank number `source`. Call on all its ranks."""
    packet: list[LiveTensor] = []
    size = 0
    for live in lives:
        if _goes_directly(live):
            with paddle.no_grad():
                dist.broadcast(live.tensor, group.ranks[source], group)
        elif live.piece.nbytes:
            packet.append(live)
            size += live.piece.nbytes
        if size >= _PACKET_BYTES:
            _broadcast_packed(packet, source, group)
            packet, size = [], 0
    if packet:
        _broadcast_packed(packet, source, group)


def _broadcast_packed(lives: list[LiveTensor], source: int, group: Any) -> None:
    """Broadcast several tensors as one array of bytes."""
    ends = np.cumsum([live.piece.nbytes for live in lives])
    if group.rank == source:
        packed = paddle.to_tensor(np.concatenate([cpu_bytes(live.tensor) for live in lives]))
    else:
        packed = paddle.empty([int(ends[-1])], "uint8")
    dist.broadcast(packed, group.ranks[source], group)
    if group.rank != source:
        for live, data in zip(lives, np.split(packed.numpy(), ends[:-1]), strict=True):
            assign(live, data.copy())


def exchange(outgoing: Mapping[int, Bytes], sizes: Sizes) -> dict[int, Bytes]:
    """Send each rank its bytes, and return the bytes for this rank, by sender.

    All ranks must pass the same `sizes`. Call on all ranks.
    """
    # Gloo has no all-to-all, and a send or a receive would put its ranks' later collectives out of step.
    return (_by_broadcasts if dist.get_backend() == "GLOO" else _by_all_to_all)(outgoing, sizes)


def _by_all_to_all(outgoing: Mapping[int, Bytes], sizes: Sizes) -> dict[int, Bytes]:
    me, everyone = ranks.rank(), range(ranks.world_size())
    # A byte to itself keeps a rank's tensors from being empty.
    parts = [outgoing.get(to, np.zeros(int(to == me), np.uint8)) for to in everyone]
    expected = [sizes.get((sender, me), int(sender == me)) for sender in everyone]
    received = paddle.empty([sum(expected)], "uint8")
    dist.stream.alltoall_single(
        received,
        paddle.to_tensor(np.concatenate(parts)),
        out_split_sizes=expected,
        in_split_sizes=[part.size for part in parts],
    )
    arrived = np.split(received.numpy(), np.cumsum(expected)[:-1])
    return {sender: arrived[sender] for sender in everyone if (sender, me) in sizes}


def _by_broadcasts(outgoing: Mapping[int, Bytes], sizes: Sizes) -> dict[int, Bytes]:
    arrived = {}
    for (sender, to), size in sorted(sizes.items()):
        message = paddle.to_tensor(outgoing[to]) if sender == ranks.rank() else paddle.empty([size], "uint8")
        dist.broadcast(message, sender)
        if to == ranks.rank():
            arrived[sender] = message.numpy()
    return arrived
