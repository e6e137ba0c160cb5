"""The flags that a stock run pickled into training_args.bin, and the layout that they describe."""

import os
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import msgspec

from paddle_resume.core.layout import Layout
from paddle_resume.errors import DamagedCheckpointError
from paddle_resume.formats.stock import pickles
from paddle_resume.formats.stock.arrays import parsing
from paddle_resume.formats.stock.file_names import TRAINING_ARGS
from paddle_resume.formats.stock.files import Family

_STAGES = {"SHARD_OP": "stage1", "SHARD_GRAD_OP": "stage2", "FULL_SHARD": "stage3"}
_Degree = Annotated[int, msgspec.Meta(le=1 << 20)]
_Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 30)]


class _Numbers(msgspec.Struct):
    """The flags that a resume computes with."""

    tensor_parallel_degree: _Degree = 1
    pipeline_parallel_degree: _Degree = 1
    sharding_parallel_degree: _Degree = 1
    data_parallel_degree: _Degree = 1
    sep_parallel_degree: _Degree = 1
    context_parallel_degree: _Degree = 1
    dataloader_num_workers: _Degree = 0
    per_device_train_batch_size: _Size = 1
    gradient_accumulation_steps: _Size = 1
    max_steps: float = -1
    seed: int = 0


def read(folder: Path) -> dict[str, Any]:
    """As JSON values. Empty if the folder has no such file."""
    path = folder / TRAINING_ARGS
    if not os.path.lexists(path):
        return {}
    with parsing(path):
        # The class is the script's own, and so may be those of its values.
        saved = pickles.load(path, any_class=True)
        values = saved.state if isinstance(saved, pickles.Inert) else saved
        values = values[0] if isinstance(values, tuple) else values
        flags = {name: _flag(value, path) for name, value in values.items() if isinstance(name, str)}
        msgspec.convert(flags, _Numbers)
        return flags


def _flag(value: object, path: Path) -> Any:
    try:
        return msgspec.to_builtins(pickles.plain(value, path, _word, most=2000))
    except DamagedCheckpointError:  # scripts hang all kinds of things on their arguments
        return f"<{type(value).__name__}>"


def _word(value: object) -> object:
    match value:
        case pickles.Inert(arguments=(str() | int() as member,), state=None):
            return member  # of an Enum
        case pickles.Inert(name="builtins.getattr", arguments=(pickles.Inert(), str() as name)):
            return _STAGES.get(name, name.lower())  # some releases of Python pickle a member by its name
        case pickles.Inert():
            return repr(value)
    return f"<{type(value).__name__}>"


def words(flags: Mapping[str, Any], name: str) -> list[str]:
    """A flag that the stock Trainer leaves as one string or splits into a list, depending on other flags."""
    value = flags.get(name)
    text = " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value or "")
    return text.replace(",", " ").split()


def layout(folder: Path, flags: Mapping[str, Any], families: Sequence[Family], world_size: int | None) -> Layout:
    """`world_size` is what the name of the generators' file says."""

    def degree(flag: str, axis: str = "") -> int:
        named = (family.degree(axis) for family in families if axis)
        return int(max(1, flags.get(f"{flag}_parallel_degree", 1), *named))

    tensor, pipeline, sharding = degree("tensor", "tp"), degree("pipeline", "pp"), degree("sharding", "shard")
    sep = max(degree("sep"), degree("context"))
    others = tensor * pipeline * sharding * sep
    data = max((world_size or 1) // others, degree("data", "moe"))
    if data * others > 1 << 20:
        raise DamagedCheckpointError(f"{folder} claims to have been saved by {data * others} ranks.")
    stage = next((stage for stage in (1, 2, 3) if f"stage{stage}" in words(flags, "sharding")), 1) * (sharding > 1)
    middle = [("data", sharding), ("pipeline", pipeline)]
    middle = middle if flags.get("hybrid_parallel_topo_order") == "sharding_first" else middle[::-1]
    used = [name for name, size in (("data", data), *middle, ("sep", sep), ("tensor", tensor)) if size > 1]
    return Layout(
        world_size=data * others,
        data_parallel=data,
        sharding=sharding,
        sharding_stage=stage,
        split_param=stage == 1 and "split_param" in words(flags, "sharding_parallel_config"),
        expert_parallel=data if flags.get("use_expert_parallel") else 1,
        tensor_parallel=tensor,
        pipeline_parallel=pipeline,
        sep_parallel=sep,
        rank_order=tuple(name for name, _ in groupby(used)) if tensor * pipeline * sep > 1 else (),
    )
