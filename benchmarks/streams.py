"""Time a resume of a PaddleFormers job at step 20 and at step 2,000. Run it with `python -m benchmarks.streams`.

A resume is timed from the call of `train()` to the end of its first step, so imports and the model's set-up do not
hide a difference. Each case trains a tiny model once, on one rank, and then resumes both checkpoints in turn.
"""

import os
import runpy
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from paddleformers.trainer import TrainerCallback

from paddle_resume.formers import job, rank

EXAMPLE = Path(__file__).parents[1] / "llm_examples/formers"
EARLY, LATE, EXAMPLES, ROUNDS = 20, 2000, 5000, 5
COMMON = ["per_device_train_batch_size=4", "gradient_accumulation_steps=1", "max_seq_len=128", "logging_steps=1000"]
CASES = {
    "SFT": [],
    "SFT, packing": ["packing=true"],
    "PT, packing": ["stage=PT", "train_dataset_path=./pt.jsonl", "packing=true"],
}


class SaveTwice(TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        control.should_save = state.global_step in (EARLY, LATE)
        control.should_training_stop = state.global_step == LATE


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        Path("seconds").write_text(str(time.perf_counter() - self._started))
        os._exit(0)


def run_job(folder: Path, callback: type, *overrides: str) -> None:
    """Run the job in a forked process, with a callback that is made when `train()` is called."""
    if pid := os.fork():
        if os.waitpid(pid, 0)[1]:
            raise SystemExit((folder / "log").read_text()[-3000:])
        return
    os.chdir(folder)
    with open("log", "w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    train = job.RestartingMixin.train

    def train_watched(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        trainer.add_callback(callback())
        return train(trainer, *args, **kwargs)

    job.RestartingMixin.train = train_watched  # type: ignore[assignment]
    sys.argv = ["rank", "train", "sft.yaml", f"max_steps={LATE + 10}", *COMMON, *overrides]
    try:
        rank.main()
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        os._exit(1)
    os._exit(0)


def time_resume(folder: Path, step: int, *overrides: str) -> float:
    run_job(folder, Stopwatch, f"resume_from_checkpoint=out/checkpoint-{step}", "output_dir=again", *overrides)
    return float((folder / "seconds").read_text())


def main() -> None:
    inputs = runpy.run_path(str(EXAMPLE / "make_inputs.py"))
    print(f"{'':24} {f'step {EARLY}':>10} {f'step {LATE}':>10} {'ratio':>6}")
    for name, overrides in CASES.items():
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            inputs["write_all"](folder)
            inputs["write_data"](folder, EXAMPLES)
            shutil.copy(EXAMPLE / "sft.yaml", folder)
            run_job(folder, SaveTwice, *overrides)
            for label, mode, rounds in ((name, "auto", ROUNDS), (f"{name}, replayed", "replay", 1)):
                settings = (*overrides, f"data_resume={mode}")
                pairs = [[time_resume(folder, step, *settings) for step in (EARLY, LATE)] for _ in range(rounds)]
                early, late = map(statistics.median, zip(*pairs, strict=True))
                print(f"{label:24} {early:8.2f} s {late:8.2f} s {late / early:6.2f}", flush=True)


if __name__ == "__main__":
    main()
