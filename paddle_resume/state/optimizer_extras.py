"""The entries that a script's optimizer adds to Paddle's state_dict."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import paddle

from paddle_resume.state import accumulators
from paddle_resume.state.wrappers import cores, optimizer_chain

# Marks a key that begins with a parameter's generated name, which another process may not give it.
_PARAMETER = "paddle_resume parameter"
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

    extras = {key: value for key, value in owner(optimizer).state_dict().items() if key not in usual}
    return _with_keys(extras, portable)


def restore(optimizer: Any, saved: Any, names: Mapping[str, str]) -> None:
    """Call set_state_dict as the stock Trainer does, on an optimizer that has no accumulators yet."""
    generated = {name: own for own, name in names.items()}

    def live(key: Any) -> Any:
        if isinstance(key, tuple) and key[:1] == (_PARAMETER,):
            return key[1] + generated.get(key[2], key[2]) + key[3]
        return key

    state = _paddles_entries(optimizer) | _with_keys(saved, live)
    with accumulators.set_aside(list(cores(optimizer).values())):
        owner(optimizer).set_state_dict(state)


def _with_keys(value: Any, rename: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_with_keys(item, rename) for item in value)
    if type(value) in (dict, defaultdict):
        return {rename(key): _with_keys(item, rename) for key, item in value.items()}
    return value
