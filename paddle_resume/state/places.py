"""This module finds each tensor's place in the whole model, under tensor, pipeline and expert parallel.

Most places follow from Fleet's layers and the model's own tables. Where nothing tells, a script says it with
`declare_split` and `declare_experts`.
"""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.utils import sequence_parallel_utils

from paddle_resume.core.pieces import MAX_BOXES, TIED, Cut, Place, cut_evenly
from paddle_resume.distributed.fleet import ranks
from paddle_resume.errors import CheckpointError, listed
from paddle_resume.state import conversion, topology
from paddle_resume.state.model import ModelState, find_tied_copies, is_expert
from paddle_resume.state.topology import GroupRank

# A declaration is kept on the layer or the parameter, in one of these attributes.
_EXPERT, _STACK, _SPLIT = "_paddle_resume_expert", "_paddle_resume_stack", "_paddle_resume_split"

PlaceOf = Callable[[str, paddle.Tensor], Place]

# These layers split their weight evenly. A column-parallel layer is not listed, since its weight may be fused.
_EVENLY_CUT = (
    meta_parallel.VocabParallelEmbedding,
    meta_parallel.RowParallelLinear,
    sequence_parallel_utils.RowSequenceParallelLinear,
)


class Stack(NamedTuple):
    """A stack is the declared experts from number `first` on, of `total` in the model. A layer is a stack of one."""

    first: int
    total: int


class Split(NamedTuple):
    """A split is a declared tensor-parallel axis, with the relative sizes of its fused blocks."""

    axis: int
    blocks: tuple[int, ...]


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


def declare_split(parameter: paddle.Tensor, axis: int, blocks: Sequence[int] = (1,)) -> None:
    """Say that tensor parallel splits `parameter` evenly along `axis`.

    A fused weight is several `blocks` side by side, each split on its own. Give their relative sizes,
    such as (1, 1) for gate and up.
    """
    if not isinstance(parameter, paddle.Tensor):
        raise CheckpointError(f"declare_split takes a parameter, not a {type(parameter).__name__}.")
    if not (isinstance(axis, Integral) and -parameter.ndim <= axis < parameter.ndim):
        raise CheckpointError(f"declare_split: a parameter of shape {parameter.shape} has no axis {axis!r}.")
    sizes = tuple(blocks) if isinstance(blocks, Sequence) else ()
    are_valid = 0 < len(sizes) <= MAX_BOXES and all(isinstance(size, Integral) and size > 0 for size in sizes)
    if not are_valid or any(parameter.shape[axis] * size % sum(sizes) for size in sizes):
        raise CheckpointError(
            f"declare_split: the {parameter.shape[axis]} elements of axis {axis} cannot be cut into blocks of the "
            f"relative sizes {blocks!r}. Pass positive whole numbers, such as (1, 1)."
        )
    setattr(parameter, _SPLIT, Split(int(axis) % parameter.ndim, tuple(map(int, sizes))))


def split_of(tensor: paddle.Tensor) -> Split | None:
    """Return the split that the script has declared for a tensor, or None."""
    return getattr(tensor, _SPLIT, None)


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
        """Collect the model's tensor-parallel splits and its declared expert layers."""
        names = self._model.names()
        self._scanned = set(names.values())
        self._splits = Splits(self._model.layer, names, self._group) if self._group.degree > 1 else None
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

    def _place(self, name: str, tensor: paddle.Tensor) -> Place:
        """Refine the tensor's local place with each thing that is known about it.

        Each step keeps the place before it as a fallback, since a checkpoint may date from before a declaration.
        """
        expert_rank = self._expert_rank if is_expert(tensor) else None
        place = local = Place(self._tied.get(name, name), tuple(tensor.shape), expert=expert_rank)
        if self._splits and is_split(tensor):
            place = replace(local, part=f"tp{self._group.rank}of{self._group.degree}")
            if cut := self._splits.cut(tensor):
                place = replace(local.cut(cut), fallback=place)
        if name in self._numbered:
            expert, inner = self._numbered[name]
            place = replace(place, name=_global_name(name, inner, expert.first), expert=None, fallback=place)
        if stack := getattr(tensor, _STACK, None):
            rows = Cut(0, stack.total, ((stack.first, stack.first + tensor.shape[0]),))
            place = replace(place.cut(rows), expert=None, fallback=place)
        if name in self._tied:
            # Each stage steps its copy itself, so the two need not be equal to the bit, nor be sharded alike.
            place = replace(place, part=",".join(filter(None, (TIED, place.part))), fallback=place)
        return place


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


def is_split(tensor: paddle.Tensor) -> bool:
    """Return True if tensor parallel splits the tensor. Fleet treats any other tensor as a replica."""
    return bool(getattr(tensor, "is_distributed", False) or split_of(tensor))


class Splits:
    """This class finds out how tensor parallel has cut a weight.

    No one source tells it for all weights. It asks the script's declaration, then the model's table of mappings, then
    the weight's layer, and last the model's conversion rules.
    """

    def __init__(self, model: paddle.nn.Layer, names: dict[int, str], group: GroupRank) -> None:
        self._group = group
        self._names = names
        layers = model.sublayers(include_self=True)
        self._owners = {id(p): layer for layer in reversed(layers) for p in layer.parameters(include_sublayers=False)}
        self._actions: dict[str, Callable[[Any], Any]] = {}
        self._vocabulary = None
        self._blocks = conversion.find_blocks(conversion.rules_of(model))
        described = next((layer for layer in layers if hasattr(type(layer), "_get_tensor_parallel_mappings")), None)
        if (config := copy.copy(getattr(described, "config", None))) is not None and described is not None:
            config.tensor_parallel_rank, config.tensor_parallel_degree = group
            config.tensor_model_parallel_size = group.degree  # its name in PaddleFormers
            self._vocabulary = getattr(config, "vocab_size", None)
            with contextlib.suppress(NotImplementedError):
                self._actions = described._get_tensor_parallel_mappings(config, is_split=True)

    def cut(self, tensor: paddle.Tensor) -> Cut | None:
        """Return this rank's cut of a split tensor, or None if the split is not known."""
        if declared := split_of(tensor):
            return cut_evenly(declared.axis, tensor.shape[declared.axis], *self._group, declared.blocks)
        if action := self._action(tensor):
            return next(filter(None, (self._probe(action, tensor, axis) for axis in range(tensor.ndim))), None)
        if (axis := getattr(tensor, "split_axis", None)) is None:
            return None
        size, owner = tensor.shape[axis], self._owners.get(id(tensor))
        # A bias or a LoRA matrix is cut as its layer's weight is.
        weight = getattr(owner, "weight", tensor)
        if weight is not tensor and is_split(weight):
            cut = self.cut(weight)
            return cut._replace(axis=axis) if cut and weight.shape[cut.axis] == size else None
        gathers = getattr(owner, "gather_output", False)
        is_head = size * self._group.degree == self._vocabulary and not hasattr(owner, "gather_output")
        if isinstance(owner, _EVENLY_CUT) or gathers or is_head:
            return cut_evenly(axis, size, *self._group)
        blocks = self._blocks.get(conversion.short_name(self._names.get(id(tensor), "")))
        return cut_evenly(axis, size, *self._group, blocks) if blocks else None

    def _action(self, tensor: paddle.Tensor) -> Callable[[Any], Any] | None:
        """Return the model's own function for splitting a tensor. Its table leaves out the start of names."""
        words = self._names.get(id(tensor), "").split(".")
        return next(filter(None, (self._actions.get(".".join(words[start:])) for start in range(len(words)))), None)

    def _probe(self, action: Callable[[Any], Any], tensor: paddle.Tensor, axis: int) -> Cut | None:
        """Let the model's function split a row of positions along `axis`, and return the cut that it makes, or None."""
        size = tensor.shape[axis]
        row = [-1 if index == axis else 1 for index in range(tensor.ndim)]
        try:
            taken = np.asarray(action(np.arange(size * self._group.degree).reshape(row)))
        except Exception:  # it cuts along another axis, or does more than cut
            return None
        if taken.shape != np.empty(size).reshape(row).shape:
            return None
        positions = taken.reshape(-1)
        runs = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
        ranges = tuple((int(run[0]), int(run[-1]) + 1) for run in runs)
        return Cut(axis, size * self._group.degree, ranges) if len(ranges) <= MAX_BOXES else None
