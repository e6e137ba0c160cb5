"""This module lists an optimizer's state as pieces, and makes room in the optimizer for the state of a checkpoint.

Paddle keeps state under generated names, which differ between processes. A piece goes by its parameter's name in the
model, and by a slot such as "moment1" or "master".
"""

import contextlib
import copy
import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import paddle
import xxhash
from paddle.base.layer_helper import LayerHelper

from paddle_resume import lineage
from paddle_resume.core.pieces import COUNTERS, MASTER, OWN_VALUE, Piece
from paddle_resume.errors import unsupported
from paddle_resume.state.places import PlaceOf
from paddle_resume.state.sharding import Holder, Sharding, whole_holder
from paddle_resume.state.tensors import (
    LiveTensor,
    code_of,
    dtype_of,
    grow_to_zeros,
    is_large_on_cpu,
    is_small,
    numel,
    view_of,
    zeros_like,
)
from paddle_resume.state.wrappers import added_groups, core_optimizers, flat_parameters, require_attributes

# These attributes hold state that belongs to no one parameter: LookAhead's step and L-BFGS's history.
_GLOBAL_STATE = ("_global_step_var", "state")

# Paddle keeps an optimizer's state in these tables, by the names that it generated for the parameters.
_CREATED = ("_already_create_accumulator", "_already_create_accumulater")  # the second is Paddle 2's spelling
_TABLES = ("_accumulators", "_accumulators_holder", "_master_weights", *_CREATED)


class OptimizerState:
    """This class is a view of an optimizer for one save or load. Offloading replaces the tensors at every step."""

    def __init__(
        self,
        optimizer: Any,
        sharding: Sharding,
        model_tensors: Mapping[str, paddle.Tensor],
        place_of: PlaceOf,
        waiting: Sequence[paddle.Tensor] = (),
    ) -> None:
        """The parameters in `waiting` are to have state although the optimizer does not list them."""
        self._sharding = sharding
        self._place_of = place_of
        self._cores = core_optimizers(optimizer)
        # The name of each tensor in a checkpoint, by the name that Paddle generated for it.
        self.names = {tensor.name: name for name, tensor in model_tensors.items()}
        self._all = sharding.parameters()
        self._unlisted = [] if sharding.stage else self._find_unlisted(model_tensors.values(), waiting)
        self._all = [*self._all, *self._unlisted]
        outside = [parameter for parameter in self._all if parameter.name not in self.names]
        self._outside = {f"outside_the_model.{index}": parameter for index, parameter in enumerate(outside)}
        self.names |= {parameter.name: name for name, parameter in self._outside.items()}

    @property
    def kind(self) -> str:
        """The class names of the core optimizers, as the manifest records them."""
        return "+".join(type(core).__name__ for core in self._cores.values())

    def _find_unlisted(self, tensors: Iterable[paddle.Tensor], waiting: Sequence[paddle.Tensor]) -> list[paddle.Tensor]:
        """Return the parameters of added groups, and those that have state but have left the optimizer."""
        found = [*waiting, *(each for core in self._cores.values() for each in flat_parameters(added_groups(core)))]
        listed = set(map(id, self._all))
        others = (tensor for tensor in tensors if id(tensor) not in listed)
        found += (each for each in others if any(_slots(core, each) for core in self._cores.values()))
        return list({id(parameter): parameter for parameter in found if id(parameter) not in listed}.values())

    def _holders(self, core: Any) -> list[Holder]:
        return self._sharding.holders(core) + list(map(whole_holder, self._unlisted))

    def _held(self) -> Iterator[tuple[str, Holder, dict[str, paddle.Tensor]]]:
        """Yield each holder with the prefix of its optimizer's slots, and with its state by slot."""
        for prefix, core in self._cores.items():
            for holder in self._holders(core):
                yield prefix, holder, _slots(core, holder.tensor)

    def count_unplaced(self) -> int:
        """Return for how many tensors the optimizer has state that its sharding does not know."""
        count = 0
        for core in self._cores.values():
            known = {name for holder in self._holders(core) for name in _owner_names(core, holder.tensor)}
            count += len({name for tensors in core._accumulators.values() for name in tensors} - known)
        return count

    def listing(self) -> list[LiveTensor]:
        """Return the pieces of the state that exists. Paddle makes none until a parameter has had a gradient."""
        refuse_scaled_moments()
        found = [LiveTensor(self._weight(parameter), parameter, may_drift=True) for parameter in self._outside.values()]
        for prefix, holder, slots in self._held():
            for slot, tensor in slots.items():
                found += self._list_slot(holder, prefix + slot, tensor)
        return found

    def _list_slot(self, holder: Holder, slot: str, tensor: paddle.Tensor) -> Iterator[LiveTensor]:
        """Yield a piece of one state tensor for each parameter that the holder has a part of."""
        is_counter = slot.endswith(COUNTERS) and numel(tensor) == 1
        for member in holder.members:
            name = self.names[member.parameter.name]
            place, dtype = self._place_of(name, member.parameter), code_of(tensor, name)
            if is_counter or tensor.shape != holder.tensor.shape:
                shard = "" if is_counter else place.shard(member.span) + self._fusion_label(holder)
                piece = place.summary(dtype, tuple(tensor.shape), slot, shard)
                yield LiveTensor(piece, tensor, is_small(piece))
            elif member.span is None or member.span[0] < member.span[1]:
                piece = place.piece("optimizer", dtype, slot, member.span)
                view = tensor if member.span is None else view_of(tensor, member.offset, piece.stored_shape)
                yield LiveTensor(piece, view, is_small(piece))

    def _fusion_label(self, holder: Holder) -> str:
        """Return a label that tells one fused buffer from another. It is empty for any other holder."""
        names = " ".join(self.names[member.parameter.name] for member in holder.members) if holder.members[1:] else ""
        return names and f"fused[{xxhash.xxh3_64_hexdigest(names.encode())}]"

    def weights(self) -> dict[str, Piece]:
        """Return the piece of each parameter's weight, by the parameter's name on this rank."""
        return {self.names[parameter.name]: self._weight(parameter) for parameter in self._all}

    def _weight(self, parameter: paddle.Tensor) -> Piece:
        name = self.names[parameter.name]
        place, dtype = self._place_of(name, parameter), code_of(parameter, name)
        return place.piece("optimizer", dtype, OWN_VALUE) if name in self._outside else place.piece("model", dtype)

    @contextlib.contextmanager
    def reshaped(
        self,
        saved_state: Callable[[Piece], list[Piece]],
        is_precise: Callable[[Piece], bool],
        has_grown: Callable[[Piece], object],
    ) -> Iterator[None]:
        """Give state to just the weights that had any when they were saved. If the block raises, undo that.

        The state of a weight that has grown is made anew, since the checkpoint will not overwrite all of it.
        """

        def any_member(holder: Holder, test: Callable[[Piece], object]) -> bool:
            return any(test(self._weight(member.parameter)) for member in holder.members)

        with contextlib.ExitStack() as stack:
            for prefix, core in self._cores.items():
                stack.enter_context(_undo_on_error(core))
                holders = self._holders(core)
                for holder in holders:
                    if any_member(holder, has_grown):
                        _drop(core, holder.tensor, core._accumulators)
                stateful = [holder.tensor for holder in holders if any_member(holder, saved_state)]
                trained = (holder for holder in holders if not holder.members[0].parameter.stop_gradient)
                precise = [holder.tensor for holder in trained if any_member(holder, is_precise)]
                _keep_only(core, [holder.tensor for holder in holders], stateful, precise)
                if lineage.is_scripts(type(core)):
                    self._match_slots(prefix, core, saved_state)
            yield

    def _match_slots(self, prefix: str, core: Any, saved_state: Callable[[Piece], list[Piece]]) -> None:
        """Give a script's own optimizer the saved slots, since it may make accumulators at any time."""
        wanted = []
        for holder in self._holders(core):
            weight, slots = self._weight(holder.members[0].parameter), {}
            for piece in saved_state(weight):
                if piece.slot.startswith(prefix) and not (slot := piece.slot.removeprefix(prefix)).startswith("inner."):
                    shape = holder.tensor.shape if piece.shape == weight.shape else list(piece.shape)
                    slots[slot] = {"dtype": dtype_of(piece.dtype), "shape": shape}
            wanted.append((holder.tensor, slots))
        everywhere = {slot for _, slots in wanted for slot in slots}
        for tensor, slots in wanted:
            if slots:
                _set_slots(core, tensor, slots, everywhere)

    def follow_weights(self) -> None:
        """Copy the weights into their master weights, which would otherwise undo a load of weights alone."""
        for _, holder, slots in self._held():
            if MASTER in slots:
                slots[MASTER].copy_(holder.tensor.detach().astype(slots[MASTER].dtype), True)

    def trained(self) -> Iterator[paddle.Tensor]:
        """Yield the parameters that are being trained, or that have a gradient or state from earlier training."""
        yield from (parameter for parameter in self._all if not parameter.stop_gradient or _has_gradient(parameter))
        yield from (member.parameter for _, holder, slots in self._held() if slots for member in holder.members)

    def without_gradient(self) -> list[str] | None:
        """Return the names of the parameters that have no gradient, not even a cleared one, or None if none has one.

        The optimizer skips those parameters, while a gradient of zeros still brings momentum and weight decay.
        """
        if self._sharding.keeps_gradients:
            return self.frozen()
        names = [self.names[parameter.name] for parameter in self._all if not _has_gradient(parameter)]
        return None if len(names) == len(self._all) else names

    def frozen(self) -> list[str]:
        """Return the names of the frozen parameters."""
        return [self.names[parameter.name] for parameter in self._all if parameter.stop_gradient]

    def reset_gradients(self, without: Collection[str] | None) -> None:
        """Leave the parameters in `without` with no gradient, and give the others zeros. None stands for all."""
        if self._sharding.keeps_gradients:
            return
        bare = set(self.names.values() if without is None else without)
        for parameter in self._all:
            wanted = self.names[parameter.name] not in bare
            if wanted and _has_gradient(parameter):
                # Zero it in place, since it may lie in a buffer for communication.
                _gradient(parameter).detach().zero_()
            elif hasattr(parameter, "main_grad"):
                parameter.main_grad = paddle.zeros(parameter.shape, "float32") if wanted else None
            elif wanted:
                # Assigning to .grad would make a second copy.
                parameter._copy_gradient_from(zeros_like(parameter))
            else:
                parameter.clear_gradient(False)

    def global_state(self) -> dict[str, Any]:
        """Return the state that belongs to no one parameter."""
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


def refuse_scaled_moments() -> None:
    """Raise if an XPU keeps Adam's moments in float16. Each shard then has its own scale, which a piece cannot hold."""
    if os.environ.get("xpu_adamw_moment_dtype") == "fp16" and paddle.is_compiled_with_xpu():  # noqa: SIM112
        raise unsupported("an optimizer under xpu_adamw_moment_dtype=fp16", "Unset that environment variable.")


def _gradient(parameter: paddle.Tensor) -> Any:
    return parameter.main_grad if hasattr(parameter, "main_grad") else parameter._grad_ivar()


def _has_gradient(parameter: paddle.Tensor) -> bool:
    gradient = _gradient(parameter)
    return gradient is not None and gradient.is_dense() and gradient._is_initialized()


def _masters(core: Any) -> dict[str, paddle.Tensor]:
    """Return the master weights that the optimizer updates, by their parameters' generated names."""
    # Stages 2 and 3 make master weights even for an optimizer that never updates them.
    masters: dict[str, paddle.Tensor] = vars(core).get("_master_weights") or {}
    return masters if getattr(core, "_multi_precision", True) else {}


def _slots(core: Any, parameter: paddle.Tensor) -> dict[str, paddle.Tensor]:
    """Return the optimizer's tensors for one parameter, by slot: its master weight and its accumulators."""
    master = _masters(core).get(parameter.name)
    found = {MASTER: master}
    for slot, tensors in core._accumulators.items():
        # With a master weight, accumulators go by its name.
        found[slot] = tensors.get(parameter.name, None if master is None else tensors.get(master.name))
    return {slot: tensor for slot, tensor in found.items() if tensor is not None}


def _owner_names(core: Any, parameter: paddle.Tensor) -> set[str]:
    """Return the generated names under which the optimizer may keep a parameter's accumulators."""
    return {parameter.name, _masters(core).get(parameter.name, parameter).name}


def _tables(core: Any) -> dict[str, Any]:
    return {name: vars(core)[name] for name in _TABLES if name in vars(core)}


@contextlib.contextmanager
def _undo_on_error(core: Any) -> Iterator[None]:
    """If the block raises, undo its adding and dropping of state. Changes to the tensors' values stay."""
    before = {name: copy.copy(table) for name, table in _tables(core).items()}
    before["_accumulators"].update({slot: dict(tensors) for slot, tensors in core._accumulators.items()})
    try:
        yield
    except BaseException:
        vars(core).update(before)
        raise


@contextlib.contextmanager
def hide_accumulators(core: Any) -> Iterator[None]:
    """Hide the optimizer's tensors during the block, so that Paddle's set_state_dict touches none of them."""
    require_attributes(core, "_accumulators")
    before = _tables(core)
    core._accumulators = defaultdict(dict)
    try:
        yield
    finally:
        vars(core).update(before)


def _set_slots(core: Any, parameter: paddle.Tensor, saved: Mapping[str, Any], elsewhere: Container[str]) -> None:
    """Give a parameter the `saved` slots, each with its type and shape, and drop those saved only `elsewhere`."""
    owners = _owner_names(core, parameter)
    present = _slots(core, parameter)
    for slot in saved.keys() - present.keys():
        tensor = core._add_accumulator(slot.removeprefix(f"{core._name}_"), parameter, **saved[slot])
        core._accumulators[slot].update(dict.fromkeys(owners, tensor))
    for slot in present.keys() - saved.keys() - {MASTER}:
        if slot in elsewhere:
            _drop(core, parameter, [slot])


def _keep_only(
    core: Any, parameters: Sequence[paddle.Tensor], stateful: Sequence[paddle.Tensor], precise: Sequence[paddle.Tensor]
) -> None:
    """Give the `stateful` parameters all their state, the `precise` ones a master weight, and the others nothing.

    While Paddle creates the state, `_add_accumulator` is patched on this one optimizer. The patch is then removed.
    """
    require_attributes(core, "_accumulators_holder", "_add_accumulator", "_create_accumulators")
    # Values parked by set_state_dict would overwrite what we load.
    core._accumulators_holder = {}
    kept = set(map(id, stateful))
    for parameter in parameters:
        if id(parameter) not in kept:
            _drop(core, parameter, core._accumulators)
            # Paddle makes a new master weight from the weight as it is at the first step.
            _masters(core).pop(parameter.name, None)
    if getattr(core, "helper", None) is None:  # Paddle 2 makes it only in the first step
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
    """Call Paddle's `_add_accumulator`, but spare it filling memory that a checkpoint is about to be read into."""
    if args or options.keys() - {"dtype"} or not is_large_on_cpu(param):
        return add(name, param, *args, **options)
    tensor = add(name, param, shape=[1], **options)
    return grow_to_zeros(tensor, param.shape) if tensor.size == 1 else tensor


def _drop(core: Any, parameter: paddle.Tensor, slots: Iterable[str]) -> None:
    """Remove these accumulators of a parameter. Paddle makes them anew when it next steps the parameter."""
    for slot, name in itertools.product(slots, _owner_names(core, parameter)):
        core._accumulators[slot].pop(name, None)
    for created in _CREATED:
        vars(core).get(created, set()).discard(parameter.name)
