"""This module matches a run's tensors with a checkpoint's, and refuses the load if they do not fit.

A rank looks up the tensors that it holds. Whether the whole model fits is checked by all ranks, each for some names.
"""

import contextlib
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
import paddle
from msgspec.structs import replace

from paddle_resume.core.growth import Growth
from paddle_resume.core.listings import Census, bundle_pieces, checker_of
from paddle_resume.core.names import natural_key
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
from paddle_resume.engine.growing import GrownSource
from paddle_resume.engine.opened import LoadOptions
from paddle_resume.engine.planner import gather_listings
from paddle_resume.engine.reading import Source
from paddle_resume.errors import IncompatibleCheckpointError, listed
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.log import logger
from paddle_resume.state import topology
from paddle_resume.state.fused import is_fused
from paddle_resume.state.model import ModelState
from paddle_resume.state.optimizer import OptimizerState
from paddle_resume.state.tensors import LiveTensor
from paddle_resume.state.training import TrainingState

_OPTIMIZER_ADVICE = "Use the optimizer that saved it, or pass --ignore_load_lr_and_optim true to load only the weights."
_FUSION_ADVICE = "If these parameters have never had a gradient, resume without tensor fusion. "
_LENIENT_ADVICE = "To go on without the tensors that do not match, pass --ignore_unmatched_tensors true (strict=False)."
_NEW_RUN_ADVICE = "Use the optimizer that saved it, or begin with only the weights, which paddle-resume export writes."
_GROWTH_ADVICE = (
    "To keep the saved rows of a tensor that has grown, pass --allow_grown_tensors true (allow_grown=True)."
)
_GROWTH_LIMITS = (
    "--allow_grown_tensors takes only a tensor that is longer along one axis. It must not be a fused weight, or a "
    "shard whose split is not known."
)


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
    grown: list[GrownSource] = field(default_factory=list)
    growths: dict[Key, Growth] = field(default_factory=dict)  # of the weights of all ranks
    missing: list[Key] = field(default_factory=list)  # weights that stay as they are
    untrained: set[str] = field(default_factory=set)  # parameters that get no gradient, beside those saved as such


class Fitting:
    """This class compares one checkpoint with the run. It changes no value, so a refusal leaves the run as it was."""

    def __init__(self, state: TrainingState, checkpoint: Checkpoint, options: LoadOptions) -> None:
        self._state = state
        self._checkpoint = checkpoint
        self._options = options
        self._growths: dict[Key, Growth] = {}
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

    def _growth(self, needed: Piece) -> Growth | None:
        return self._saved_as(needed.name).growth(self._identified(needed)) if self._growths else None

    def _needed(self, lives: Iterable[LiveTensor], *, are_weights: bool) -> list[Piece]:
        """Return the whole tensors that any rank needs, of the names that this rank checks. Call on all ranks."""
        wholes = [live.piece.whole() for live in lives]
        census = Census(gather_listings(bundle_pieces(wholes, [False] * len(wholes))[0]), self._ambiguous)
        if are_weights:
            self._ambiguous |= census.ambiguous
        return [self._identified(piece) for piece in census.pieces(_is_checked_here)]

    def fit(self, omitted: Container[str] = ()) -> Fit:
        """Match all tensors, and give the optimizer room for the saved state, or raise. Call on all ranks.

        `omitted` are weights that the checkpoint's format never holds.
        """
        with ranks.together():
            self._state.model.find_base(set(self._checkpoint.table.names("model")))
            lives = [live for live in self._state.weights(self._place_of) if live.piece.name not in omitted]
            optimizer = None if self._options.weights_only else self._state.optimizer_state(self._place_of)
        weights = self._needed(lives, are_weights=True)
        misfit = _misfit_of_all(self._saved, weights, "model")
        self._judge_weights(misfit, "model", self._state.model, lives)
        extra = self._fit_extra_models() if self._options.resumes else []
        if optimizer:
            lives += self._fit_optimizer(optimizer, weights)
        self._warn_of_untied(weights)

        fit = Fit(growths=self._growths, missing=misfit.missing)
        fit.untrained = self._untrained(optimizer) if optimizer else set()
        for live in lives + extra:
            if (piece := self._source(live.piece)) is None:
                continue
            if growth := self._growth(live.piece):
                fit.grown.append(GrownSource(piece, live, growth))
                continue
            fit.common.append(Source(piece, live))
            if (owner := self._owner_of_copy(piece)) is not None:
                fit.own.append(Source(replace(piece, rank=owner), live))
        return fit

    def _judge_weights(self, misfit: Misfit, what: str, model: ModelState, lives: Sequence[LiveTensor]) -> None:
        """Raise unless a model's weights fit, and record those that may have grown. Call on all ranks."""
        advice = "Build the model that saved it."
        found = ranks.gathered(lambda: self._find_fused(misfit.grown, model, lives)) if misfit.grown else []
        grown = misfit.without({key for keys in found for key in keys}).grown
        if self._options.allow_grown:
            self._growths |= grown
            misfit = misfit.without(grown)
            advice += f" {_GROWTH_LIMITS}" * bool(misfit.changed)
        elif grown and grown.keys() == misfit.changed.keys():
            advice += f" {_GROWTH_ADVICE}"
        judge(misfit, self._checkpoint.path, what, advice, strict=self._options.strict)

    def _find_fused(self, grown: Mapping[Key, Growth], model: ModelState, lives: Sequence[LiveTensor]) -> list[Key]:
        """Return the grown weights whose longer axis has several blocks, by what this rank or the checkpoint knows."""
        tensors, fused = model.tensors(), []
        for live in lives:
            if growth := grown.get(key := self._identified(live.piece).key):
                pieces, name = [live.piece, *self._checkpoint.pieces_of(key)], key.name.rpartition("/")[2]
                is_cut = any(len(piece.boxes) > 1 and piece.axis == growth.axis for piece in pieces)
                if is_cut or (name in tensors and is_fused(model.layer, name, tensors[name], growth.axis)):
                    fused.append(key)
        return fused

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
            self._judge_weights(misfit, "extra model", model.state, lives)
            fitting += lives
        for prefix in held:
            logger.warning(f"{path} holds {prefix[:-1]}, which this run does not use.")
        return fitting

    def _fit_optimizer(self, optimizer: OptimizerState, weights: list[Piece]) -> list[LiveTensor]:
        saved, path = self._saved, self._checkpoint.path
        with contextlib.ExitStack() as attempt:
            with ranks.together():
                self._check_kind(optimizer)
                # A new run has no use for the state of a parameter that it does not train.
                frozen = self._frozen(optimizer) if self._options.new_run else set()
                attempt.enter_context(
                    optimizer.reshaped(
                        lambda weight: [] if weight.name in frozen else self._accumulators(weight),
                        lambda weight: self._saved_as(weight.name).is_precise(self._identified(weight)),
                        self._growth,
                    )
                )
                lives = optimizer.listing()
            needed = self._needed(lives, are_weights=False)
            misfit = _misfit_of_all(saved, weights + needed, "optimizer")
            grown = {key.name for key in self._growths}
            misfit = misfit.without({key for key in misfit.grown if key.name in grown})
            if self._options.new_run:
                misfit = self._without_untrained(misfit, optimizer)
            # One parameter more or less is a changed model. Other slots for the same parameter are another optimizer.
            had = {key.name for key in saved.tensors if key.section == "optimizer" and not is_master(key)}
            both = had & {piece.name for piece in needed}
            whole_parameters = not any(key.name in both for key in misfit.missing + misfit.surplus)
            whole_parameters = not misfit or all(ranks.gather(whole_parameters))
            advice = _FUSION_ADVICE * (self._state.sharding.fuses_state and bool(misfit.missing)) + self._advice
            judge(misfit, path, "optimizer", advice, strict=self._options.strict, forgivable=whole_parameters)
            self._check_shared_counters(lives)
        return lives

    @property
    def _advice(self) -> str:
        return _NEW_RUN_ADVICE if self._options.new_run else _OPTIMIZER_ADVICE

    def _accumulators(self, weight: Piece) -> list[Piece]:
        return self._saved_as(weight.name).accumulators(self._identified(weight))

    @staticmethod
    def _frozen(optimizer: OptimizerState) -> set[str]:
        """Return the frozen parameters by their names in a checkpoint."""
        weights = optimizer.weights()
        return {weights[name].name for name in optimizer.frozen()}

    def _without_untrained(self, misfit: Misfit, optimizer: OptimizerState) -> Misfit:
        """Accept surplus state of the parameters that no rank trains. Call on all ranks."""
        surplus = {key.name for key in misfit.surplus}
        own = {weight.name for weight in optimizer.weights().values()} - self._frozen(optimizer)
        untrained = surplus.difference(*ranks.gather(own & surplus))
        if untrained and ranks.rank() == 0:
            names = listed(sorted(untrained, key=natural_key))
            logger.info(f"This run does not train {names}, so the optimizer's state for them is left out.")
        return misfit.without({key for key in misfit.surplus if key.name in untrained})

    def _check_kind(self, optimizer: OptimizerState) -> None:
        checkpoint = self._checkpoint
        if checkpoint.manifest.optimizer not in (optimizer.kind, None):  # stock checkpoints do not name it
            change = f"it is {optimizer.kind}, and the checkpoint's was {checkpoint.manifest.optimizer}"
            if not checkpoint.table.names("optimizer"):
                raise _refusal(checkpoint.path, "optimizer", [change], self._advice)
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
