"""A job on several disks heeds the damage that `verify --record` has found on one of them."""

import paddle.distributed as dist

from tests.command.test_record import flip, record
from tests.kit import nodes
from tests.kit.forks import on_ranks
from tests.kit.preempting import at


def train_while_one_node_rots(folder):
    def rot():
        if dist.get_rank() == 1:
            flip(folder / "b/checkpoint-2")
            assert record(folder / "b")[0] == 1

    options = {"sharding": "stage1", "max_steps": 3, "save_total_limit": 2, "callbacks": [at("on_step_begin", 2, rot)]}
    nodes.run_on(folder, "ab", **options)


def test_a_job_heeds_the_note_of_one_node_on_all_of_them(tmp_path):
    on_ranks(2, train_while_one_node_rots, tmp_path)
    assert nodes.listing(tmp_path) == {disk: [f"checkpoint-{step}" for step in (1, 2, 3)] for disk in "ab"}
