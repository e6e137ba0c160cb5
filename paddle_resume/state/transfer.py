"""This module sends tensors from the rank that read them to the ranks that need them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_resume.core.pieces import Bytes
from paddle_resume.state.tensors import SMALL, LiveTensor, assign, cpu_bytes

_PACKET_BYTES = (4 * SMALL, 16 << 20)


def _goes_directly(live: LiveTensor) -> bool:
    """Return True if the tensor is large, and the backend can send it: it takes only some types, on its device."""
    tensor = live.tensor
    on_device = tensor.place._equals(paddle.framework._current_expected_place_())
    return on_device and live.piece.dtype in ("F32", "F16", "BF16") and tensor.size > SMALL and tensor.is_contiguous()


def broadcast(lives: Sequence[LiveTensor], source: int, group: Any) -> None:
    """Give a group's ranks the values that `lives` have on its rank number `source`. Call on all its ranks."""
    # A packet passes through the device, where it must take no more room than the largest tensor.
    least, most = _PACKET_BYTES
    limit = min(max([least, *(live.piece.nbytes for live in lives)]), most)
    packet: list[LiveTensor] = []
    size = 0
    for live in lives:
        if _goes_directly(live):
            with paddle.no_grad():
                dist.broadcast(live.tensor, group.ranks[source], group)
        elif live.piece.nbytes:
            if packet and size + live.piece.nbytes > limit:
                _broadcast_packed(packet, source, group)
                packet, size = [], 0
            packet.append(live)
            size += live.piece.nbytes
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
            assign(live, data)


def broadcast_bytes(data: Bytes, size: int, source: int, group: Any, *, wanted: bool) -> Bytes:
    """Return the `size` bytes that are `data` on a group's rank number `source`, if `wanted`. Call on all its ranks."""
    packed = paddle.to_tensor(data) if group.rank == source else paddle.empty([size], "uint8")
    dist.broadcast(packed, group.ranks[source], group)
    return np.asarray(packed.numpy()) if wanted else data[:0]
