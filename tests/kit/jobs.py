"""Running a test module's function on several real ranks. A launch is slow, so one function does many runs."""

import importlib
import pickle
import sys
from pathlib import Path

from llm_examples.launching import launch


def on_ranks(count, function, folder):
    """What `function(folder)` returns on each rank."""
    name = f"{function.__name__}-{count}"
    launch([__file__, function.__module__, function.__name__, folder, name], count, folder / f"logs-{name}")
    return [pickle.loads((folder / f"{name}-{rank}.pickle").read_bytes()) for rank in range(count)]


def attempt(action):
    """The error that `action` raises, in a form that can be compared between ranks."""
    try:
        action()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


if __name__ == "__main__":
    import paddle.distributed as dist

    module, function, folder, name = sys.argv[1:]
    result = getattr(importlib.import_module(module), function)(Path(folder))
    Path(folder, f"{name}-{dist.get_rank()}.pickle").write_bytes(pickle.dumps(result))
    dist.barrier()  # a rank that exits early can crash the others
