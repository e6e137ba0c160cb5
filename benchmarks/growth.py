"""Time what grows with a run: the log history, the number of tensors and the kept checkpoints.

Run it with `python -m benchmarks.growth`. The cases take turns in one process, with a tiny model.
"""

import tempfile
import time
from statistics import median
from typing import Any

import numpy as np
import paddle
from paddlenlp import trainer as stock
from paddlenlp.utils.log import logger

import paddle_resume
from paddle_resume import cpu_fleet

TURNS, SAVES = 3, 4
FLAGS = {"device": "cpu", "report_to": "none", "disable_tqdm": True, "logging_steps": 10**6, "max_grad_norm": 0}
LOGGED = ("loss", "learning_rate", "runtime", "samples_per_second", "steps_per_second", "progress_or_epoch")


class Net(paddle.nn.Layer):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.layers = paddle.nn.LayerList(paddle.nn.Linear(4, 4, bias_attr=False) for _ in range(count))

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return (x.mean() * paddle.stack([layer.weight for layer in self.layers])).square().mean()


def time_saves(host: Any, *, parameters: int = 60, entries: int = 0, steps: int = SAVES, **flags: Any) -> list[float]:
    """Return for how long each save blocks. The steps leave time for a background save to commit."""
    blocked = []

    class Timed(host.Trainer):
        def _save_checkpoint(self, model: Any, metrics: Any = None) -> None:
            if not self.state.log_history:
                values = np.random.default_rng(0).random((entries, len(LOGGED))).tolist()
                self.state.log_history = [dict(zip(LOGGED, row, strict=True), step=1, global_step=1) for row in values]
            if host is paddle_resume:
                self._train_session._commits.wait()
            started = time.perf_counter()
            super()._save_checkpoint(model, metrics)
            blocked.append(time.perf_counter() - started)

    with tempfile.TemporaryDirectory() as folder:
        args = host.TrainingArguments(folder, max_steps=steps, save_steps=1, **FLAGS, **flags)
        Timed(model=Net(parameters), args=args, train_dataset=[{"x": np.ones(4, "float32")}] * 64).train()
    return blocked


def show(name: str, pairs: list[tuple[float, float]]) -> None:
    ratios = [first / second for first, second in pairs]
    first, second = map(median, zip(*pairs, strict=True))
    print(f"| {name} | {first:.3f} | {second:.3f} | {median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f}) |")


def against_stock(**case: Any) -> tuple[float, float]:
    return median(time_saves(paddle_resume, use_async_save=True, **case)), median(time_saves(stock, **case))


def main() -> None:
    cpu_fleet.enable()
    logger.set_level("ERROR")
    print("| A, to B | A, s | B, s | Ratio (range) |\n| --- | --- | --- | --- |")
    show("Blocked with 100,000 log entries, to stock", [against_stock(entries=100_000) for _ in range(TURNS)])
    show("Blocked with 4,000 parameters, to stock", [against_stock(parameters=4000) for _ in range(TURNS)])
    saves = time_saves(paddle_resume, steps=1020, save_keep_every=1, save_total_limit=2)
    show("A sync save with 1,000 kept checkpoints, to one with 100", list(zip(saves[1000:], saves[100:], strict=False)))


if __name__ == "__main__":
    main()
