"""This module shows Fleet a GPU wherever it insists on one, and keeps the tensors that it would move on the CPU."""

from types import ModuleType
from typing import Any

import paddle
from paddle.base import core
from paddle.distributed import parallel
from paddle.distributed.fleet.meta_parallel import tensor_parallel
from paddle.distributed.fleet.meta_parallel.sharding import (
    group_sharded_optimizer_stage2,
    group_sharded_stage3,
    group_sharded_storage,
    group_sharded_utils,
)
from paddle.distributed.fleet.utils import tensor_fusion_helper
from paddle.distributed.sharding import group_sharded


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _make_overlay(module: ModuleType, **attributes: Any) -> ModuleType:
    """Return a stand-in for `module` with other attributes. The real module stays as it is for all other code."""
    overlay = ModuleType(module.__name__)
    vars(overlay).update(attributes, __getattr__=lambda name: getattr(module, name))
    return overlay


def patch() -> None:
    """Replace the device checks and moves in Fleet's sharding and tensor-parallel code."""
    parallel.ParallelEnv._device_id = 0
    paddle.device.synchronize = paddle.device.cuda.synchronize = _do_nothing
    # The ranks of a tensor-parallel group read the same batches anyway.
    tensor_parallel.broadcast_input_data = lambda groups, *inputs, **named: (inputs, named)
    tensor_fusion_helper.get_current_device_type = lambda: "gpu"

    on_a_gpu = {"get_device": lambda: "gpu:0", "set_device": _do_nothing}
    pretended = _make_overlay(paddle, device=_make_overlay(paddle.device, **on_a_gpu), **on_a_gpu)
    for module in (group_sharded, group_sharded_optimizer_stage2, group_sharded_stage3, group_sharded_utils):
        module.paddle = pretended
    for module in (group_sharded_optimizer_stage2, group_sharded_stage3):
        module.core = _make_overlay(core, is_compiled_with_cuda=lambda: True)
    group_sharded_storage.cvt_to_device = lambda tensor, *where: tensor

    # These free a tensor once they have its .cpu(), which on the CPU is that very tensor.
    add_view = group_sharded_storage.ParamStorage._add_param_as_view
    group_sharded_storage.ParamStorage._add_param_as_view = lambda storage, parameter, padding, moved=True: add_view(
        storage, parameter, padding, False
    )
    group_sharded_stage3._device2cpu = lambda tensor: tensor.clone()
