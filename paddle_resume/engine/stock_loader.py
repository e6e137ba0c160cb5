"""This module is the bridge between a host's files and the live model, so that they load like our checkpoints."""

from pathlib import Path
from typing import Any

import paddle

from paddle_resume import lineage
from paddle_resume.core.layout import Layout
from paddle_resume.core.reads import is_master
from paddle_resume.distributed.fleet import ranks
from paddle_resume.engine.opened import LoadOptions, Opened, Restored
from paddle_resume.errors import listed
from paddle_resume.formats import only_weights
from paddle_resume.formats.checkpoint import CONFIG, read_json_object
from paddle_resume.formats.stock import STOCK, StockCheckpoint, description, tensors, values
from paddle_resume.formats.stock.description import Description, NeededFiles
from paddle_resume.formats.stock.placing import LoadingRank
from paddle_resume.formats.stock.tensors import FileContents, Model
from paddle_resume.log import logger
from paddle_resume.state import rng, stock_model, topology
from paddle_resume.state.optimizer import OptimizerState
from paddle_resume.state.training import EXTRAS, RNG, TrainingState


def opened(state: TrainingState, path: Path, options: LoadOptions) -> Opened:
    """Open a folder that the stock Trainer or save_pretrained wrote, for a load into `state`. Call on all ranks."""

    def select() -> NeededFiles:
        found = description.describe(path)
        weights_only = options.weights_only or (options.new_run and _is_only_weights(found))
        if not (weights_only or found.fault or found.has_optimizer) and state.optimizer_state():
            raise only_weights(path)
        without_state = weights_only or (not found.fault and state.optimizer_state() is None)
        return description.select_files(found, weights_only=without_state, adapter=state.model.adapter_only)

    files = ranks.from_first(select)
    found = files.description
    model = stock_model.describe_model(state, files.layout)
    parsed = _parse_between_ranks(files.paths)
    streams = ranks.from_first(lambda: _read_generators(found, files.layout.world_size)) if options.resumes else []
    loader = LoadingRank(ranks.rank(), topology.tensor_parallel().rank, topology.expert_parallel(state.sharding).rank)
    with ranks.together():
        same_roles = files.layout.rank_roles == state.layout.rank_roles
        _shrink_to_saved_vocabulary(model, files, parsed)
        checkpoint = StockCheckpoint(files, parsed, model, loader if same_roles else None)
        present = {piece.name for piece in checkpoint.pieces("model")}
        state.model.find_base(present)
        saved, differed = _read_values(state, checkpoint, streams) if options.resumes else ({}, set())
    # Of an adapter's model, the files hold only what is trained.
    untrained = {name for name, tensor in state.model.tensors().items() if tensor.stop_gradient}
    omitted = untrained - present if state.model.adapter_only else set()
    if found.global_step is None:
        return Opened(checkpoint, Restored(path), saved, differed, omitted, not files.weights_only)
    restored = Restored(path, found.global_step, files.layout, checkpoint.manifest.metadata, stock=found)
    return Opened(checkpoint, restored, saved, differed, omitted, not files.weights_only)


def _is_only_weights(found: Description) -> bool:
    """Return True if no optimizer's state was meant to be saved. A checkpoint that has lost its own is damaged."""
    return not found.has_optimizer and not (found.fault and STOCK.claims(found.path))


def _shrink_to_saved_vocabulary(model: Model, files: NeededFiles, parsed: dict[str, FileContents]) -> None:
    """Give the model's tensors their saved shapes if the vocabulary has grown, or their parts would not be joined."""
    degree, size = files.layout.tensor_parallel, read_json_object(files.description.path / CONFIG).get("vocab_size")
    if degree == 1 or not isinstance(size, int):
        return
    smaller = {
        name: (rule.axis, (*shape[: rule.axis], size, *shape[rule.axis + 1 :]))
        for name, rule in model.rules.items()
        if (shape := model.shapes.get(name)) and len(rule.blocks) == 1 and shape[rule.axis] > size
    }
    for (alias, rank), local in tensors.take_inventory(files, parsed, model).shapes.items() if smaller else ():
        if (name := model.aliases.get(alias, alias)) in smaller:
            axis, whole = smaller[name]
            count = 1 if rank is None else degree
            if tuple(each * count if at == axis else each for at, each in enumerate(local)) == whole:
                model.shapes[name] = whole


def _parse_between_ranks(paths: list[Path]) -> dict[str, FileContents]:
    """Have each file parsed by one rank, and share where its arrays lie. Call on all ranks."""
    own = paths[ranks.rank() :: ranks.world_size()]
    shares = ranks.gathered(lambda: tensors.parse_files(own))
    return {name: contents for share in shares for name, contents in share.items()}


def _read_values(
    state: TrainingState, checkpoint: StockCheckpoint, everyone: list[rng.States]
) -> tuple[dict[str, Any], set[str]]:
    """Return the values to restore, named as by `TrainingState.values`, and the names that differed between ranks.

    A value that the stock Trainer does not save keeps its live state.
    """
    optimizer = state.optimizer_state()
    saved = state.values(optimizer)
    for name in ("hyperparameters", EXTRAS):
        saved.pop(name, None)
    if scheduler := checkpoint.read_scheduler():
        # A script's formula may read more than the step, and the file does not say whether this one does.
        formulas = (getattr(each.scheduler, "lr_lambda", None) for each in state.rates.schedules())
        is_pure = bool(lineage.package_of(next(formulas, None)))
        saved["schedulers"] = [{"state": scheduler, "forgotten": {}, "follows_formula": is_pure}]
    else:
        saved["schedulers"] = []
    saved["scaler"] = checkpoint.read_scaler(saved["scaler"])

    if optimizer:
        saved["without_gradient"] = _find_without_gradient(optimizer, checkpoint)

    streams, differed = _choose_generators(state, checkpoint.manifest.layout, everyone)
    if streams:
        saved = {name: value for name, value in saved.items() if not name.startswith(RNG)}
    return saved | {RNG + name: value for name, value in streams.items()}, {RNG + name for name in differed}


def _find_without_gradient(optimizer: OptimizerState, checkpoint: StockCheckpoint) -> list[str] | None:
    """Return the parameters that had no gradient at the save, or None if the run released its gradients.

    The stock loop only zeroes gradients, so a parameter that has optimizer state has a gradient too.
    """
    stateful = {piece.name for piece in checkpoint.pieces("optimizer") if not is_master(piece)}
    without = [name for name, piece in optimizer.weights().items() if piece.name not in stateful]
    if optimizer.kind != "SGD" and (trained := sorted(set(without) - set(optimizer.frozen()))):
        logger.warning(
            f"{checkpoint.path} holds no optimizer state for {listed(trained)}. That is right if they have never had a "
            "gradient. Their state starts afresh."
        )
    arguments = checkpoint.description.arguments
    options = (values.split_flag(arguments, f"{kind}_parallel_config") for kind in ("sharding", "pipeline"))
    if "remove_master_weight" in values.split_flag(arguments, "unified_checkpoint_config") and ranks.rank() == 0:
        logger.warning(f"{checkpoint.path} was saved with remove_master_weight, so any master weights are rounded.")
    layout = checkpoint.manifest.layout
    applying = ["release_grads"] + ["sd_release_grads"] * (layout.sharding > 1)
    applying += ["pp_release_grads"] * (layout.pipeline_parallel > 1)
    released = any(map(arguments.get, applying)) or any("enable_release_grads" in words for words in options)
    return None if released else without


def _read_generators(found: Description, world_size: int) -> list[rng.States]:
    device = str(found.arguments.get("device", paddle.device.get_device())).partition(":")[0]
    if not (everyone := values.read_generators(found.path, world_size, device, rng.is_unused)):
        logger.warning(f"{found.path} holds no random generators, so dropout masks will not be the same.")
    return everyone


def _choose_generators(state: TrainingState, was: Layout, everyone: list[rng.States]) -> tuple[rng.States, set[str]]:
    """Return this rank's generators, or rank 0's if its role changed, and the names that differed between ranks."""
    if not everyone:
        return {}, set()
    keeps_own = rng.keeps_streams(was, state.layout) and ranks.rank() < was.world_size
    differed = {name for name in rng.OFTEN_SHARED if len({rng.digest(each[name]) for each in everyone}) > 1}
    return everyone[ranks.rank() if keeps_own else 0], differed
