"""How a script says where a weight lies in the whole model, where nothing else tells."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import NamedTuple

import paddle

from paddle_resume.core.pieces import MAX_BOXES
from paddle_resume.errors import CheckpointError

_EXPERT, _STACK, _SPLIT = "_paddle_resume_expert", "_paddle_resume_stack", "_paddle_resume_split"


class Stack(NamedTuple):
    first: int
    total: int


class Split(NamedTuple):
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
    sound = 0 < len(sizes) <= MAX_BOXES and all(isinstance(size, Integral) and size > 0 for size in sizes)
    if not sound or any(parameter.shape[axis] * size % sum(sizes) for size in sizes):
        raise CheckpointError(
            f"declare_split: the {parameter.shape[axis]} elements of axis {axis} cannot be cut into blocks of the "
            f"relative sizes {blocks!r}. Pass positive whole numbers, such as (1, 1)."
        )
    setattr(parameter, _SPLIT, Split(int(axis) % parameter.ndim, tuple(map(int, sizes))))


def expert_of(layer: paddle.nn.Layer) -> Stack | None:
    """A layer is a stack of one."""
    expert: Stack | None = vars(layer).get(_EXPERT)
    return expert


def stack_of(tensor: paddle.Tensor) -> Stack | None:
    return getattr(tensor, _STACK, None)


def split_of(tensor: paddle.Tensor) -> Split | None:
    return getattr(tensor, _SPLIT, None)
