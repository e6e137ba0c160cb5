"""Passing tensors from the rank that read them to the others that hold them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_resume.state.tensors import SMALL, Live, assign, host_bytes

_PACKET_BYTES = 16 << 20


def _goes_directly(live: Live) -> bool:
    """A backend sends only some types, and only from its own device."""
    tensor = live.tensor
    on_device = tensor.place._equals(paddle.framework._current_expected_place_())
    return on_device and live.piece.dtype in ("F32", "F16", "BF16") and tensor.size > SMALL and tensor.is_contiguous()


def broadcast(lives: Sequence[Live], source: int, group: Any) -> None:
    """Collective in `group`. Give its ranks the values that `lives` have on its rank number `source`."""
    packet: list[Live] = []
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


def _broadcast_packed(lives: list[Live], source: int, group: Any) -> None:
    ends = np.cumsum([live.piece.nbytes for live in lives])
    if group.rank == source:
        packed = paddle.to_tensor(np.concatenate([host_bytes(live.tensor) for live in lives]))
    else:
        packed = paddle.empty([int(ends[-1])], "uint8")
    dist.broadcast(packed, group.ranks[source], group)
    if group.rank != source:
        for live, data in zip(lives, np.split(packed.numpy(), ends[:-1]), strict=True):
            assign(live, data.copy())
