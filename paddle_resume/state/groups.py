"""Parameters that a script adds to its optimizer during the run."""

import functools
from collections.abc import Mapping
from typing import Any

import paddle

from paddle_resume.errors import listed
from paddle_resume.log import logger
from paddle_resume.state.wrappers import flat_parameters

_ADD = "_add_param_group"


def added_groups(core: Any) -> list[dict[str, Any]]:
    """Return the groups of `_add_param_group`. Paddle keeps those that it was made with in a second list."""
    first = core._parameter_list
    return list(core._param_groups[len(first) :]) if first and isinstance(first[0], dict) else []


class AddedParameters:
    """A group is added again by a load. A parameter that was appended to a plain list waits for the script."""

    def __init__(self, core: Any) -> None:
        self._core = core
        self._at_start = {parameter.name for parameter in flat_parameters(core._param_groups)}
        self._restored: list[dict[str, Any]] = []
        self.waiting: list[paddle.Tensor] = []

    def capture(self, names: Mapping[str, str]) -> dict[str, Any]:
        """`names` are those of the parameters in the model, by their generated names."""
        groups = [self._described(group, names) for group in added_groups(self._core)]
        listed_now = [each for each in self._core._parameter_list if not isinstance(each, dict)] + self.waiting
        appended = {names[each.name] for each in listed_now if each.name in names and each.name not in self._at_start}
        return {"groups": groups, "appended": sorted(appended)}

    def _described(self, group: dict[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
        defaults = self._core._default_dict
        own = {name: value for name, value in group.items() if name != "params" and value is not defaults.get(name)}
        options = {name: value for name, value in own.items() if isinstance(value, int | float | str | None)}
        parameters = [names[parameter.name] for parameter in group["params"] if parameter.name in names]
        return {"parameters": parameters, "options": options, "lost": sorted(own.keys() - options.keys())}

    def load(self, saved: Mapping[str, Any], tensors: Mapping[str, paddle.Tensor]) -> None:
        core = self._core
        # These are from a checkpoint that proved damaged.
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
        core = self._core
        getattr(core, _ADD)(group)
        self._restored.append(core._param_groups[-1])
        setattr(core, _ADD, functools.partial(self._add_again, getattr(type(core), _ADD)))

    def _add_again(self, add: Any, param_group: dict[str, Any]) -> None:
        """Paddle refuses a parameter that it has, so the script's own group takes the place of the restored one."""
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
