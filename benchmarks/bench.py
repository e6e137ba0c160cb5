"""Saves and resumes, side by side with both stock Trainers, PyTorch and the bare machine. See docs/performance.md."""

import argparse
import contextlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from measure import SIZES, drop_from_cache, read_into_cache, snapshot_dir
from summary import chart, tables

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "llm_examples"))
from launching import launch  # noqa: E402

RESUMES = 3
FORMATS = ("stock", "unified", "sync", "async", "flex", "formers")
ON_FORMERS = ("flex", "formers")
FORMERS_PYTHON = HERE.parent / ".venv-paddleformers/bin/python"


def case(script: str, folder: Path, *words: object) -> Any:
    """Each case has a process of its own. Training gets one core, and background work may have another."""
    result = folder.parent / "result.json"
    command = [FORMERS_PYTHON if folder.name in ON_FORMERS else sys.executable, HERE / script, result, folder, *words]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(HERE.parent)}
    os.sync()  # what the last case left unwritten is not this one's cost
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, timeout=900)
    if done.returncode:
        raise SystemExit(f"{done.stderr[-3000:]}\n{script} {words} failed.")
    return json.loads(result.read_text())


def checkpoints(run: Path) -> list[Path]:
    return sorted(run.glob("checkpoint-*"), key=lambda path: (len(path.name), path))


def measure(scratch: Path, size: str) -> dict[str, Any]:
    def train(name: str, mode: str) -> Any:
        print(f"{size}: {name}, {mode}", flush=True)
        return case("trainer_case.py", scratch / name, size, name, mode)

    def time_machine() -> None:
        for name, samples in case("baselines.py", scratch / "machine", shapes, "machine").items():
            figures["machine"].setdefault(name, []).extend(samples)

    figures: dict[str, Any] = {}
    for name in FORMATS:
        figures[name] = train(name, "saves") | {"cold": [], "warm": []}
        for older in checkpoints(scratch / name)[:-1]:  # only the last is resumed
            shutil.rmtree(older)
    shapes, figures["machine"] = json.dumps(figures["sync"]["shapes"]), {}
    time_machine()
    figures["snapshot"] = {"every step": train("snapshot", "every step"), "warm": []}
    has_torch = importlib.util.find_spec("torch") is not None
    if has_torch:
        figures["torch"] = case("baselines.py", scratch / "torch", shapes, "torch-save") | {"cold": []}

    # In turns, so that a slow minute of the machine hits all alike.
    for _ in range(RESUMES):
        for name in ("stock", "unified", "sync", *ON_FORMERS):
            drop_from_cache(scratch / name)
            figures[name]["cold"].append(train(name, "resume"))
            # A stock save leaves its files in the cache, and ours does not.
            if name in ("stock", "unified", "flex"):
                read_into_cache(checkpoints(scratch / name)[-1])
                figures[name]["warm"].append(train(name, "resume"))
        figures["snapshot"]["warm"].append(train("snapshot", "resume"))
        if has_torch:
            drop_from_cache(scratch / "torch")
            figures["torch"]["cold"].append(case("baselines.py", scratch / "torch", shapes, "torch-load"))
    for folder in (*scratch.iterdir(), snapshot_dir(scratch / "snapshot")):
        shutil.rmtree(folder, ignore_errors=True)

    figures["async"]["every step"] = train("async", "every step")
    shutil.rmtree(scratch / "async")
    time_machine()
    return figures


def bytes_by_rank(scratch: Path) -> list[int]:
    print("small: bytes written by each of 3 ranks", flush=True)
    launch([HERE / "trainer_case.py", scratch / "result.json", scratch / "ranks", "small", "async", "once"], 3, scratch)
    files = [list(scratch.glob(f"ranks/checkpoint-2/*-{rank:05}-of-*")) for rank in (1, 2, 3)]
    return [sum(file.stat().st_size for file in own) for own in files]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=list(SIZES), default=list(SIZES))
    parser.add_argument("--output", type=Path, default="bench_output", help="on the disk to measure; needs 20 GB")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.output) as scratch, contextlib.ExitStack() as clean_up:
        clean_up.callback(shutil.rmtree, snapshot_dir(Path(scratch, "snapshot")), ignore_errors=True)
        shares, results = bytes_by_rank(Path(scratch).resolve()), {}
        for size in options.sizes:
            results[size] = measure(Path(scratch).resolve(), size)
            (options.output / "results.json").write_text(json.dumps({"sizes": results, "bytes_by_rank": shares}))
    text = tables(results, shares)
    (options.output / "results.md").write_text(text)
    chart(results[options.sizes[0]], options.output / "performance.png")
    print(f"\n{text}\nThe tables, the samples and a chart are in {options.output}.")


if __name__ == "__main__":
    main()
