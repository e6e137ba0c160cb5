"""This module says what a stock checkpoint is, whether its save finished, and which of its files a load needs.

It reads only names, headers and small files.
"""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import msgspec
import xxhash

from paddle_resume.core.layout import Layout
from paddle_resume.core.manifest import Count
from paddle_resume.errors import CheckpointError, DamagedCheckpointError, IncompatibleCheckpointError, listed
from paddle_resume.formats.stock import files, pickles
from paddle_resume.formats.stock.arrays import parsing, read_safetensors_header
from paddle_resume.formats.stock.files import MODEL_META, SCALER, SCHEDULER, TRAINING_ARGS, FileGroup
from paddle_resume.formats.stock.values import is_paddleformers, read_flags, read_trainer_state, split_flag


class _TrainerState(msgspec.Struct):
    """The entries of trainer_state.json that a resume uses, with their types and bounds."""

    global_step: Count
    epoch: Annotated[float, msgspec.Meta(ge=0, le=1e6)] | None = None
    max_steps: Count = 0
    consumed_samples: Count | None = None
    best_metric: float | None = None
    best_model_checkpoint: str | None = None
    log_history: list[dict[str, Any]] | None = None


@dataclass(frozen=True)
class Description:
    """What a folder of the stock Trainer holds. If it has a `fault`, the other fields are what could be made out."""

    path: Path
    format: str = "default"  # or "sharding_io", "unified" or "flex"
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
    def has_transposed_weights(self) -> bool:
        """True if PaddleFormers stored the weights of linear layers as Hugging Face does."""
        is_flex = self.arguments.get("save_checkpoint_format") == "flex_checkpoint"
        return bool(self.arguments.get("save_to_hf")) and not is_flex and exported_order(self.path) is None

    @property
    def has_unjoined_slices(self) -> bool:
        """True if a unified checkpoint has split_param's slices. PaddleFormers joins them only under the older flag."""
        is_joined = "split_param" in split_flag(self.arguments, "sharding_parallel_config")
        return bool(self.layout and self.layout.split_param) and not is_joined and exported_order(self.path) is None

    @property
    def best(self) -> dict[str, Any] | None:
        """The name and the metric of the best checkpoint so far, as in the metadata of a manifest."""
        if not (path := self.trainer_state.get("best_model_checkpoint")):
            return None
        return {"name": Path(path).name, "metric": self.trainer_state.get("best_metric")}

    @property
    def metadata(self) -> dict[str, Any]:
        """What the metadata of a manifest would say of this save."""
        return {"consumed_samples": self.consumed_samples, "best": self.best, "arguments": self.arguments}


def describe(folder: Path) -> Description:
    """Describe a folder of the stock Trainer. Damage sets the result's `fault`, and is not raised."""
    known: dict[str, Any] = {"fingerprint": fingerprint(folder)}
    try:
        _examine(folder, known)
    except DamagedCheckpointError as fault:
        known["fault"] = fault
    return Description(folder, **known)


def fingerprint(folder: Path) -> str:
    """Hash the Trainer's state, which holds the step, and the flags, whose --logging_dir holds the launch's time."""
    digest = xxhash.xxh3_64()
    for path in (files.trainer_state_in(folder), folder / TRAINING_ARGS):
        with contextlib.suppress(CheckpointError), parsing(path):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def exported_order(folder: Path) -> str | None:
    """Return the data order of the run that the folder was exported from, or None if it is no export."""
    path = folder / files.EXPORTED
    with contextlib.suppress(DamagedCheckpointError), parsing(path), path.open("rb") as file:
        return file.read(100).decode(errors="replace").strip()
    return None


def _examine(folder: Path, known: dict[str, Any]) -> None:
    """Add the fields of a `Description` to `known` as they are found, and raise at the first sign of damage."""
    names = files.list_names(folder)
    known["has_optimizer"] = any(name.startswith("optimizer") for name in names)
    with parsing(files.trainer_state_in(folder)):
        msgspec.convert(state := read_trainer_state(folder), _TrainerState)
    known["trainer_state"] = state
    known["arguments"] = arguments = read_flags(folder)
    if (weights := files.find_weights(folder, names)) is None:
        raise DamagedCheckpointError(f"{folder} holds no weights.")
    known["format"] = _name_format(weights, names)
    known["adapter"] = weights.stem in files.ADAPTERS or files.LORA_CONFIG in names
    optimizer, masters = (files.find_group(folder, names, stem) for stem in ("optimizer", "master_weights"))
    groups = [group for group in (weights, optimizer, masters) if group]
    generators = () if is_paddleformers(arguments) else map(files.GENERATORS.fullmatch, names)
    world_size = max((int(match[1] or 1) for match in generators if match), default=None)
    known["layout"] = layout = _infer_layout(folder, arguments, groups, world_size)

    for group in groups:
        _check_group(folder, group, layout)
    if optimizer is not None:
        _check_beside_optimizer(folder, names, arguments, optimizer, layout)
    elif SCHEDULER in names or arguments.get("ignore_save_lr_and_optim") is False:
        raise DamagedCheckpointError(f"{folder} lacks the optimizer's files: its save did not finish.")
    if MODEL_META in names:
        files.read_model_meta(folder)


def _name_format(weights: FileGroup, names: Collection[str]) -> str:
    if weights.metadata:
        return "flex"
    return "sharding_io" if MODEL_META in names else "default" if weights.is_pickled else "unified"


def _infer_layout(
    folder: Path, flags: Mapping[str, Any], groups: Sequence[FileGroup], world_size: int | None
) -> Layout:
    """Work the layout out from the flags and the files' names. `world_size` is from that of the generators' file."""

    def degree(flag: str, axis: str = "") -> int:
        named = (group.degree(axis) for group in groups if axis)
        return int(max(1, flags.get(f"{flag}_parallel_degree", 1), *named))

    tensor, pipeline, sharding = degree("tensor", "tp"), degree("pipeline", "pp"), degree("sharding", "shard")
    sep = max(degree("sep"), degree("context"))
    others = tensor * pipeline * sharding * sep
    data = max((world_size or 1) // others, degree("data", "moe"))
    if data * others > 1 << 20:
        raise DamagedCheckpointError(f"{folder} claims to have been saved by {data * others} ranks.")
    experts = flags.get("expert_model_parallel_size", 1)
    is_split = flags.get("split_param") or "split_param" in split_flag(flags, "sharding_parallel_config")
    stage = next((stage for stage in (1, 2, 3) if f"stage{stage}" in split_flag(flags, "sharding")), 1) * (sharding > 1)
    middle = [("data", sharding), ("pipeline", pipeline)]
    middle = middle if flags.get("hybrid_parallel_topo_order") == "sharding_first" else middle[::-1]
    used = [name for name, size in (("data", data), *middle, ("sep", sep), ("tensor", tensor)) if size > 1]
    return Layout(
        world_size=data * others,
        data_parallel=data,
        sharding=sharding,
        sharding_stage=stage,
        split_param=stage == 1 and bool(is_split),
        expert_parallel=experts if experts > 1 else data if flags.get("use_expert_parallel") else 1,
        tensor_parallel=tensor,
        pipeline_parallel=pipeline,
        sep_parallel=sep,
        rank_order=tuple(name for name, _ in groupby(used)) if tensor * pipeline * sep > 1 else (),
    )


def check_ending(path: Path) -> None:
    """Raise if a tensor file is missing or cut short."""
    (read_safetensors_header if path.suffix == ".safetensors" else pickles.check_ending)(path)


def _check_group(folder: Path, group: FileGroup, layout: Layout) -> None:
    """Raise if any rank's file is missing or cut short."""
    degrees = {
        "tp": layout.tensor_parallel,
        "pp": layout.pipeline_parallel,
        "shard": layout.sharding,
        "moe": layout.expert_parallel,
    }
    if group.files and (missing := group.find_missing(degrees)):
        raise DamagedCheckpointError(f"{folder} lacks {listed(missing)}: its save did not finish.")
    for name in group.files:
        check_ending(folder / name)


def _check_beside_optimizer(
    folder: Path, names: Collection[str], arguments: dict[str, Any], optimizer: FileGroup, layout: Layout
) -> None:
    """Raise if a file that a resume needs beside the optimizer's is missing or cut short."""
    small = {SCHEDULER, *filter(files.GENERATORS.fullmatch, names)}
    if is_paddleformers(arguments) and arguments.get("save_rng_states") and exported_order(folder) is None:
        small.update(map(files.own_generators_name, range(layout.world_size)))
    if SCALER in names or (arguments.get("fp16") and (optimizer.is_pickled or arguments.get("unified_checkpoint"))):
        small.add(SCALER)
    for name in sorted(small):
        pickles.check_ending(folder / name)
    if not arguments and any(each.shard is not None or each.moe is not None for each in optimizer.files.values()):
        raise DamagedCheckpointError(
            f"{folder / TRAINING_ARGS} is missing, and only it tells how the state was sharded."
        )
    if optimizer.metadata and not arguments:
        raise DamagedCheckpointError(f"{folder / TRAINING_ARGS} is missing, and only it tells the layout.")
    if optimizer.metadata and files.FLEX_FOLDERS["master_weights"] not in names:
        raise DamagedCheckpointError(f"{folder} lacks {files.FLEX_FOLDERS['master_weights']}: its save did not finish.")
    skipped = "skip_save_model_weight" in split_flag(arguments, "unified_checkpoint_config")
    # PaddleFormers promises them even for float32 weights, which have none.
    skipped |= is_paddleformers(arguments) and arguments.get("fp16_opt_level") != "O2"
    if optimizer.promises_masters and not skipped and not any(name.startswith("master_weights") for name in names):
        raise DamagedCheckpointError(f"{folder} lacks the master weights that its index promises.")


@dataclass(frozen=True)
class NeededFiles:
    """The tensor files that a load needs. All of them are there."""

    description: Description
    layout: Layout
    weights: FileGroup
    optimizer: FileGroup | None
    masters: FileGroup | None
    has_meta: bool
    weights_only: bool

    @property
    def groups(self) -> list[FileGroup]:
        return [group for group in (self.weights, self.optimizer, self.masters) if group]

    @property
    def paths(self) -> list[Path]:
        return [
            self.description.path / name for group in self.groups for name in (group.metadata, *group.files) if name
        ]


def select_files(found: Description, *, weights_only: bool, adapter: bool | None = None) -> NeededFiles:
    """Return the files that a load needs, or raise if any is damaged. With `weights_only`, the others may be."""
    folder, names = found.path, files.list_names(found.path)
    if found.fault and not weights_only:
        raise found.fault
    if (weights := files.find_weights(folder, names, adapter=adapter)) is None:
        raise _explain_no_weights(found, files.find_weights(folder, names), adapter=adapter)
    has_meta = MODEL_META in names
    # --save_sharded_model may leave the weights out, in favour of the master weights in the optimizer's files.
    optimizer = files.find_group(folder, names, "optimizer") if not weights_only or has_meta else None
    masters = None if weights_only else files.find_group(folder, names, "master_weights")
    if found.format == "sharding_io" and found.arguments.get("expert_model_parallel_size", 1) > 1:
        raise IncompatibleCheckpointError(
            f"{folder} does not say which rank's experts its optimizer files hold. Resume with the stock Trainer, "
            "and save once with --save_checkpoint_format flex_checkpoint."
        )
    layout = found.layout or _infer_layout(folder, found.arguments, [weights], None)
    needed = NeededFiles(found, layout, weights, optimizer, masters, has_meta, weights_only)
    for group in needed.groups if weights_only else ():
        _check_group(folder, group, layout)
    return needed


def _explain_no_weights(found: Description, other: FileGroup | None, *, adapter: bool | None) -> CheckpointError:
    if other is None and found.fault and found.trainer_state:
        return found.fault
    if other is None:
        problem = "holds no weights under a name that the stock Trainer uses. Open them with from_pretrained"
    elif adapter:
        problem = "holds a whole model, and this run trains an adapter. Open it as the base with from_pretrained"
    else:
        problem = (
            "holds only an adapter. Wrap the model as the run that saved it did. PiSSA and LoRA-GA also rewrite the "
            "base model, so finish such a run with the stock Trainer"
        )
    return IncompatibleCheckpointError(f"{found.path} {problem}.")
