"""Loading: read, plan, restore."""

import contextlib
import itertools
import os
from collections.abc import Callable
from pathlib import Path

from paddle_resume.core import values
from paddle_resume.core.layout import Layout
from paddle_resume.core.pieces import Key, Piece
from paddle_resume.distributed import ranks
from paddle_resume.engine import holdings, stock_loader
from paddle_resume.engine.fitting import Fitting
from paddle_resume.engine.opened import Opened, Restored
from paddle_resume.engine.reading import read_tensors
from paddle_resume.engine.saving import EXTRA
from paddle_resume.errors import CheckpointNotFoundError, DamagedCheckpointError, IncompatibleCheckpointError, listed
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.formats.stock import folders
from paddle_resume.log import logger
from paddle_resume.manager import catalog
from paddle_resume.manager.locate import Located
from paddle_resume.state import generators
from paddle_resume.state.tensors import from_raw
from paddle_resume.state.training import REQUIRED_VALUES, RNG, TrainingState


def load(
    state: TrainingState,
    located: Located,
    *,
    weights_only: bool,
    strict: bool,
    check: Callable[[Restored], None] | None,
) -> Restored | None:
    """Load the first sound checkpoint. A later one overwrites all that a damaged one had set."""
    faults: list[DamagedCheckpointError] = []
    touched: set[Key] = set()
    if located.paths:
        state.sharding.settle()
        with ranks.together():
            state.sharding.prepare_load()

    def restore(opened: Opened) -> Restored:
        return _restore(state, opened, weights_only, strict, check, touched)

    for path, identity in itertools.zip_longest(located.paths, located.identities):
        takes_notes = ranks.rank() == 0 and identity is None
        try:
            if identity:
                restored = _from_disks(state, path, identity, weights_only, restore)
            else:
                restored = restore(_from_folder(state, path, located, weights_only))
        except DamagedCheckpointError as fault:
            if takes_notes and not located.foreign:
                catalog.note_damage(path, fault)
            if located.run is None:
                advice = f'Pass another checkpoint, or {path.parent} or "auto" to take the newest sound one.'
                raise DamagedCheckpointError(f"{fault} {advice}") from fault
            catalog.warn_damaged(path, fault)
            faults.append(fault)
            continue
        if takes_notes and not weights_only:
            catalog.note_damage(path, None)
        for passed, its_identity, its_fault in zip(located.paths, located.identities, faults, strict=False):
            if its_identity:
                holdings.keep(passed, its_identity, its_fault)
        return restored
    if located.run is not None:
        raise catalog.all_damaged(located.run, faults)
    return None


def _from_folder(state: TrainingState, path: Path, located: Located, weights_only: bool) -> Opened:
    """Collective. A folder that every rank reads."""
    if located.identities:
        holdings.check_stock_is_everywhere(path)
    seeing = ranks.gather(os.path.isdir(path))
    if seeing[0] and (blind := [rank for rank, sees in enumerate(seeing) if not sees]):
        raise CheckpointNotFoundError(
            f"Rank {listed(blind)} cannot see {path}. Put it on a disk that all ranks share, or pass "
            "--save_on_each_node true, with which ranks get it from each other."
        )
    if path in located.stock:
        return stock_loader.opened(state, path, weights_only=weights_only)
    with ranks.together():
        checkpoint = Checkpoint(path)
        if ranks.rank() == 0:
            checkpoint.check_sizes()
            if state.model.adapter_only:
                # It may hold base weights that an older checkpoint would not overwrite. Adapters are small.
                checkpoint.check_bytes()
    return _opened(state, checkpoint, weights_only)


def _from_disks(
    state: TrainingState, path: Path, identity: str, weights_only: bool, restore: Callable[[Opened], Restored]
) -> Restored:
    """Collective. Damage that a read finds may be in pieces that another node has too."""
    if not state.model.adapter_only:
        checkpoint = holdings.opened(path, identity, thoroughly=False)
        with contextlib.suppress(DamagedCheckpointError):
            return restore(_opened(state, checkpoint, weights_only))
    return restore(_opened(state, holdings.opened(path, identity, thoroughly=True), weights_only))


def _opened(state: TrainingState, checkpoint: Checkpoint, weights_only: bool) -> Opened:
    """Collective."""
    path, manifest = checkpoint.path, checkpoint.manifest
    with ranks.together():
        if state.optimizer_state() and not weights_only and manifest.optimizer is None:
            raise folders.only_weights(path)
        chosen = [] if weights_only else _own_values(checkpoint, state.layout)
    checkpoint.fetch(chosen)
    with ranks.together():
        saved = {
            piece.name: values.decode(checkpoint.read(piece).data, f"{piece.name} in {path}", from_raw)
            for piece in chosen
        }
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
        if check and restored.step is not None:
            check(restored)
        if not weights_only:
            state.add_parameters(saved)
        optimizer = state.optimizer_state()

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
            state.set_values(optimizer, saved, manifest.layout, fit.untrained, differed)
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


def _own_values(checkpoint: Checkpoint, layout: Layout) -> list[Piece]:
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
    return list(chosen.values())
