"""The machine's own speed, and PyTorch's: baselines.py RESULT FOLDER SHAPES (machine | torch-save | torch-load)."""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from measure import report

REPEATS = 3


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def machine(folder: Path, shapes: list[list[int]]) -> dict[str, Any]:
    source = np.random.default_rng(0).random(3 * sum(int(np.prod(shape)) for shape in shapes), np.float32)
    target = source.copy()

    def write(index: int) -> None:
        with (folder / str(index)).open("wb") as file:
            file.write(source.data)
            file.flush()
            os.fsync(file.fileno())

    def read(index: int) -> None:
        with (folder / str(index)).open("rb", buffering=0) as file:
            file.readinto(target.data)

    return {
        "copy": [timed(lambda: np.copyto(target, source)) for _ in range(REPEATS)],
        "write": [timed(lambda index=index: write(index)) for index in range(REPEATS)],  # type: ignore[misc]
        "read": [timed(lambda index=index: read(index)) for index in range(REPEATS)],  # type: ignore[misc]
    }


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
