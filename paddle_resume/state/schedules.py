"""Learning-rate schedulers and the loss scaler as plain values."""

import contextlib
import copy
import math
from collections.abc import Callable, Mapping
from numbers import Real
from types import FunctionType
from typing import Any

from paddle.optimizer.lr import LRScheduler

from paddle_resume.log import logger
from paddle_resume.state import objects, rng

# CosineAnnealingWarmRestarts leaves its place in the cycle out of its state_dict.
_FORGOTTEN = ("T_cur", "T_i")
# These attributes say where a scheduler stands. All other numbers are its settings.
_PROGRESS = ("last_epoch", "last_lr", *_FORGOTTEN)

Numbers = dict[str, Any]


class Schedule:
    """One scheduler, with those that it holds.

    A save calls nothing but state_dict, since get_lr may step an inner scheduler. A resume keeps the saved rate,
    unless the scheduler's settings differ from the saved ones.
    """

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self._at_start = self._numbers()
        # A scheduler that has not stepped yet can be run through its steps again.
        self._first_state = self._position() if getattr(scheduler, "last_epoch", None) == 0 else None

    def _parts(self) -> list[tuple[str, Any]]:
        """The schedulers, containers and functions that define the schedule. Other objects are not entered."""

        def is_part(value: object) -> bool:
            return value is self.scheduler or isinstance(value, (LRScheduler, *objects.CONTAINERS))

        return list(objects.reachable({"": self.scheduler}, only=is_part))

    def _members(self) -> dict[str, Any]:
        return {path: part for path, part in self._parts() if part is self.scheduler or isinstance(part, LRScheduler)}

    def _numbers(self) -> Numbers:
        numbers: Numbers = {"class": type(self.scheduler).__name__}
        for path, part in self._parts():
            numbers |= {f"{path}.{name}": value for name, value in objects.held(part) if _is_number(value)}
            if isinstance(part, FunctionType):
                numbers[f"{path}()"] = repr((part.__qualname__, *filter(_is_number, part.__code__.co_consts)))
        return numbers

    def _set_attributes(self, numbers: Mapping[str, Any]) -> None:
        for path, member in self._members().items():
            own = vars(member)
            settable = [name for name, value in own.items() if _is_number(value)]
            own.update({name: numbers[key] for name in settable if (key := f"{path}.vars.{name}") in numbers})

    def _position(self) -> tuple[Any, Numbers]:
        return copy.deepcopy(self.scheduler.state_dict()), _progress(self._numbers())

    def _go_to(self, state: Any, numbers: Mapping[str, Any]) -> None:
        self.scheduler.set_state_dict(copy.deepcopy(state))
        self._set_attributes(numbers)

    def capture(self) -> dict[str, Any]:
        return {
            "state": self.scheduler.state_dict(),
            "numbers": self._numbers(),
            "numbers_at_start": self._at_start,
            "forgotten": _forgotten(self.scheduler),
            "follows_formula": False,
        }

    def load(self, saved: Mapping[str, Any]) -> None:
        """Set the saved position and rate. `settle` must follow."""
        self._go_to(saved["state"], _progress(saved.get("numbers", {})))
        _remind(self.scheduler, saved["forgotten"])

    def undo_point(self) -> Callable[[], None]:
        state, numbers = self._position()[0], self._numbers()
        return lambda: self._go_to(state, numbers)

    def settle(self, saved: Mapping[str, Any], *, has_new_flags: bool) -> bool:
        """Restore the settings that the saved run had changed, and apply new ones. Return True if there are any.

        Call it once everything that the formula reads is restored.
        """
        if "numbers" in saved:
            is_new, asks_formula = self._merge_settings(saved["numbers_at_start"], saved["numbers"]), has_new_flags
        else:  # an earlier release or the stock Trainer saved it
            is_new, asks_formula = has_new_flags, saved["follows_formula"]
        if not (is_new or asks_formula):
            return False
        saved_rate, undo = self.scheduler(), self.undo_point()
        if not self._refit(may_replay=is_new):
            if is_new:
                logger.warning(
                    f"New settings cannot be applied to the rate of {type(self.scheduler).__name__}, which builds on "
                    f"its own past. It goes on from the saved {saved_rate:.3e}. To change that, set its last_lr in "
                    "on_train_begin."
                )
        elif is_new and self.scheduler() != saved_rate and self._is_unaffected(saved):
            undo()
            return False
        return is_new

    def _refit(self, *, may_replay: bool) -> bool:
        """Give the scheduler the rate that its present settings lead to. Return False if that cannot be known."""
        with rng.Private():  # a formula may draw
            rate = self._formula()
            # An inner scheduler may hold a rate that the old settings gave.
            if may_replay and (rate is None or len(self._members()) > 1) and self._replay():
                return True
        if rate is not None:
            self.scheduler.last_lr = rate
        return rate is not None

    def _is_unaffected(self, saved: Mapping[str, Any]) -> bool:
        """Return True if the saved settings lead to the same rate, as when all that differs is a time stamp."""
        if "numbers" not in saved or _progress(saved["numbers_at_start"]) != _progress(self._at_start):
            return False
        rate, undo = self.scheduler(), self.undo_point()
        settings = {key: value for key, value in saved["numbers"].items() if not _is_progress(key)}
        self._set_attributes(settings)
        are_set = all(settings.get(key, value) == value for key, value in self._numbers().items())
        is_same = are_set and self._refit(may_replay=True) and self.scheduler() == rate
        undo()
        return bool(is_same)

    def _merge_settings(self, at_start: Numbers, at_save: Numbers) -> bool:
        live = self._numbers()
        settings = {key for key in live if not _is_progress(key)}
        # By their text, so that NaN equals itself.
        kept = {key for key in settings if repr(live[key]) in (repr(at_start.get(key)), repr(at_save.get(key)))}
        self._set_attributes({key: at_save[key] for key in kept if key in at_save})
        self._at_start |= {key: at_start[key] for key in kept if key in at_start}
        return kept != settings

    def _formula(self) -> float | None:
        """Return the rate at the present step, or None if it depends on the rate before or on being asked."""
        undo = objects.snapshot(self.scheduler)
        try:
            rate = self.scheduler.get_lr()
            for member in self._members().values():
                member.last_lr = math.nan
            return float(rate) if self.scheduler.get_lr() == rate else None
        except (NotImplementedError, AttributeError, TypeError, ValueError):
            return None
        finally:
            undo()

    def _replay(self) -> bool:
        """Step the scheduler from its start to where it stands. Return False if steps alone do not lead there."""
        if self._first_state is None:
            return False
        reached, steps = self._position(), self.scheduler.last_epoch
        with contextlib.suppress(TypeError, ValueError):  # ReduceOnPlateau needs a score for each step
            self._go_to(*self._first_state)
            for _ in range(steps):
                self.scheduler.step()
            if _shape(self.scheduler.state_dict()) == _shape(reached[0]):
                return True
        self._go_to(*reached)
        return False


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and type(value).__module__ in ("builtins", "numpy")


def _is_progress(key: str) -> bool:
    return key.rpartition(".")[2] in _PROGRESS


def _progress(numbers: Mapping[str, Any]) -> Numbers:
    return {key: value for key, value in numbers.items() if _is_progress(key)}


def _shape(state: Any) -> str:
    """Return a state as text, without the position and the rate of any scheduler in it."""
    if isinstance(state, Mapping):
        return repr({key: _shape(value) for key, value in state.items() if key not in _PROGRESS})
    return repr([_shape(each) for each in state] if isinstance(state, list | tuple) else state)


def _nested(scheduler: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(scheduler).items() if isinstance(value, LRScheduler)}


def _forgotten(scheduler: Any) -> dict[str, Any]:
    own = {name: value for name, value in vars(scheduler).items() if name in _FORGOTTEN}
    return own | {name: _forgotten(inner) for name, inner in _nested(scheduler).items()}


def _remind(scheduler: Any, saved: dict[str, Any]) -> None:
    vars(scheduler).update({name: saved[name] for name in _FORGOTTEN if name in saved and name in vars(scheduler)})
    for name, inner in _nested(scheduler).items():
        _remind(inner, saved.get(name, {}))


def set_scaler_state(scaler: Any, saved: dict[str, Any]) -> None:
    # A disabled scaler saves nothing, and an enabled one refuses to load that.
    if saved:
        scaler.load_state_dict(saved)
