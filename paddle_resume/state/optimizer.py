"""An optimizer's state as pieces, named after the parameters that it belongs to."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import paddle
import xxhash

from paddle_resume import lineage
from paddle_resume.core.pieces import COUNTERS, MASTER, OWN_VALUE, Piece
from paddle_resume.state import accumulators
from paddle_resume.state.groups import added_groups
from paddle_resume.state.places import PlaceOf
from paddle_resume.state.sharding import Holder, Sharding, itself
from paddle_resume.state.tensors import Live, code_of, dtype_of, elements, is_small, zeros_like
from paddle_resume.state.wrappers import cores, flat_parameters

# State that is not kept for each parameter: LookAhead's step and L-BFGS's history.
_GLOBAL_STATE = ("_global_step_var", "state")


class OptimizerState:
    """A view for one save or load: offloading replaces the tensors at every step."""

    def __init__(
        self,
        optimizer: Any,
        sharding: Sharding,
        model_tensors: Mapping[str, paddle.Tensor],
        place_of: PlaceOf,
        waiting: Sequence[paddle.Tensor] = (),
    ) -> None:
        """`waiting` are parameters that are to have state although the optimizer does not list them."""
        self._sharding = sharding
        self._place_of = place_of
        self._cores = cores(optimizer)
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
        return "+".join(type(core).__name__ for core in self._cores.values())

    def _find_unlisted(self, tensors: Iterable[paddle.Tensor], waiting: Sequence[paddle.Tensor]) -> list[paddle.Tensor]:
        """Return the parameters of added groups, and those that have state but have left the optimizer."""
        found = [*waiting, *(each for core in self._cores.values() for each in flat_parameters(added_groups(core)))]
        listed = set(map(id, self._all))
        others = (tensor for tensor in tensors if id(tensor) not in listed)
        found += (each for each in others if any(accumulators.has_slots(core, each) for core in self._cores.values()))
        return list({id(parameter): parameter for parameter in found if id(parameter) not in listed}.values())

    def _holders(self, core: Any) -> list[Holder]:
        return self._sharding.holders(core) + list(map(itself, self._unlisted))

    def count_unplaced(self) -> int:
        """Return for how many tensors the optimizer has state that its sharding does not know."""
        held = ((core, [holder.tensor for holder in self._holders(core)]) for core in self._cores.values())
        return sum(accumulators.count_others(core, tensors) for core, tensors in held)

    def listing(self) -> list[Live]:
        """The state that exists. Paddle makes none for a parameter until it has had a gradient."""
        found = [Live(self._weight(parameter), parameter, may_drift=True) for parameter in self._outside.values()]
        for prefix, core in self._cores.items():
            for holder in self._holders(core):
                for slot, tensor in accumulators.slots(core, holder.tensor):
                    found += self._listed(holder, prefix + slot, tensor)
        return found

    def _listed(self, holder: Holder, slot: str, tensor: paddle.Tensor) -> Iterator[Live]:
        is_counter = slot.endswith(COUNTERS) and tensor.size == 1
        for member in holder.members:
            name = self.names[member.parameter.name]
            place, dtype = self._place_of(name, member.parameter), code_of(tensor, name)
            if is_counter or tensor.shape != holder.tensor.shape:
                shard = "" if is_counter else place.shard(member.span) + self._company(holder)
                piece = place.summary(dtype, tuple(tensor.shape), slot, shard)
                yield Live(piece, tensor, is_small(piece))
            elif member.span is None or member.span[0] < member.span[1]:
                piece = place.piece("optimizer", dtype, slot, member.span)
                view = tensor if member.span is None else elements(tensor, member.offset, piece)
                yield Live(piece, view, is_small(piece))

    def _company(self, holder: Holder) -> str:
        """Tells one fused buffer from another."""
        names = " ".join(self.names[member.parameter.name] for member in holder.members) if holder.members[1:] else ""
        return names and f"fused[{xxhash.xxh3_64_hexdigest(names.encode())}]"

    def weights(self) -> dict[str, Piece]:
        """The weight of each parameter, by its name on this rank."""
        return {self.names[parameter.name]: self._weight(parameter) for parameter in self._all}

    def _weight(self, parameter: paddle.Tensor) -> Piece:
        name = self.names[parameter.name]
        place, dtype = self._place_of(name, parameter), code_of(parameter, name)
        return place.piece("optimizer", dtype, OWN_VALUE) if name in self._outside else place.piece("model", dtype)

    @contextlib.contextmanager
    def reshaped(
        self, saved_state: Callable[[Piece], list[Piece]], is_precise: Callable[[Piece], bool]
    ) -> Iterator[None]:
        """Have state for just the weights that had any when they were saved. If the block raises, undo that."""

        def any_member(holder: Holder, test: Callable[[Piece], object]) -> bool:
            return any(test(self._weight(member.parameter)) for member in holder.members)

        with contextlib.ExitStack() as stack:
            for prefix, core in self._cores.items():
                stack.enter_context(accumulators.undone_on_error(core))
                holders = self._holders(core)
                stateful = [holder.tensor for holder in holders if any_member(holder, saved_state)]
                trained = (holder for holder in holders if not holder.members[0].parameter.stop_gradient)
                precise = [holder.tensor for holder in trained if any_member(holder, is_precise)]
                accumulators.keep_only(core, [holder.tensor for holder in holders], stateful, precise)
                if lineage.is_scripts(type(core)):
                    self._match_slots(prefix, core, saved_state)
            yield

    def _match_slots(self, prefix: str, core: Any, saved_state: Callable[[Piece], list[Piece]]) -> None:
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
                accumulators.match_slots(core, tensor, slots, everywhere)

    def follow_weights(self) -> None:
        """After weights alone were loaded: stale master weights would undo that at the next step."""
        for core in self._cores.values():
            for holder in self._holders(core):
                if (master := dict(accumulators.slots(core, holder.tensor)).get(MASTER)) is not None:
                    master.set_value(holder.tensor.detach().astype(master.dtype))

    def trained(self) -> Iterator[paddle.Tensor]:
        """The parameters that are being trained, or show signs of having been."""
        yield from (parameter for parameter in self._all if not parameter.stop_gradient or _has_gradient(parameter))
        for core in self._cores.values():
            for holder in self._holders(core):
                if accumulators.has_slots(core, holder.tensor):
                    yield from (member.parameter for member in holder.members)

    def without_gradient(self) -> list[str] | None:
        """The parameters that have no gradient, not even a cleared one. None if that is all of them.

        The optimizer passes over those, while a gradient of zeros still brings momentum and weight decay.
        """
        if self._sharding.keeps_gradients:
            return self.frozen()
        names = [self.names[parameter.name] for parameter in self._all if not _has_gradient(parameter)]
        return None if len(names) == len(self._all) else names

    def frozen(self) -> list[str]:
        return [self.names[parameter.name] for parameter in self._all if parameter.stop_gradient]

    def reset_gradients(self, without: Collection[str] | None) -> None:
        if self._sharding.keeps_gradients:
            return
        bare = set(self.names.values() if without is None else without)
        for parameter in self._all:
            wanted = self.names[parameter.name] not in bare
            if wanted and _has_gradient(parameter):
                # It may lie in a buffer for communication.
                _gradient(parameter).detach().zero_()
            elif hasattr(parameter, "main_grad"):
                parameter.main_grad = paddle.zeros(parameter.shape, "float32") if wanted else None
            elif wanted:
                # Assigning to .grad would make a second copy.
                parameter._copy_gradient_from(zeros_like(parameter))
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


def _gradient(parameter: paddle.Tensor) -> Any:
    return parameter.main_grad if hasattr(parameter, "main_grad") else parameter._grad_ivar()


def _has_gradient(parameter: paddle.Tensor) -> bool:
    gradient = _gradient(parameter)
    return gradient is not None and gradient.is_dense() and gradient._is_initialized()
