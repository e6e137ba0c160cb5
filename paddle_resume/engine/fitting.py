"""This module matches a run's tensors with a checkpoint's, and refuses the load if they do not fit.

A rank looks up the tensors that it holds. Whether the whole model fits is checked by all ranks, each for some names.
"""

import contextlib
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
import paddle
from msgspec.structs import replace

from paddle_resume.core.listings import Census, bundle_pieces, checker_of
from paddle_resume.core.pieces import (
    EXTRA_MODEL,
    ITEM_SIZES,
    TIED,
    Key,
    Piece,
    Place,
    drop_expert_rank,
    is_of_extra_model,
)
from paddle_resume.core.reads import Misfit, SavedTensors, are_far_apart, convert_floats, is_master
from paddle_resume.distributed.fleet import ranks
from paddle_resume.engine.planner import gather_listings
from paddle_resume.engine.reading import Source
from paddle_resume.errors import IncompatibleCheckpointError, listed
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.log import logger
from paddle_resume.state import topology
from paddle_resume.state.optimizer import OptimizerState
from paddle_resume.state.tensors import LiveTensor
from paddle_resume.state.training import TrainingState

_OPTIMIZER_ADVICE = "Use the optimizer that saved it, or pass --ignore_load_lr_and_optim true to load only the weights."
_FUSION_ADVICE = "If these parameters have never had a gradient, resume without tensor fusion. "
_LENIENT_ADVICE = "To go on without the tensors that do not match, pass --ignore_unmatched_tensors true (strict=False)."


def _is_checked_here(name: str) -> bool:
    return checker_of(name, ranks.world_size()) == ranks.rank()


def _misfit_of_all(saved: SavedTensors, needed: list[Piece], section: str) -> Misfit:
    """Return what all ranks find among the names that they check. Call on all ranks."""
    return Misfit.joined(ranks.gathered(lambda: saved.misfit(needed, section)))


def _refusal(path: Path, what: str, lines: list[str], advice: str) -> IncompatibleCheckpointError:
    return IncompatibleCheckpointError("\n  ".join([f"{path} does not fit this {what}:", *lines]) + f"\n{advice}")


def judge(misfit: Misfit, path: Path, what: str, advice: str, *, strict: bool, forgivable: bool = True) -> None:
    """Raise, or warn if the user accepts missing and surplus tensors."""
    if not misfit:
        return
    forgivable = forgivable and not misfit.changed and not misfit.of_shards
    if strict or not forgivable:
        raise _refusal(path, what, misfit.lines(), f"{advice} {_LENIENT_ADVICE}" if forgivable else advice)
    if ranks.rank() == 0:
        start = f"{path} does not quite fit this {what}. What it lacks starts fresh, and its surplus is left out:"
        logger.warning("\n  ".join([start, *misfit.lines()]))


@dataclass
class Fit:
    """The saved pieces that fill this rank's live tensors."""

    common: list[Source] = field(default_factory=list)
    own: list[Source] = field(default_factory=list)
    missing: list[Key] = field(default_factory=list)  # weights that stay as they are
    untrained: set[str] = field(default_factory=set)  # parameters that get no gradient, beside those saved as such


class Fitting:
    """This class compares one checkpoint with the run. It changes no value, so a refusal leaves the run as it was."""

    def __init__(self, state: TrainingState, checkpoint: Checkpoint, *, strict: bool) -> None:
        self._state = state
        self._checkpoint = checkpoint
        self._strict = strict
        table = checkpoint.table
        self._saved_as = cache(lambda name: SavedTensors(table.samples(name)))
        self._checked = [piece for name in filter(_is_checked_here, table.runs) for piece in table.samples(name)]
        self._saved = SavedTensors(piece for piece in self._checked if not is_of_extra_model(piece))
        self._ambiguous: set[str] = set()

    def _place_of(self, name: str, tensor: paddle.Tensor) -> Place:
        place, tensor_rank = (
            self._state.places.of(name, tensor).as_saved(self._checkpoint.holds),
            topology.tensor_parallel(),
        )
        if place.boxes and self._checkpoint.manifest.layout.tensor_parallel == tensor_rank.degree > 1:
            return place.as_cut_in(self._checkpoint.pieces_of(Key("model", place.name, part=place.part)), *tensor_rank)
        return place

    def _identified(self, piece: Piece) -> Piece:
        return drop_expert_rank(piece, self._ambiguous)

    def _source(self, needed: Piece) -> Piece | None:
        return self._saved_as(needed.name).source(self._identified(needed))

    def _has_state(self, weight: Piece) -> bool:
        return self._saved_as(weight.name).has_state(self._identified(weight))

    def _needed(self, lives: Iterable[LiveTensor], *, are_weights: bool) -> list[Piece]:
        """Return the whole tensors that any rank needs, of the names that this rank checks. Call on all ranks."""
        wholes = [live.piece.whole() for live in lives]
        census = Census(gather_listings(bundle_pieces(wholes, [False] * len(wholes))[0]), self._ambiguous)
        if are_weights:
            self._ambiguous |= census.ambiguous
        return [self._identified(piece) for piece in census.pieces(_is_checked_here)]

    def fit(self, *, weights_only: bool, omitted: Container[str] = ()) -> Fit:
        """Match all tensors, and give the optimizer room for the saved state, or raise. Call on all ranks.

        `omitted` are weights that the checkpoint's format never holds.
        """
        with ranks.together():
            self._state.model.find_base(set(self._checkpoint.table.names("model")))
            lives = [live for live in self._state.weights(self._place_of) if live.piece.name not in omitted]
            optimizer = None if weights_only else self._state.optimizer_state(self._place_of)
        weights = self._needed(lives, are_weights=True)
        misfit = _misfit_of_all(self._saved, weights, "model")
        judge(misfit, self._checkpoint.path, "model", "Build the model that saved it.", strict=self._strict)
        extra = [] if weights_only else self._fit_extra_models()
        if optimizer:
            lives += self._fit_optimizer(optimizer, weights)
        self._warn_of_untied(weights)

        fit = Fit(missing=misfit.missing, untrained=self._untrained(optimizer) if optimizer else set())
        for live in lives + extra:
            if (piece := self._source(live.piece)) is not None:
                fit.common.append(Source(piece, live))
                if (owner := self._owner_of_copy(piece)) is not None:
                    fit.own.append(Source(replace(piece, rank=owner), live))
        return fit

    def _fit_extra_models(self) -> list[LiveTensor]:
        """Match the extra models. A script may add or remove one, so that is only a warning."""
        names = (name for name in self._checkpoint.table.names("optimizer") if name.startswith(EXTRA_MODEL))
        held: dict[str, list[Piece]] = {name.rpartition("/")[0] + "/": [] for name in names}
        for piece in filter(is_of_extra_model, self._checked):
            held[piece.name.rpartition("/")[0] + "/"].append(piece)
        fitting, path = [], self._checkpoint.path
        for model in self._state.extra_models:
            if model.prefix not in held:
                logger.warning(f"{path} does not hold {model.prefix[:-1]}, which stays as the script made it.")
                continue
            with ranks.together():
                saved, lives = SavedTensors(held.pop(model.prefix)), model.listing(self._checkpoint.holds)
            misfit = _misfit_of_all(saved, self._needed(lives, are_weights=True), "optimizer")
            judge(misfit, path, "extra model", "Build the model that saved it.", strict=self._strict)
            fitting += lives
        for prefix in held:
            logger.warning(f"{path} holds {prefix[:-1]}, which this run does not use.")
        return fitting

    def _fit_optimizer(self, optimizer: OptimizerState, weights: list[Piece]) -> list[LiveTensor]:
        saved, path = self._saved, self._checkpoint.path
        with contextlib.ExitStack() as attempt:
            with ranks.together():
                self._check_kind(optimizer)
                attempt.enter_context(
                    optimizer.reshaped(
                        lambda weight: self._saved_as(weight.name).accumulators(self._identified(weight)),
                        lambda weight: self._saved_as(weight.name).is_precise(self._identified(weight)),
                    )
                )
                lives = optimizer.listing()
            needed = self._needed(lives, are_weights=False)
            misfit = _misfit_of_all(saved, weights + needed, "optimizer")
            # One parameter more or less is a changed model. Other slots for the same parameter are another optimizer.
            had = {key.name for key in saved.tensors if key.section == "optimizer" and not is_master(key)}
            both = had & {piece.name for piece in needed}
            whole_parameters = not any(key.name in both for key in misfit.missing + misfit.surplus)
            whole_parameters = not misfit or all(ranks.gather(whole_parameters))
            advice = _FUSION_ADVICE * (self._state.sharding.fuses_state and bool(misfit.missing)) + _OPTIMIZER_ADVICE
            judge(misfit, path, "optimizer", advice, strict=self._strict, forgivable=whole_parameters)
            self._check_shared_counters(lives)
        return lives

    def _check_kind(self, optimizer: OptimizerState) -> None:
        checkpoint = self._checkpoint
        if checkpoint.manifest.optimizer not in (optimizer.kind, None):  # stock checkpoints do not name it
            change = f"it is {optimizer.kind}, and the checkpoint's was {checkpoint.manifest.optimizer}"
            if not checkpoint.table.names("optimizer"):
                raise _refusal(checkpoint.path, "optimizer", [change], _OPTIMIZER_ADVICE)
            logger.warning(f"The optimizer has changed: {change}. Its state is taken over if the slots are the same.")

    def _check_shared_counters(self, lives: Sequence[LiveTensor]) -> None:
        """Raise if saved step counts differ where tensor fusion keeps one for a whole buffer. Call on all ranks."""
        sharers = defaultdict(list)
        for live in lives:
            if piece := self._source(live.piece):
                sharers[id(live.tensor)].append(piece)
        shared = [pieces for pieces in sharers.values() if len(pieces) > 1]
        self._checkpoint.fetch(piece for pieces in shared for piece in pieces)
        with ranks.together():
            for first, *others in shared:
                value = self._checkpoint.read(first).tobytes()
                if other := next((each for each in others if self._checkpoint.read(each).tobytes() != value), None):
                    line = f"{first.key} and {other.key} differ, and tensor fusion keeps one value for both"
                    raise _refusal(self._checkpoint.path, "optimizer", [line], "Resume without tensor fusion.")

    def _owner_of_copy(self, piece: Piece) -> int | None:
        """Return the saved rank whose own copy this rank takes, or None if it takes the common copy."""
        copies, was = self._checkpoint.own_copies(piece), self._checkpoint.manifest.layout
        if was.rank_roles == self._state.layout.rank_roles:
            return ranks.rank() if ranks.rank() in copies else None
        tensor_rank = topology.tensor_parallel()
        if tensor_rank.rank and was.tensor_parallel == tensor_rank.degree and was.rank_order[-1:] == ("tensor",):
            return min((rank for rank in copies if rank % tensor_rank.degree == tensor_rank.rank), default=None)
        return None

    def _untrained(self, optimizer: OptimizerState) -> set[str]:
        """Return the parameters without a gradient, judged by their state where the saved list is incomplete."""
        weights = optimizer.weights()
        untrained = {name for name, weight in weights.items() if not self._source(weight)}
        if (
            self._checkpoint.manifest.layout.pipeline_parallel > 1
            and self._checkpoint.manifest.layout != self._state.layout
        ):
            trained = {name for name, weight in weights.items() if self._has_state(weight)}
            untrained |= weights.keys() - trained if trained else set(optimizer.frozen())
        return untrained

    def _warn_of_untied(self, needed: list[Piece]) -> None:
        """Warn if tied weights differed, as when they are initialised after Fleet tied them. Call on all ranks."""
        wanted = {piece.key for piece in needed}
        pairs = []
        for key, saved in self._saved.tensors.items():
            if key.section == "model" and key.part == TIED and key not in wanted:
                start = replace(saved.whole(), span=(0, min(saved.whole().nbytes // ITEM_SIZES[saved.dtype], 4096)))
                pairs.append((start, replace(start, part="")))
        self._checkpoint.fetch(piece for pair in pairs for piece in pair)
        found = ranks.gathered(
            lambda: [copy.name for copy, first in pairs if are_far_apart(self._floats(copy), self._floats(first))]
        )
        if ranks.rank() == 0 and (apart := [name for names in found for name in names]):
            logger.warning(
                f"The pipeline's stages held different values for the tied {listed(apart)}. This layout has one copy, "
                "and takes the first stage's, so the loss may jump."
            )

    def _floats(self, piece: Piece) -> "np.ndarray[tuple[int], np.dtype[np.float64]]":
        return convert_floats(self._checkpoint.read(piece), piece.dtype, "F64").view(np.float64)
