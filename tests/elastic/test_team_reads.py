"""Ranks that need columns of the same saved rows read those rows once between them."""

from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import fleet

from paddle_resume import DamagedCheckpointError, ShardingIO, cpu_fleet
from paddle_resume.core import teams
from paddle_resume.core.layout import Layout
from paddle_resume.core.manifest import BLOCK_SIZE
from paddle_resume.core.pieces import Place, cut_evenly
from paddle_resume.formats.block_reader import BlockReader
from paddle_resume.storage import FolderStore
from tests.kit.files import flip_bit
from tests.kit.forks import on_ranks
from tests.kit.stores import save_to

RANKS = 4
COLUMNS = {"0.weight": 4096, "1.weight": 4096, "2.weight": 8}  # the last one is too small to be read in place


def weight(name):
    return np.random.default_rng(int(name[0])).random((2048, COLUMNS[name]), np.float32)


def load_and_count(folder, damaged):
    cpu_fleet.enable()
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": RANKS, "pp_degree": 1}
    fleet.init(is_collective=True, strategy=strategy)
    layers = (fleet.meta_parallel.ColumnParallelLinear(2048, columns, has_bias=False) for columns in COLUMNS.values())
    model, sizes, read_block = paddle.nn.Sequential(*layers), [], BlockReader._read_block

    def counted(reader, file, index, out):
        sizes.append(out.size)
        read_block(reader, file, index, out)

    with mock.patch.object(teams, "_BATCH_BYTES", (5 << 20, 5 << 20)):
        with pytest.raises(DamagedCheckpointError, match="checksum"):
            ShardingIO(model).load(damaged, weights_only=True)
        with mock.patch.object(BlockReader, "_read_block", counted):
            ShardingIO(model).load(folder, weights_only=True)
    for name, tensor in model.state_dict().items():
        np.testing.assert_array_equal(tensor.numpy(), np.split(weight(name), RANKS, axis=1)[dist.get_rank()])
    return sum(sizes)


def test_twice_the_ranks_read_each_saved_row_once_and_all_hear_of_damage(tmp_path):
    contents = [
        (Place(name, (2048, columns // 2)).cut(cut_evenly(1, columns // 2, rank, 2)).piece("model", "F32"), half)
        for rank in range(2)
        for name, columns in COLUMNS.items()
        for half in [np.split(weight(name), 2, axis=1)[rank]]
    ]
    folder, damaged = (
        save_to(FolderStore(tmp_path / run), 1, 1, contents, layout=Layout(2, tensor_parallel=2)) for run in "ab"
    )
    flip_bit(next(damaged.glob("model-*")), 3 * BLOCK_SIZE)
    saved = next(folder.glob("model-*")).stat().st_size
    read = on_ranks(RANKS, load_and_count, folder, damaged)
    assert saved <= sum(read) <= saved + RANKS * BLOCK_SIZE, "two ranks may share the block at which their runs meet"
