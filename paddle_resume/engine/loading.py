"""This module loads one checkpoint into the live model and optimizer. `load` lists the steps."""

import contextlib
from collections.abc import Callable

from paddle_resume import formats
from paddle_resume.core import values
from paddle_resume.core.info import CheckpointInfo
from paddle_resume.core.layout import Layout
from paddle_resume.core.pieces import Key, Piece
from paddle_resume.distributed.fleet import ranks
from paddle_resume.engine import stock_loader
from paddle_resume.engine.fitting import Fitting
from paddle_resume.engine.growing import InitialRows, read_kept_rows
from paddle_resume.engine.opened import LoadOptions, Opened, Restored
from paddle_resume.engine.reading import read_tensors
from paddle_resume.engine.saving import EXTRA
from paddle_resume.errors import DamagedCheckpointError, IncompatibleCheckpointError, listed
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.log import logger
from paddle_resume.manager.selection import ResumeSelection
from paddle_resume.state import rng
from paddle_resume.state.tensors import from_raw
from paddle_resume.state.training import EXTRAS, REQUIRED_VALUES, RNG, TrainingState


def load(
    state: TrainingState,
    selection: ResumeSelection,
    options: LoadOptions,
    initial_rows: InitialRows,
    check: Callable[[Restored], None] | None,
) -> tuple[CheckpointInfo, Restored] | None:
    """Choose, read, check and restore. An older checkpoint overwrites all that a damaged one set. Call on all ranks."""
    if not selection.candidates:
        return None
    overwritten = set[Key]()
    state.settle()
    with ranks.together():
        state.sharding.prepare_load()

    # Choose: the manager calls this with each candidate in turn, until it finds no damage in one.
    def attempt(info: CheckpointInfo) -> tuple[CheckpointInfo, Restored]:
        store = selection.store_of(info)
        if not info.has_manifest:
            store.check_visible(info)
            return info, restore(stock_loader.opened(state, store.open(info), options))

        # Read the list of pieces and this rank's small values.
        # An adapter's checkpoint is checked first, as it may hold base weights that an older one would not overwrite.
        # So is one that was found damaged before, as it may hold rows that an older one lacks.
        checks_first = state.model.adapter_only or (options.allow_grown and info.damage_noted)
        checkpoint = store.open_on_all_ranks(info, check_bytes=checks_first)
        if store.has_replicas and not checks_first:
            with contextlib.suppress(DamagedCheckpointError):
                return info, restore(_read_values(state, checkpoint, options))
            # Another node may have intact copies of the damaged pieces.
            checkpoint = store.open_on_all_ranks(info, check_bytes=True)
        return info, restore(_read_values(state, checkpoint, options))

    def restore(opened: Opened) -> Restored:
        # Check: refuse a checkpoint that does not fit, before any tensor changes.
        with ranks.together():
            if check and opened.restored.step is not None:
                check(opened.restored)
            if options.resumes:
                state.add_parameters(opened.values)
            optimizer = state.optimizer_state()
        checkpoint = opened.checkpoint
        fit = Fitting(state, checkpoint, options).fit(opened.omitted)
        if spoilt := [key for key in fit.missing if key in overwritten]:
            raise IncompatibleCheckpointError(
                f"{checkpoint.path} lacks {listed(spoilt)}, which a damaged, newer checkpoint has overwritten. "
                "Start again, and pass that folder by name."
            )
        initial_rows.check(checkpoint.path, fit.growths, after_damage=bool(overwritten))

        # Restore: tensors first, since they may prove damaged, and an older checkpoint may not reset all values.
        overwritten.update(checkpoint.table.keys("model"))
        if fit.growths:
            with ranks.together():
                initial_rows.restore(checkpoint.path, fit.growths, fit.grown)
                if optimizer:
                    optimizer.follow_weights()  # for the master weights of the new rows
            read_kept_rows(checkpoint, fit.grown)
        read_tensors(checkpoint, fit.common, fit.own)
        with ranks.together():
            state.model.loaded()
            if options.resumes:
                state.set_values(optimizer, opened.values, checkpoint.manifest.layout, fit.untrained, opened.differed)
            elif options.new_run:
                state.set_optimizer_values(optimizer, opened.values, checkpoint.manifest.layout, opened.differed)
                if optimizer and not opened.has_optimizer and ranks.rank() == 0:
                    logger.warning(f"{checkpoint.path} holds only weights, so the optimizer starts fresh.")
            elif optimizer:
                optimizer.follow_weights()
            if ranks.rank() == 0 and (changed := checkpoint.changed_side_files()):
                what = f"In {checkpoint.path}, {listed(changed)} changed since the save."
                logger.warning(f"{what} A resume does not read them.")
        if options.resumes:
            _restore_generators(opened, state.layout)
        initial_rows.has_loaded = True
        return opened.restored

    return selection.resume(attempt, reads_all=options.resumes)


def _read_values(state: TrainingState, checkpoint: Checkpoint, options: LoadOptions) -> Opened:
    path, manifest = checkpoint.path, checkpoint.manifest
    has_optimizer = manifest.optimizer is not None
    with ranks.together():
        if state.optimizer_state() and options.resumes and not has_optimizer:
            raise formats.only_weights(path)
        chosen = [] if options.weights_only else _own_values(checkpoint, state.layout)
        if options.new_run:
            wanted = ("base_model", "optimizer", EXTRAS) if has_optimizer else ("base_model",)
            chosen = [piece for piece in chosen if piece.name in wanted]
    checkpoint.fetch(chosen)
    with ranks.together():
        saved = {
            piece.name: values.decode(checkpoint.read(piece).data, f"{piece.name} in {path}", from_raw)
            for piece in chosen
        }
    extra = {name.removeprefix(EXTRA): value for name, value in saved.items() if name.startswith(EXTRA)}
    restored = Restored(path, manifest.global_step, manifest.layout, manifest.metadata, extra)
    differed = {piece.name for piece in checkpoint.pieces("state") if piece.rank is not None}
    return Opened(checkpoint, restored, saved, differed, has_optimizer=has_optimizer)


def _own_values(checkpoint: Checkpoint, layout: Layout) -> list[Piece]:
    """Return this rank's own copy of each value if the rank has kept its role, and otherwise the common copy."""
    was = checkpoint.manifest.layout
    same_roles, keeps_streams = was.rank_roles == layout.rank_roles, rng.keeps_streams(was, layout)
    chosen: dict[str, Piece] = {}
    for piece in checkpoint.pieces("state"):
        if piece.rank is None:
            chosen.setdefault(piece.name, piece)
        elif piece.rank == ranks.rank() and (keeps_streams if piece.name.startswith(RNG) else same_roles):
            chosen[piece.name] = piece
    if missing := [name for name in REQUIRED_VALUES if name not in chosen]:
        raise DamagedCheckpointError(f"{checkpoint.path} lacks {listed(missing)}.")
    return list(chosen.values())


def _restore_generators(opened: Opened, layout: Layout) -> None:
    saved = opened.checkpoint.manifest
    streams = {name.removeprefix(RNG): value for name, value in opened.values.items() if name.startswith(RNG)}
    rng.resume_streams(streams, saved.global_step, saved.layout, layout, lambda name: RNG + name in opened.differed)
