"""One Trainer run of the benchmark: trainer_case.py RESULT FOLDER SIZE FORMAT MODE."""

import sys
import time
from statistics import median
from typing import Any

import numpy as np
import paddle
from measure import SIZES, memory, report, reset_peak
from paddlenlp import trainer as stock
from paddlenlp.trainer.trainer_utils import get_last_checkpoint
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM

import paddle_resume
from paddle_resume import cpu_fleet

FORMATS: dict[str, dict[str, Any]] = {
    "stock": {},
    "unified": {"unified_checkpoint": True, "unified_checkpoint_config": "async_save"},
    "sync": {},
    "async": {"use_async_save": True},
}
WARM_UP, WINDOW, SAVES = 7, 6, 4  # a window is long enough for any format's background work to end
SAVE_STEPS = {
    "saves": [WARM_UP + WINDOW * index for index in range(SAVES)],
    "every step": list(range(WARM_UP, WARM_UP + WINDOW * 2)),
    "resume": [],
    "once": [2],
}


class Clock(stock.TrainerCallback):
    """Times each step from its start to the next one's, and the part of that which is no save."""

    def __init__(self, save_steps: list[int], last_step: int) -> None:
        self.save_steps, self.last_step = save_steps, last_step
        self.starts: list[float] = []
        self.first_step = 0
        self.loaded_memory = (0, 0)
        self.resident: list[int] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.first_step = state.global_step
        self.loaded_memory = memory("VmHWM"), memory()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.starts.append(time.perf_counter())
        self.resident.append(memory())

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_save = state.global_step in self.save_steps
        control.should_training_stop = state.global_step - self.first_step > self.last_step


def main(result: str, folder: str, size: str, name: str, mode: str) -> None:
    cpu_fleet.enable()
    host: Any = paddle_resume if name in ("sync", "async") else stock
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

    flags = {"device": "cpu", "report_to": "none", "disable_tqdm": True, "max_steps": 1000, "save_steps": 10**6}
    # Short steps keep the noise of a step below the cost of a save.
    flags["max_grad_norm"] = 0
    args = host.TrainingArguments(folder, per_device_train_batch_size=1, sharding="stage1", **flags, **FORMATS[name])
    model = LlamaForCausalLM(LlamaConfig(**SIZES[size], num_attention_heads=8, max_position_embeddings=64))
    tokens = np.random.RandomState(0).randint(0, 2000, (2000, 9))
    clock = Clock(
        SAVE_STEPS[mode], {"saves": WARM_UP + WINDOW * SAVES, "every step": WARM_UP + WINDOW * 2}.get(mode, 4)
    )
    trainer = Timed(
        model=model,
        args=args,
        train_dataset=[{"input_ids": row[:-1], "labels": row[1:]} for row in tokens],
        data_collator=lambda rows: {key: np.stack([row[key] for row in rows]) for key in rows[0]},
        callbacks=[clock, Pauses()],
    )
    reset_peak()
    called = time.perf_counter()
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder) if mode == "resume" else None)

    assert clock.first_step == (SAVE_STEPS["saves"][-1] if mode == "resume" else 0)
    steps = np.diff(clock.starts).tolist()
    # The first step makes the optimizer's state, and the second may share the machine with our buffers' allocation.
    plain = median(steps[2 : WARM_UP - 1] + [steps[at + WINDOW - 2] for at in SAVE_STEPS[mode] if mode == "saves"])
    if paddle.distributed.get_rank() == 0:
        report(
            result,
            shapes=[list(parameter.shape) for parameter in model.parameters()],
            step=plain,
            start=clock.starts[1] - called - plain,
            blocked=[max(pair) for pair in zip(blocked, [p for p, _ in copy_waits] or blocked, strict=True)],
            commit=[seconds for _, seconds in copy_waits],
            lost=[sum(steps[at - 1 : at - 1 + WINDOW]) - WINDOW * plain for at in SAVE_STEPS[mode]],
            saving_step=sum(steps[WARM_UP - 1 : -1]) / max(len(steps[WARM_UP - 1 : -1]), 1),
            save_memory=max(peaks, default=0),
            load_memory=clock.loaded_memory[0] - clock.loaded_memory[1],
            resident=median(clock.resident[-3:]),
        )
    if paddle.distributed.get_world_size() > 1:
        paddle.distributed.barrier()


if __name__ == "__main__":
    main(*sys.argv[1:])
