"""The other end of test_travel.py: `python -m tests.hosts.each.traveller FOLDER`, under another host."""

import pickle
import sys
from pathlib import Path

from tests.kit import models, runs

OPTIONS = {"max_steps": 9, "save_steps": 7, "adam_epsilon": 1e-3, "learning_rate": 1e-3}
MODELS = {"smooth": models.Smooth, "random": models.Net}


def plain(result):
    """Arrays as lists, since each host has another numpy."""
    tensors = {name: array.tolist() for name, array in (result.weights | result.moments).items()}
    return {"tensors": tensors, "batches": result.batches, "steps": result.steps, "loss": result.train_loss}


def begin(out):
    return {name: plain(runs.run(out / name, model=model, **OPTIONS)) for name, model in MODELS.items()}


def finish(out):
    return {
        name: plain(runs.run(out / f"{name}-resumed", out / name, model=model, **OPTIONS))
        for name, model in MODELS.items()
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "results").write_bytes(pickle.dumps((finish(folder / "here"), begin(folder / "there"))))
