"""Getting a checkpoint's tensors into the live ones, with threads that read ahead."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from paddle_resume.plan.pieces import Piece
from paddle_resume.state.tensors import Live, assign, writable_bytes
from paddle_resume.store.checkpoint import Checkpoint
from paddle_resume.store.tensor_file import Bytes

_READERS = 2
_RUNS = 40  # for a card, the runs that are in host memory at once then hold under a tenth of the state
_RUN_BYTES = (16 << 20, 256 << 20)

Sources = list[tuple[Piece, Live]]


def _runs(sources: Sources) -> Iterator[Sources]:
    """Neighbours on disk share blocks. Were they read by different threads, each would read those."""
    least, most = _RUN_BYTES
    limit = min(max(sum(piece.nbytes for piece, _ in sources) // _RUNS, least), most)
    run: Sources = []
    size = 0
    for source in sources:
        run.append(source)
        size += source[0].nbytes
        if size >= limit:
            yield run
            run, size = [], 0
    yield run


def read_tensors(checkpoint: Checkpoint, sources: Sources) -> None:
    """Large tensors on the CPU are read in place. The others are set from the main thread."""

    def read(run: list[tuple[Piece, Live, Bytes | None]]) -> list[tuple[Live, Bytes]]:
        loaded = [(live, checkpoint.read(piece, memory), memory) for piece, live, memory in run]
        return [(live, data) for live, data, memory in loaded if memory is None]

    ahead: deque[Future[list[tuple[Live, Bytes]]]] = deque()

    def finish(keep: int) -> None:
        while len(ahead) > keep:
            for live, data in ahead.popleft().result():
                assign(live, data)

    with ThreadPoolExecutor(_READERS) as pool:
        for run in _runs(sorted(sources, key=lambda source: checkpoint.position(source[0]))):
            ahead.append(pool.submit(read, [(piece, live, writable_bytes(live.tensor)) for piece, live in run]))
            finish(keep=_READERS)
        finish(keep=0)
