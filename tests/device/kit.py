"""What the tests on a device share."""

from functools import partial

import numpy as np
import paddle
import pytest

from tests.kit import data, devices, layouts, models, parallel_models

emulated = pytest.mark.skipif(not devices.IS_EMULATED, reason="steers the test device")

ASYNC = {"use_async_save": True}
POINTS = {"data": partial(data.Points, 60)}
BF16 = {"bf16": True, "fp16_opt_level": "O2"}
# Master weights, and tensors above the size from which they are sent, read and compared in place.
LARGE_BF16 = POINTS | BF16 | {"model": partial(parallel_models.Gated, width=24_000, dtype="bfloat16")}


def noise():
    return np.float32(0.1 * float(paddle.rand([])))


class Masking(models.Smooth):
    """This model notes what it draws from the device's generator."""

    def __init__(self):
        super().__init__()
        self.drawn = []

    def forward(self, x, labels):
        self.drawn.append(noise())
        return super().forward(x + self.drawn[-1], labels)


def need(count):
    if devices.count() < count:
        pytest.skip(f"needs {count} devices")


def assert_travels(folder, first, *others, **options):
    need(max(layout.ranks for layout in (first, *others)))
    return layouts.assert_travels(folder, first, *others, **options)


def step(model, optimizer, io=None):
    """Train one step, as a loop of the user's own does."""
    model(paddle.randn([2, 4]), paddle.randn([2, 1]))[0].backward()
    if io:
        io.wait_for_copy()
    optimizer.step()
    optimizer.clear_grad()


def trained_once(make=models.Wide):
    model = make()
    optimizer = paddle.optimizer.AdamW(0.1, parameters=model.parameters())
    step(model, optimizer)
    return model, optimizer
