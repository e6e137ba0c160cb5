"""The generators of accelerators. The devices are stand-ins; their states are Paddle's real state objects."""

import paddle
import pytest
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

from paddle_resume import ShardingIO
from paddle_resume.data.cursor import Batching
from paddle_resume.data.loader import ResumableLoader, inspect_loader
from tests.kit import data, models


def state(index, seed, offset):
    template = paddle.base.core.default_cpu_generator().get_state()
    result = template.__new__(type(template))
    result.__setstate__((index, seed, offset, template.__getstate__()[3]))
    return result


class Machine:
    """A machine with `count` devices, of which this process uses one."""

    def __init__(self, monkeypatch, device, count, seed):
        self.main = [state(index, seed, 10 * index) for index in range(count)]
        self.tracked = {"local_seed": [state(index, seed + 1, 100 * index) for index in range(count)]}
        tracker = get_rng_state_tracker()
        monkeypatch.setattr(paddle.device, "get_device", lambda: device)
        monkeypatch.setattr(paddle, "get_rng_state", lambda: list(self.main))
        monkeypatch.setattr(paddle, "set_rng_state", lambda states: setattr(self, "main", states))
        monkeypatch.setattr(tracker, "states_", self.tracked)
        monkeypatch.setattr(tracker, "get_states_tracker", lambda: {k: list(v) for k, v in self.tracked.items()})
        monkeypatch.setattr(tracker, "set_states_tracker", self.tracked.update)

    def numbers(self):
        return [[each.__getstate__()[:3] for each in states] for states in (self.main, self.tracked["local_seed"])]


@pytest.mark.parametrize("kind", ["gpu", "xpu", "npu"])
def test_a_rank_gets_its_generators_back_on_another_device_of_another_machine(tmp_path, monkeypatch, kind):
    io = ShardingIO(models.Smooth())
    Machine(monkeypatch, f"{kind}:3", count=4, seed=7)
    io.save(tmp_path, 1)
    machine = Machine(monkeypatch, f"{kind}:1", count=2, seed=50)
    io.load(tmp_path)
    assert machine.numbers() == [[(0, 50, 0), (1, 7, 30)], [(0, 51, 0), (1, 8, 300)]]


def test_another_kind_of_device_gets_new_repeatable_streams(tmp_path, monkeypatch):
    io = ShardingIO(models.Smooth())
    Machine(monkeypatch, "gpu:0", count=1, seed=7)
    io.save(tmp_path, 1)
    outcomes = []
    for seed in (50, 60):
        machine = Machine(monkeypatch, "npu:0", count=1, seed=seed)
        io.load(tmp_path)
        outcomes.append(machine.numbers())
    assert outcomes[0] == outcomes[1]
    (main,), (tracked,) = outcomes[0]
    assert len({main[1], tracked[1], 7, 8, 50, 51}) == 6


def test_data_is_read_with_the_cpu_as_the_current_device(monkeypatch):
    devices = ["gpu:1"]
    monkeypatch.setattr(paddle.device, "get_device", lambda: devices[-1])
    monkeypatch.setattr(paddle.device, "set_device", devices.append)
    loader = paddle.io.DataLoader(data.Points(2), collate_fn=lambda samples: devices[-1])
    resumable = ResumableLoader(loader, *inspect_loader(loader, Batching(1), 0))
    assert [(seen, devices[-1]) for seen in resumable] == [("cpu", "gpu:1")] * 2


def test_a_stream_that_was_added_to_the_tracker_in_mid_run_comes_back(tmp_path):
    io, tracker = ShardingIO(models.Smooth()), get_rng_state_tracker()

    def draw():
        with tracker.rng_state("added"):
            return float(paddle.rand([]))

    tracker.add("added", 12345)
    draw()
    io.save(tmp_path, 1)
    expected = draw(), float(paddle.rand([]))
    tracker.reset()
    io.load(tmp_path)
    assert (draw(), float(paddle.rand([]))) == expected
