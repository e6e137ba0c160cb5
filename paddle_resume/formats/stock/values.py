"""The small state of a stock checkpoint: the scheduler, the loss scaler and the random generators."""

import math
import os
import random
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paddle_resume.core.pieces import ITEM_SIZES
from paddle_resume.formats.stock import file_names, pickles
from paddle_resume.formats.stock.arrays import Array, parsing

_NUMBERS = {"BOOL": "?", "I32": "i4", "I64": "i8", "F32": "f4", "F64": "f8"}
TRACKER = "hybrid_parallel_rng_state_tracker"


def array_bytes(folder: Path, array: Array) -> NDArray[np.uint8]:
    """All of an array, with the last axis changing fastest."""
    with parsing(folder / array.file), (folder / array.file).open("rb") as file:
        file.seek(array.offset)
        data = file.read(array.nbytes) if array.inline is None else array.inline
        items = np.frombuffer(data, f"u{ITEM_SIZES[array.dtype]}")
        return items.reshape(array.shape, order="F" if array.transposed else "C").flatten().view(np.uint8)


def _plain(value: object, path: Path) -> Any:
    def numbers(array: object) -> Any:
        if not isinstance(array, Array):
            raise ValueError(f"it holds {array!r} in the place of a number")
        return array_bytes(path.parent, array).view(_NUMBERS[array.dtype]).reshape(array.shape)[()]

    return pickles.plain(value, path, numbers)


def state_dict(path: Path) -> dict[str, Any]:
    """That of a scheduler or a scaler. Empty if there is no such file."""
    if not os.path.lexists(path):
        return {}
    with parsing(path):
        state = dict(_plain(pickles.load(path), path))
        state.pop(pickles.NAME_TABLE, None)
        for name in state.keys() & {"last_epoch", "last_lr", "scale"}:
            if isinstance(state[name], str) or not math.isfinite(np.asarray(state[name]).item()):
                raise ValueError(f"its {name} is not a number")
        return state


def generators(folder: Path, world_size: int, device: str) -> list[dict[str, Any]]:
    """Each rank's states, named as in our checkpoints. Empty if they were not saved."""
    path = folder / file_names.generators(world_size)
    if not os.path.lexists(path):
        return []
    with parsing(path):
        saved = pickles.load(path)
        everyone = [saved] if world_size == 1 else saved
        if len(everyone) != world_size:
            raise ValueError(f"it holds the states of {len(everyone)} ranks")
        return [_of_rank(states, path, device) for states in everyone]


def _of_rank(saved: dict[str, Any], path: Path, device: str) -> dict[str, Any]:
    kind, key, *rest = _plain(saved["numpy"], path)
    states = {"python": _plain(saved["python"], path), "numpy": (kind, key.view(np.uint32), *rest)}
    random.Random().setstate(states["python"])
    np.random.RandomState().set_state(states["numpy"])
    if not 0 <= rest[0] <= len(key):  # numpy would read outside the key
        raise ValueError("the position of numpy's generator is not valid")
    per_card = {f"tracker/{device}/{name}": cards for name, cards in saved.get(TRACKER, {}).items()}
    per_card |= {f"paddle/{device}": saved["cuda"], "paddle/cpu": [saved["cpu"]]}
    for name, cards in per_card.items():
        # A rank saved the generators of all the cards that it saw, and drew only from its own.
        generator = max(cards, key=lambda card: card.state[1])
        if generator.name != pickles.GENERATOR or not all(0 <= number < 2**64 for number in generator.state[:2]):
            raise ValueError(f"{name} is not the state of a generator")
        states[name] = generator.state
    return states
