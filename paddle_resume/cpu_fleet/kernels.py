"""This module stands in for operators that have no CPU kernel, or none for half precision."""

import inspect
from collections.abc import Callable
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import _C_ops, _legacy_C_ops
from paddle.distributed import collective
from paddle.distributed.fleet.layers.mpu import mp_ops


def patch() -> None:
    """Replace those operators in Paddle's tables."""
    operators = vars(_C_ops)
    operators["adamw_"] = _through_master_weight(operators["adamw_"])
    operators["squared_l2_norm"] = _in_float32(operators["squared_l2_norm"])
    # Paddle 2 calls the legacy one.
    operators["c_identity"] = vars(_legacy_C_ops)["c_identity"] = lambda tensor, *options: tensor.clone()
    mp_ops._c_concat = collective._c_concat = _join_columns


class _JoinedColumns(paddle.autograd.PyLayer):
    """A layer that joins the ranks' tensors along the last axis, as the operator c_concat does."""

    @staticmethod
    def forward(context: Any, columns: paddle.Tensor, group: Any) -> paddle.Tensor:
        context.first, context.count = group.rank * columns.shape[-1], columns.shape[-1]
        of_ranks: list[paddle.Tensor] = []
        dist.all_gather(of_ranks, columns, group)
        return paddle.concat(of_ranks, axis=-1)

    @staticmethod
    def backward(context: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        return gradient[..., context.first : context.first + context.count].contiguous()


def _join_columns(tensor: paddle.Tensor, group: Any = None) -> paddle.Tensor:
    return _JoinedColumns.apply(tensor, group or dist.get_group())


def _through_master_weight(adamw: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap AdamW to update the master weight and round it, since the CPU has no half-precision kernel."""
    # The positions count the arguments after the weight and its gradient. AMSGrad adds an argument before each.
    has_amsgrad = "amsgrad" in inspect.signature(paddle.optimizer.AdamW).parameters
    master_at, multi_precision_at = (6, -3) if has_amsgrad else (5, -2)

    def update(weight: paddle.Tensor, gradient: paddle.Tensor, *args: Any) -> Any:
        master = args[master_at]
        if master is None:
            return adamw(weight, gradient, *args)
        plain = list(args)
        plain[master_at], plain[multi_precision_at] = None, False
        result = adamw(master, gradient.astype(master.dtype), *plain)
        with paddle.no_grad():
            weight.copy_(master.astype(weight.dtype), True)
        return result

    return update


def _in_float32(norm: Callable[[paddle.Tensor], paddle.Tensor]) -> Callable[[paddle.Tensor], paddle.Tensor]:
    """Wrap the norm that gradient clipping takes, which has no half-precision kernel on the CPU either."""
    return lambda tensor: norm(tensor.astype("float32") if tensor.element_size() < 4 else tensor)
