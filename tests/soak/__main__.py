"""python -m tests.soak [--seed N] [--starts N] [--minutes M]"""

import argparse
import multiprocessing
import os
import shutil
import sys
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")

from tests.soak.trial import KINDS, Trial


def main():
    parser = argparse.ArgumentParser(description="Kill, signal, damage, resize and roll back one run at random.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--starts", type=int, default=200, help="that are cut short, for each kind of disk")
    parser.add_argument("--minutes", type=float, default=60, help="after which a kind of disk counts as failed")
    args = parser.parse_args()

    folder = Path("soak_output").absolute()
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    print(f"The ranks log to {folder / 'log'}.", flush=True)
    terminal = os.fdopen(os.dup(1), "w")
    with (folder / "log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    trials = [
        multiprocessing.get_context("fork").Process(target=run, args=(name, folder / str(number), args, terminal))
        for number, name in enumerate(KINDS)
    ]
    for trial in trials:
        trial.start()
    for trial in trials:
        trial.join()
    sys.exit(any(trial.exitcode for trial in trials))


def run(name, folder, args, terminal):
    trial = Trial(folder, args.seed, args.starts, minutes=args.minutes, **KINDS[name])
    try:
        outcome = trial.run()
    except Exception as error:
        print(f"{name}: FAILED at start {trial.count}, with seed {args.seed}: {error!r}", file=terminal, flush=True)
        raise
    rows = {
        **dict(sorted(outcome.events.items())),
        "layouts": len(outcome.layouts),
        "steps": outcome.steps,
        "steps trained again": outcome.repeated,
        "largest difference": f"{outcome.difference:.1e}",
        "seconds": round(outcome.seconds),
    }
    lines = (f"  {row:<30}{value:>8}" for row, value in rows.items())
    print(f"{name}: every sample once in each epoch.", *lines, sep="\n", file=terminal, flush=True)


if __name__ == "__main__":
    main()
