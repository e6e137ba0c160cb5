"""This module presents all that a rank trains with as pieces and named values, for a save or a load."""

from collections.abc import Collection, Container, Mapping
from functools import cached_property
from typing import Any

from paddle_resume.core.layout import Layout
from paddle_resume.core.pieces import FLEX_ENTRIES
from paddle_resume.distributed.fleet import ranks
from paddle_resume.log import logger, warn_inexact
from paddle_resume.state import conversion, devices, optimizer_extras, rng, sharding, topology
from paddle_resume.state.model import ModelState, is_expert
from paddle_resume.state.optimizer import OptimizerState
from paddle_resume.state.optimizer_extras import AddedParameters
from paddle_resume.state.places import PlaceOf, Places
from paddle_resume.state.rates import Rates
from paddle_resume.state.tensors import LiveTensor
from paddle_resume.state.weights import AdapterBase, ExtraModel, locate_weight
from paddle_resume.state.wrappers import core_optimizers

RNG = "rng/"
EXTRAS = "optimizer_extras"
REQUIRED_VALUES = ("schedulers", "scaler", "optimizer", "without_gradient", "base_model", RNG + "python")


class TrainingState:
    """This class joins the model, the optimizer, the schedulers, the loss scaler and the generators of one rank."""

    def __init__(
        self, model: Any, optimizer: Any, lr_scheduler: Any, scaler: Any, extra_models: Mapping[str, Any]
    ) -> None:
        """Call on all ranks."""
        self.model = ModelState(model)
        self.sharding = sharding.find(model, optimizer)
        expert_rank = topology.expert_parallel(self.sharding).rank
        self.places = Places(self.model, expert_rank)
        self.extra_models = [ExtraModel(name, each, expert_rank) for name, each in extra_models.items()]
        self.base = AdapterBase(self.model, self.sharding, self.places)
        self.rates = Rates(optimizer, lr_scheduler, {each.name: name for name, each in self.model.tensors().items()})
        # Ask all ranks, since this one may hold no expert.
        has_experts = any(ranks.gather(any(map(is_expert, self.model.tensors().values()))))
        self.layout = topology.current_layout(self.sharding, has_experts=has_experts)
        self._optimizer = optimizer
        self._scaler = scaler
        can_grow = optimizer is not None and not self.sharding.stage
        self._added = AddedParameters(core_optimizers(optimizer)[""]) if can_grow else None
        self._has_warned_of_unplaced = False
        if (cause := self.sharding.stale_gradients()) and ranks.rank() == 0:
            logger.warning(
                "STALE GRADIENTS: Paddle trains this set-up on the gradients of an earlier batch, so the run is wrong "
                f"with or without checkpoints, and a resume will not match it. {cause}."
            )

    def settle(self) -> None:
        """Wait until nothing changes the tensors any more. Call on all ranks."""
        self.sharding.settle()
        devices.synchronize()

    def weights(self, place_of: PlaceOf | None = None) -> list[LiveTensor]:
        """Return the pieces of the model, without an adapter's base. A load passes `place_of` to match saved places."""
        place_of = place_of or self.places.of
        saved = ((name, each) for name, each in self.model.tensors().items() if not self.model.is_base(each))
        lives = (locate_weight(name, each, place_of(name, each), self.sharding) for name, each in saved)
        return [live for live in lives if live.piece.nbytes or live.piece.span is None]

    def optimizer_state(self, place_of: PlaceOf | None = None) -> OptimizerState | None:
        """Return a view of the optimizer for one save or load, or None if there is no optimizer."""
        if self._optimizer is None:
            return None
        waiting = self._added.waiting if self._added else ()
        return OptimizerState(self._optimizer, self.sharding, self.model.tensors(), place_of or self.places.of, waiting)

    def tensors(self, optimizer: OptimizerState | None, *, weights_only: bool) -> list[LiveTensor]:
        """Return all that a checkpoint holds as pieces."""
        if weights_only:
            return self.weights()
        extra = [live for model in self.extra_models for live in model.listing()]
        return self.weights() + (optimizer.listing() if optimizer else []) + extra

    def values(self, optimizer: OptimizerState | None) -> dict[str, Any]:
        """Return, by name, the state that is not saved as pieces. The names are keys on disk."""
        if optimizer and not self._has_warned_of_unplaced and (count := optimizer.count_unplaced()):
            self._has_warned_of_unplaced = True
            logger.warning(
                f"The optimizer has state for {count} tensor(s) that its sharding does not know, and checkpoints lack "
                "it. Give the optimizer all parameters before Fleet wraps it, and freeze those that are to wait."
            )
        names = optimizer.names if optimizer else {}
        has_extras = optimizer_extras.find_owner(self._optimizer) is not None
        return {
            **{RNG + name: state for name, state in rng.capture().items()},
            **self.rates.capture(),
            **({EXTRAS: optimizer_extras.capture(self._optimizer, names)} if has_extras else {}),
            "scaler": {} if self._scaler is None else self._scaler.state_dict(),
            "optimizer": {} if optimizer is None else optimizer.global_state(),
            "added_parameters": self._added.capture(names) if self._added else {},
            "without_gradient": None if optimizer is None else optimizer.without_gradient(),
            "summation_order": self.sharding.summation_order(),
            "base_model": self.base.describe(),
            "aliases": self.model.aliases(),
            **({FLEX_ENTRIES: entries} if self.places.shards and (entries := self.places.flex_entries()) else {}),
            **self._conversion,
        }

    @cached_property
    def _conversion(self) -> dict[str, Any]:
        # The rules are for the whole model, and would not find its weights in an adapter's checkpoint.
        return {} if self.model.adapter_only else conversion.record(self.model.layer)

    def add_parameters(self, saved: Mapping[str, Any]) -> None:
        """Give the optimizer the parameters that the saved run had added to it. Call it before loading their state."""
        if self._added:
            self._added.load(saved.get("added_parameters", {}), self.model.tensors())

    def set_values(
        self,
        optimizer: OptimizerState | None,
        saved: Mapping[str, Any],
        was: Layout,
        untrained: Collection[str],
        differed: Container[str],
    ) -> None:
        """Restore all that `values` returned, except the generators. `rates.settle` must follow.

        `was` is the saved layout. `untrained` names more parameters that are to have no gradient, and `differed` names
        the values that differed between the saved ranks.
        """
        self.rates.load(saved)
        # A disabled scaler saves nothing, and an enabled one refuses to load that.
        if self._scaler is not None and saved["scaler"]:
            self._scaler.load_state_dict(saved["scaler"])
        if optimizer is not None:
            optimizer.set_global_state(saved["optimizer"])
            has_moved = was.rank_roles != self.layout.rank_roles
            self._set_extras(optimizer, saved, is_from_rank_0=EXTRAS in differed and has_moved)
            without = saved["without_gradient"]
            optimizer.reset_gradients(None if without is None else [*without, *untrained])
        self.base.compare(saved["base_model"], was, self.layout)
        if was == self.layout and saved.get("summation_order") not in (None, self.sharding.summation_order()):
            warn_inexact(
                "stage 3 sums gradients in the order of Paddle's generated names, which "
                "differ from the saved run's, so they will be rounded differently. Resume in a new process"
            )

    def set_optimizer_values(
        self, optimizer: OptimizerState | None, saved: Mapping[str, Any], was: Layout, differed: Container[str]
    ) -> None:
        """Restore only the values that go with the optimizer's tensors, for a run that begins anew."""
        if optimizer is not None and "optimizer" in saved:
            optimizer.set_global_state(saved["optimizer"])
            # A script's state_dict may nest the old run's scheduler.
            put_rates_back = [schedule.undo_point() for schedule in self.rates.schedules()]
            self._set_extras(
                optimizer, saved, is_from_rank_0=EXTRAS in differed and was.rank_roles != self.layout.rank_roles
            )
            for put_back in put_rates_back:
                put_back()
        if saved.get("base_model") is not None:
            self.base.compare(saved["base_model"], was, self.layout)

    def _set_extras(self, optimizer: OptimizerState, saved: Mapping[str, Any], *, is_from_rank_0: bool) -> None:
        """Restore the entries that a script adds to its optimizer's state_dict, and warn if that may not be exact."""
        if (owner := optimizer_extras.find_owner(self._optimizer)) is None:
            return
        if EXTRAS in saved:
            optimizer_extras.restore(self._optimizer, saved[EXTRAS], optimizer.names)
        if EXTRAS not in saved or is_from_rank_0:
            problem = "differed between ranks, and all get rank 0's" if is_from_rank_0 else "are not in the checkpoint"
            logger.warning(
                f"The entries that {type(owner).__name__} adds to its state_dict {problem}. State that is made with "
                "_add_accumulator is saved and resharded like Adam's moments."
            )
