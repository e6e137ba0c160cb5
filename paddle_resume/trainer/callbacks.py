"""The state of callbacks, and of a Trainer or a criterion that has any."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import paddle

from paddle_resume import lineage
from paddle_resume.errors import listed
from paddle_resume.log import logger
from paddle_resume.state.objects import has_state
from paddle_resume.trainer.subclasses import PreferenceState

EPOCH_EVENTS = ("on_epoch_begin", "on_epoch_end")
_PREFIX = "callback/"
_STOPPER = "EarlyStoppingCallback"
_COUNTER = "early_stopping_patience_counter"


class _Keeper(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


def with_hook(trainer: Any, *events: str) -> list[Any]:
    """Return the callbacks that take any of these events in code that is not the host's."""
    everyone = trainer.callback_handler.callbacks
    return [each for each in everyone if any(not lineage.package_of(getattr(each, event)) for event in events)]


def named(callbacks: Iterable[Any]) -> dict[str, Any]:
    """Return the callbacks by class name, numbered from the second of a class on."""
    found = {}
    seen: Counter[str] = Counter()
    for callback in callbacks:
        seen[name := type(callback).__name__] += 1
        found[name if seen[name] == 1 else f"{name}#{seen[name]}"] = callback
    return found


def _keeper(callback: Any) -> _Keeper:
    if has_state(callback):
        return _Keeper(callback.state_dict, callback.load_state_dict)
    return _Keeper(lambda: getattr(callback, _COUNTER), lambda count: setattr(callback, _COUNTER, count))


def _keepers(trainer: Any) -> dict[str, _Keeper]:
    """The Trainer comes first, since callbacks may read it as they are restored."""
    owners = {"preference training": PreferenceState.of(trainer), "trainer": trainer}
    owners = {name: owner for name, owner in owners.items() if has_state(owner)}
    owners |= named(
        each for each in trainer.callback_handler.callbacks if has_state(each) or lineage.is_a(each, _STOPPER)
    )
    keepers = {_PREFIX + name: _keeper(owner) for name, owner in owners.items()}
    if isinstance(criterion := trainer.criterion, paddle.nn.Layer) and criterion.state_dict():
        keepers[_PREFIX + "criterion"] = _Keeper(criterion.state_dict, criterion.set_state_dict)
    return keepers


def capture(trainer: Any) -> dict[str, Any]:
    return {name: keeper.get() for name, keeper in _keepers(trainer).items()}


def restore(trainer: Any, saved: Mapping[str, Any]) -> None:
    for name, keeper in _keepers(trainer).items():
        if name in saved:
            # A callback may keep what it is given and change it, and we may restore it a second time.
            keeper.set(copy.deepcopy(saved[name]))


def warn_unmatched(trainer: Any, saved: Mapping[str, Any]) -> None:
    """Adding or removing a callback is a script's right, so it is no error."""
    have = {name.removeprefix(_PREFIX) for name in saved if name.startswith(_PREFIX)}
    want = {name.removeprefix(_PREFIX) for name in _keepers(trainer)}
    if new := sorted(want - have):
        logger.warning(f"The checkpoint holds no state for {listed(new)}, which will start afresh.")
    if gone := sorted(have - want):
        logger.warning(f"The checkpoint holds state for {listed(gone)}, which this run does not use.")


def patience_is_spent(trainer: Any) -> bool:
    stoppers = (each for each in trainer.callback_handler.callbacks if lineage.is_a(each, _STOPPER))
    return any(getattr(stopper, _COUNTER) >= max(stopper.early_stopping_patience, 1) for stopper in stoppers)
