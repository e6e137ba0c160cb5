"""State that lies off the device is saved from where it is, and loaded to where it is."""

from functools import partial
from unittest import mock

import paddle
import pytest

from paddle_resume import ShardingIO
from tests.device.kit import ASYNC, LARGE_BF16, need, trained_once
from tests.kit import devices, hosted, layouts, runs
from tests.kit.forks import attempt, on_ranks
from tests.kit.layouts import Layout, sharded

SPLIT = Layout(2, sharded(1, "split_param"))
PINNED = {"gpu": "CUDAPinnedPlace", "xpu": "XPUPinnedPlace"}


def place_named(name):
    if name == "another device":
        return paddle.device._convert_to_place(f"{devices.KIND}:2")
    return getattr(paddle, name)()


def offload_each_tensor(place):
    """Keep the optimizer's state at `place` except during its own update, as --tensorwise_offload_optimizer does."""
    add, adamw = paddle.optimizer.Optimizer._add_accumulator, paddle._C_ops.adamw_

    def move(tensor, to=place):
        tensor.get_tensor().set(tensor.numpy(), to)
        return tensor

    def update(weight, gradient, rate, *rest):
        here = paddle.framework._current_expected_place_()
        state = [move(each, here) for each in rest if isinstance(each, paddle.Tensor)]
        result = adamw(weight, gradient, rate, *rest)
        for tensor in state:
            move(tensor)
        return result

    paddle.optimizer.Optimizer._add_accumulator = lambda *args, **options: move(add(*args, **options))
    paddle._C_ops.adamw_ = update


def _twice(out, layout, place, options):
    if place:
        offload_each_tensor(place_named(place))
    train = partial(layouts.train, layout=layout, **LARGE_BF16 | options)
    return train(out / "unbroken"), train(out / "resumed", source=out / "unbroken")


def assert_resumes_exactly(folder, layout, place=None, **options):
    need(3 if place == "another device" else layout.ranks)
    unbroken, resumed = zip(*on_ranks(layout.ranks, _twice, folder, layout, place, options), strict=True)
    layouts.assert_exact(resumed, unbroken)


LAYOUTS = {
    "split_param": SPLIT,
    "stage 3": pytest.param(Layout(2, sharded(3)), marks=pytest.mark.long),
    "fusion": pytest.param(Layout(2, sharded(1, "enable_stage1_tensor_fusion")), marks=pytest.mark.long),
    "data": pytest.param(Layout(2, {}), marks=pytest.mark.long),
}


@pytest.mark.parametrize("place", ["CPUPlace", "another device", *filter(None, [PINNED.get(devices.KIND)])])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_moments_that_are_offloaded_one_by_one_resume_exactly(tmp_path, layout, place):
    assert_resumes_exactly(tmp_path, layout, place, **ASYNC)


@pytest.mark.each_host
@pytest.mark.skipif(not hosted.IS_FORMERS, reason="is a flag of PaddleFormers")
def test_tensorwise_offload_optimizer_resumes_exactly(tmp_path):
    assert_resumes_exactly(tmp_path, SPLIT, tensorwise_offload_optimizer=True, max_grad_norm=0.0)


@pytest.mark.parametrize("layout", [Layout(1, {}), SPLIT], ids=["one process", "split_param"])
def test_offload_optim_resumes_exactly(tmp_path, layout):
    assert_resumes_exactly(tmp_path, layout, offload_optim=True, **ASYNC)


def _taken_by_a_save(out):
    """Return the device memory that a save of offloaded state takes at its peak, and the size of that checkpoint."""
    found = []

    class Measuring(runs.Trainer):
        def _save_checkpoint(self, *args, **options):
            paddle.device.reset_max_memory_allocated()
            before = paddle.device.memory_allocated()
            super()._save_checkpoint(*args, **options)
            found.append(paddle.device.max_memory_allocated() - before)

    layouts.train(out, SPLIT, trainer=Measuring, offload_optim=True, **LARGE_BF16, **ASYNC)
    return max(found), sum(file.stat().st_size for file in (out / "checkpoint-2").glob("optimizer-*"))


def test_a_save_brings_no_offloaded_state_back_to_the_device(tmp_path):
    need(2)
    for taken, size in on_ranks(2, _taken_by_a_save, tmp_path):
        assert taken < size / 20


def _load_with_a_copy_that_moves(out):
    io = ShardingIO(*trained_once())
    io.save(out, 1)

    def into_new_memory(tensor, source, blocking):
        paddle.to_tensor(source.numpy())._share_buffer_to(tensor)

    with mock.patch.object(paddle.Tensor, "copy_", into_new_memory):
        return attempt(partial(io.load, out))


def test_a_load_that_misses_the_live_memory_is_refused(tmp_path):
    (error,) = on_ranks(1, _load_with_a_copy_that_moves, tmp_path)
    assert error.startswith("UnsupportedError")
    assert "into new memory, which training would not see" in error
