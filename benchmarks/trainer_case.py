"""One Trainer run of the benchmark, on the host that is installed: trainer_case.py RESULT FOLDER SIZE FORMAT MODE."""

import contextlib
import os
import sys
import time
from importlib import import_module
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
import paddle
from measure import SIZES, memory, report, reset_peak, snapshot_dir

import paddle_resume
from paddle_resume import cpu_fleet, installed

PACKAGE = installed.default_host()
stock: Any = import_module(f"{PACKAGE}.trainer")
models: Any = import_module(f"{PACKAGE}.transformers")

STOCK: dict[str, dict[str, Any]] = {
    "stock": {},
    "unified": {"unified_checkpoint": True, "unified_checkpoint_config": "async_save"},
    "flex": {},
}
OURS: dict[str, dict[str, Any]] = {"sync": {}, "async": {"use_async_save": True}, "snapshot": {}}
OURS["formers"] = OURS["async"]
WARM_UP, WINDOW, SAVES = 7, 6, 4  # a window is long enough for any format's background work to end
# In "every step", windows of steps that save take turns with windows of plain ones.
TURNS = [WARM_UP + 2 * WINDOW * turn for turn in range(SAVES)]
SAVE_STEPS = {
    "saves": [WARM_UP + WINDOW * index for index in range(SAVES)],
    "every step": [first + step for first in TURNS for step in range(WINDOW)],
    "resume": [],
    "once": [2],
}
LAST_STEPS = {"saves": WARM_UP + WINDOW * SAVES, "every step": WARM_UP + 2 * WINDOW * SAVES}


class Clock(stock.TrainerCallback):
    """Times each step from its start to the next one's, and asks for the saves."""

    def __init__(self, save_steps: list[int], last_step: int, *, takes_snapshots: bool) -> None:
        self.save_steps, self.last_step, self.takes_snapshots = save_steps, last_step, takes_snapshots
        self.starts: list[float] = []
        self.first_step = 0
        self.loaded_memory = (0, 0)
        self.resident: list[int] = []
        self.trainer: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.first_step = state.global_step
        self.loaded_memory = memory("VmHWM"), memory()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.starts.append(time.perf_counter())
        self.resident.append(memory())
        if self.takes_snapshots and len(self.starts) > self.last_step:
            raise Crash  # a run that ends would remove its snapshots

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        is_due = state.global_step in self.save_steps
        control.should_save = is_due and not self.takes_snapshots
        if self.takes_snapshots:
            self.trainer._train_session._snapshots.is_due = lambda step: is_due
        control.should_training_stop = len(self.starts) > self.last_step


class Crash(Exception):
    pass


def main(result: str, folder: str, size: str, name: str, mode: str) -> None:
    cpu_fleet.enable()
    host: Any = paddle_resume if name in OURS else stock
    blocked, peaks, copy_waits = [], [], []

    class Timed(host.Trainer):
        def _save_checkpoint(self, model: Any, metrics: Any = None) -> None:
            reset_peak()
            before, started = memory(), time.perf_counter()
            super()._save_checkpoint(model, metrics)
            blocked.append(time.perf_counter() - started)
            peaks.append(memory("VmHWM") - before)

    class Pauses(stock.TrainerCallback):
        def on_checkpoint_committed(self, *args: Any, checkpoint: paddle_resume.Saved, **kwargs: Any) -> None:
            copy_waits.append((checkpoint.pause_seconds, checkpoint.commit_seconds))

    flags: dict[str, Any] = {"device": "cpu", "report_to": "none", "disable_tqdm": True, "sharding": "stage1"}
    # Short steps keep the noise of a step below the cost of a save.
    flags |= {"max_steps": 1000, "save_steps": 10**6, "per_device_train_batch_size": 1, "max_grad_norm": 0}
    flags |= (STOCK | OURS)[name] | ({"save_total_limit": 2} if mode == "every step" else {})
    flags |= {"snapshot_dir": str(snapshot_dir(Path(folder)))} if name == "snapshot" else {}
    config = SIZES[size] | {"num_attention_heads": 8, "max_position_embeddings": 64}
    if PACKAGE == "paddleformers":
        import_module("paddle_resume.cpu_fleet.formers").enable()
        flags |= {"amp_master_grad": True, "bf16": True}  # as in a job; the CPU still computes in float32
        config |= {"fuse_rms_norm": False}
    model = models.LlamaForCausalLM(models.LlamaConfig(**config))
    tokens = np.random.RandomState(0).randint(0, 2000, (2000, 9))
    clock = Clock(SAVE_STEPS[mode], LAST_STEPS.get(mode, 4), takes_snapshots=name == "snapshot")
    clock.trainer = trainer = Timed(
        model=model,
        args=host.TrainingArguments(folder, **flags),
        train_dataset=[{"input_ids": row[:-1], "labels": row[1:]} for row in tokens],
        data_collator=lambda rows: {key: np.stack([row[key] for row in rows]) for key in rows[0]},
        callbacks=[clock, Pauses()],
    )
    last_save = SAVE_STEPS["every step" if name == "snapshot" else "saves"][-1]
    source = "auto" if name == "snapshot" else os.path.join(folder, f"checkpoint-{last_save}")
    reset_peak()
    called = time.perf_counter()
    with contextlib.suppress(Crash):
        trainer.train(resume_from_checkpoint=source if mode == "resume" else None)

    assert clock.first_step == (last_save if mode == "resume" else 0)
    steps = np.diff(clock.starts).tolist()  # steps[n - 1] is step n with its save
    # The first step makes the optimizer's state, and the second may share the machine with our buffers' allocation.
    plain = median(steps[2 : WARM_UP - 1] + [steps[at + WINDOW - 2] for at in SAVE_STEPS[mode] if mode == "saves"])
    # The first two steps of a window still belong to the one before.
    windows = [[steps[at + 1 : at + WINDOW - 1] for at in (first, first + WINDOW)] for first in TURNS]
    if paddle.distributed.get_rank() == 0:
        report(
            result,
            shapes=[list(parameter.shape) for parameter in model.parameters()],
            step=plain,
            start=clock.starts[1] - called - plain,
            blocked=[max(pair) for pair in zip(blocked, [p for p, _ in copy_waits] or blocked, strict=True)],
            commit=[seconds for _, seconds in copy_waits],
            lost=[sum(steps[at - 1 : at - 1 + WINDOW]) - WINDOW * plain for at in SAVE_STEPS[mode]],
            turns=[list(map(fmean, pair)) for pair in windows] if mode == "every step" else [],
            save_memory=max(peaks, default=0),
            load_memory=clock.loaded_memory[0] - clock.loaded_memory[1],
            resident=median(clock.resident[-3:]),
        )
    if paddle.distributed.get_world_size() > 1:
        paddle.distributed.barrier()


if __name__ == "__main__":
    main(*sys.argv[1:])
