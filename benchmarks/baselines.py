"""The machine's own speed, and PyTorch's: baselines.py RESULT FOLDER SHAPES (machine | torch-save | torch-load)."""

import json
import mmap
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from measure import report

REPEATS = 3
BLOCK, IN_FLIGHT = 4 << 20, 4


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def machine(folder: Path, shapes: list[list[int]]) -> dict[str, Any]:
    size = 12 * sum(int(np.prod(shape)) for shape in shapes) // BLOCK * BLOCK
    source, target = (np.frombuffer(mmap.mmap(-1, size), np.uint8) for _ in range(2))  # aligned, for direct I/O
    source[:] = target[:] = np.frombuffer(np.random.default_rng(0).bytes(size), np.uint8)
    path = folder / "file"

    def in_blocks(transfer: Callable[[int, list[Any], int], int], memory: Any, flags: int) -> None:
        file = os.open(path, flags | os.O_DIRECT)
        os.posix_fallocate(file, 0, size)
        with ThreadPoolExecutor(IN_FLIGHT) as pool:
            assert (
                sum(pool.map(lambda at: transfer(file, [memory[at : at + BLOCK]], at), range(0, size, BLOCK))) == size
            )
        os.fsync(file)
        os.close(file)

    def delete() -> None:
        path.unlink()
        os.sync()

    works = {
        "copy": lambda: np.copyto(target, source),
        "write": lambda: in_blocks(os.pwritev, source, os.O_RDWR | os.O_CREAT),
        "read": lambda: in_blocks(os.preadv, target, os.O_RDWR),
        "delete": delete,
    }
    rounds = [{name: timed(work) for name, work in works.items()} for _ in range(REPEATS)]
    return {name: [each[name] for each in rounds] for name in works}


def pytorch(folder: Path, shapes: list[list[int]], *, save: bool) -> dict[str, Any]:
    import torch
    from torch.distributed import checkpoint

    state = {f"{slot}.{index}": torch.rand(shape) for slot in "wmv" for index, shape in enumerate(shapes)}
    if not save:
        return {"load": timed(lambda: checkpoint.load(state, checkpoint_id=folder / "0", no_dist=True))}
    blocked = []
    for index in range(REPEATS):
        started = time.perf_counter()
        future = checkpoint.async_save(state, checkpoint_id=folder / str(index), no_dist=True)
        blocked.append(time.perf_counter() - started)
        future.result()
    return {"blocked": blocked}


def main(result: str, folder: str, shapes: str, what: str) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    arguments = Path(folder), json.loads(shapes)
    report(result, **(machine(*arguments) if what == "machine" else pytorch(*arguments, save=what == "torch-save")))


if __name__ == "__main__":
    main(*sys.argv[1:])
