"""This benchmark times `paddle-resume average` against reading its inputs and writing one. See docs/performance.md."""

import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
from measure import drop_from_cache
from ml_dtypes import bfloat16

from paddle_resume import cli, open_checkpoint
from paddle_resume.formats.tensor_file import write_tensors
from tests.kit.command import flat, piece_of, save
from tests.kit.stores import payload

INPUTS, TURNS = 3, 9
# These are the matrices of a Llama of 103M parameters.
SHAPES = [(6400, 1024)] * 2 + ([(1024, 1024)] * 4 + [(1024, 2816)] * 3) * 7


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def measure(folder: Path, dtype: type) -> None:
    run, target, noise = folder / "run", folder / "target", np.random.default_rng(0)
    paths = []
    for step in range(1, INPUTS + 1):
        precise = {f"layers.{at}": noise.standard_normal(shape, np.float32) for at, shape in enumerate(SHAPES)}
        weights: dict[str, Any] = {name: array.astype(dtype) for name, array in precise.items()}
        masters = {f"{name}/master": array for name, array in precise.items() if dtype is bfloat16}
        paths.append(save(run, step, weights | masters, cut=flat))

    def read() -> None:
        for checkpoint in map(open_checkpoint, paths):
            for name in masters or weights:
                checkpoint.read(name)

    def write() -> None:
        target.mkdir()
        write_tensors(target / "model.safetensors", [payload(piece_of(*each), each[1]) for each in weights.items()])

    def average() -> None:
        with redirect_stdout(None):
            if cli.main(["average", *map(str, paths), "--output", str(target)]):
                raise SystemExit("The average failed.")

    seconds: dict[str, list[float]] = {"read": [], "write": [], "average": []}
    for _ in range(TURNS):
        for work in (read, write, average):
            shutil.rmtree(target, ignore_errors=True)
            drop_from_cache(run)
            seconds[work.__name__].append(timed(work))
    ratios = [whole / (reading + writing) for reading, writing, whole in zip(*seconds.values(), strict=True)]
    times = ", ".join(f"{name} {statistics.median(each):.2f} s" for name, each in seconds.items())
    spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    print(f"{np.dtype(dtype).name}: {times}; ratio {spread}, target 1.5", flush=True)


def main() -> None:
    for dtype in (np.float32, bfloat16):
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder), dtype)


if __name__ == "__main__":
    main()
