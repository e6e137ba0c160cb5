"""Each tensor's place in the whole model, under tensor, pipeline and expert parallel."""

from collections.abc import Callable
from dataclasses import replace

import paddle

from paddle_resume.plan.pieces import TIED
from paddle_resume.plan.places import Cut, Place
from paddle_resume.state import declarations, pipeline, topology
from paddle_resume.state.model import ModelState, is_expert
from paddle_resume.state.splits import Splits, is_split

PlaceOf = Callable[[str, paddle.Tensor], Place]


class Places:
    def __init__(self, model: ModelState, expert_rank: int) -> None:
        """Collective."""
        self._model = model
        self._expert_rank = expert_rank
        self._seat = topology.tensor_seat()
        self._known: dict[tuple[object, ...], Place] = {}
        self._tied = pipeline.tied_copies(model.layer, self._names())
        self._survey()

    def _names(self) -> dict[int, str]:
        return {id(tensor): name for name, tensor in self._model.tensors().items()}

    def _survey(self) -> None:
        names = self._names()
        self._surveyed = set(names.values())
        self._splits = Splits(self._model.layer, names, self._seat) if self._seat.degree > 1 else None
        self._numbered = {
            name: _numbered(name, inner, number)
            for layer in self._model.layer.sublayers()
            if (number := declarations.expert_number(layer)) is not None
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
            place = replace(place, name=self._numbered[name], expert=None, fallback=place)
        if stack := declarations.stack_of(tensor):
            rows = Cut(0, stack.total, ((stack.first, stack.first + tensor.shape[0]),))
            place = replace(place.cut(rows), expert=None, fallback=place)
        if name in self._tied:
            # Each stage steps its copy itself, so the two need not be equal to the bit, nor be sharded alike.
            place = replace(place, part=",".join(filter(None, (TIED, place.part))), fallback=place)
        return place


def _numbered(name: str, inner: str, number: int) -> str:
    """The name in a list of all experts: experts.0.weight becomes experts.6.weight."""
    path = name.removesuffix(inner).split(".")[:-1]
    return ".".join([*(path[:-1] if path and path[-1].isdigit() else path), str(number), inner])
