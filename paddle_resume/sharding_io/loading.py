"""Loading: read, plan, restore."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paddle_resume.errors import DamagedCheckpointError, IncompatibleCheckpointError, listed
from paddle_resume.log import logger
from paddle_resume.plan.layout import Layout
from paddle_resume.plan.pieces import Key, Piece
from paddle_resume.sharding_io import foreign
from paddle_resume.sharding_io.fitting import Fitting
from paddle_resume.sharding_io.opened import Opened, Restored
from paddle_resume.sharding_io.reading import read_tensors
from paddle_resume.sharding_io.saving import EXTRA
from paddle_resume.state import generators, ranks
from paddle_resume.state.tensors import from_raw
from paddle_resume.state.training import REQUIRED_VALUES, RNG, TrainingState
from paddle_resume.stock import folders
from paddle_resume.store import catalog, values
from paddle_resume.store.checkpoint import Checkpoint
from paddle_resume.store.locate import Located, locate


def find(path: Path, *, weights_only: bool, missing_ok: bool, hint: Path | None = None) -> Located:
    """Rank 0 looks, so that all ranks reach one decision."""
    look = functools.partial(locate, path, weights_only=weights_only, missing_ok=missing_ok, hint=hint)
    return ranks.from_first(look)


def load(
    state: TrainingState,
    located: Located,
    *,
    weights_only: bool,
    strict: bool,
    check: Callable[[Restored], None] | None,
) -> Restored | None:
    """Load the first sound checkpoint. A later one overwrites all that a damaged one had set."""
    faults = []
    touched: set[Key] = set()
    if located.paths:
        state.sharding.settle()
        with ranks.together():
            state.sharding.prepare_load()
    for path in located.paths:
        try:
            opened = (foreign.opened if path in located.stock else _opened)(state, path, weights_only=weights_only)
            restored = _restore(state, opened, weights_only, strict, check, touched)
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


def _opened(state: TrainingState, path: Path, *, weights_only: bool) -> Opened:
    """Collective."""
    with ranks.together():
        checkpoint = Checkpoint(path)
        manifest = checkpoint.manifest
        if state.optimizer_state() and not weights_only and manifest.optimizer is None:
            raise folders.only_weights(path)
        if ranks.rank() == 0:
            checkpoint.check_sizes()
            if state.model.adapter_only:
                # It may hold base weights that an older checkpoint would not overwrite. Adapters are small.
                checkpoint.check_bytes()
        saved = {} if weights_only else _read_values(checkpoint, state.layout)
    extra = {name.removeprefix(EXTRA): value for name, value in saved.items() if name.startswith(EXTRA)}
    restored = Restored(path, manifest.global_step, manifest.layout, manifest.metadata, extra)
    differed = {piece.name for piece in checkpoint.pieces("state") if piece.rank is not None}
    return Opened(checkpoint, restored, saved, differed)


def _restore(
    state: TrainingState,
    opened: Opened,
    weights_only: bool,
    strict: bool,
    check: Callable[[Restored], None] | None,
    touched: set[Key],
) -> Restored:
    checkpoint, restored, saved, differed, omitted = opened
    path, manifest = checkpoint.path, checkpoint.manifest
    with ranks.together():
        optimizer = state.optimizer_state()
        if check and restored.step is not None:
            check(restored)

    fit = Fitting(state, checkpoint, strict=strict).fit(weights_only=weights_only, omitted=omitted)
    if spoilt := [key for key in fit.missing if key in touched]:
        raise IncompatibleCheckpointError(
            f"{path} lacks {listed(spoilt)}, which a damaged, newer checkpoint has overwritten. "
            "Start again, and pass that folder by name."
        )
    touched |= {piece.key for piece in checkpoint.pieces("model")}
    read_tensors(checkpoint, fit.common, fit.own)
    # Only now that every rank has sound tensors, since another checkpoint might not overwrite all of this.
    with ranks.together():
        state.model.loaded()
        if not weights_only:
            state.set_values(optimizer, saved, manifest.layout, fit.untrained)
        elif optimizer:
            optimizer.follow_weights()
        if ranks.rank() == 0 and (changed := checkpoint.changed_side_files()):
            logger.warning(f"In {path}, {listed(changed)} changed since the save. A resume does not read them.")
    if not weights_only:
        streams = {name.removeprefix(RNG): value for name, value in saved.items() if name.startswith(RNG)}
        generators.restore(
            streams, manifest.global_step, manifest.layout, state.layout, lambda name: RNG + name in differed
        )
    return restored


def _read_values(checkpoint: Checkpoint, layout: Layout) -> dict[str, Any]:
    was = checkpoint.manifest.layout
    same_seats, keeps_streams = was.seats == layout.seats, generators.keeps_streams(was, layout)
    chosen: dict[str, Piece] = {}
    for piece in checkpoint.pieces("state"):
        if piece.rank is None:
            chosen.setdefault(piece.name, piece)
        elif piece.rank == ranks.rank() and (keeps_streams if piece.name.startswith(RNG) else same_seats):
            chosen[piece.name] = piece
    if missing := [name for name in REQUIRED_VALUES if name not in chosen]:
        raise DamagedCheckpointError(f"{checkpoint.path} lacks {listed(missing)}.")
    return {
        name: values.decode(checkpoint.read(piece).data, f"{name} in {checkpoint.path}", from_raw)
        for name, piece in chosen.items()
    }
