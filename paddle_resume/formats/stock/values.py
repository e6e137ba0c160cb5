"""This module reads the small files of a stock checkpoint: its flags, state, scheduler, scaler and generators."""

import json
import math
import os
import random
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from paddle_resume.errors import DamagedCheckpointError
from paddle_resume.formats.stock import files, pickles
from paddle_resume.formats.stock.arrays import Array, parsing, read_array
from paddle_resume.formats.stock.pickles import Placeholder

TRACKER = "hybrid_parallel_rng_state_tracker"
# PaddleFormers' names for the degrees, by PaddleNLP's. Its context parallel lies within sharding, so it is left out.
RENAMED = {
    "tensor_parallel_degree": "tensor_model_parallel_size",
    "pipeline_parallel_degree": "pipeline_model_parallel_size",
    "sharding_parallel_degree": "sharding_parallel_size",
    "data_parallel_degree": "data_parallel_size",
    "sep_parallel_degree": "sep_parallel_size",
}

_NUMBERS = {"BOOL": "?", "I32": "i4", "I64": "i8", "F32": "f4", "F64": "f8"}
_STAGES = {"SHARD_OP": "stage1", "SHARD_GRAD_OP": "stage2", "FULL_SHARD": "stage3"}
_Degree = Annotated[int, msgspec.Meta(le=1 << 20)]
_Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 30)]


class _NumericFlags(msgspec.Struct):
    """The flags that a resume computes with, and the bounds within which it can."""

    tensor_parallel_degree: _Degree = 1
    pipeline_parallel_degree: _Degree = 1
    sharding_parallel_degree: _Degree = 1
    data_parallel_degree: _Degree = 1
    sep_parallel_degree: _Degree = 1
    context_parallel_degree: _Degree = 1
    context_parallel_size: _Degree = 1
    expert_model_parallel_size: _Degree = 1
    dataloader_num_workers: _Degree = 0
    per_device_train_batch_size: _Size = 1
    gradient_accumulation_steps: _Size = 1
    max_steps: float = -1
    seed: int = 0


def read_flags(folder: Path) -> dict[str, Any]:
    """Return the flags in training_args.bin as JSON values, or an empty dict if there is no such file."""
    path = folder / files.TRAINING_ARGS
    if not os.path.lexists(path):
        return {}
    with parsing(path):
        # The class is the script's own, and so may be those of its values.
        saved = pickles.load(path, any_class=True)
        values = saved.state if isinstance(saved, Placeholder) else saved
        values = values[0] if isinstance(values, tuple) else values
        flags = {name: _convert_flag(value, path) for name, value in values.items() if isinstance(name, str)}
        if is_paddleformers(flags):
            flags |= {name: flags[own] for name, own in RENAMED.items() if own in flags}
        msgspec.convert(flags, _NumericFlags)
        return flags


def is_paddleformers(flags: Mapping[str, Any]) -> bool:
    return "save_checkpoint_format" in flags


def read_trainer_state(folder: Path) -> Any:
    """Return the Trainer's state as plain values, from whichever file the host keeps it in."""
    path = files.trainer_state_in(folder)
    with parsing(path):
        if path.suffix == ".json":
            return json.loads(path.read_bytes())  # it may hold NaN, which msgspec does not parse

        def plain(value: object) -> object:
            is_number = isinstance(value, Array) and value.size == 1 and value.dtype in _NUMBERS
            return _read_numbers(value, path).item() if is_number else _name_object(value)

        return pickles.copy_value(pickles.load(path, any_class=True).state, path, plain, most=path.stat().st_size)


def _convert_flag(value: object, path: Path) -> Any:
    try:
        return msgspec.to_builtins(pickles.copy_value(value, path, _name_object, most=2000))
    except DamagedCheckpointError:  # scripts hang all kinds of things on their arguments
        return f"<{type(value).__name__}>"


def _name_object(value: object) -> object:
    """Return the value of an Enum's member, or the name of any other object's class."""
    match value:
        case Placeholder(arguments=(str() | int() as member,), state=None):
            return member  # of an Enum
        case Placeholder(name="builtins.getattr", arguments=(Placeholder(), str() as name)):
            return _STAGES.get(name, name.lower())  # some releases of Python pickle a member by its name
        case Placeholder():
            return repr(value)
    return f"<{type(value).__name__}>"


def split_flag(flags: Mapping[str, Any], name: str) -> list[str]:
    """Return the words of a flag. The stock Trainer leaves it a string or makes it a list, depending on other flags."""
    value = flags.get(name)
    text = " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value or "")
    return text.replace(",", " ").split()


def _read_numbers(array: object, path: Path) -> Any:
    if not isinstance(array, Array):
        raise ValueError(f"it holds {array!r} in the place of a number")
    return read_array(path.parent, array).view(_NUMBERS[array.dtype]).reshape(array.shape)[()]


def _with_arrays(value: object, path: Path) -> Any:
    """Copy a value of the pickle `path`, with its arrays read."""
    return pickles.copy_value(value, path, lambda array: _read_numbers(array, path))


def read_state_dict(path: Path) -> dict[str, Any]:
    """Return the state of a scheduler or a scaler, or an empty dict if there is no such file."""
    if not os.path.lexists(path):
        return {}
    with parsing(path):
        state = dict(_with_arrays(pickles.load(path), path))
        state.pop(pickles.NAME_TABLE, None)
        for name in state.keys() & {"last_epoch", "last_lr", "scale"}:
            if isinstance(state[name], str) or not math.isfinite(np.asarray(state[name]).item()):
                raise ValueError(f"its {name} is not a number")
        return state


def read_generators(
    folder: Path, world_size: int, device: str, is_unused: Callable[[Any], bool] = lambda state: True
) -> list[dict[str, Any]]:
    """Return each rank's generator states, named as in our checkpoints, or an empty list if none were saved.

    `is_unused` tells whether a device's generator is still as its seed left it.
    """
    if os.path.lexists(folder / files.own_generators_name(0)):
        return [_read_own_generators(folder, rank, device, is_unused) for rank in range(world_size)]
    path = folder / files.generators_name(world_size)
    if not os.path.lexists(path):
        return []
    with parsing(path):
        saved = pickles.load(path)
        everyone = [saved] if world_size == 1 else saved
        if len(everyone) != world_size:
            raise ValueError(f"it holds the states of {len(everyone)} ranks")
        return [_convert_generators(states, path, device, is_unused) for states in everyone]


def _read_own_generators(folder: Path, rank: int, device: str, is_unused: Callable[[Any], bool]) -> dict[str, Any]:
    with parsing(path := folder / files.own_generators_name(rank)):
        return _convert_generators(pickles.load(path), path, device, is_unused)


def _convert_generators(
    saved: dict[str, Any], path: Path, device: str, is_unused: Callable[[Any], bool]
) -> dict[str, Any]:
    kind, key, *rest = _with_arrays(saved["numpy"], path)
    states = {"python": _with_arrays(saved["python"], path), "numpy": (kind, key.view(np.uint32), *rest)}
    random.Random().setstate(states["python"])
    np.random.RandomState().set_state(states["numpy"])
    if not 0 <= rest[0] <= len(key):  # numpy would read outside the key
        raise ValueError("the position of numpy's generator is not valid")
    per_device = {f"tracker/{device}/{name}": generators for name, generators in saved.get(TRACKER, {}).items()}
    per_device |= {f"paddle/{device}": saved["cuda"], "paddle/cpu": [saved["cpu"]]}
    for name, generators in per_device.items():
        for generator in generators:
            if generator.name != pickles.GENERATOR or not all(0 <= number < 2**64 for number in generator.state[:2]):
                raise ValueError(f"{name} is not the state of a generator")
        # A rank saved the generators of all the devices that it saw, and drew only from its own.
        states[name] = max((each.state for each in generators), key=lambda state: (state[1], not is_unused(state)))
    return states
