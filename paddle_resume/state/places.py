"""Each tensor's place in the whole model, under tensor, pipeline and expert parallel."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import paddle

from paddle_resume.core.pieces import TIED
from paddle_resume.core.places import Cut, Place
from paddle_resume.distributed import ranks
from paddle_resume.errors import CheckpointError, listed
from paddle_resume.state import declarations, pipeline, topology
from paddle_resume.state.model import ModelState, is_expert
from paddle_resume.state.splits import Splits, is_split

PlaceOf = Callable[[str, paddle.Tensor], Place]


class _Claim(NamedTuple):
    """The experts of one list or stack that a rank has declared."""

    numbers: set[int]
    total: int
    is_own: bool  # no other rank's gradients reach them


class Places:
    def __init__(self, model: ModelState, expert_rank: int) -> None:
        """Collective."""
        self._model = model
        self._expert_rank = expert_rank
        self._seat = topology.tensor_seat()
        self._known: dict[tuple[object, ...], Place] = {}
        self._tied = pipeline.tied_copies(model.layer, self._names())
        self._survey()
        _check_claims(ranks.gather((expert_rank, self._claims())))

    def _claims(self) -> dict[str, _Claim]:
        claims: dict[str, _Claim] = {}
        for name, tensor in self._model.tensors().items():
            family, count, stack = name, tensor.shape[0] if tensor.ndim else 0, declarations.stack_of(tensor)
            if name in self._numbered:
                (stack, inner), count = self._numbered[name], 1
                family = _numbered(name, inner, "N")
            if stack:
                claim = claims.setdefault(family, _Claim(set(), stack.total, is_expert(tensor)))
                claim.numbers.update(range(stack.first, stack.first + count))
        return claims

    def _names(self) -> dict[int, str]:
        return {id(tensor): name for name, tensor in self._model.tensors().items()}

    def _survey(self) -> None:
        names = self._names()
        self._surveyed = set(names.values())
        self._splits = Splits(self._model.layer, names, self._seat) if self._seat.degree > 1 else None
        self._numbered = {
            name: (expert, inner)
            for layer in self._model.layer.sublayers()
            if (expert := declarations.expert_of(layer)) is not None
            for inner, tensor in paddle.nn.Layer.state_dict(layer, use_hook=False).items()
            if (name := names.get(id(tensor), "")).endswith(inner)
        }

    def of(self, name: str, tensor: paddle.Tensor) -> Place:
        key = name, is_expert(tensor), *tensor.shape
        if key not in self._known:
            if name not in self._surveyed:  # the model has grown
                self._survey()
                self._surveyed.add(name)
            self._known[key] = self._place(name, tensor)
        return self._known[key]

    def _place(self, name: str, tensor: paddle.Tensor) -> Place:
        """Each thing that is known makes a better place. A checkpoint may come from before it was declared."""
        local = Place(
            self._tied.get(name, name), tuple(tensor.shape), expert=self._expert_rank if is_expert(tensor) else None
        )
        place = local
        if self._splits and is_split(tensor):
            place = replace(local, part=f"tp{self._seat.rank}of{self._seat.degree}")
            if cut := self._splits.cut(tensor):
                place = replace(local.cut(cut), fallback=place)
        if name in self._numbered:
            expert, inner = self._numbered[name]
            place = replace(place, name=_numbered(name, inner, expert.first), expert=None, fallback=place)
        if stack := declarations.stack_of(tensor):
            rows = Cut(0, stack.total, ((stack.first, stack.first + tensor.shape[0]),))
            place = replace(place.cut(rows), expert=None, fallback=place)
        if name in self._tied:
            # Each stage steps its copy itself, so the two need not be equal to the bit, nor be sharded alike.
            place = replace(place, part=",".join(filter(None, (TIED, place.part))), fallback=place)
        return place


def _numbered(name: str, inner: str, number: int | str) -> str:
    """The name in a list of all experts: experts.0.weight becomes experts.6.weight."""
    path = name.removesuffix(inner).split(".")[:-1]
    return ".".join([*(path[:-1] if path and path[-1].isdigit() else path), str(number), inner])


def _check_claims(reports: list[tuple[int, dict[str, _Claim]]]) -> None:
    """Different experts under one number would be taken for replicas, and a move would keep only one."""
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
