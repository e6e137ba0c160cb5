"""This package lets Fleet's real classes train on the CPU, for demos and tests. Only `enable` patches anything."""

import functools

import paddle

from paddle_resume.cpu_fleet import devices, gloo, kernels, point_to_point
from paddle_resume.cpu_fleet.gloo import free_port

__all__ = ["enable", "free_port"]


def enable() -> bool:
    """Apply the patches, unless Paddle runs on an accelerator. Return whether they are in force.

    Call it before `TrainingArguments` are made or `fleet.init` runs. All ranks must be on one machine.
    """
    if paddle.device.get_device() != "cpu":
        return False
    _patch()
    return True


@functools.cache
def _patch() -> None:
    gloo.patch()
    point_to_point.patch()
    kernels.patch()
    devices.patch()
