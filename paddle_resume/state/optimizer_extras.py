"""The entries that a script's optimizer adds to Paddle's state_dict."""

import contextlib
import functools
import operator
import re
from collections.abc import Mapping
from typing import Any

import paddle

from paddle_resume.core import values
from paddle_resume.log import warn_inexact
from paddle_resume.state import accumulators, objects
from paddle_resume.state.tensors import encoded
from paddle_resume.state.wrappers import cores, optimizer_chain

# Marks a key that begins with a parameter's generated name, which another process may not give it.
_PARAMETER = "paddle_resume parameter"
# Marks the contents of an object, or None if they cannot be saved.
_OBJECT = "paddle_resume object"
_SCHEDULER = "LR_Scheduler"
_MAX_DEPTH = values.MAX_DEPTH // 2
_NAME_ENDS = re.compile(r"[\W_]|$")


def owner(optimizer: Any) -> Any:
    """Return the outermost optimizer or wrapper whose state_dict is not Paddle's own, or None."""
    layers = [] if optimizer is None else [*optimizer_chain(optimizer), *cores(optimizer).values()]
    methods = ((layer, getattr(type(layer), "state_dict", None)) for layer in layers)
    return next((layer for layer, method in methods if method and not method.__module__.startswith("paddle.")), None)


def _paddles_entries(optimizer: Any) -> dict[str, Any]:
    known = (core for core in cores(optimizer).values() if isinstance(core, paddle.optimizer.Optimizer))
    return {key: value for core in known for key, value in paddle.optimizer.Optimizer.state_dict(core).items()}


def capture(optimizer: Any, names: Mapping[str, str]) -> Any:
    """`names` are those of the parameters in the model, by their generated names."""
    usual = _paddles_entries(optimizer)

    def portable(key: Any) -> Any:
        ends = [match.start() for match in _NAME_ENDS.finditer(key)] if isinstance(key, str) else []
        starts = [0, *(end + 1 for end in ends)]
        spans = ((start, end) for start in starts for end in reversed(ends) if key[start:end] in names)
        return next(((_PARAMETER, key[:start], names[key[start:end]], key[end:]) for start, end in spans), key)

    def plain(value: Any, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            return _OBJECT, None
        if isinstance(value, dict):
            # A wrapper may nest an optimizer's whole state_dict, whose tensors are saved as pieces.
            own = {key: item for key, item in value.items() if key not in usual or (depth and key == _SCHEDULER)}
            return {portable(key): plain(item, depth + 1) for key, item in own.items()}
        if type(value) in (list, tuple):
            return type(value)(plain(item, depth + 1) for item in value)
        if isinstance(value, paddle.Tensor) or encoded(value):
            return value
        inside = objects.generator_state(value) if objects.is_own_generator(value) else getattr(value, "__dict__", None)
        return _OBJECT, inside if encoded(inside) else None

    return plain(owner(optimizer).state_dict(), 0)


def restore(optimizer: Any, saved: Any, names: Mapping[str, str]) -> None:
    """Call set_state_dict as the stock Trainer does, on an optimizer that has no accumulators yet."""
    generated, script = {name: own for own, name in names.items()}, owner(optimizer)

    def live(value: Any, path: tuple[Any, ...]) -> Any:
        if isinstance(value, dict):
            keys = {key: key[1] + generated.get(key[2], key[2]) + key[3] for key in value if _is(_PARAMETER, key)}
            return {keys.get(key, key): live(item, (*path, keys.get(key, key))) for key, item in value.items()}
        if _is(_OBJECT, value):
            return _refilled(script, path, value[1])
        if type(value) in (list, tuple):
            return type(value)(live(item, (*path, at)) for at, item in enumerate(value))
        return value

    state = _paddles_entries(optimizer) | live(saved, ())
    with accumulators.set_aside(list(cores(optimizer).values())):
        script.set_state_dict(state)


def _is(mark: str, value: object) -> bool:
    return type(value) is tuple and len(value) > 1 and isinstance(value[0], str) and value[0] == mark


def _refilled(script: Any, path: tuple[Any, ...], inside: Any) -> Any:
    """Return the object at `path` in the live state_dict, with the saved contents. No class is ever looked up."""
    found = None
    with contextlib.suppress(LookupError, TypeError):
        found = functools.reduce(operator.getitem, path, script.state_dict())
    if inside is not None and objects.is_own_generator(found):
        objects.set_generator_state(found, inside)
    elif isinstance(inside, dict) and hasattr(found, "__dict__"):
        vars(found).update(inside)
    else:
        warn_inexact(f"{'.'.join(map(str, path))} in the state_dict of {type(script).__name__} could not be saved")
    return found
