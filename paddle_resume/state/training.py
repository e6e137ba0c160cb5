"""All that a rank trains with, seen as pieces and named values."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from paddle_resume.errors import IncompatibleCheckpointError
from paddle_resume.log import logger
from paddle_resume.plan.layout import Layout
from paddle_resume.state import layout, ranks, rng, schedules
from paddle_resume.state.model import ModelState, is_expert
from paddle_resume.state.optimizer import OptimizerState
from paddle_resume.state.tensors import Live

RNG = "rng/"
REQUIRED_VALUES = ("schedulers", "scaler", "optimizer", "without_gradient", "base_model", RNG + "python")


@dataclass
class TrainingState:
    model: ModelState
    optimizer: Any
    lr_scheduler: Any
    scaler: Any

    def weights(self) -> list[Live]:
        return self.model.listing(layout.expert_group(self.optimizer)[0])

    def optimizer_state(self) -> OptimizerState | None:
        if self.optimizer is None:
            return None
        return OptimizerState(self.optimizer, self.model.tensors(), layout.expert_group(self.optimizer)[0])

    def layout(self) -> Layout:
        """Collective, since a rank may hold no expert."""
        has_experts = any(ranks.gather(any(map(is_expert, self.model.tensors().values()))))
        return layout.current_layout(self.optimizer, has_experts=has_experts)

    def _schedulers(self, optimizer: OptimizerState | None) -> list[Any]:
        found = [self.lr_scheduler, *(optimizer.schedulers if optimizer else ())]
        return list({id(scheduler): scheduler for scheduler in found if scheduler is not None}.values())

    def values(self, optimizer: OptimizerState | None) -> dict[str, Any]:
        """The state that is not a tensor of the model or of a parameter."""
        return {
            **{RNG + name: state for name, state in rng.capture().items()},
            "schedulers": [schedules.scheduler_state(scheduler) for scheduler in self._schedulers(optimizer)],
            "scaler": {} if self.scaler is None else self.scaler.state_dict(),
            "optimizer": {} if optimizer is None else optimizer.global_state(),
            "without_gradient": None if optimizer is None else optimizer.without_gradient(),
            "base_model": self.model.base_fingerprint(),
        }

    def set_values(self, optimizer: OptimizerState | None, saved: Mapping[str, Any]) -> None:
        """Restore all of `values` but the generators."""
        schedulers = self._schedulers(optimizer)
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
        if self.scaler is not None:
            schedules.set_scaler_state(self.scaler, saved["scaler"])
        if optimizer is not None:
            optimizer.set_global_state(saved["optimizer"])
            optimizer.reset_gradients(saved["without_gradient"])
        if saved["base_model"] != self.model.base_fingerprint():
            logger.warning(
                "The frozen base model is not the one that this adapter was trained on. "
                "The checkpoint holds only the adapter, so the script must load the same base weights."
            )
