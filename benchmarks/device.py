"""Measure on the test device how long a background save stops training, and how much device memory it takes.

Copies to the CPU are slowed to a fixed speed, so that a time can be compared with the time that given bytes must take.
The pause at the save is given as a ratio to the weights' copy, and the pause at the next step to what is then left of
the optimizer's copy. The reported pause is a ratio to their sum. Memory is a share of the rank's state.
Run it from the checkout, with `make bench-device`.
"""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

os.environ |= {"TEST_DEVICE": "mlu", "OMP_NUM_THREADS": "1", "GLOG_minloglevel": "1"}

from tests.kit import devices

SPEED = 20_000_000  # bytes per second: against this CPU's kernels, about as slow as PCIe is against a GPU's
FORWARD_SECONDS = 0.5  # the time in a step during which the optimizer's state can go on copying
WIDTH, LAYERS = 512, 24
CASES = {
    "one device": (1, {}),
    "sharding stage 1": (2, {"sharding": "stage1"}),
    "mixture of experts": (2, {"use_expert_parallel": True}),
}


def build_model(has_experts: bool) -> Any:
    """Return a stack of layers. With experts, every second layer is the rank's own, and the others are replicas."""
    import paddle

    class Stack(paddle.nn.Layer):
        def __init__(self) -> None:
            super().__init__()
            self.layers = paddle.nn.LayerList(paddle.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
            for layer in self.layers[::2]:
                for weight in layer.parameters():
                    weight.no_sync = has_experts

        def forward(self, x: Any, labels: Any) -> Any:
            time.sleep(FORWARD_SECONDS)
            hidden = x.tile([1, WIDTH // 4])
            for layer in self.layers:
                hidden = hidden + layer(hidden).tanh()
            return ((hidden.mean(1, keepdim=True) - labels) ** 2).mean(), hidden

    return Stack()


@contextmanager
def peak_memory(peaks: list[int]) -> Iterator[None]:
    """Note by how much the device's memory rose, during the block, above both its start and its end."""
    import paddle

    paddle.device.reset_max_memory_allocated()
    before = paddle.device.memory_allocated()
    yield
    peaks.append(paddle.device.max_memory_allocated() - max(before, paddle.device.memory_allocated()))


def measure(out: Path, flags: dict[str, Any]) -> dict[str, float]:
    """Train with three saves, and then resume. Return this rank's figures."""
    import paddle.distributed as dist

    from paddle_resume import ShardingIO, Trainer
    from tests.kit import runs
    from tests.kit.hosted import stock

    plugin = devices.plugin()
    at_save: list[float] = []
    at_step: list[float] = []
    reported, copied_before = [], []
    peaks: dict[str, list[int]] = {"save": [], "load": []}
    save, wait_for_copy, load = Trainer._save_checkpoint, ShardingIO.wait_for_copy, ShardingIO.load

    class Timed(Trainer):
        def _save_checkpoint(self, *args: Any, **options: Any) -> None:
            started, copied = time.monotonic(), plugin.count_background_bytes()
            with peak_memory(peaks["save"]):
                save(self, *args, **options)
            at_save.append(time.monotonic() - started)
            copied_before.append(copied)
            at_step.append(0.0)

    def timed_wait(io: ShardingIO) -> None:
        started = time.monotonic()
        wait_for_copy(io)
        if at_step:
            at_step[-1] += time.monotonic() - started

    def measured_load(io: ShardingIO, *args: Any, **options: Any) -> Any:
        with peak_memory(peaks["load"]):
            return load(io, *args, **options)

    class Listener(stock.TrainerCallback):
        def on_checkpoint_committed(self, *event: Any, checkpoint: Any, **more: Any) -> None:
            reported.append(checkpoint.pause_seconds)

    mock.patch.multiple(ShardingIO, wait_for_copy=timed_wait, load=measured_load).start()
    plugin.set_copy_cost(0, SPEED)
    options = {"model": lambda: build_model("use_expert_parallel" in flags), "trainer": Timed, "callbacks": [Listener]}
    options |= {"max_steps": 16, "save_steps": 5, "use_async_save": True, "max_grad_norm": 0} | flags
    trainer = runs.build(out, **options).trainer
    trainer.train()
    copied = plugin.count_background_bytes() - copied_before[-1]
    plugin.set_copy_cost(0, devices.UNLIMITED)
    runs.build(out, **options | {"save_strategy": "no"}).trainer.train("auto")
    # A resume makes state, under which a peak could hide. This load finds all state in place.
    ShardingIO(trainer.model_wrapped, trainer.optimizer).load(out)

    weights = sum(file.stat().st_size for file in out.glob(f"checkpoint-15/model-{dist.get_rank() + 1:05}-*"))
    weights = weights or sum(file.stat().st_size for file in out.glob("checkpoint-15/model.safetensors"))
    state = sum(4 * int(each.size) for each in trainer.model.parameters()) * (2 if "sharding" in flags else 3)
    return {
        "weights": weights / SPEED,
        "left": (copied - weights) / SPEED - FORWARD_SECONDS,
        "at save": median(at_save),
        "at step": median(at_step),
        "reported": median(reported),
        "save memory": max(peaks["save"]) / state,
        "load memory": max(peaks["load"]) / state,
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        devices.build_plugin(folder)
        from tests.kit.forks import on_ranks

        rows = []
        for name, (count, flags) in CASES.items():
            found = on_ranks(count, measure, Path(folder, name), flags)
            most = {key: max(rank[key] for rank in found) for key in found[0]}
            stood = max(rank["at save"] + rank["at step"] for rank in found)
            ratios = most["at save"] / most["weights"], most["at step"] / most["left"], most["reported"] / stood
            memories = f"{most['save memory']:.1%} | {most['load memory']:.1%}"
            rows.append(f"| {name} | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} | {memories} |")
    print("| | pause at the save | pause at the next step | reported pause | memory in a save | memory in a load |")
    print("|---|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
