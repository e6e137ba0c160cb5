"""This module finds each tensor's place in the whole model, under tensor, pipeline and expert parallel.

Most places follow from Fleet's layers and from what the model says of itself. Where nothing tells, a script says it
with `declare_split` and `declare_experts`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

import paddle

from paddle_resume.core.pieces import TIED, Cut, Place
from paddle_resume.distributed.fleet import ranks
from paddle_resume.errors import CheckpointError, listed
from paddle_resume.state import shards, topology
from paddle_resume.state.model import ModelState, find_tied_copies, is_expert
from paddle_resume.state.shards import Shard
from paddle_resume.state.splits import Splits, is_split

# A declaration is kept on the layer or the parameter, in one of these attributes.
_EXPERT, _STACK = "_paddle_resume_expert", "_paddle_resume_stack"

PlaceOf = Callable[[str, paddle.Tensor], Place]


class Stack(NamedTuple):
    """A stack is the declared experts from number `first` on, of `total` in the model. A layer is a stack of one."""

    first: int
    total: int


def declare_experts(experts: Iterable[paddle.nn.Layer] | paddle.Tensor, first: int, total: int) -> None:
    """Say that this rank's experts are those from number `first` on, of `total` in the whole model.

    `experts` is a list of layers, or a parameter whose first axis runs over experts.
    """
    if isinstance(experts, paddle.Tensor):
        layers, count = [], experts.shape[0] if experts.ndim else 0
    else:
        layers = list(experts) if isinstance(experts, Iterable) else []
        count = len(layers) if all(isinstance(layer, paddle.nn.Layer) for layer in layers) else 0
    if not count:
        raise CheckpointError("declare_experts takes a list of layers, or a parameter with an axis for the experts.")
    if not (isinstance(first, Integral) and isinstance(total, Integral) and 0 <= first <= total - count):
        raise CheckpointError(f"declare_experts: {count} experts from number {first!r} on do not lie within {total!r}.")
    if isinstance(experts, paddle.Tensor):
        setattr(experts, _STACK, Stack(int(first), int(total)))
    for number, layer in enumerate(layers, int(first)):
        setattr(layer, _EXPERT, Stack(number, int(total)))


class _Claim(NamedTuple):
    """A claim is the experts of one list or stack that a rank has declared."""

    numbers: set[int]
    total: int
    is_own: bool  # no other rank's gradients reach them


class Places:
    """This class finds and remembers the place of each of a model's tensors."""

    def __init__(self, model: ModelState, expert_rank: int) -> None:
        """Raise if the ranks' declarations of experts contradict each other. Call on all ranks."""
        self._model = model
        self._expert_rank = expert_rank
        self._group = topology.tensor_parallel()
        self._known: dict[tuple[object, ...], Place] = {}
        self._tied = find_tied_copies(model.layer, self._model.names())
        self._scan_model()
        _check_claims(ranks.gather((expert_rank, self._claims())))

    def _claims(self) -> dict[str, _Claim]:
        """Return this rank's claims, by a name that all experts of one list share."""
        claims: dict[str, _Claim] = {}
        for name, tensor in self._model.tensors().items():
            family, count, stack = name, tensor.shape[0] if tensor.ndim else 0, getattr(tensor, _STACK, None)
            if name in self._numbered:
                (stack, inner), count = self._numbered[name], 1
                family = _global_name(name, inner, "N")
            if stack:
                claim = claims.setdefault(family, _Claim(set(), stack.total, is_expert(tensor)))
                claim.numbers.update(range(stack.first, stack.first + count))
        return claims

    def _scan_model(self) -> None:
        """Collect the model's description of itself, its tensor-parallel splits and its declared expert layers."""
        names = self._model.names()
        self._scanned = set(names.values())
        self.shards = shards.describe(self._model.layer, self._model.tensors())
        self._splits = Splits(self._model.layer, names, self._group, self.shards) if self._group.degree > 1 else None
        self._numbered = {
            name: (expert, inner)
            for layer in self._model.layer.sublayers()
            if (expert := vars(layer).get(_EXPERT)) is not None
            for inner, tensor in paddle.nn.Layer.state_dict(layer, use_hook=False).items()
            if (name := names.get(id(tensor), "")).endswith(inner)
        }

    def of(self, name: str, tensor: paddle.Tensor) -> Place:
        """Return the place of the model's tensor `name`."""
        key = name, is_expert(tensor), *tensor.shape
        if key not in self._known:
            if name not in self._scanned:  # the model has grown
                self._scan_model()
                self._scanned.add(name)
            self._known[key] = self._place(name, tensor)
        return self._known[key]

    def flex_entries(self) -> dict[str, list[Any]]:
        """Return the keys and the shape that the flex format has for a tensor, where they are not its own."""
        found = {}
        for name, tensor in self._model.tensors().items():
            place, shard = self.of(name, tensor), self.shards.get(id(tensor))
            if shard and (shard.keys, shard.shape) != ((place.name,), place.shape):
                found[place.name] = [list(shard.keys), list(shard.shape)]
        return found

    def _place(self, name: str, tensor: paddle.Tensor) -> Place:
        """Refine the tensor's local place with each thing that is known about it.

        Each step keeps the place before it as a fallback, since a checkpoint may date from before a declaration.
        """
        expert_rank = self._expert_rank if is_expert(tensor) else None
        place = local = Place(self._tied.get(name, name), tuple(tensor.shape), expert=expert_rank)
        if self._splits and is_split(tensor):
            place = local.unplaced(*self._group)
            if cut := self._splits.cut(tensor):
                place = replace(local.cut(cut), fallback=place)
        stack, shard = getattr(tensor, _STACK, None), self.shards.get(id(tensor))
        if name in self._numbered:
            expert, inner = self._numbered[name]
            place = replace(place, name=_global_name(name, inner, expert.first), expert=None, fallback=place)
        if stack:
            rows = Cut(0, stack.total, ((stack.first, stack.first + tensor.shape[0]),))
            place = replace(place.cut(rows), expert=None, fallback=place)
        if shard and not stack and name not in self._numbered:
            place = _as_described(place, name, tensor, shard)
        if name in self._tied:
            # Each stage steps its copy itself, so the two need not be equal to the bit, nor be sharded alike.
            place = replace(place, part=",".join(filter(None, (TIED, place.part))), fallback=place)
        return place


def _as_described(place: Place, name: str, tensor: paddle.Tensor, shard: Shard) -> Place:
    """Return the place with what the model's description adds to it."""
    refined = place if shard.name == name else replace(place, name=shard.name)
    if shard.cut is None and not place.boxes:
        refined = replace(refined, part="")
    elif shard.cut and not (place.part and shard.may_be_fused):
        # The cut tells stacked experts apart, unless it is one of tensor parallel's layers that makes it.
        expert = place.expert if hasattr(tensor, "split_axis") else None
        refined = replace(refined if place.boxes else refined.cut(shard.cut), expert=expert, part="")
    return place if refined == place else replace(refined, fallback=place)


def _global_name(name: str, inner: str, number: int | str) -> str:
    """Return a tensor's name in the list of all ranks' experts: experts.0.weight may become experts.6.weight."""
    path = name.removesuffix(inner).split(".")[:-1]
    return ".".join([*(path[:-1] if path and path[-1].isdigit() else path), str(number), inner])


def _check_claims(reports: list[tuple[int, dict[str, _Claim]]]) -> None:
    """Raise if an expert has no rank, or if different experts share a number and would be taken for replicas."""
    families: dict[str, dict[int, _Claim]] = defaultdict(dict)
    for expert_rank, claims in reports:
        for name, claim in claims.items():
            families[name][expert_rank] = claim
    advice = "Pass the number of this rank's first expert among those of all ranks, and the total of all ranks."
    for name, held in families.items():
        first, *others = held.values()
        if others and first.is_own and all(other.numbers == first.numbers for other in others):
            raise CheckpointError(f"declare_experts: every rank claims the same experts of {name}. {advice}")
        if unclaimed := set(range(first.total)).difference(*(claim.numbers for claim in held.values())):
            raise CheckpointError(
                f"declare_experts: no rank claims expert {listed(sorted(unclaimed))} of {name}. {advice}"
            )
