"""Loading: read, plan, restore."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from paddle_resume.errors import DamagedCheckpointError, IncompatibleCheckpointError, listed
from paddle_resume.log import logger
from paddle_resume.plan.layout import Layout
from paddle_resume.plan.pieces import Key, Piece
from paddle_resume.plan.reads import misfits
from paddle_resume.plan.writes import ambiguous_experts, identified
from paddle_resume.sharding_io.reading import read_tensors
from paddle_resume.sharding_io.saving import EXTRA
from paddle_resume.state import ranks, rng
from paddle_resume.state.optimizer import OWN_VALUE, OptimizerState
from paddle_resume.state.tensors import Live, assign, code_of_array, from_raw
from paddle_resume.state.training import REQUIRED_VALUES, RNG, TrainingState
from paddle_resume.stock import folders
from paddle_resume.stock.weights import read_weights
from paddle_resume.store import catalog, values
from paddle_resume.store.checkpoint import Checkpoint
from paddle_resume.store.locate import Located, locate

_OPTIMIZER_ADVICE = "Use the optimizer that saved it, or pass --ignore_load_lr_and_optim true to load only the weights."


@dataclass(frozen=True)
class Restored:
    """What `ShardingIO.load` loaded. A folder from another tool has no step and no layout."""

    path: Path
    step: int | None = None
    layout: Layout | None = None  # of the run that saved it
    metadata: dict[str, Any] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)  # this rank's own, or rank 0's on another number of ranks


def find(path: Path, *, weights_only: bool, missing_ok: bool, hint: Path | None = None) -> Located:
    """Rank 0 looks, so that all ranks reach one decision."""
    located = Located([])
    with ranks.together():
        if ranks.rank() == 0:
            located = locate(path, weights_only=weights_only, missing_ok=missing_ok, hint=hint)
    return ranks.gather(located)[0]


def load(
    state: TrainingState,
    located: Located,
    *,
    weights_only: bool,
    check: Callable[[Restored], None] | None,
) -> Restored | None:
    """Load the first sound checkpoint. A later one overwrites all that a damaged one had set."""
    faults = []
    for path in located.paths:
        try:
            if located.foreign:
                return _load_foreign(state, path)
            restored = _load_ours(state, path, weights_only, check)
            if ranks.rank() == 0 and not weights_only:
                catalog.note_damage(path, None)
            return restored
        except DamagedCheckpointError as fault:
            if ranks.rank() == 0 and not located.foreign:
                catalog.note_damage(path, fault)
            if located.run is None:
                advice = f'Pass another checkpoint, or {path.parent} or "auto" to take the newest sound one.'
                raise DamagedCheckpointError(f"{fault} {advice}") from fault
            catalog.warn_damaged(path, fault)
            faults.append(fault)
    if located.run is not None:
        raise catalog.all_damaged(located.run, faults)
    return None


def _load_ours(
    state: TrainingState, path: Path, weights_only: bool, check: Callable[[Restored], None] | None
) -> Restored:
    with ranks.together():
        checkpoint = Checkpoint(path)
        manifest = checkpoint.manifest
        optimizer = state.optimizer_state()
        loaded_optimizer = None if weights_only else optimizer
        if loaded_optimizer and manifest.optimizer is None:
            raise folders.only_weights(path)
        if ranks.rank() == 0:
            checkpoint.check_sizes()
            if state.model.adapter_only:
                # It may hold base weights that an older checkpoint would not overwrite. Adapters are small.
                checkpoint.check_bytes()
        saved = {} if weights_only else _read_values(checkpoint)
        extra = {name.removeprefix(EXTRA): value for name, value in saved.items() if name.startswith(EXTRA)}
        restored = Restored(path, manifest.global_step, manifest.layout, manifest.metadata, extra)
        if check:
            check(restored)
        state.model.find_base({piece.name for piece in checkpoint.pieces("model")})
        lives = state.weights()

    needed = [piece for pieces in ranks.gather([live.piece for live in lives]) for piece in pieces]
    ambiguous = ambiguous_experts(needed)
    if lines := misfits(checkpoint.pieces("model"), (identified(piece, ambiguous) for piece in needed)):
        raise _misfit(path, "model", lines, "Build the model that saved it.")
    if loaded_optimizer:
        lives += _fit_optimizer(checkpoint, loaded_optimizer, lives, ambiguous)

    with ranks.together():
        sources = [(_source(checkpoint, identified(live.piece, ambiguous)), live) for live in lives]
        read_tensors(checkpoint, sources)
    # Only now that every rank has sound tensors, since another checkpoint might not overwrite all of this.
    with ranks.together():
        state.model.loaded()
        if not weights_only:
            state.set_values(optimizer, saved)
        elif optimizer:
            optimizer.follow_weights()
        if ranks.rank() == 0 and (changed := checkpoint.changed_side_files()):
            logger.warning(f"In {path}, {listed(changed)} changed since the save. A resume does not read them.")
    if not weights_only:
        _restore_rng(checkpoint, saved)
    return restored


def _misfit(path: Path, what: str, lines: list[str], advice: str) -> IncompatibleCheckpointError:
    return IncompatibleCheckpointError("\n  ".join([f"{path} does not fit this {what}:", *lines]) + f"\n{advice}")


def _fit_optimizer(
    checkpoint: Checkpoint, optimizer: OptimizerState, weights: list[Live], ambiguous: set[str]
) -> list[Live]:
    """Make the optimizer's state for the parameters that had any, and check that it is what was saved."""
    saved = checkpoint.pieces("optimizer")
    with ranks.together():
        if checkpoint.manifest.optimizer != optimizer.kind:
            change = f"it is {optimizer.kind}, and the checkpoint's was {checkpoint.manifest.optimizer}"
            if not saved:
                raise _misfit(checkpoint.path, "optimizer", [change], _OPTIMIZER_ADVICE)
            logger.warning(f"The optimizer has changed: {change}. Its state is taken over if the slots are the same.")
        experts = {live.piece.name: identified(live.piece, ambiguous).expert for live in weights}
        optimizer.make_room(
            {piece.name for piece in saved if piece.slot != OWN_VALUE and piece.expert == experts.get(piece.name)}
        )
        lives = optimizer.listing()
    needed = (piece for pieces in ranks.gather([live.piece for live in lives]) for piece in pieces)
    if lines := misfits(saved, (identified(piece, ambiguous) for piece in needed)):
        raise _misfit(checkpoint.path, "optimizer", lines, _OPTIMIZER_ADVICE)
    return lives


def _source(checkpoint: Checkpoint, piece: Piece) -> Piece:
    """On the same number of ranks, a rank takes its own copy if it saved one. Otherwise, the common one."""
    own = replace(piece, rank=ranks.rank())
    return own if checkpoint.manifest.layout.world_size == ranks.world_size() and checkpoint.holds(own.key) else piece


def _read_values(checkpoint: Checkpoint) -> dict[str, Any]:
    same_ranks = checkpoint.manifest.layout.world_size == ranks.world_size()
    chosen: dict[str, Piece] = {}
    for piece in checkpoint.pieces("state"):
        if piece.rank is None:
            chosen.setdefault(piece.name, piece)
        # A rank that is still there keeps its random streams, whatever happened to the others.
        elif piece.rank == ranks.rank() and (same_ranks or piece.name.startswith(RNG)):
            chosen[piece.name] = piece
    if missing := [name for name in REQUIRED_VALUES if name not in chosen]:
        raise DamagedCheckpointError(f"{checkpoint.path} lacks {listed(missing)}.")
    return {
        name: values.decode(checkpoint.read(piece).data, f"{name} in {checkpoint.path}", from_raw)
        for name, piece in chosen.items()
    }


def _restore_rng(checkpoint: Checkpoint, saved: dict[str, Any]) -> None:
    states = {name.removeprefix(RNG): state for name, state in saved.items() if name.startswith(RNG)}
    live = rng.capture()
    fresh = live.keys() - states.keys()  # for instance, the run has moved to another kind of device
    saved_ranks = checkpoint.manifest.layout.world_size
    if saved_ranks < ranks.world_size():
        digests = ranks.gather({name: rng.digest(live[name]) for name in rng.OFTEN_SHARED})
        if ranks.rank() >= saved_ranks:
            shared = {
                name
                for name in rng.OFTEN_SHARED
                if all(digest[name] == digests[0][name] for digest in digests)
                and not any(checkpoint.holds(Key("state", RNG + name, rank=rank)) for rank in range(saved_ranks))
            }
            fresh = (live.keys() | states.keys()) - shared
    seed = rng.mix(rng.digest(states), checkpoint.manifest.global_step, ranks.rank())
    rng.restore(states | rng.derive(fresh, seed))


def _load_foreign(state: TrainingState, path: Path) -> Restored:
    with ranks.together():
        lives = {live.piece.name: live for live in state.weights()}
        # Such a folder may repeat tied weights, and holds of an adapter only what is trained.
        optional = state.model.state_dict().keys() - lives.keys()
        if state.model.adapter_only:
            optional |= {name for name, live in lives.items() if live.tensor.stop_gradient}
        read = functools.partial(read_weights, path, adapter=state.model.adapter_only)
        try:
            saved = [Piece("model", str(name), code_of_array(array), array.shape) for name, array in read()]
        except ValueError as error:
            raise IncompatibleCheckpointError(f"{path} cannot be loaded: {error}.") from error
        present = {piece.name for piece in saved}
        lines = misfits(
            (piece for piece in saved if piece.name in lives or piece.name not in optional),
            (live.piece for name, live in lives.items() if name in present or name not in optional),
        )
        if lines:
            raise _misfit(path, "model", lines, "Build the model that saved it, or open it with from_pretrained.")
        for name, array in read():
            if name in lives:
                assign(lives[name], np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        if optimizer := state.optimizer_state():
            optimizer.follow_weights()
    return Restored(path)
