"""A background save copies from a GPU. Without one, the CPU stands in, with a stream that copies as late as it may."""

import contextlib

import paddle
import pytest

from paddle_resume import ShardingIO
from paddle_resume.state.tensors import find_pinned_copier
from tests.kit import models
from tests.kit.files import saved_tensors
from tests.kit.runs import assert_same_tensors, moments_of, weights_of


def assert_a_save_holds_its_own_step(tmp_path):
    model = models.Wide()
    optimizer = paddle.optimizer.AdamW(0.1, parameters=model.parameters())
    io = ShardingIO(model, optimizer)
    expected = {}
    for step in range(1, 4):
        model(paddle.randn([2, 4]), paddle.randn([2, 1]))[0].backward()
        io.wait_for_copy()
        optimizer.step()
        optimizer.clear_grad()
        expected[step] = weights_of(model) | moments_of(model, optimizer)
        io.save(tmp_path, step, background=True, defer_optimizer_copy=True)
        model.layers[0].weight.detach().scale_(0.5)
    io.wait_for_copy()
    io.wait()
    for step, tensors in expected.items():
        assert_same_tensors(saved_tensors(tmp_path / f"checkpoint-{step}"), tensors)


@pytest.mark.gpu
@pytest.mark.skipif(not paddle.is_compiled_with_cuda(), reason="needs a GPU")
def test_on_a_gpu(tmp_path):
    before = paddle.device.get_device()
    paddle.device.set_device("gpu:0")
    find_pinned_copier.cache_clear()
    try:
        assert find_pinned_copier() is not None
        assert_a_save_holds_its_own_step(tmp_path)
    finally:
        paddle.device.set_device(before)
        find_pinned_copier.cache_clear()


class LateStream:
    """This stream, which is also its own event, copies only when the compute stream waits for it."""

    def __init__(self):
        self.queued = []

    def wait_stream(self, other):
        pass

    def record_event(self):
        event = LateStream()
        event.queued, self.queued = self.queued, []
        return event

    def wait_event(self, event):
        for copy in list(event.queued):
            copy()
        event.queued.clear()

    def query(self):
        return not self.queued


@pytest.fixture
def stand_in(monkeypatch):
    """Make the CPU look like a GPU with streams and pinned memory."""
    copy = paddle.Tensor.copy_

    @contextlib.contextmanager
    def stream_guard(stream):
        with monkeypatch.context() as patch:
            patch.setattr(paddle.Tensor, "copy_", lambda *args: stream.queued.append(lambda: copy(*args)))
            yield

    monkeypatch.setattr(paddle.device, "Stream", LateStream)
    monkeypatch.setattr(paddle.device, "current_stream", LateStream)
    monkeypatch.setattr(paddle.device, "stream_guard", stream_guard)
    monkeypatch.setattr(paddle, "CUDAPinnedPlace", paddle.CPUPlace)
    monkeypatch.setattr(paddle.base.libpaddle.Place, "is_cpu_place", lambda place: False)
    find_pinned_copier.cache_clear()
    yield
    find_pinned_copier.cache_clear()


def run_trial(monkeypatch):
    """Run the copier's trial as if on a GPU. Later saves use the result, since it is cached."""
    with monkeypatch.context() as patch:
        patch.setattr(paddle.device, "get_device", lambda: "gpu:0")
        return find_pinned_copier()


def test_the_compute_stream_waits_just_where_it_must(tmp_path, stand_in, monkeypatch):
    assert run_trial(monkeypatch) is not None
    assert_a_save_holds_its_own_step(tmp_path)


def test_a_copier_that_fails_its_trial_is_not_used(tmp_path, stand_in, monkeypatch, log):
    monkeypatch.setattr(LateStream, "wait_event", lambda self, event: event.queued.clear())
    assert run_trial(monkeypatch) is None
    assert any("it gave other bytes" in line for line in log)
    assert_a_save_holds_its_own_step(tmp_path)
