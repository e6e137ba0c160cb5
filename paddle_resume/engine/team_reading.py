"""This module reads a checkpoint whose tensor-parallel shards are cut again, so that no rows are read twice."""

import zlib
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import accumulate
from typing import Any

import msgspec
import numpy as np

from paddle_resume.core.pieces import ITEM_SIZES, Bytes, Piece
from paddle_resume.core.reads import convert_floats
from paddle_resume.core.teams import Need, Part, plan_team_reads, team_of
from paddle_resume.distributed.fleet import ranks
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.state import devices, topology, transfer
from paddle_resume.state.tensors import LiveTensor, assign, writable_bytes


def _team(checkpoint: Checkpoint) -> range:
    return team_of(*topology.tensor_parallel(), checkpoint.manifest.layout.tensor_parallel)


def reads_in_teams(checkpoint: Checkpoint) -> bool:
    """Return True, on all ranks alike, if ranks share saved shards and each can read all that the others need."""
    return checkpoint.has_manifest and not checkpoint.is_spread and len(_team(checkpoint)) > 1


def read_in_teams(checkpoint: Checkpoint, sources: Sequence[tuple[Piece, LiveTensor]]) -> None:
    """Fill the live tensors in rounds, in which each rank reads a batch and passes on what others need of it.

    Call on all ranks.
    """
    me, peers = topology.tensor_parallel().rank, topology.tensor_peers()
    sent = ranks.gathered(
        lambda: zlib.compress(msgspec.msgpack.encode([Need(checkpoint.position(each), each) for each, _ in sources]), 1)
    )
    needs = {at: msgspec.msgpack.decode(zlib.decompress(sent[peers[at]]), type=list[Need]) for at in _team(checkpoint)}
    plan, filling = plan_team_reads(needs), _Filling([live for _, live in sources])

    def batch(reader: int, turn: int) -> list[Part]:
        return plan[reader][turn] if turn < len(plan.get(reader, ())) else []

    def read(turn: int) -> tuple[list[tuple[Part, Bytes]], Bytes]:
        """Return this rank's own parts, and a packet of the others."""
        parts = batch(me, turn)
        found = list(zip(parts, checkpoint.read_all([part.piece for part in parts]), strict=True))
        others = [data for part, data in found if part.member != me]
        return [each for each in found if each[0].member == me], np.concatenate([np.empty(0, np.uint8), *others])

    devices.synchronize()  # new state may still be filling with zeros
    with ThreadPoolExecutor(1) as pool:
        ahead = pool.submit(read, 0)
        for turn in range(max(ranks.gather(len(plan[me])))):
            sizes = ranks.gathered(partial(_packet_size, ahead))
            (arrived, packet), ahead = ahead.result(), pool.submit(read, turn + 1)
            for reader, peer in enumerate(peers):
                passed = [part for part in batch(reader, turn) if part.member != reader]
                arrived += _pass_on(packet, sizes[peer], reader, passed) if sizes[peer] else []
            with ranks.together():
                for part, data in arrived:
                    filling.add(part, data)


def _packet_size(reading: Future[tuple[Any, Bytes]]) -> int:
    return reading.result()[1].size


def _pass_on(packet: Bytes, size: int, reader: int, passed: list[Part]) -> list[tuple[Part, Bytes]]:
    """Return this rank's parts of the packet of `reader`, which holds the parts `passed`. Call on the whole group."""
    me, ends = topology.tensor_parallel().rank, accumulate(part.piece.nbytes for part in passed)
    own = [(part, end) for part, end in zip(passed, ends, strict=True) if part.member == me]
    data = transfer.broadcast_bytes(packet, size, reader, topology.tensor_group(), wanted=bool(own))
    return [(part, data[end - part.piece.nbytes : end]) for part, end in own]


class _Filling:
    """This class puts parts into the live tensors. A tensor on a device is set once all its parts are there."""

    def __init__(self, lives: Sequence[LiveTensor]) -> None:
        self._lives = lives
        self._unfinished: dict[int, Bytes] = {}

    def add(self, part: Part, data: Bytes) -> None:
        """Take the next part of a tensor. The parts of each come in order."""
        live = self._lives[part.need]
        data = convert_floats(data, part.piece.dtype, live.piece.dtype)
        start = part.start * ITEM_SIZES[live.piece.dtype]
        if (memory := writable_bytes(live.tensor)) is not None:
            memory[start : start + data.size] = data
            return
        if part.start == 0:
            self._unfinished[part.need] = np.empty(live.piece.nbytes, np.uint8)
        self._unfinished[part.need][start : start + data.size] = data
        if start + data.size == live.piece.nbytes:
            assign(live, self._unfinished.pop(part.need))
