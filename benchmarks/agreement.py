"""What it costs the ranks to agree, after each step, on whether to save and stop.

python benchmarks/agreement.py [--size small|large] [--ranks 2] [--steps 40]
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from measure import SIZES, report

BATCH, LENGTH = 2, 128


def train(folder: str, size: str, steps: int) -> None:
    import numpy as np
    from paddlenlp.trainer import TrainerCallback
    from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM

    from paddle_resume import Trainer, TrainingArguments, cpu_fleet
    from paddle_resume.distributed.fleet import ranks
    from paddle_resume.trainer.interruptions import Watch

    cpu_fleet.enable()
    args = TrainingArguments(
        output_dir=f"{folder}/out",
        device="cpu",
        sharding="stage1",
        max_steps=steps,
        per_device_train_batch_size=BATCH,
        save_strategy="no",
        save_on_signal=True,
        save_minutes=1e6,
        time_limit_minutes=1e6,
        report_to="none",
        disable_tqdm=True,
    )
    starts: list[float] = []
    looks: list[float] = []
    look = Watch.look

    def timed_look(watch: Watch) -> Any:
        started = time.perf_counter()
        cause = look(watch)
        looks.append(time.perf_counter() - started)
        return cause

    class Stopwatch(TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            starts.append(time.perf_counter())

    Watch.look = timed_look  # type: ignore[method-assign, assignment]
    tokens = np.random.default_rng(0).integers(1, 1000, (steps * BATCH * ranks.world_size(), LENGTH + 1))
    Trainer(
        model=LlamaForCausalLM(LlamaConfig(**SIZES[size], num_attention_heads=8, max_position_embeddings=LENGTH)),
        args=args,
        train_dataset=[{"input_ids": row[:-1], "labels": row[1:]} for row in tokens],
        data_collator=lambda rows: {key: np.stack([row[key] for row in rows]) for key in rows[0]},
        callbacks=[Stopwatch()],
    ).train()
    by_step = np.array(ranks.gather(looks[1:steps]))
    if ranks.rank() == 0:
        step = statistics.median(np.diff(starts)[1:])
        last, first = statistics.median(by_step.min(axis=0)), statistics.median(by_step.max(axis=0))
        report(f"{folder}/figures.json", step=step, last=last, first=first)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.steps < 3:
        parser.error("--steps must be at least 3, since the first is left out.")
    if options.worker:
        train(options.worker, options.size, options.steps)
        return

    sys.path.append(str(Path(__file__).resolve().parents[1] / "llm_examples"))
    from launching import launch

    with tempfile.TemporaryDirectory() as folder:
        launch([__file__, *sys.argv[1:], "--worker", folder], options.ranks, Path(folder, "logs"), timeout=3600)
        figures = json.loads(Path(folder, "figures.json").read_text())
    print(f"A step takes {figures['step'] * 1e3:,.0f} ms. Medians of the agreement:")
    for key, whose in (("last", "the last rank to arrive"), ("first", "the first, with its wait for the last")):
        print(f"  {figures[key] * 1e3:.2f} ms, {figures[key] / figures['step']:.3%} of a step, on {whose}")


if __name__ == "__main__":
    main()
