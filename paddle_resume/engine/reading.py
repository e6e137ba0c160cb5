"""Getting a checkpoint's tensors into the live ones. Of several holders, one reads and passes it on."""

from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import msgspec
import xxhash

from paddle_resume.core.arrays import Bytes, converted
from paddle_resume.core.listings import kind_of
from paddle_resume.core.pieces import Piece
from paddle_resume.core.reads import readers
from paddle_resume.distributed import ranks
from paddle_resume.engine.peers import SpreadCheckpoint
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.state import topology, transfer
from paddle_resume.state.tensors import Live, assign, writable_bytes

_READERS = 2
_RUNS = 40  # for a card, the runs that are in host memory at once then hold under a tenth of the state
_RUN_BYTES = (16 << 20, 256 << 20)


class Source(NamedTuple):
    """The saved elements that fill a live tensor."""

    piece: Piece
    live: Live


def read_tensors(checkpoint: Checkpoint, common: list[Source], own: list[Source]) -> None:
    """Collective. The rank's `own` copies then replace the `common` ones."""
    sources = sorted(common, key=lambda source: checkpoint.position(source.piece))
    rounds = []
    for group in topology.replica_groups():
        sources, shares = _shared_out(sources, group)
        rounds.append((group, shares))
    _read_together(checkpoint, sources)
    for group, shares in reversed(rounds):
        for reader, lives in enumerate(shares):
            transfer.broadcast(lives, reader, group)
    _read_together(checkpoint, own)


def _read_together(checkpoint: Checkpoint, sources: list[Source]) -> None:
    """Collective. What lies on other disks is fetched a run at a time, which bounds the memory."""
    if not isinstance(checkpoint, SpreadCheckpoint):
        with ranks.together():
            _read(checkpoint, sources)
        return
    near: list[Source] = []
    far: list[Source] = []
    with ranks.together():
        for source in sources:
            (near if checkpoint.is_near(source.piece) else far).append(source)
        _read(checkpoint, near)
    runs = list(_runs(far))
    for run in runs + [[]] * (max(ranks.gather(len(runs))) - len(runs)):
        checkpoint.fetch(piece for piece, _ in run)
        with ranks.together():
            _read(checkpoint, run)


def _shared_out(sources: list[Source], group: Any) -> tuple[list[Source], list[list[Live]]]:
    """Collective. What is left for this rank to get, and what each rank of the group gets for all of it."""
    kinds: dict[object, list[Source]] = defaultdict(list)
    for source in sources:
        kinds[kind_of(source.live.piece)].append(source)
    digests = ranks.gathered(lambda: {kind: _digest(members) for kind, members in kinds.items()})
    alike = {kind for kind in kinds if len({digests[rank].get(kind) for rank in group.ranks}) == 1}
    shares: list[list[Live]] = [[] for _ in group.ranks]
    theirs = set()
    for kind in sorted(alike, key=str):
        sizes = [source.piece.nbytes for source in kinds[kind]]
        for source, reader in zip(kinds[kind], readers(sizes, group.nranks), strict=True):
            shares[reader].append(source.live)
            if reader != group.rank:
                theirs.add(id(source))
    return [source for source in sources if id(source) not in theirs], shares


def _digest(sources: list[Source]) -> bytes:
    return xxhash.xxh3_128_digest(msgspec.msgpack.encode([(piece, live.piece) for piece, live in sources]))


def _runs(sources: list[Source]) -> Iterator[list[Source]]:
    """Neighbours on disk share blocks. Were they read by different threads, each would read those."""
    least, most = _RUN_BYTES
    limit = min(max(sum(piece.nbytes for piece, _ in sources) // _RUNS, least), most)
    run: list[Source] = []
    size = 0
    for source in sources:
        run.append(source)
        size += source.piece.nbytes
        if size >= limit:
            yield run
            run, size = [], 0
    yield run


def _read(checkpoint: Checkpoint, sources: list[Source]) -> None:
    """Threads read ahead. Large tensors on the CPU are read in place, and the others set from the main thread."""

    def read(run: list[tuple[Source, Bytes | None]]) -> list[tuple[Live, Bytes]]:
        loaded = []
        for (piece, live), memory in run:
            data = converted(checkpoint.read(piece, memory), piece.dtype, live.piece.dtype)
            if memory is None:
                loaded.append((live, data))
        return loaded

    ahead: deque[Future[list[tuple[Live, Bytes]]]] = deque()

    def finish(keep: int) -> None:
        while len(ahead) > keep:
            for live, data in ahead.popleft().result():
                assign(live, data)

    with ThreadPoolExecutor(_READERS) as pool:
        for run in _runs(sources):
            memories = [writable_bytes(live.tensor) if piece.dtype == live.piece.dtype else None for piece, live in run]
            ahead.append(pool.submit(read, list(zip(run, memories, strict=True))))
            finish(keep=_READERS)
        finish(keep=0)
