"""Each rank checks the fit of only some names, and the job still hears of every difference."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

from paddle_resume import IncompatibleCheckpointError, ShardingIO
from paddle_resume.core.pieces import TIED, Piece
from tests.kit import runs
from tests.kit.forks import on_ranks
from tests.kit.stores import save


def layers(count):
    return paddle.nn.Sequential(*(paddle.nn.Linear(2, 2, bias_attr=False) for _ in range(count)))


def load_fewer_more_and_all(folder):
    dist.init_parallel_env()
    told = []
    for count in (8, 16):
        with pytest.raises(IncompatibleCheckpointError) as refusal:
            ShardingIO(layers(count)).load(folder, weights_only=True)
        told.append(str(refusal.value))
    with runs.warnings_into(told):
        ShardingIO(layers(12)).load(folder, weights_only=True)
    return told


def test_all_ranks_name_every_misfit_in_order_and_the_first_warns_of_every_untied_weight(tmp_path):
    contents = [
        (Piece("model", f"{layer}.weight", "F32", (2, 2), part=part), np.full((2, 2), value, np.float32))
        for layer in range(12)
        for part, value in (("", 1), (TIED, 2 if layer < 4 else 1))
    ]
    first, *others = on_ranks(3, load_fewer_more_and_all, save(tmp_path, 1, 1, contents))
    assert others == [first[:2]] * 2
    assert "only in the checkpoint: 8.weight, 9.weight, 10.weight" in first[0]
    assert all(f"{layer}.weight" in first[1] for layer in range(12, 16))
    assert [layer for layer in range(10) if f" {layer}.weight" in first[2]] == [0, 1, 2, 3]
