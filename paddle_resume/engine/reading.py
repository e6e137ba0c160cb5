"""This module reads saved tensors into the live ones. Of several replicas, one reads and passes the bytes on."""

import contextlib
from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import msgspec
import xxhash

from paddle_resume.core.pieces import Bytes, Piece, kind_of
from paddle_resume.core.reads import assign_readers, convert_floats
from paddle_resume.distributed.fleet import ranks
from paddle_resume.engine.team_reading import read_in_teams, reads_in_teams
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.state import devices, topology, transfer
from paddle_resume.state.tensors import LiveTensor, assign, writable_bytes, written_in_place

_READERS = 4  # the kernel does not read ahead of direct reads
_BATCHES = 60  # the batches that wait in CPU memory for a device then hold under a tenth of the state
_BATCH_BYTES = (16 << 20, 256 << 20)


class Source(NamedTuple):
    """The saved elements that fill a live tensor."""

    piece: Piece
    live: LiveTensor


def read_tensors(checkpoint: Checkpoint, common: list[Source], own: list[Source]) -> None:
    """Read the `common` tensors, and then the rank's `own` copies over them. Call on all ranks."""
    sources = sorted(common, key=lambda source: checkpoint.position(source.piece))
    rounds = []
    for group in topology.replica_groups():
        sources, shares = _shared_out(sources, group)
        rounds.append((group, shares))
    with contextlib.ExitStack() as proof:
        proof.enter_context(written_in_place([live for _, live in (*common, *own)]))
        (read_in_teams if reads_in_teams(checkpoint) else _read_together)(checkpoint, sources)
        for group, shares in reversed(rounds):
            for reader, lives in enumerate(shares):
                transfer.broadcast(lives, reader, group)
        _read_together(checkpoint, own)
        with ranks.together():
            proof.close()


def _read_together(checkpoint: Checkpoint, sources: list[Source]) -> None:
    """Read the sources. What lies on other disks is fetched a batch at a time, which bounds the memory."""
    if not checkpoint.is_spread:
        with ranks.together():
            _read(checkpoint, sources)
        return
    near: list[Source] = []
    far: list[Source] = []
    with ranks.together():
        for source in sources:
            (near if checkpoint.is_local(source.piece) else far).append(source)
        _read(checkpoint, near)
    batches = list(_batches(far))
    for batch in batches + [[]] * (max(ranks.gather(len(batches))) - len(batches)):
        checkpoint.fetch(piece for piece, _ in batch)
        with ranks.together():
            _read(checkpoint, batch)


def _shared_out(sources: list[Source], group: Any) -> tuple[list[Source], list[list[LiveTensor]]]:
    """Return what this rank must still get, and what each rank of the group gets on behalf of all of them."""
    kinds: dict[object, list[Source]] = defaultdict(list)
    for source in sources:
        kinds[kind_of(source.live.piece)].append(source)
    digests = ranks.gathered(lambda: {kind: _digest(members) for kind, members in kinds.items()})
    alike = {kind for kind in kinds if len({digests[rank].get(kind) for rank in group.ranks}) == 1}
    shares: list[list[LiveTensor]] = [[] for _ in group.ranks]
    theirs = set()
    for kind in sorted(alike, key=str):
        sizes = [source.piece.nbytes for source in kinds[kind]]
        for source, reader in zip(kinds[kind], assign_readers(sizes, group.nranks), strict=True):
            shares[reader].append(source.live)
            if reader != group.rank:
                theirs.add(id(source))
    return [source for source in sources if id(source) not in theirs], shares


def _digest(sources: list[Source]) -> bytes:
    return xxhash.xxh3_128_digest(msgspec.msgpack.encode([(piece, live.piece) for piece, live in sources]))


def _batches(sources: list[Source]) -> Iterator[list[Source]]:
    """Group neighbours on disk, because they share blocks that different threads would each have to read."""
    least, most = _BATCH_BYTES
    limit = min(max(sum(piece.nbytes for piece, _ in sources) // _BATCHES, least), most)
    batch: list[Source] = []
    size = 0
    for source in sources:
        batch.append(source)
        size += source.piece.nbytes
        if size >= limit:
            yield batch
            batch, size = [], 0
    yield batch


def _read(checkpoint: Checkpoint, sources: list[Source]) -> None:
    """Read ahead in threads. Large tensors in CPU memory are read in place, and the main thread sets the others."""

    def read(batch: list[tuple[Source, Bytes | None]]) -> list[tuple[LiveTensor, Bytes]]:
        loaded = []
        for (piece, live), memory in batch:
            data = convert_floats(checkpoint.read(piece, memory), piece.dtype, live.piece.dtype)
            if memory is None:
                loaded.append((live, data))
        return loaded

    ahead: deque[Future[list[tuple[LiveTensor, Bytes]]]] = deque()

    def finish(keep: int) -> None:
        while len(ahead) > keep:
            for live, data in ahead.popleft().result():
                assign(live, data)

    devices.synchronize()  # new state may still be filling with zeros, or arriving from another rank
    with ThreadPoolExecutor(_READERS) as pool:
        for batch in _batches(sources):
            memories = [
                writable_bytes(live.tensor) if piece.dtype == live.piece.dtype else None for piece, live in batch
            ]
            ahead.append(pool.submit(read, list(zip(batch, memories, strict=True))))
            finish(keep=_READERS)
        finish(keep=0)
