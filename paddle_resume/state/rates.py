"""This module saves and restores what sets the size of an optimizer's steps: schedulers and hyperparameters.

One rule decides whether a number is state or a setting. A checkpoint holds the number's value at the start of the run
and at the save. If the resumed script has either value, the saved one is restored. Any other value is a new setting,
and stays.
"""

import contextlib
import copy
import math
from collections.abc import Callable, Mapping
from numbers import Real
from types import FunctionType
from typing import Any, NamedTuple

from paddle.optimizer.lr import LRScheduler

from paddle_resume.errors import IncompatibleCheckpointError
from paddle_resume.log import logger
from paddle_resume.state import objects, rng
from paddle_resume.state.wrappers import core_optimizers, flat_parameters

_RATE = "_learning_rate"

# CosineAnnealingWarmRestarts leaves its place in the cycle out of its state_dict.
_OMITTED = ("T_cur", "T_i")
# These attributes say where a scheduler stands. All other numbers are its settings.
_PROGRESS = ("last_epoch", "last_lr", *_OMITTED)

Numbers = dict[str, Any]


class RateChange(NamedTuple):
    """This record says what a resume did to the learning rate."""

    saved: float | None  # the rate that the saved run would have used next
    now: float | None
    is_new: bool  # whatever sets the rate is set up otherwise than in the saved run


class Schedule:
    """This class saves and restores one scheduler, with the schedulers that it holds.

    A save calls nothing but state_dict, since get_lr may step an inner scheduler. A resume keeps the saved rate, unless
    the scheduler's settings differ from the saved ones.
    """

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self._at_start = self._numbers()
        # A scheduler that has not stepped yet can be run through its steps again.
        self._first_state = self._position() if getattr(scheduler, "last_epoch", None) == 0 else None

    def _parts(self) -> list[tuple[str, Any]]:
        """Return the schedulers, containers and functions that define the schedule, each with its path."""

        def is_part(value: object) -> bool:
            return value is self.scheduler or isinstance(value, (LRScheduler, *objects.CONTAINERS))

        return list(objects.reachable({"": self.scheduler}, only=is_part))

    def _members(self) -> dict[str, Any]:
        """Return this scheduler and those that it holds, by path."""
        return {path: part for path, part in self._parts() if part is self.scheduler or isinstance(part, LRScheduler)}

    def _numbers(self) -> Numbers:
        """Return every number that defines the schedule, by path. A function counts by its name and its constants."""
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
        """Return the arguments with which `_go_to` comes back to the present step."""
        return copy.deepcopy(self.scheduler.state_dict()), _progress(self._numbers())

    def _go_to(self, state: Any, numbers: Mapping[str, Any]) -> None:
        self.scheduler.set_state_dict(copy.deepcopy(state))
        self._set_attributes(numbers)

    def capture(self) -> dict[str, Any]:
        return {
            "state": self.scheduler.state_dict(),
            "numbers": self._numbers(),
            "numbers_at_start": self._at_start,
            "forgotten": _capture_omitted(self.scheduler),
            "follows_formula": False,
        }

    def load(self, saved: Mapping[str, Any]) -> None:
        """Set the saved position and rate. `settle` must follow."""
        self._go_to(saved["state"], _progress(saved.get("numbers", {})))
        _restore_omitted(self.scheduler, saved["forgotten"])

    def undo_point(self) -> Callable[[], None]:
        """Return a function that puts the scheduler back as it is now."""
        state, numbers = self._position()[0], self._numbers()
        return lambda: self._go_to(state, numbers)

    def settle(self, saved: Mapping[str, Any], *, has_new_flags: bool) -> bool:
        """Restore the settings that the saved run had changed, and apply new ones. Return True if there are new ones.

        Call it once everything that the scheduler's formula reads is restored.
        """
        if "numbers" in saved:
            is_new, asks_formula = self._merge_settings(saved["numbers_at_start"], saved["numbers"]), has_new_flags
        else:  # an earlier release or the stock Trainer saved it
            is_new, asks_formula = has_new_flags, saved["follows_formula"]
        if not (is_new or asks_formula):
            return False
        saved_rate, undo = self.scheduler(), self.undo_point()
        if not self._recompute_rate(may_replay=is_new):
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

    def _recompute_rate(self, *, may_replay: bool) -> bool:
        """Give the scheduler the rate that its present settings lead to. Return False if that cannot be known."""
        with rng.PrivateGenerators():  # a formula may draw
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
        is_same = are_set and self._recompute_rate(may_replay=True) and self.scheduler() == rate
        undo()
        return bool(is_same)

    def _merge_settings(self, at_start: Numbers, at_save: Numbers) -> bool:
        """Restore each setting that the script has not changed. Return True if it has changed any."""
        live = self._numbers()
        settings = {key for key in live if not _is_progress(key)}
        kept = {key for key in settings if _is_unchanged(live[key], at_start.get(key), at_save.get(key))}
        self._set_attributes({key: at_save[key] for key in kept if key in at_save})
        self._at_start |= {key: at_start[key] for key in kept if key in at_start}
        return kept != settings

    def _formula(self) -> float | None:
        """Return the rate at the present step, or None if it depends on the previous rate or changes with each call."""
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
            if _describe_structure(self.scheduler.state_dict()) == _describe_structure(reached[0]):
                return True
        self._go_to(*reached)
        return False


class Rates:
    """This class saves and restores an optimizer's schedulers, and the hyperparameters that a run changes."""

    def __init__(self, optimizer: Any, lr_scheduler: Any, names: Mapping[str, str]) -> None:
        self._cores = core_optimizers(optimizer)
        self._lr_scheduler = lr_scheduler
        self._names = names  # each parameter's name in the model, by its generated name
        self._schedules: dict[int, Schedule] = {}
        self._saved: Mapping[str, Any] = {"schedulers": []}
        self._at_start = self._hyperparameters()
        self.schedules()

    def schedules(self) -> list[Schedule]:
        """Return a `Schedule` for each scheduler that is in use now. A script may replace one at any time."""
        own = (getattr(core, _RATE) for core in self._cores.values())
        found = [self._lr_scheduler, *(rate for rate in own if isinstance(rate, LRScheduler))]
        distinct = {id(scheduler): scheduler for scheduler in found if scheduler is not None}
        self._schedules = {key: self._schedules.get(key) or Schedule(each) for key, each in distinct.items()}
        return list(self._schedules.values())

    def _tables(self) -> dict[str, dict[str, Any]]:
        """Return the dictionaries that hold hyperparameters, by the prefix that their keys get in a checkpoint."""
        tables = {}
        for prefix, core in self._cores.items():
            tables[prefix] = vars(core)
            tables[f"{prefix}clip."] = getattr(getattr(core, "_grad_clip", None), "__dict__", {})
            groups = getattr(core, "_param_groups", [])
            tables |= {f"{prefix}group{at}.": group for at, group in enumerate(groups) if isinstance(group, dict)}
            named = (parameter for parameter in flat_parameters(groups) if parameter.name in self._names)
            tables |= {f"{self._names[each.name]}/": getattr(each, "optimize_attr", None) or {} for each in named}
        return tables

    def _hyperparameters(self) -> dict[str, float]:
        """Return every float of the optimizers, their clipping, their groups and their parameters' options."""
        tables = self._tables().items()
        return {f"{at}{name}": float(x) for at, table in tables for name, x in table.items() if isinstance(x, float)}

    def _set_hyperparameters(self, values: Mapping[str, float]) -> None:
        for at, table in self._tables().items():
            table.update({name: values[key] for name in table if (key := f"{at}{name}") in values})
        for prefix, core in self._cores.items():
            if prefix + _RATE in values and isinstance(getattr(core, _RATE), float):
                core.set_lr(values[prefix + _RATE])  # the optimizer also keeps the rate in a tensor

    def _rate(self) -> float | None:
        return float(self._cores[""].get_lr()) if self._cores else None

    def capture(self) -> dict[str, Any]:
        """Return the schedulers' states, and each changed hyperparameter's value at the start and now."""
        start = {_RATE: None} | self._at_start  # None means that the rate began as a scheduler
        now = {key: value for key, value in self._hyperparameters().items() if key in start}
        # The rate is always saved, so that a resume can tell whether the script has set another.
        changed = {key: (start[key], value) for key, value in now.items() if value != start[key] or key == _RATE}
        return {"schedulers": [schedule.capture() for schedule in self.schedules()], "hyperparameters": changed}

    def load(self, saved: Mapping[str, Any]) -> None:
        """Set the schedulers' saved positions. `settle` must follow."""
        schedules, self._saved = self.schedules(), {name: saved.get(name) for name in ("schedulers", "hyperparameters")}
        if len(schedules) != len(saved["schedulers"]):
            logger.warning(
                f"The checkpoint holds {len(saved['schedulers'])} learning-rate schedulers, and this run has "
                f"{len(schedules)}. Those without a counterpart are not restored."
            )
        for schedule, state in zip(schedules, saved["schedulers"], strict=False):
            try:
                schedule.load(state)
            except (KeyError, RuntimeError) as error:
                raise IncompatibleCheckpointError(
                    f"The saved scheduler state does not fit {type(schedule.scheduler).__name__}: {error}. "
                    "Use the scheduler that saved it, or --ignore_load_lr_and_optim true."
                ) from error

    def settle(self, *, has_new_flags: bool = False) -> RateChange:
        """Finish a load, once all that the schedulers' formulas read is restored."""
        saved, live = self._saved.get("hyperparameters") or {}, self._hyperparameters()
        if saved.get(_RATE, (0,))[0] is None and _RATE not in live:
            setattr(self._cores[""], _RATE, saved[_RATE][1])
        before = saved[_RATE][1] if _RATE in saved else None if _RATE in live else self._rate()
        kept = {key: pair for key, pair in saved.items() if _is_unchanged(live.get(key), *pair)}
        self._set_hyperparameters({key: at_save for key, (_, at_save) in kept.items()})
        self._at_start |= {key: at_start for key, (at_start, _) in kept.items() if at_start is not None}
        is_new = _RATE not in kept
        for schedule, state in zip(self.schedules(), self._saved["schedulers"], strict=False):
            has_new_settings = schedule.settle(state, has_new_flags=has_new_flags)
            if self._cores and schedule.scheduler is getattr(self._cores[""], _RATE):
                is_new = has_new_settings
        return RateChange(before, self._rate(), is_new)

    def undo_point(self) -> Callable[[], None]:
        """Return a function that puts the rates back, if the checkpoint that was loaded records all of them."""
        if self._saved.get("hyperparameters") is None:
            return lambda: None
        values, steps = self._hyperparameters(), [schedule.undo_point() for schedule in self.schedules()]

        def undo() -> None:
            self._set_hyperparameters(values)
            for step in steps:
                step()

        return undo


def _is_unchanged(live: object, at_start: object, at_save: object) -> bool:
    """Return True if the script has set no new value, so that the value at the save is to be restored."""
    # Comparing the text makes NaN equal to itself.
    return repr(live) in (repr(at_start), repr(at_save))


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and type(value).__module__ in ("builtins", "numpy")


def _is_progress(key: str) -> bool:
    return key.rpartition(".")[2] in _PROGRESS


def _progress(numbers: Mapping[str, Any]) -> Numbers:
    return {key: value for key, value in numbers.items() if _is_progress(key)}


def _describe_structure(state: Any) -> str:
    """Return a state_dict as text, without the position and the rate of any scheduler in it."""
    if isinstance(state, Mapping):
        return repr({key: _describe_structure(value) for key, value in state.items() if key not in _PROGRESS})
    return repr([_describe_structure(each) for each in state] if isinstance(state, list | tuple) else state)


def _nested(scheduler: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(scheduler).items() if isinstance(value, LRScheduler)}


def _capture_omitted(scheduler: Any) -> dict[str, Any]:
    """Return the attributes that the state_dict of a scheduler, or of one inside it, leaves out."""
    own = {name: value for name, value in vars(scheduler).items() if name in _OMITTED}
    return own | {name: _capture_omitted(inner) for name, inner in _nested(scheduler).items()}


def _restore_omitted(scheduler: Any, saved: dict[str, Any]) -> None:
    vars(scheduler).update({name: saved[name] for name in _OMITTED if name in saved and name in vars(scheduler)})
    for name, inner in _nested(scheduler).items():
        _restore_omitted(inner, saved.get(name, {}))
