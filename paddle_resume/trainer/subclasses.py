"""The state of the hosts' own subclasses of Trainer."""

from typing import Any

from paddle_resume import lineage

_PREFERENCE_TRAINERS = ("DPOTrainer", "KTOTrainer")
_COUNT = "train_step_count"


def extra_models(trainer: Any) -> dict[str, Any]:
    """Return DPO's reference model if training changes it. Otherwise the script provides it again."""
    if lineage.is_a(trainer, "DPOTrainer") and getattr(trainer.dpo_config, "ref_model_update_steps", 0) > 0:
        return {} if trainer.ref_model is None else {"ref_model": trainer.ref_model}
    return {}


def declared_models(trainer: Any) -> dict[str, Any]:
    """Call the Trainer's extra_models method, past any attribute that a script has given the same name."""
    return dict(type(trainer).extra_models(trainer))


class PreferenceState:
    """The count that times the updates of DPO's reference model, and the metrics that wait for the next log line."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    @classmethod
    def of(cls, trainer: Any) -> "PreferenceState | None":
        return cls(trainer) if lineage.is_a(trainer, *_PREFERENCE_TRAINERS) else None

    def state_dict(self) -> dict[str, Any]:
        return {_COUNT: getattr(self._trainer, _COUNT, 0), "metrics": self._trainer._stored_metrics}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        setattr(self._trainer, _COUNT, state[_COUNT])
        self._trainer._stored_metrics.clear()
        for kind, metrics in state["metrics"].items():
            self._trainer._stored_metrics[kind].update(metrics)
