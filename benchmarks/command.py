"""Time and peak memory of the paddle-resume command, on a real checkpoint of 1.2 GB. See docs/command.md."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def measure(*words: object) -> tuple[float, float]:
    """Seconds, and the most resident MB."""
    started = time.monotonic()
    command = [sys.executable, "-m", "paddle_resume", *map(str, words)]
    # An installed package has its bytecode.
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""})
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in (0, int(words[0] == "diff")):
        raise SystemExit(f"{command} ended with {process.returncode}")
    return time.monotonic() - started, usage.ru_maxrss * 1024 / 1e6


def train(run: str) -> None:
    import numpy as np
    from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM

    from paddle_resume import Trainer, TrainingArguments

    sizes = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 8, "num_attention_heads": 12}
    args = TrainingArguments(output_dir=run, device="cpu", report_to=["none"], max_steps=2, save_steps=1)
    samples = [{"input_ids": np.arange(8), "labels": np.arange(8)}] * 16
    Trainer(LlamaForCausalLM(LlamaConfig(vocab_size=32000, **sizes)), args=args, train_dataset=samples).train()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        run, target = Path(folder, "run"), Path(folder, "export")
        # A child starts out with its parent's peak memory, so this process stays small.
        subprocess.run([sys.executable, __file__, run], check=True, timeout=600, capture_output=True)
        last, export = run / "checkpoint-2", ("export", run, target, "--overwrite")
        cases: dict[str, tuple[object, ...]] = {
            "--help": ("--help",),
            "list": ("list", run),
            "verify": ("verify", last),
            "verify --finite": ("verify", last, "--finite"),
            "diff, equal": ("diff", last, last),
            "diff, a step apart": ("diff", run / "checkpoint-1", last),
            "export": export,
            "export --dtype bfloat16": (*export, "--dtype", "bfloat16"),
            "export --format unified": (*export, "--format", "unified"),
        }
        print(f"{sum(file.stat().st_size for file in last.iterdir()) / 1e9:.2f} GB")
        for name, words in cases.items():
            seconds, megabytes = zip(*(measure(*words) for _ in range(3)), strict=True)
            print(f"{name:25} {statistics.median(seconds):6.2f} s {max(megabytes):6.0f} MB", flush=True)


if __name__ == "__main__":
    train(sys.argv[1]) if sys.argv[1:] else main()
