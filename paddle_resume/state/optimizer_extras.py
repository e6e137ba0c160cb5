"""This module saves and restores what a script adds to its optimizer: parameters, and entries in its state_dict."""

import contextlib
import functools
import operator
import re
from collections.abc import Mapping
from typing import Any

import paddle

from paddle_resume.core import values
from paddle_resume.errors import listed
from paddle_resume.log import logger, warn_inexact
from paddle_resume.state import objects
from paddle_resume.state.optimizer import hide_accumulators
from paddle_resume.state.tensors import try_encode
from paddle_resume.state.wrappers import (
    added_groups,
    core_optimizers,
    flat_parameters,
    optimizer_chain,
    require_attributes,
)

# This marks a key that contains a parameter's generated name, which another process may not give it.
_PARAMETER = "paddle_resume parameter"
# This marks the contents of an object, which are None if they cannot be saved.
_OBJECT = "paddle_resume object"
_SCHEDULER = "LR_Scheduler"
_MAX_DEPTH = values.MAX_DEPTH // 2
_NAME_ENDS = re.compile(r"[\W_]|$")


class AddedParameters:
    """This class tracks the parameters that a script adds to its optimizer during the run.

    A load adds a parameter group again. A parameter that was appended to a plain list gets its state back, and stays in
    `waiting` until the script appends it again.
    """

    def __init__(self, core: Any) -> None:
        self._core = core
        self._at_start = {parameter.name for parameter in flat_parameters(core._param_groups)}
        self._restored: list[dict[str, Any]] = []
        self.waiting: list[paddle.Tensor] = []

    def capture(self, names: Mapping[str, str]) -> dict[str, Any]:
        """Return the additions as plain values. `names` maps generated names to names in the model."""
        groups = [self._describe(group, names) for group in added_groups(self._core)]
        listed_now = [each for each in self._core._parameter_list if not isinstance(each, dict)] + self.waiting
        appended = {names[each.name] for each in listed_now if each.name in names and each.name not in self._at_start}
        return {"groups": groups, "appended": sorted(appended)}

    def _describe(self, group: dict[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
        """Return a group's parameters and its own options. Options that cannot be saved are listed as "lost"."""
        defaults = self._core._default_dict
        own = {name: value for name, value in group.items() if name != "params" and value is not defaults.get(name)}
        options = {name: value for name, value in own.items() if isinstance(value, int | float | str | None)}
        parameters = [names[parameter.name] for parameter in group["params"] if parameter.name in names]
        return {"parameters": parameters, "options": options, "lost": sorted(own.keys() - options.keys())}

    def load(self, saved: Mapping[str, Any], tensors: Mapping[str, paddle.Tensor]) -> None:
        """Add the saved groups to the optimizer, and note the appended parameters that it still lacks."""
        core = self._core
        # Drop the groups that an earlier load added, since its checkpoint may have proved damaged.
        core._param_groups[:] = [each for each in core._param_groups if not any(each is old for old in self._restored)]
        held = set(map(id, flat_parameters(core._param_groups)))

        def absent(names: list[str]) -> list[str]:
            return [name for name in names if name in tensors and id(tensors[name]) not in held]

        for group in saved.get("groups", ()) if isinstance(core._param_groups[0], dict) else ():
            if names := absent(group["parameters"]):
                self._restore(group["options"] | {"params": [tensors[name] for name in names]})
                if group["lost"]:
                    logger.warning(
                        f"The optimizer's group of {listed(names)} was added during the run, and its "
                        f"{listed(group['lost'])} cannot be saved. It has the default until the script adds it again."
                    )
        self.waiting = [tensors[name] for name in absent(saved.get("appended", []))]
        if self.waiting:
            logger.warning(
                f"The saved run had appended {listed(absent(saved['appended']))} to the optimizer's parameters. Their "
                "state is restored, but they are trained only once the script appends them again."
            )

    def _restore(self, group: dict[str, Any]) -> None:
        """Add a group, and patch this optimizer's `_add_param_group` so that the script may add the group again."""
        core = self._core
        require_attributes(core, "_add_param_group")
        core._add_param_group(group)
        self._restored.append(core._param_groups[-1])
        core._add_param_group = functools.partial(self._add_again, type(core)._add_param_group)

    def _add_again(self, add: Any, param_group: dict[str, Any]) -> None:
        """Add the script's group in the place of the restored one, since Paddle refuses a parameter that it has."""
        given, groups = param_group["params"], self._core._param_groups
        if not isinstance(given, paddle.Tensor | set):
            given = param_group["params"] = list(given)
        wanted = {id(given)} if isinstance(given, paddle.Tensor) else set(map(id, given))
        for at, group in enumerate(groups):
            if any(group is each for each in self._restored) and set(map(id, group["params"])) == wanted:
                del groups[at]
                add(self._core, param_group)
                groups.insert(at, groups.pop())
                return
        add(self._core, param_group)


def find_owner(optimizer: Any) -> Any:
    """Return the outermost optimizer or wrapper whose state_dict is not Paddle's own, or None."""
    layers = [] if optimizer is None else [*optimizer_chain(optimizer), *core_optimizers(optimizer).values()]
    methods = ((layer, getattr(type(layer), "state_dict", None)) for layer in layers)
    return next((layer for layer, method in methods if method and not method.__module__.startswith("paddle.")), None)


def _paddles_entries(optimizer: Any) -> dict[str, Any]:
    """Return the entries that Paddle's own state_dict gives for the core optimizers."""
    known = (core for core in core_optimizers(optimizer).values() if isinstance(core, paddle.optimizer.Optimizer))
    return {key: value for core in known for key, value in paddle.optimizer.Optimizer.state_dict(core).items()}


def capture(optimizer: Any, names: Mapping[str, str]) -> Any:
    """Return the entries that the script adds to the state_dict. `names` maps generated names to the model's."""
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
        if isinstance(value, paddle.Tensor) or try_encode(value):
            return value
        inside = objects.generator_state(value) if objects.is_own_generator(value) else getattr(value, "__dict__", None)
        return _OBJECT, inside if try_encode(inside) else None

    return plain(find_owner(optimizer).state_dict(), 0)


def restore(optimizer: Any, saved: Any, names: Mapping[str, str]) -> None:
    """Call set_state_dict as the stock Trainer does, on an optimizer that has no accumulators yet."""
    generated, script = {name: own for own, name in names.items()}, find_owner(optimizer)

    def live(value: Any, path: tuple[Any, ...]) -> Any:
        if isinstance(value, dict):
            keys = {key: key[1] + generated.get(key[2], key[2]) + key[3] for key in value if _has_mark(_PARAMETER, key)}
            return {keys.get(key, key): live(item, (*path, keys.get(key, key))) for key, item in value.items()}
        if _has_mark(_OBJECT, value):
            return _refill(script, path, value[1])
        if type(value) in (list, tuple):
            return type(value)(live(item, (*path, at)) for at, item in enumerate(value))
        return value

    state = _paddles_entries(optimizer) | live(saved, ())
    with contextlib.ExitStack() as stack:
        for core in core_optimizers(optimizer).values():
            stack.enter_context(hide_accumulators(core))
        script.set_state_dict(state)


def _has_mark(mark: str, value: object) -> bool:
    return type(value) is tuple and len(value) > 1 and isinstance(value[0], str) and value[0] == mark


def _refill(script: Any, path: tuple[Any, ...], inside: Any) -> Any:
    """Return the object at `path` in the live state_dict, filled with the saved contents. No class is looked up."""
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
