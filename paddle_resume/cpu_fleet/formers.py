"""This module supplies what a job of PaddleFormers needs on the CPU, beyond what Fleet does."""

from typing import Any

import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.fleet.layers.mpu import mp_ops

from paddle_resume import cpu_fleet


def enable() -> None:
    """Apply the patches, unless Paddle runs on an accelerator."""
    if not cpu_fleet.enable():
        return
    # The writer of Hugging Face's layout moves each tensor to a GPU before it broadcasts it.
    paddle.Tensor.cuda = lambda tensor, *args, **kwargs: tensor.detach().clone()
    mp_ops._c_softmax_with_cross_entropy = _cross_entropy
    if dist.get_world_size() == 1:
        # Nothing sets up Fleet on one rank, and the flex loader asks for its groups.
        fleet.get_hybrid_communicate_group = lambda: None


def _cross_entropy(logits: paddle.Tensor, label: paddle.Tensor, group: Any = None, ignore_index: int = -100) -> Any:
    """Return the loss of logits that tensor parallel has split, for which the CPU has no kernel."""
    whole = mp_ops._c_concat(logits, group)
    return paddle.nn.functional.cross_entropy(whole, label, ignore_index=ignore_index, reduction="none")
