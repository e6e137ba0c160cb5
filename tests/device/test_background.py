"""A background save holds its own step, and training waits only for the copies that it must."""

import itertools
import time
from functools import partial
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

from paddle_resume import ShardingIO
from tests.device.kit import ASYNC, POINTS, emulated, need, step, trained_once
from tests.kit import devices, layouts, models, runs
from tests.kit.files import saved_tensors
from tests.kit.forks import on_ranks
from tests.kit.hosted import stock
from tests.kit.layouts import LAYOUTS, Layout


def _stale_tensors(folder, *, waits=True, before_save=lambda: None):
    """Save three steps while training goes on. Return the warnings, and the saved tensors that are of another step."""
    model, optimizer = trained_once()
    io, expected, warnings = ShardingIO(model, optimizer), {}, []
    with runs.warnings_into(warnings):
        for number in range(1, 4):
            expected[number] = runs.weights_of(model) | runs.moments_of(model, optimizer)
            before_save()
            io.save(folder, number, background=True, defer_optimizer_copy=True)
            for weight in model.parameters():  # as a callback may
                weight.detach().scale_(0.5)
            step(model, optimizer, io if waits else None)
        io.wait()
    paddle.device.synchronize()
    saved = {number: saved_tensors(folder / f"checkpoint-{number}") for number in expected}
    pairs = itertools.product(expected, expected[1])
    return warnings, {name for at, name in pairs if saved[at][name].tobytes() != expected[at][name].tobytes()}


def test_a_save_holds_its_own_step(tmp_path):
    assert on_ranks(1, _stale_tensors, tmp_path) == [([], set())]


def _slowly(folder, **options):
    devices.plugin().set_copy_cost(50_000, devices.UNLIMITED)
    return _stale_tensors(folder, **options)


@emulated
def test_the_device_catches_a_loop_that_does_not_wait_for_the_copy(tmp_path):
    ((_, stale),) = on_ranks(1, partial(_slowly, waits=False), tmp_path)
    assert "layers.2.weight/moment1" in stale
    assert all("/" in name for name in stale), "the save itself waits for the weights"


def _with_hasty_events(folder, good_saves):
    saves, kept = itertools.count(), []  # Paddle waits for an event that is dropped

    def before_save():
        if next(saves) == good_saves:
            paddle.device.Event.query = lambda event: kept.append(event) or True

    return _slowly(folder, before_save=before_save)


@emulated
def test_the_device_catches_a_save_that_does_not_wait_for_its_events(tmp_path):
    ((_, stale),) = on_ranks(1, _with_hasty_events, tmp_path, 1)
    assert {"layers.2.weight", "layers.2.weight/moment1"} <= stale


@emulated
def test_events_that_never_work_fail_the_trial_and_saves_stay_right(tmp_path):
    (((warning,), stale),) = on_ranks(1, _with_hasty_events, tmp_path, 0)
    assert "it gave other bytes" in warning
    assert not stale


def _short_of_pinned_memory(out):
    to_tensor = paddle.to_tensor

    def allocate(data, *args, place=None, **options):
        is_buffer = isinstance(place, paddle.CPUPlace | paddle.CUDAPinnedPlace | paddle.XPUPinnedPlace)
        if is_buffer and np.size(data) > 100_000 and dist.get_rank() == 1:
            raise MemoryError("no pinned memory")
        return to_tensor(data, *args, place=place, **options)

    train = partial(layouts.train, layout=LAYOUTS["data"], model=models.Wide, **POINTS, **ASYNC)
    with mock.patch.object(paddle, "to_tensor", allocate):
        return train(out / "short"), train(out / "resumed", source=out / "short")


def test_when_one_rank_runs_out_of_pinned_memory_all_go_on_with_plain_memory(tmp_path):
    need(2)
    unbroken, resumed = zip(*on_ranks(2, _short_of_pinned_memory, tmp_path), strict=True)
    layouts.assert_exact(resumed, unbroken)
    for rank in unbroken:
        assert sum("not enough pinned memory (rank 1: MemoryError" in warning for warning in rank.warnings) == 1


def _experts():
    return models.Experts("global", dist.get_rank(), dist.get_world_size(), width=150_000)


def _copies_by_event(out, layout, make):
    """Let the background copy go no further than the weights until the next backward pass is done, and count bytes."""
    plugin, seen = devices.plugin(), {}

    class Gate(stock.TrainerCallback):
        def note(self, event):
            seen[event] = plugin.count_blocking_bytes(), plugin.count_background_bytes()

        def on_step_end(self, args, state, control, model, **kwargs):
            if state.global_step == 2:
                seen["weights"] = sum(int(each.size) * each.element_size() for each in model.state_dict().values())
                plugin.set_allowance(seen["weights"])
                self.note("before")
                model.last.register_forward_post_hook(self.in_next_step)

        def in_next_step(self, *_):
            if "next step" not in seen:
                self.note("next step")
                plugin.set_allowance(devices.UNLIMITED)

        def on_train_end(self, args, state, control, **kwargs):
            self.note("end")

    runs.run(out, model=make, callbacks=[Gate], max_steps=3, save_steps=2, max_grad_norm=0, **ASYNC | layout.options())
    return seen, plugin.count_stray_queries()


@emulated
@pytest.mark.parametrize(
    ("layout", "make"),
    [(Layout(1, {}), _experts), (Layout(2, {"use_expert_parallel": True}), _experts)],
    ids=["one process", "experts"],
)
def test_training_goes_on_once_the_weights_are_copied(tmp_path, layout, make):
    for seen, stray_queries in on_ranks(layout.ranks, _copies_by_event, tmp_path, layout, make):
        blocking, background = np.subtract(seen["next step"], seen["before"])
        assert background <= seen["weights"] < seen["end"][1] - seen["before"][1]
        assert blocking < seen["weights"] / 10, "replicas are compared on the device"
        assert stray_queries == 0, "the writer's thread has set its device"


def _reported_pause(out, speed):
    """Return the reported pause, the checkpoint's size, and for how long training went on during the copy."""
    saves, times = [], []

    class Listener(stock.TrainerCallback):
        def on_checkpoint_committed(self, args, state, control, checkpoint, **kwargs):
            saves.append((checkpoint.pause_seconds, checkpoint.bytes))

        def on_save(self, args, state, control, **kwargs):
            times.append(time.monotonic())

    class Noting(runs.Trainer):
        def training_step(self, *args, **options):
            loss = super().training_step(*args, **options)
            times.append(time.monotonic())
            return loss

    devices.plugin().set_copy_cost(0, speed)
    runs.run(out, model=models.Wide, trainer=Noting, callbacks=[Listener], max_steps=3, save_steps=2, **ASYNC)
    return *saves[0], times[3] - times[2]


@emulated
def test_the_reported_pause_includes_both_waits(tmp_path):
    speed = 5_000_000
    ((pause, size, trained),) = on_ranks(1, _reported_pause, tmp_path, speed)
    assert pause + trained >= 0.8 * size / speed, "the bytes cannot be copied any sooner"


def _dropping_the_state(out):
    model, optimizer = trained_once()
    io, expected = ShardingIO(model, optimizer), runs.weights_of(model) | runs.moments_of(model, optimizer)
    io.save(out, 1, background=True, defer_optimizer_copy=True)
    for tensor in (each for tensors in optimizer._accumulators.values() for each in tensors.values()):
        paddle.full_like(tensor, 7)._share_buffer_to(tensor)  # the next one takes the memory that this frees
    io.wait()
    runs.assert_same_tensors(saved_tensors(out / "checkpoint-1"), expected)


def test_state_that_is_offloaded_during_the_copy_is_saved_as_it_was(tmp_path):
    on_ranks(1, _dropping_the_state, tmp_path)


def _on_two_devices_in_turn(out):
    for device in range(2):
        paddle.set_device(f"{devices.KIND}:{device}")
        before = devices.plugin().count_background_bytes()
        io = ShardingIO(*trained_once())
        io.save(out / str(device), 1, background=True)
        io.wait()
        assert devices.plugin().count_background_bytes() - before > 0.9 * io.last_save.bytes


@emulated
def test_each_device_gets_a_stream_of_its_own(tmp_path):
    on_ranks(1, _on_two_devices_in_turn, tmp_path)
