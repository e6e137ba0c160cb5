"""Learning-rate schedulers and the loss scaler as plain values."""

import copy
from typing import Any

from paddle.optimizer.lr import LRScheduler

# CosineAnnealingWarmRestarts leaves its place in the cycle out of its state_dict.
_FORGOTTEN = ("T_cur", "T_i")


def _nested(scheduler: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(scheduler).items() if isinstance(value, LRScheduler)}


def _detached(scheduler: Any) -> Any:
    twin = copy.copy(scheduler)
    vars(twin).update({name: _detached(inner) for name, inner in _nested(scheduler).items()})
    return twin


def _formula(scheduler: Any) -> float | None:
    """What the scheduler's formula gives for its present step."""
    try:
        return float(_detached(scheduler).get_lr())
    except (NotImplementedError, AttributeError):
        return None


def scheduler_state(scheduler: Any) -> dict[str, Any]:
    return {
        "state": scheduler.state_dict(),
        "forgotten": _forgotten(scheduler),
        # Some formulas build on the previous rate, and would take a second step if asked again.
        "follows_formula": _formula(scheduler) == scheduler(),
    }


def _forgotten(scheduler: Any) -> dict[str, Any]:
    own = {name: value for name, value in vars(scheduler).items() if name in _FORGOTTEN}
    return own | {name: _forgotten(inner) for name, inner in _nested(scheduler).items()}


def _remind(scheduler: Any, saved: dict[str, Any]) -> None:
    vars(scheduler).update({name: saved[name] for name in _FORGOTTEN if name in saved and name in vars(scheduler)})
    for name, inner in _nested(scheduler).items():
        _remind(inner, saved.get(name, {}))


def set_scheduler_state(scheduler: Any, saved: dict[str, Any]) -> None:
    scheduler.set_state_dict(saved["state"])
    _remind(scheduler, saved["forgotten"])
    # The saved state holds the rate for the next step, but a new --learning_rate must win at once.
    if saved["follows_formula"] and (rate := _formula(scheduler)) is not None:
        scheduler.last_lr = rate


def set_scaler_state(scaler: Any, saved: dict[str, Any]) -> None:
    # A disabled scaler saves nothing, and an enabled one refuses to load that.
    if saved:
        scaler.load_state_dict(saved)
