"""What sets the size of an optimizer's steps: its schedulers, and the hyperparameters that a run changes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from paddle.optimizer.lr import LRScheduler

from paddle_resume.errors import IncompatibleCheckpointError
from paddle_resume.log import logger
from paddle_resume.state.schedules import Schedule
from paddle_resume.state.wrappers import cores, flat_parameters

_RATE = "_learning_rate"


class RateChange(NamedTuple):
    saved: float | None  # the rate that the saved run would have used next
    now: float | None
    is_new: bool  # whatever sets the rate is set up otherwise than in the saved run


class Rates:
    """A hyperparameter is state only if the saved run changed it, and this run's script has not set another."""

    def __init__(self, optimizer: Any, lr_scheduler: Any, names: Mapping[str, str]) -> None:
        self._cores = cores(optimizer)
        self._lr_scheduler = lr_scheduler
        self._names = names  # of the parameters in the model, by their generated names
        self._schedules: dict[int, Schedule] = {}
        self._saved: Mapping[str, Any] = {"schedulers": []}
        self._at_start = self._hyperparameters()
        self.schedules()

    def schedules(self) -> list[Schedule]:
        own = (getattr(core, _RATE) for core in self._cores.values())
        found = [self._lr_scheduler, *(rate for rate in own if isinstance(rate, LRScheduler))]
        distinct = {id(scheduler): scheduler for scheduler in found if scheduler is not None}
        self._schedules = {key: self._schedules.get(key) or Schedule(each) for key, each in distinct.items()}
        return list(self._schedules.values())

    def _tables(self) -> dict[str, dict[str, Any]]:
        """The dictionaries that hold hyperparameters: an optimizer's attributes, its groups, and its parameters'."""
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
        tables = self._tables().items()
        return {f"{at}{name}": float(x) for at, table in tables for name, x in table.items() if isinstance(x, float)}

    def _set_hyperparameters(self, values: Mapping[str, float]) -> None:
        for at, table in self._tables().items():
            table.update({name: values[key] for name in table if (key := f"{at}{name}") in values})
        for prefix, core in self._cores.items():
            if prefix + _RATE in values and isinstance(getattr(core, _RATE), float):
                core.set_lr(values[prefix + _RATE])  # it also keeps the rate in a tensor

    def _rate(self) -> float | None:
        return float(self._cores[""].get_lr()) if self._cores else None

    def capture(self) -> dict[str, Any]:
        start = {_RATE: None} | self._at_start  # None: it began as a scheduler
        now = {key: value for key, value in self._hyperparameters().items() if key in start}
        # The rate is always there, so that a resume can tell whether it is another.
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
        kept = {key: pair for key, pair in saved.items() if live.get(key) in pair}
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
