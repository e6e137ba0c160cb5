"""Compare a tiny model's step with the stock Trainer's, without saves. Run it with `python -m benchmarks.loader`.

The samples are in memory and the model does next to nothing, so the loader's cost is at its most visible. Each round
trains once with each Trainer, in a forked process. CPU time includes the loader's workers.
"""

import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import numpy as np
import paddle
import psutil
from paddlenlp import trainer as stock

import paddle_resume

WARM_UP, STEPS, ROUNDS = 20, 300, 5
CASES = [(8, 0), (256, 0), (8, 2), (256, 2)]  # batch size, workers


class Rows(paddle.io.Dataset):
    def __init__(self) -> None:
        self._rows = np.random.RandomState(0).rand(1000, 17).astype("float32")

    def __len__(self) -> int:
        return 200_000

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"x": self._rows[index % 1000, :16], "labels": self._rows[index % 1000, 16:]}


class Tiny(paddle.nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.out = paddle.nn.Linear(16, 33), paddle.nn.Linear(33, 1)

    def forward(self, x: paddle.Tensor, labels: paddle.Tensor) -> paddle.Tensor:
        return ((self.out(self.hidden(x).tanh()) - labels) ** 2).mean()


class Stopwatch(stock.TrainerCallback):
    """A callback that reads the CPU time and the wall time before and after the timed steps."""

    def __init__(self) -> None:
        self.readings: list[tuple[float, float]] = []

    def on_step_end(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        if state.global_step in (WARM_UP, WARM_UP + STEPS):
            workers = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())
            self.readings.append((time.process_time() + workers, time.perf_counter()))


def collate(rows: list[dict[str, Any]]) -> dict[str, Any]:
    return {key: np.stack([row[key] for row in rows]) for key in rows[0]}


def train(is_ours: bool, batch_size: int, workers: int) -> Any:
    """Return a step's CPU time and wall time in milliseconds."""
    host: Any = paddle_resume if is_ours else stock
    stopwatch = Stopwatch()
    with tempfile.TemporaryDirectory() as folder:
        args = host.TrainingArguments(
            folder,
            device="cpu",
            max_steps=WARM_UP + STEPS,
            per_device_train_batch_size=batch_size,
            dataloader_num_workers=workers,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
            max_grad_norm=0,
            remove_unused_columns=False,
        )
        host.Trainer(Tiny(), args=args, train_dataset=Rows(), data_collator=collate, callbacks=[stopwatch]).train()
    return np.diff(stopwatch.readings, axis=0)[0] * 1000 / STEPS


def silence() -> None:
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def train_in_fork(is_ours: bool, batch_size: int, workers: int) -> Any:
    with ProcessPoolExecutor(1, get_context("fork"), silence) as pool:
        return pool.submit(train, is_ours, batch_size, workers).result()


def main() -> None:
    print(f"Medians of {ROUNDS} rounds, with the lowest and the highest ratio.")
    print(f"{'batch':>5} {'workers':>7} {'time':>5} {'stock':>9} {'ours':>9} {'ratio':>6}")
    for batch_size, workers in CASES:
        rounds = [[train_in_fork(is_ours, batch_size, workers) for is_ours in (False, True)] for _ in range(ROUNDS)]
        for clock, (theirs, ours) in zip(("CPU", "wall"), np.transpose(rounds), strict=True):
            ratios = ours / theirs
            print(
                f"{batch_size:5} {workers:7} {clock:>5} {statistics.median(theirs):6.2f} ms "
                f"{statistics.median(ours):6.2f} ms {statistics.median(ratios):6.2f} "
                f"({min(ratios):.2f} to {max(ratios):.2f})",
                flush=True,
            )


if __name__ == "__main__":
    main()
