"""Saves and resumes, side by side with stock PaddleNLP, PyTorch and the bare machine. See docs/performance.md."""

import argparse
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from measure import SIZES
from summary import chart, tables

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "llm_examples"))
from launching import launch  # noqa: E402

RESUMES = 3


def case(script: str, folder: Path, *words: object) -> Any:
    """Each case has a process of its own. Training gets one core, and background work may have another."""
    result = folder.parent / "result.json"
    command = [sys.executable, HERE / script, result, folder, *words]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(HERE.parent)}
    os.sync()  # what the last case left unwritten is not this one's cost
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, timeout=900)
    if done.returncode:
        raise SystemExit(f"{done.stderr[-3000:]}\n{script} {words} failed.")
    return json.loads(result.read_text())


def measure(scratch: Path, size: str) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    formats = ("stock", "unified", "sync", "async")
    for name in formats:
        print(f"{size}: saves, {name}", flush=True)
        figures[name] = case("trainer_case.py", scratch / name, size, name, "saves")
    shapes = json.dumps(figures["sync"]["shapes"])
    figures["machine"] = case("baselines.py", scratch / "machine", shapes, "machine")
    has_torch = importlib.util.find_spec("torch") is not None
    if has_torch:
        figures["torch"] = case("baselines.py", scratch / "torch", shapes, "torch-save") | {"resumes": []}

    # In turns, so that a slow minute of the machine hits all alike.
    for turn in range(RESUMES):
        print(f"{size}: resumes, turn {turn + 1}", flush=True)
        for name in ("stock", "unified", "sync"):
            figures[name].setdefault("resumes", []).append(
                case("trainer_case.py", scratch / name, size, name, "resume")
            )
        if has_torch:
            figures["torch"]["resumes"].append(case("baselines.py", scratch / "torch", shapes, "torch-load"))
    for name in (*formats, "machine", "torch"):
        shutil.rmtree(scratch / name, ignore_errors=True)

    for name in ("unified", "async"):
        print(f"{size}: a save at every step, {name}", flush=True)
        figures[name]["every step"] = case("trainer_case.py", scratch / name, size, name, "every step")
        shutil.rmtree(scratch / name)
    return figures


def bytes_by_rank(scratch: Path) -> list[int]:
    print("small: bytes written by each of 3 ranks", flush=True)
    launch([HERE / "trainer_case.py", scratch / "result.json", scratch / "ranks", "small", "async", "once"], 3, scratch)
    files = [list(scratch.glob(f"ranks/checkpoint-2/*-{rank:05}-of-*")) for rank in (1, 2, 3)]
    return [sum(file.stat().st_size for file in own) for own in files]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=list(SIZES), default=list(SIZES))
    parser.add_argument("--output", type=Path, default="bench_output", help="on the disk to measure; needs 30 GB")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.output) as scratch:
        results = {size: measure(Path(scratch).resolve(), size) for size in options.sizes}
        shares = bytes_by_rank(Path(scratch).resolve())
    (options.output / "results.json").write_text(json.dumps({"sizes": results, "bytes_by_rank": shares}))
    text = tables(results, shares)
    (options.output / "results.md").write_text(text)
    chart(results[options.sizes[0]], options.output / "performance.png")
    print(f"\n{text}\nThe tables, the samples and a chart are in {options.output}.")


if __name__ == "__main__":
    main()
