"""This module knows what the hosts call their files, which of them hold tensors, and which rank wrote each."""

import json
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from paddle_resume.core.manifest import Count
from paddle_resume.core.pieces import MAX_DIMENSIONS
from paddle_resume.errors import DamagedCheckpointError, IncompatibleCheckpointError, listed
from paddle_resume.formats.stock.arrays import parsing
from paddle_resume.formats.stock.flex_metadata import list_data_files

TRAINER_STATE = "trainer_state.json"
PICKLED_STATE = "trainer_state.bin"  # what PaddleFormers writes in its place
TRAINER_STATES = (PICKLED_STATE, TRAINER_STATE)
TRAINING_ARGS = "training_args.bin"
SCHEDULER = "scheduler.pdparams"
SCALER = "scaler.pdparams"
LORA_CONFIG = "lora_config.json"
MODEL_META = "model_meta.json"
EXPORTED = "exported.txt"  # marks an export of ours, and names the data order that its run had
GENERATORS = re.compile(r"rng_state(?:_([1-9][0-9]{0,5}))?\.pth")
# The folders of a flex checkpoint, by the stem that the other formats have for the same state.
FLEX_FOLDERS = {"model_state": "model_state", "optimizer": "optimizer_state", "master_weights": "master_weight"}

ADAPTERS = ("peft_model", *(f"{kind}_model_state" for kind in ("lora", "vera", "lokr", "prefix")))
_MODELS = ("model", "model_state")
_SUFFIX = r"(?:\.(?=[a-z])(?:tp([0-9]{2,4})_?)?(?:pp([0-9]{2,4})_?)?(?:shard([0-9]{2,4})_?)?(?:moe([0-9]{2,4}))?)?"

WEIGHTS_ONLY_ADVICE = (
    "To start a new run from its weights, open it with from_pretrained, "
    "or pass its path together with --ignore_load_lr_and_optim true."
)


def generators_name(world_size: int) -> str:
    return "rng_state.pth" if world_size == 1 else f"rng_state_{world_size}.pth"


def own_generators_name(rank: int) -> str:
    """Return the name of a rank's generators under PaddleFormers, where each rank writes a file."""
    return f"rng_state_{rank}.pth"


def trainer_state_in(folder: Path) -> Path:
    return folder / (PICKLED_STATE if os.path.lexists(folder / PICKLED_STATE) else TRAINER_STATE)


def name_in_checkpoint(path: Path) -> str:
    """Return the path of a tensor file from its checkpoint's folder on."""
    return f"{path.parent.name}/{path.name}" if path.suffix in (".distcp", ".metadata") else path.name


def list_names(folder: Path) -> set[str]:
    """Return the names in a folder that must exist."""
    try:
        return set(os.listdir(folder))
    except (OSError, ValueError) as error:
        raise DamagedCheckpointError(f"{folder} cannot be listed: {error}.") from error


def _has(folder: Path, *patterns: str) -> bool:
    try:
        return any(any(folder.glob(pattern)) for pattern in patterns)
    except (OSError, ValueError):
        return False


def has_weights(folder: Path) -> bool:
    return _has(
        folder, "*model*.pdparams", "*model*.safetensors", "master_weights*.safetensors", "model_state/*.distcp"
    )


def has_more_than_weights(folder: Path) -> bool:
    """Return True if the stock Trainer was saving a checkpoint here. save_model and save_state write no such file."""
    return _has(folder, "rng_state*.pth", "optimizer*.pdopt", "optimizer*.safetensors", "optimizer_state/*")


def only_weights(folder: Path) -> IncompatibleCheckpointError:
    """Return the error for a resume from a folder that has no optimizer state."""
    return IncompatibleCheckpointError(
        f"{folder} holds only weights, and no optimizer state to resume from. {WEIGHTS_ONLY_ADVICE}"
    )


class Coordinates(NamedTuple):
    """The ranks that a file's name gives on each parallel axis. None means that the file is for all ranks of it."""

    tp: int | None = None
    pp: int | None = None
    shard: int | None = None
    moe: int | None = None

    def __str__(self) -> str:
        return "_".join(f"{axis}{rank:02}" for axis, rank in self._asdict().items() if rank is not None)


@dataclass(frozen=True)
class FileGroup:
    """The files that hold one kind of state between them: the weights, the optimizer's, or the master weights."""

    stem: str
    files: dict[str, Coordinates]
    index: Mapping[str, str] | None = None  # the file of each tensor, if the group has an index
    promises_masters: bool = False  # the index says that master weights were saved too
    metadata: str | None = None  # the file that says where the arrays belong, in a flex checkpoint

    @property
    def is_pickled(self) -> bool:
        return not any(name.endswith(".safetensors") for name in self.files)

    def degree(self, axis: str) -> int:
        """Return the number of ranks on an axis, as far as the files' names show."""
        return 1 + max((getattr(coords, axis) or 0 for coords in self.files.values()), default=0)

    def find_missing(self, degrees: Mapping[str, int]) -> list[str]:
        """Return the names of the files that other ranks should have written beside these."""
        first, first_coords = next(iter(self.files.items()))
        axes = [
            [None] if rank is None else range(max(degrees.get(axis, 1), self.degree(axis)))
            for axis, rank in first_coords._asdict().items()
        ]
        present, missing = set(self.files.values()), []
        for coords in map(Coordinates._make, product(*axes)):
            if coords not in present:
                missing.append(f"{self.stem}.{coords}{Path(first).suffix}")
            if len(missing) > 1000:  # the degrees come from the checkpoint, and may be huge
                break
        return missing


def find_group(folder: Path, names: Collection[str], *stems: str) -> FileGroup | None:
    """Return the files of the first stem that has any. `names` are the folder's contents."""
    if flex := next((FLEX_FOLDERS[stem] for stem in stems if FLEX_FOLDERS.get(stem) in names), None):
        return _read_flex_group(folder / flex)
    for stem, extension in product(stems, ("safetensors", "pdparams", "pdopt")):
        if (index := f"{stem}.{extension}.index.json") in names and (group := _read_index(folder / index, stem)):
            return group
        pattern = re.compile(rf"{stem}{_SUFFIX}\.{extension}")
        matches = filter(None, map(pattern.fullmatch, sorted(names)))
        files = {match[0]: Coordinates(*(int(rank) if rank else None for rank in match.groups())) for match in matches}
        if len({tuple(rank is None for rank in coords) for coords in files.values()}) > 1:
            raise DamagedCheckpointError(f"{folder} mixes the files of two layouts: {listed(files)}.")
        if files:
            return FileGroup(stem, files)
        if any(re.fullmatch(rf"{stem}-[0-9]+-of-[0-9]+\.{extension}", name) for name in names):
            raise DamagedCheckpointError(f"{folder / index} is missing.")
    return None


def _read_flex_group(folder: Path) -> FileGroup:
    found = sorted(name for name in list_names(folder) if name.endswith(".metadata") and not name.startswith("."))
    if len(found) > 1:
        raise DamagedCheckpointError(f"{folder} mixes the files of two saves: {listed(found)}.")
    path = folder / (found[0] if found else "0.metadata")
    return FileGroup(
        folder.name, dict.fromkeys(list_data_files(path), Coordinates()), metadata=name_in_checkpoint(path)
    )


def _read_index(path: Path, stem: str) -> FileGroup | None:
    with parsing(path):
        index = json.loads(path.read_bytes())
        # With ignore_merge_optimizer, an index may say no more than how the state is quantized.
        if (holders := index.get("weight_map")) is None:
            return None
        names = sorted(set(holders.values()))
        if outside := [name for name in names if Path(name).name != name or name in ("", "..")]:
            raise DamagedCheckpointError(f"{path} names files outside its folder: {listed(outside)}.")
        return FileGroup(stem, dict.fromkeys(names, Coordinates()), holders, bool(index.get("master_weights")))


def find_weights(folder: Path, names: Collection[str], *, adapter: bool | None = None) -> FileGroup | None:
    """Return the model's files or its adapter's. By default, prefer the adapter's."""
    # With skip_save_model_weight, an adapter's master weights go by the name of a model's weights.
    # A flex checkpoint holds the adapter and its base together.
    is_adapters = adapter is None or LORA_CONFIG in names or FLEX_FOLDERS["model_state"] in names
    return find_group(folder, names, *(_MODELS if adapter is False else ADAPTERS + _MODELS * is_adapters))


def list_tensor_files(folder: Path) -> list[tuple[Path, str, FileGroup]]:
    """Return each tensor file of the folder, with its section ("model" or "optimizer") and its group."""
    names = list_names(folder)
    groups = [("model", find_weights(folder, names))]
    groups += [("optimizer", find_group(folder, names, stem)) for stem in ("optimizer", "master_weights")]
    return [(folder / name, section, group) for section, group in groups if group for name in group.files]


class _ParameterMeta(msgspec.Struct, array_like=True):
    """The hosts add different things after the shape."""

    shape: Annotated[tuple[Count, ...], msgspec.Meta(max_length=MAX_DIMENSIONS)]


class PartMeta(msgspec.Struct):
    """What model_meta.json says of the part of the model on one tensor and pipeline rank."""

    structure_name_mapping: dict[str, str] = {}
    param_meta: dict[str, _ParameterMeta] = {}


class _ModelMeta(msgspec.Struct):
    sharding_metas: dict[str, PartMeta] = {}


def read_model_meta(folder: Path) -> dict[str, PartMeta]:
    """Return the entries of model_meta.json, which --save_sharded_model writes. A key reads like "tp00_pp01"."""
    with parsing(folder / MODEL_META):
        return msgspec.json.decode((folder / MODEL_META).read_bytes(), type=_ModelMeta).sharding_metas
