"""All that a rank trains with, seen as pieces and named values."""

from collections.abc import Collection, Mapping
from typing import Any

import xxhash

from paddle_resume.errors import IncompatibleCheckpointError, UnsupportedError
from paddle_resume.log import logger
from paddle_resume.plan.layout import Layout
from paddle_resume.state import layout, ranks, rng, schedules, sharding
from paddle_resume.state.model import ModelState, is_expert, is_parameter
from paddle_resume.state.optimizer import OptimizerState
from paddle_resume.state.places import PlaceOf, Places
from paddle_resume.state.tensors import Live, code_of, elements, host_bytes, is_small

RNG = "rng/"
REQUIRED_VALUES = ("schedulers", "scaler", "optimizer", "without_gradient", "base_model", RNG + "python")


class TrainingState:
    def __init__(self, model: Any, optimizer: Any, lr_scheduler: Any, scaler: Any) -> None:
        """Collective."""
        self.model = ModelState(model)
        self.sharding = sharding.find(model, optimizer)
        self.places = Places(self.model, layout.expert_seat(self.sharding).rank)
        # A rank may hold no expert.
        has_experts = any(ranks.gather(any(map(is_expert, self.model.tensors().values()))))
        self.layout = layout.current_layout(self.sharding, has_experts=has_experts)
        self._optimizer = optimizer
        self._lr_scheduler = lr_scheduler
        self._scaler = scaler

    def weights(self, place_of: PlaceOf | None = None) -> list[Live]:
        listing = []
        for name, parameter in self.model.tensors().items():
            if self.model.is_base(parameter):
                continue
            tensor, member = self.sharding.weight(parameter)
            if tensor.size and not tensor._is_initialized():
                raise UnsupportedError(f"{name} has no value yet. Initialise the model before saving or loading.")
            piece = (place_of or self.places.of)(name, parameter).piece(
                "model", code_of(tensor, name), span=member.span
            )
            if member.span is None:
                listing.append(Live(piece, tensor, is_small(piece) or not is_parameter(tensor)))
            elif piece.nbytes:
                listing.append(Live(piece, elements(tensor, member.offset, piece), is_small(piece)))
        return listing

    def optimizer_state(self, place_of: PlaceOf | None = None) -> OptimizerState | None:
        if self._optimizer is None:
            return None
        return OptimizerState(self._optimizer, self.sharding, self.model.tensors(), place_of or self.places.of)

    def schedulers(self, optimizer: OptimizerState | None) -> list[Any]:
        found = [self._lr_scheduler, *(optimizer.schedulers if optimizer else ())]
        return list({id(scheduler): scheduler for scheduler in found if scheduler is not None}.values())

    def _base_fingerprint(self) -> str | None:
        """A hash of the first row of each frozen matrix that is not saved, or of as much of this rank's slice."""
        if not self.model.adapter_only:
            return None
        digest = xxhash.xxh3_64()
        for parameter in filter(self.model.is_base, self.model.tensors().values()):
            tensor, member = self.sharding.weight(parameter)
            digest.update(host_bytes(tensor.detach()[: parameter.shape[-1] if member.span else 1]).data)
        return digest.hexdigest()

    def values(self, optimizer: OptimizerState | None) -> dict[str, Any]:
        """The state that is not a tensor of the model or of a parameter."""
        return {
            **{RNG + name: state for name, state in rng.capture().items()},
            "schedulers": [schedules.scheduler_state(scheduler) for scheduler in self.schedulers(optimizer)],
            "scaler": {} if self._scaler is None else self._scaler.state_dict(),
            "optimizer": {} if optimizer is None else optimizer.global_state(),
            "without_gradient": None if optimizer is None else optimizer.without_gradient(),
            "base_model": self._base_fingerprint(),
            "aliases": self.model.aliases(),
        }

    def set_values(
        self, optimizer: OptimizerState | None, saved: Mapping[str, Any], was: Layout, untrained: Collection[str]
    ) -> None:
        """Restore all of `values` but the generators. `untrained` adds to the parameters without a gradient."""
        schedulers = self.schedulers(optimizer)
        if len(schedulers) != len(saved["schedulers"]):
            logger.warning(
                f"The checkpoint holds {len(saved['schedulers'])} learning-rate schedulers, and this run has "
                f"{len(schedulers)}. Those without a counterpart are not restored."
            )
        for scheduler, state in zip(schedulers, saved["schedulers"], strict=False):
            try:
                schedules.set_scheduler_state(scheduler, state)
            except (KeyError, RuntimeError) as error:
                raise IncompatibleCheckpointError(
                    f"The saved scheduler state does not fit {type(scheduler).__name__}: {error}. "
                    "Use the scheduler that saved it, or --ignore_load_lr_and_optim true."
                ) from error
        if self._scaler is not None:
            schedules.set_scaler_state(self._scaler, saved["scaler"])
        if optimizer is not None:
            optimizer.set_global_state(saved["optimizer"])
            without = saved["without_gradient"]
            optimizer.reset_gradients(None if without is None else [*without, *untrained])
        comparable = was == self.layout or all(map(_has_whole_weights, (was, self.layout)))
        if comparable and saved["base_model"] != self._base_fingerprint():
            logger.warning(
                "The frozen base model is not the one that this adapter was trained on. "
                "The checkpoint holds only the adapter, so the script must load the same base weights."
            )


def _has_whole_weights(layout: Layout) -> bool:
    return max(layout.tensor_parallel, layout.pipeline_parallel) == 1 and layout.sharding_stage < 3
