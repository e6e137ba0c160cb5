"""Fleet's tracker of generators. tests/device has the tests of a device's own generators."""

import paddle
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

from paddle_resume import ShardingIO
from tests.kit import models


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
