"""The tables in which a Paddle optimizer keeps its state, by generated names."""

import contextlib
import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

import paddle
from paddle.base.layer_helper import LayerHelper

from paddle_resume.core.pieces import MASTER
from paddle_resume.state.tensors import grow_to_zeros, is_large_on_host

_CREATED = ("_already_create_accumulator", "_already_create_accumulater")  # the second is Paddle 2's spelling
_TABLES = ("_accumulators", "_accumulators_holder", "_master_weights", *_CREATED)


def _masters(core: Any) -> dict[str, paddle.Tensor]:
    # Stages 2 and 3 make master weights even for an optimizer that never updates them.
    masters: dict[str, paddle.Tensor] = vars(core).get("_master_weights") or {}
    return masters if getattr(core, "_multi_precision", True) else {}


def slots(core: Any, parameter: paddle.Tensor) -> Iterator[tuple[str, paddle.Tensor]]:
    master = _masters(core).get(parameter.name)
    if master is not None:
        yield MASTER, master
    for slot, tensors in core._accumulators.items():
        # With a master weight, accumulators go by its name.
        tensor = tensors.get(parameter.name, None if master is None else tensors.get(master.name))
        if tensor is not None:
            yield slot, tensor


@contextlib.contextmanager
def undone_on_error(core: Any) -> Iterator[None]:
    """Undoes the adding and dropping of state, not changes to its values."""
    before = {name: copy.copy(vars(core)[name]) for name in _TABLES if name in vars(core)}
    before["_accumulators"].update({slot: dict(tensors) for slot, tensors in core._accumulators.items()})
    try:
        yield
    except BaseException:
        vars(core).update(before)
        raise


@contextlib.contextmanager
def set_aside(cores: Sequence[Any]) -> Iterator[None]:
    """Hide the optimizers' tensors for the time being, so that Paddle's set_state_dict touches none of them."""
    tables = [(core, {name: vars(core)[name] for name in _TABLES if name in vars(core)}) for core in cores]
    try:
        for core in cores:
            core._accumulators = defaultdict(dict)
        yield
    finally:
        for core, own in tables:
            vars(core).update(own)


def has_slots(core: Any, parameter: paddle.Tensor) -> bool:
    return next(slots(core, parameter), None) is not None


def count_others(core: Any, parameters: Sequence[paddle.Tensor]) -> int:
    """Return for how many tensors beside `parameters` the optimizer has accumulators."""
    known = {
        each.name for parameter in parameters for each in (parameter, _masters(core).get(parameter.name, parameter))
    }
    return len({name for tensors in core._accumulators.values() for name in tensors} - known)


def match_slots(core: Any, parameter: paddle.Tensor, saved: Mapping[str, Any], elsewhere: Container[str]) -> None:
    """Give a parameter the `saved` slots, each with its type and shape, and drop those saved only `elsewhere`.

    A script's optimizer may make an accumulator at any time, and not only with all the others.
    """
    owners = {parameter.name, _masters(core).get(parameter.name, parameter).name}
    present = dict(slots(core, parameter))
    for slot in saved.keys() - present.keys():
        tensor = core._add_accumulator(slot.removeprefix(f"{core._name}_"), parameter, **saved[slot])
        core._accumulators[slot].update(dict.fromkeys(owners, tensor))
    for slot in present.keys() - saved.keys() - {MASTER}:
        if slot in elsewhere:
            core._accumulators[slot] = {
                name: each for name, each in core._accumulators[slot].items() if name not in owners
            }
            _mark_uncreated(core, parameter)


def keep_only(
    core: Any, parameters: Sequence[paddle.Tensor], stateful: Sequence[paddle.Tensor], precise: Sequence[paddle.Tensor]
) -> None:
    """Of `parameters`, give the `stateful` ones all their state, the `precise` a master weight, and others nothing."""
    # Values parked by set_state_dict would overwrite what we load.
    core._accumulators_holder = {}
    kept = set(map(id, stateful))
    for parameter in parameters:
        if id(parameter) not in kept:
            _drop(core, parameter)
    if getattr(core, "helper", None) is None:  # Paddle 2 makes it in the first step
        core.helper = LayerHelper(type(core).__name__)
    core._add_accumulator = functools.partial(_add_unfilled, core._add_accumulator)
    try:
        with paddle.no_grad():
            core._create_accumulators(paddle.static.default_main_program().global_block(), list(stateful))
            for parameter in precise if getattr(core, "_multi_precision", False) else ():
                if parameter.element_size() < 4:
                    core._create_master_weight(parameter)
    finally:
        del core._add_accumulator


def _add_unfilled(add: Callable[..., Any], name: str, param: paddle.Tensor, *args: Any, **options: Any) -> Any:
    """Paddle's _add_accumulator, without its pass over memory that is about to be read into."""
    if args or options.keys() - {"dtype"} or not is_large_on_host(param):
        return add(name, param, *args, **options)
    tensor = add(name, param, shape=[1], **options)
    return grow_to_zeros(tensor, param.shape) if tensor.size == 1 else tensor


def _drop(core: Any, parameter: paddle.Tensor) -> None:
    """Paddle makes what is dropped anew at its first use, a master weight from the weight as it is then."""
    master = _masters(core).pop(parameter.name, parameter)
    for tensors in core._accumulators.values():
        tensors.pop(parameter.name, None)
        tensors.pop(master.name, None)
    _mark_uncreated(core, parameter)


def _mark_uncreated(core: Any, parameter: paddle.Tensor) -> None:
    for created in _CREATED:
        vars(core).get(created, set()).discard(parameter.name)
