"""Opening a folder that the stock Trainer or save_pretrained wrote, so that it loads like a checkpoint of ours."""

from pathlib import Path
from typing import Any

import paddle

from paddle_resume import lineage
from paddle_resume.core.layout import Layout
from paddle_resume.core.reads import is_master
from paddle_resume.distributed import ranks
from paddle_resume.engine.opened import Opened, Restored
from paddle_resume.errors import DamagedCheckpointError, listed
from paddle_resume.formats.stock import description, flags, folders, tensors, values
from paddle_resume.formats.stock.contents import Contents
from paddle_resume.formats.stock.description import Description
from paddle_resume.formats.stock.file_names import SCALER, SCHEDULER
from paddle_resume.formats.stock.placing import Reader
from paddle_resume.formats.stock.tensors import Files
from paddle_resume.formats.stock_checkpoint import StockCheckpoint
from paddle_resume.log import logger
from paddle_resume.state import generators, layout, rng, stock_model, topology
from paddle_resume.state.optimizer import OptimizerState
from paddle_resume.state.training import EXTRAS, RNG, TrainingState


def opened(state: TrainingState, path: Path, *, weights_only: bool) -> Opened:
    """Collective."""

    def survey() -> tuple[Description, Files]:
        found = description.describe(path)
        if not (weights_only or found.fault or found.has_optimizer) and state.optimizer_state():
            raise folders.only_weights(path)
        without_state = weights_only or (not found.fault and state.optimizer_state() is None)
        return found, tensors.needed_files(found, weights_only=without_state, adapter=state.model.adapter_only)

    found, files = ranks.from_first(survey)
    model = stock_model.described(state, files.layout)
    parsed = _read_between_ranks(files.paths)
    streams = [] if weights_only else ranks.from_first(lambda: _saved_generators(found, files.layout.world_size))
    reader = Reader(ranks.rank(), topology.tensor_seat().rank, layout.expert_seat(state.sharding).rank)
    with ranks.together():
        inventory = tensors.inventory(files, model, parsed)
        same_seats = files.layout.seats == state.layout.seats
        checkpoint = StockCheckpoint(found, files, inventory, model, reader if same_seats else None)
        present = {piece.name for piece in checkpoint.pieces("model")}
        state.model.find_base(present)
        saved, differed = ({}, set()) if weights_only else _values(state, checkpoint, streams)
    # Of an adapter's model, the files hold only what is trained.
    untrained = {name for name, tensor in state.model.tensors().items() if tensor.stop_gradient}
    omitted = untrained - present if state.model.adapter_only else set()
    if found.global_step is None:
        return Opened(checkpoint, Restored(path), saved, differed, omitted)
    restored = Restored(path, found.global_step, files.layout, checkpoint.manifest.metadata, stock=found)
    return Opened(checkpoint, restored, saved, differed, omitted)


def _read_between_ranks(paths: list[Path]) -> list[Contents]:
    """Collective. Each file is parsed by one rank. What travels is where the arrays lie, not the arrays."""
    count = ranks.world_size()
    shares = ranks.gathered(lambda: tensors.read_each(paths[ranks.rank() :: count]))
    return [shares[index % count][index // count] for index in range(len(paths))]


def _values(
    state: TrainingState, checkpoint: StockCheckpoint, everyone: list[rng.States]
) -> tuple[dict[str, Any], set[str]]:
    """As `TrainingState.values`, and the names of those that differed between ranks. What was not saved stays."""
    path, optimizer = checkpoint.path, state.optimizer_state()
    saved = state.values(optimizer)
    for name in ("hyperparameters", EXTRAS):
        saved.pop(name, None)
    if scheduler := values.state_dict(path / SCHEDULER):
        # A script's formula may read more than the step, and the file does not say whether this one does.
        formulas = (getattr(each.scheduler, "lr_lambda", None) for each in state.rates.schedules())
        is_pure = bool(lineage.package_of(next(formulas, None)))
        saved["schedulers"] = [{"state": scheduler, "forgotten": {}, "follows_formula": is_pure}]
    else:
        saved["schedulers"] = []
    scaler = values.state_dict(path / SCALER)
    if scaler and (lacking := saved["scaler"].keys() - scaler.keys()):
        raise DamagedCheckpointError(f"{path / SCALER} lacks {listed(sorted(lacking))}.")
    saved["scaler"] = scaler

    if optimizer:
        saved["without_gradient"] = _without_gradient(optimizer, checkpoint)

    streams, differed = _own_generators(state, checkpoint.manifest.layout, everyone)
    if streams:
        saved = {name: value for name, value in saved.items() if not name.startswith(RNG)}
    return saved | {RNG + name: value for name, value in streams.items()}, {RNG + name for name in differed}


def _without_gradient(optimizer: OptimizerState, checkpoint: StockCheckpoint) -> list[str] | None:
    """The stock loop zeroes gradients, so a parameter that has state has a gradient too, unless it releases them."""
    stateful = {piece.name for piece in checkpoint.pieces("optimizer") if not is_master(piece)}
    without = [name for name, piece in optimizer.weights().items() if piece.name not in stateful]
    if optimizer.kind != "SGD" and (trained := sorted(set(without) - set(optimizer.frozen()))):
        logger.warning(
            f"{checkpoint.path} holds no optimizer state for {listed(trained)}. That is right if they have never had a "
            "gradient. Their state starts afresh."
        )
    arguments = checkpoint.description.arguments
    options = (flags.words(arguments, f"{kind}_parallel_config") for kind in ("sharding", "pipeline"))
    if "remove_master_weight" in flags.words(arguments, "unified_checkpoint_config") and ranks.rank() == 0:
        logger.warning(f"{checkpoint.path} was saved with remove_master_weight, so any master weights are rounded.")
    released = arguments.get("release_grads") or any("enable_release_grads" in words for words in options)
    return None if released else without


def _saved_generators(found: Description, world_size: int) -> list[rng.States]:
    device = str(found.arguments.get("device", paddle.device.get_device())).partition(":")[0]
    if not (everyone := values.generators(found.path, world_size, device)):
        logger.warning(f"{found.path} holds no random generators, so dropout masks will not be the same.")
    return everyone


def _own_generators(state: TrainingState, was: Layout, everyone: list[rng.States]) -> tuple[rng.States, set[str]]:
    if not everyone:
        return {}, set()
    keeps_own = generators.keeps_streams(was, state.layout) and ranks.rank() < was.world_size
    differed = {name for name in rng.OFTEN_SHARED if len({rng.digest(each[name]) for each in everyone}) > 1}
    return everyone[ranks.rank() if keeps_own else 0], differed
