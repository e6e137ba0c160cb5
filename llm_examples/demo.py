"""Kill a sharded run, resume it on the same ranks and on more, roll it back from bad data, and compare the ends."""

import argparse
import json
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from corpus import read_text
from launching import PROJECT, LaunchError, launch
from numpy.typing import NDArray
from safetensors.numpy import load_file

SCRIPT = Path(__file__).with_name("train_llama.py")
GLOBAL_BATCH, BATCH_SIZE, SEQUENCE_LENGTH = 24, 4, 64
SAVE_STEPS, SPIKE_WINDOW = 10, 20
MARKER = ".made-by-the-demo"


@dataclass(frozen=True)
class Run:
    """A run's losses and samples by step, and its final weights."""

    losses: dict[int, float]
    samples: dict[int, list[int]]
    weights: dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Demo:
    """The demo's settings, with methods that launch a run and read its results."""

    folder: Path
    device: str
    text: str | None
    samples: int
    steps: int

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.samples // GLOBAL_BATCH)

    def train(
        self, name: str, output: str, ranks: int, resume: object = "auto", more: Sequence[object] = (), **options: Any
    ) -> None:
        flags = {
            "output_dir": self.folder / output,
            "resume_from_checkpoint": resume,
            "sharding": "stage1",
            "use_async_save": "true",
            "on_divergence": "rollback",
            "spike_window": SPIKE_WINDOW,
            "save_steps": SAVE_STEPS,
            "max_steps": self.steps,
            "per_device_train_batch_size": BATCH_SIZE,
            "gradient_accumulation_steps": GLOBAL_BATCH // BATCH_SIZE // ranks,
            "learning_rate": 3e-3,
            "warmup_steps": 10,
            "logging_steps": 1,
            "device": self.device,
            "report_to": "none",
            "disable_tqdm": "true",
            "max_samples": self.samples,
            "sequence_length": SEQUENCE_LENGTH,
            "journal": self.folder / "journals" / name,
            **({"text": self.text} if self.text else {}),
        }
        started = time.monotonic()
        command = [SCRIPT, *(f"--{flag}={value}" for flag, value in flags.items()), *more]
        launch(command, ranks, self.folder / "logs" / name, device=self.device, **options)
        print(f"   {time.monotonic() - started:.0f} s")

    def journal(self, name: str) -> list[dict[str, Any]]:
        paths = sorted((self.folder / "journals" / name).glob("*.jsonl"))
        # The last line may be half written.
        return [json.loads(line) for path in paths for line in path.read_text().split("\n")[:-1]]

    def reached(self, name: str) -> int:
        return max(int(entry["step"]) for entry in self.journal(name))

    def result(self, name: str, output: str) -> Run:
        entries = self.journal(name)
        samples: dict[int, list[int]] = defaultdict(list)
        for entry in entries:
            samples[entry["step"]] += entry.get("samples", [])
        files = (self.folder / output / f"checkpoint-{self.steps}").glob("model-*.safetensors")
        return Run(
            losses={entry["step"]: entry["loss"] for entry in entries if "loss" in entry},
            samples={step: sorted(seen) for step, seen in samples.items()},
            weights={name: array for file in files for name, array in load_file(file).items()},
        )


def have_same_weights(first: Run, second: Run) -> bool:
    return bool(first.weights) and all(
        second.weights[name].tobytes() == array.tobytes() for name, array in first.weights.items()
    )


def compare(unbroken: Run, resumed: Run, first_step: int) -> tuple[list[str], bool]:
    """Return a row of the table, and whether the runs are bit-identical from `first_step` on."""
    steps = [step for step in unbroken.losses if step >= first_step]
    same_samples = resumed.samples == {step: unbroken.samples[step] for step in steps}
    same_losses = resumed.losses == {step: unbroken.losses[step] for step in steps}
    seen = sum(len(batch) for step, batch in unbroken.samples.items() if step < first_step)
    seen += sum(map(len, resumed.samples.values()))
    row = [
        f"{resumed.losses[first_step]:.6f}",
        f"{resumed.losses[steps[-1]]:.6f}",
        f"{seen:,}",
        "yes" if same_samples else "NO",
        f"{max(np.abs(resumed.weights[name] - array).max() for name, array in unbroken.weights.items()):.2g}",
    ]
    return row, same_samples and same_losses and have_same_weights(unbroken, resumed)


def roll_back(demo: Demo) -> bool:
    """Feed the run a step of bad data. Return True if it ends where a run ends that is told to skip that step."""
    start, bad = demo.folder / "unbroken" / f"checkpoint-{demo.steps - 2 * SAVE_STEPS}", demo.steps - SAVE_STEPS // 2
    print(f"5. From {start.name}, with random labels in step {bad}, under --on_divergence rollback", flush=True)
    demo.train("healed", "healed", 2, resume=start, more=["--corrupt_step", bad])
    inspect = [sys.executable, "-m", "paddle_resume", "inspect", str(demo.folder / "healed"), "--json"]
    for each in json.loads(subprocess.check_output(inspect, cwd=PROJECT))["rollbacks"]:
        print(f"   Rolled back at step {each['step']}: {each['reason']}.")

    print(f"6. The same, with --skip_data_intervals {bad} {bad}", flush=True)
    demo.train("skipping", "skipping", 2, resume=start, more=["--skip_data_intervals", bad, bad])
    skipping, healed = demo.result("skipping", "skipping"), demo.result("healed", "healed")
    return healed.losses == skipping.losses and have_same_weights(skipping, healed)


def ranks_to_move_to(device: str) -> int:
    if device == "cpu":
        return 3
    probe = "import paddle; print(paddle.device.cuda.device_count())"
    gpus = int(subprocess.run([sys.executable, "-c", probe], capture_output=True, check=True).stdout.split()[-1])
    if gpus < 2:
        raise SystemExit(f"The demo needs at least 2 GPUs, and Paddle sees {gpus}. Use DEVICE=cpu.")
    return 3 if gpus > 2 else 1


def prepare() -> Demo:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=lambda word: word.strip().lower(), choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--text", help="a text file to train on; default: Python's reference topics")
    parser.add_argument("--output", type=Path, default="demo_output", help="a folder that the demo may replace")
    parser.add_argument("--steps", type=int, choices=range(60, 1001, SAVE_STEPS), default=100, metavar="{60,70..1000}")
    options = parser.parse_args()

    # Two and a half epochs, or more of a short text.
    samples = min((len(read_text(options.text)) - 1) // SEQUENCE_LENGTH, options.steps * GLOBAL_BATCH * 2 // 5 - 7)
    if samples < GLOBAL_BATCH:
        raise SystemExit(f"{options.text} is too short: the demo needs over {GLOBAL_BATCH * SEQUENCE_LENGTH} bytes.")
    folder = options.output.expanduser().resolve()
    if (folder / MARKER).exists():
        shutil.rmtree(folder)
    elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise SystemExit(f"{folder} is not empty, and the demo did not make it. Pass another --output.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MARKER).touch()
    return Demo(folder, options.device, options.text, samples, options.steps)


def main() -> int:
    demo = prepare()
    more = ranks_to_move_to(demo.device)
    print(f"A small Llama with dropout: {demo.steps} steps of {GLOBAL_BATCH} samples, {demo.steps_per_epoch} an epoch.")
    print("1. The unbroken run: 2 ranks, --sharding stage1 --use_async_save true", flush=True)
    demo.train("unbroken", "unbroken", 2)

    print("2. The same run, killed with SIGKILL after its first epoch", flush=True)
    late = demo.steps * 3 // 5 // SAVE_STEPS * SAVE_STEPS
    committed = demo.folder / "killed" / f"checkpoint-{late}" / "manifest.json"
    demo.train("killed", "killed", 2, kill_when=lambda: committed.exists() and demo.reached("killed") > late + 3)

    print(f"3. The same command again, after the kill in step {demo.reached('killed')}", flush=True)
    demo.train("resumed", "killed", 2)
    first_step = min(entry["step"] for entry in demo.journal("resumed"))
    checkpoint = demo.folder / "killed" / f"checkpoint-{first_step - 1}"
    if first_step <= late:
        raise SystemExit(f"The restart began at step {first_step}, although checkpoint-{late} was there.")

    print(f"4. The same {checkpoint.name} on {more} rank(s), at the same global batch", flush=True)
    demo.train("moved", "moved", more, resume=checkpoint)
    healed = roll_back(demo)

    unbroken = demo.result("unbroken", "unbroken")
    row, identical = compare(unbroken, demo.result("resumed", "killed"), first_step)
    losses = [f"{unbroken.losses[step]:.6f}" for step in (first_step, demo.steps)]
    table = {
        "": [f"loss at {first_step}", f"loss at {demo.steps}", "samples seen", "same samples", "max weight diff"],
        "unbroken": [*losses, f"{sum(map(len, unbroken.samples.values())):,}", "", ""],
        "resumed on 2": row,
        f"resumed on {more}": compare(unbroken, demo.result("moved", "moved"), first_step)[0],
    }
    print()
    for name, cells in table.items():
        print(f"{name:<13}" + "".join(f"{cell:>16}" for cell in cells))
    print(f"\nOn {more} rank(s) the samples meet other dropout masks, so the weights differ as with another seed.")
    print("The 2-rank resume is bit-identical." if identical else "FAILED: the 2-rank resume is not bit-identical.")
    print(
        f"{'The' if healed else 'FAILED: the'} rollback is {'not ' * (not healed)}bit-identical to skipping the step."
    )
    return 0 if identical and healed else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except LaunchError as error:
        sys.exit(str(error))
