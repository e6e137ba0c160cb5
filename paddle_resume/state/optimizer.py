"""An optimizer's state as pieces, named after the parameters that it belongs to."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import paddle
from paddle.optimizer.lr import LRScheduler

from paddle_resume.state.model import is_expert
from paddle_resume.state.tensors import SMALL, Live, grow_to_zeros, on_host, whole

MASTER = "master"
OWN_VALUE = "value"  # the slot for the weight of a parameter that is not part of the model

# State that is not kept for each parameter: LookAhead's step and L-BFGS's history.
_GLOBAL_STATE = ("_global_step_var", "state")


def wrappers(optimizer: Any) -> list[Any]:
    """Fleet's wrappers from the outside in, and last the optimizer itself."""
    chain = [optimizer]
    # Wrappers forward unknown attributes, so only their own tell what they wrap.
    while (inner := vars(chain[-1]).get("_inner_opt") or vars(chain[-1]).get("_optim")) is not None:
        chain.append(inner)
    return chain


def _parameters(optimizer: Any) -> list[paddle.Tensor]:
    groups = optimizer._parameter_list
    return [p for group in groups for p in (group["params"] if isinstance(group, dict) else [group])]


class OptimizerState:
    """A view for one save or load: offloading replaces the tensors at every step."""

    def __init__(self, optimizer: Any, model_tensors: Mapping[str, paddle.Tensor], expert_rank: int) -> None:
        self._expert_rank = expert_rank
        # LookAhead and its like hold a second optimizer. Its slots get a prefix.
        self._cores = {"": wrappers(optimizer)[-1]}
        while (inner := vars(self._cores[max(self._cores)]).get("inner_optimizer")) is not None:
            self._cores["inner." * len(self._cores)] = wrappers(inner)[-1]

        self._names = {tensor.name: name for name, tensor in model_tensors.items()}
        # The outermost wrapper lists all parameters, and the optimizer only this rank's.
        self._all = _parameters(optimizer)
        outside = [parameter for parameter in self._all if parameter.name not in self._names]
        self._outside = {f"outside_the_model.{index}": parameter for index, parameter in enumerate(outside)}
        self._names |= {parameter.name: name for name, parameter in self._outside.items()}

    @property
    def kind(self) -> str:
        return "+".join(type(core).__name__ for core in self._cores.values())

    @property
    def schedulers(self) -> list[LRScheduler]:
        return [core._learning_rate for core in self._cores.values() if isinstance(core._learning_rate, LRScheduler)]

    def listing(self) -> list[Live]:
        """The state that exists. Paddle makes none for a parameter until it has had a gradient."""
        found = [(name, OWN_VALUE, parameter, parameter) for name, parameter in self._outside.items()]
        for prefix, core in self._cores.items():
            for parameter in _parameters(core):
                name = self._names[parameter.name]
                found += [(name, prefix + slot, parameter, tensor) for slot, tensor in _slots(core, parameter)]
        return [
            Live(
                whole("optimizer", name, tensor, slot=slot, expert=self._expert_rank if is_expert(parameter) else None),
                tensor,
                may_drift=tensor.size <= SMALL,
            )
            for name, slot, parameter, tensor in found
        ]

    def make_room(self, names: Collection[str]) -> None:
        """Have state for exactly the parameters named, as the run that saved it had."""
        block = paddle.static.default_main_program().global_block()
        for core in self._cores.values():
            # Values parked by set_state_dict would overwrite what we load.
            core._accumulators_holder = {}
            wanted = []
            for parameter in _parameters(core):
                if self._names[parameter.name] in names:
                    wanted.append(parameter)
                else:
                    _drop(core, parameter)
            core._add_accumulator = functools.partial(_add_unfilled, core._add_accumulator)
            try:
                with paddle.no_grad():
                    core._create_accumulators(block, wanted)
            finally:
                del core._add_accumulator

    def follow_weights(self) -> None:
        """After weights alone were loaded: stale master weights would undo that at the next step."""
        for core in self._cores.values():
            for parameter in _parameters(core):
                if (master := _masters(core).get(parameter.name)) is not None:
                    master.set_value(parameter.detach().astype(master.dtype))

    def trained(self) -> Iterator[paddle.Tensor]:
        """The parameters that are being trained, or show signs of having been."""
        yield from (parameter for parameter in self._all if not parameter.stop_gradient or _has_gradient(parameter))
        for core in self._cores.values():
            yield from (parameter for parameter in _parameters(core) if next(_slots(core, parameter), None))

    def without_gradient(self) -> list[str] | None:
        """The parameters that have no gradient, not even a cleared one. None if that is all of them.

        The optimizer passes over those, while a gradient of zeros still brings momentum and weight decay.
        """
        names = [self._names[parameter.name] for parameter in self._all if not _has_gradient(parameter)]
        return None if len(names) == len(self._all) else names

    def reset_gradients(self, without: Collection[str] | None) -> None:
        bare = set(self._names.values() if without is None else without)
        for parameter in self._all:
            wanted = self._names[parameter.name] not in bare
            if hasattr(parameter, "main_grad"):
                parameter.main_grad = paddle.zeros(parameter.shape, "float32") if wanted else None
            elif wanted:
                # Assigning to .grad would make a second copy.
                parameter._copy_gradient_from(_zeros_like(parameter))
            else:
                parameter.clear_gradient(False)

    def global_state(self) -> dict[str, Any]:
        return {
            prefix + name: vars(core)[name]
            for prefix, core in self._cores.items()
            for name in _GLOBAL_STATE
            if isinstance(vars(core).get(name), paddle.Tensor | dict)
        }

    def set_global_state(self, saved: Mapping[str, Any]) -> None:
        for prefix, core in self._cores.items():
            for name in _GLOBAL_STATE:
                if prefix + name in saved and isinstance(live := vars(core).get(name), dict):
                    live.clear()
                    live.update(saved[prefix + name])
                elif prefix + name in saved:
                    setattr(core, name, saved[prefix + name])


def _is_large_on_host(parameter: paddle.Tensor) -> bool:
    return on_host(parameter) and parameter.size > SMALL


def _zeros_like(parameter: paddle.Tensor) -> paddle.Tensor:
    if _is_large_on_host(parameter):
        return grow_to_zeros(paddle.zeros([1], parameter.dtype), parameter.shape)
    return paddle.zeros(parameter.shape, parameter.dtype)


def _add_unfilled(add: Callable[..., Any], name: str, param: paddle.Tensor, *args: Any, **options: Any) -> Any:
    """Paddle's _add_accumulator, without its pass over memory that is about to be read into."""
    if args or options.keys() - {"dtype"} or not _is_large_on_host(param):
        return add(name, param, *args, **options)
    tensor = add(name, param, shape=[1], **options)
    return grow_to_zeros(tensor, param.shape) if tensor.size == 1 else tensor


def _has_gradient(parameter: paddle.Tensor) -> bool:
    gradient = parameter.main_grad if hasattr(parameter, "main_grad") else parameter._grad_ivar()
    return gradient is not None and gradient.is_dense()


def _masters(core: Any) -> dict[str, paddle.Tensor]:
    return vars(core).get("_master_weights") or {}


def _slots(core: Any, parameter: paddle.Tensor) -> Iterator[tuple[str, paddle.Tensor]]:
    master = _masters(core).get(parameter.name)
    if master is not None:
        yield MASTER, master
    for slot, tensors in core._accumulators.items():
        # With a master weight, accumulators go by its name.
        tensor = tensors.get(parameter.name, None if master is None else tensors.get(master.name))
        if tensor is not None:
            yield slot, tensor


def _drop(core: Any, parameter: paddle.Tensor) -> None:
    master = _masters(core).pop(parameter.name, parameter)
    for tensors in core._accumulators.values():
        tensors.pop(parameter.name, None)
        tensors.pop(master.name, None)
    vars(core).get("_already_create_accumulator", set()).discard(parameter.name)
