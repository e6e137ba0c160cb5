"""What a stock checkpoint is, and whether its save finished. Only names, headers and small files are read."""

import contextlib
import json
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec
import xxhash

from paddle_resume.core.layout import Layout
from paddle_resume.errors import DamagedCheckpointError, listed
from paddle_resume.formats.stock import files, flags, pickles
from paddle_resume.formats.stock.arrays import in_safetensors, parsing
from paddle_resume.formats.stock.file_names import (
    GENERATORS,
    LORA_CONFIG,
    SCALER,
    SCHEDULER,
    TRAINER_STATE,
    TRAINING_ARGS,
)
from paddle_resume.formats.stock.files import Family
from paddle_resume.formats.stock.sharding_io_format import MODEL_META, ModelMeta

EXPORTED = "exported.txt"  # marks an export of ours, and names the data order that its run had

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class _TrainerState(msgspec.Struct):
    global_step: _Count
    epoch: Annotated[float, msgspec.Meta(ge=0, le=1e6)] | None = None
    max_steps: _Count = 0
    consumed_samples: _Count | None = None
    best_metric: float | None = None
    best_model_checkpoint: str | None = None
    log_history: list[dict[str, Any]] | None = None


@dataclass(frozen=True)
class Description:
    """Of a folder with a `fault`, the rest is what could be made out."""

    path: Path
    format: str = "default"  # or "sharding_io" or "unified"
    adapter: bool = False  # the weights are only an adapter's
    has_optimizer: bool = False
    layout: Layout | None = None
    trainer_state: dict[str, Any] = field(default_factory=dict)
    arguments: dict[str, Any] = field(default_factory=dict)  # the flags in training_args.bin, as JSON values
    fingerprint: str = ""  # tells this save from another of the same step
    fault: DamagedCheckpointError | None = None  # why it is half-written or damaged

    @property
    def global_step(self) -> int | None:
        return self.trainer_state.get("global_step")

    @property
    def consumed_samples(self) -> int | None:
        return self.trainer_state.get("consumed_samples") or None

    @property
    def log_history(self) -> list[dict[str, Any]]:
        return self.trainer_state.get("log_history") or []

    @property
    def best(self) -> dict[str, Any] | None:
        """The name and the metric of the best checkpoint so far, as in the metadata of a manifest."""
        if not (path := self.trainer_state.get("best_model_checkpoint")):
            return None
        return {"name": Path(path).name, "metric": self.trainer_state.get("best_metric")}


def describe(folder: Path) -> Description:
    """Never raises for what the folder holds or lacks."""
    found = Description(folder, fingerprint=fingerprint(folder))
    try:
        for learnt in _survey(folder):
            found = replace(found, **learnt)
    except DamagedCheckpointError as fault:
        return replace(found, fault=fault)
    return found


def fingerprint(folder: Path) -> str:
    """The state holds the step. The flags hold --logging_dir, which by default has the time of the launch in it."""
    digest = xxhash.xxh3_64()
    for path in (folder / TRAINER_STATE, folder / TRAINING_ARGS):
        with contextlib.suppress(DamagedCheckpointError), parsing(path):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def exported_order(folder: Path) -> str | None:
    """None if the folder is no export."""
    with (
        contextlib.suppress(DamagedCheckpointError),
        parsing(folder / EXPORTED),
        (folder / EXPORTED).open("rb") as file,
    ):
        return file.read(100).decode(errors="replace").strip()
    return None


def listing(folder: Path) -> set[str]:
    try:
        return set(os.listdir(folder))
    except (OSError, ValueError) as error:
        raise DamagedCheckpointError(f"{folder} cannot be listed: {error}.") from error


def _survey(folder: Path) -> Iterator[dict[str, Any]]:
    """Fields of the description, as they become known."""
    names = listing(folder)
    yield {"has_optimizer": any(name.startswith("optimizer") for name in names)}
    with parsing(folder / TRAINER_STATE):
        # Python's JSON may hold NaN, which msgspec does not parse.
        msgspec.convert(state := json.loads((folder / TRAINER_STATE).read_bytes()), _TrainerState)
    yield {"trainer_state": state}
    arguments = flags.read(folder)
    yield {"arguments": arguments}
    if (weights := files.weights(folder, names)) is None:
        raise DamagedCheckpointError(f"{folder} holds no weights.")
    form = "sharding_io" if MODEL_META in names else "default" if weights.is_pickled else "unified"
    yield {"format": form, "adapter": weights.stem in files.ADAPTERS or LORA_CONFIG in names}
    optimizer, masters = (files.find(folder, names, stem) for stem in ("optimizer", "master_weights"))
    families = [family for family in (weights, optimizer, masters) if family]
    world_size = max((int(match[1] or 1) for match in map(GENERATORS.fullmatch, names) if match), default=None)
    layout = flags.layout(folder, arguments, families, world_size)
    yield {"layout": layout}

    for family in families:
        check_files(folder, family, layout)
    if optimizer is not None:
        _check_company(folder, names, arguments, optimizer)
    elif SCHEDULER in names or arguments.get("ignore_save_lr_and_optim") is False:
        raise DamagedCheckpointError(f"{folder} lacks the optimizer's files: its save did not finish.")
    if form == "sharding_io":
        ModelMeta(folder)


def check_files(folder: Path, family: Family, layout: Layout | None) -> None:
    """Raise if a rank's file is missing or cut short."""
    degrees = layout and {
        "tp": layout.tensor_parallel,
        "pp": layout.pipeline_parallel,
        "shard": layout.sharding,
        "moe": layout.expert_parallel,
    }
    if family.seats and (absent := family.absent(degrees or {})):
        raise DamagedCheckpointError(f"{folder} lacks {listed(absent)}: its save did not finish.")
    for name in family.seats:
        (in_safetensors if name.endswith(".safetensors") else pickles.check_ending)(folder / name)


def _check_company(folder: Path, names: Collection[str], arguments: dict[str, Any], optimizer: Family) -> None:
    """The files that come with an optimizer's."""
    small = {SCHEDULER, *filter(GENERATORS.fullmatch, names)}
    if SCALER in names or (arguments.get("fp16") and (optimizer.is_pickled or arguments.get("unified_checkpoint"))):
        small.add(SCALER)
    for name in sorted(small):
        pickles.check_ending(folder / name)
    if not arguments and any(seat.shard is not None or seat.moe is not None for seat in optimizer.seats.values()):
        raise DamagedCheckpointError(
            f"{folder / TRAINING_ARGS} is missing, and only it tells how the state was sharded."
        )
    skipped = "skip_save_model_weight" in flags.words(arguments, "unified_checkpoint_config")
    if optimizer.promises_masters and not skipped and not any(name.startswith("master_weights") for name in names):
        raise DamagedCheckpointError(f"{folder} lacks the master weights that its index promises.")
