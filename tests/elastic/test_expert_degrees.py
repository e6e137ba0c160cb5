"""Experts move to another expert-parallel degree, and each keeps its own moments."""

from functools import partial

import paddle.distributed as dist
import pytest

from paddle_resume import ShardingIO, declare_experts
from tests.kit import data, llms
from tests.kit.forks import attempt, on_ranks
from tests.kit.layouts import (
    LAYOUTS,
    Layout,
    assert_moves_after_one_resume,
    assert_travels,
    refusal,
    sharded,
    trained,
    whole,
)
from tests.kit.parallel_models import Mixture

pytestmark = pytest.mark.long

ONE = LAYOUTS["one process"]
EXPERTS = {"use_expert_parallel": True}
# PaddleNLP's layers spread their experts over Fleet's data-parallel group.
TWO, THREE = (Layout(ranks, EXPERTS) for ranks in (2, 3))
TWO_SHARDED = Layout(4, EXPERTS | sharded(1, sharding_parallel_degree=2))
TWO_SPLIT = Layout(4, EXPERTS | sharded(1, "split_param", sharding_parallel_degree=2))
POINTS = {"data": partial(data.Points, 60)}


def test_qwen2_moe(tmp_path):
    unbroken = assert_travels(tmp_path, TWO_SHARDED, ONE, Layout(4, EXPERTS), model=llms.qwen2_moe)
    moments = [tensor for name, tensor in whole(unbroken, 2).items() if ".experts." in name and "moment1" in name]
    assert len({tensor.tobytes() for tensor in moments}) == 2 * 4 * 3, "layers, experts and matrices"
    held = [sum(".experts." in name and not slot for name, slot in rank.states[2][1]) for rank in unbroken]
    assert held == [12] * 4, "each rank has half of them"


@pytest.mark.parametrize("stacked", [False, True], ids=["layers", "stacked"])
def test_declared_experts(tmp_path, stacked):
    assert_travels(tmp_path, THREE, ONE, TWO_SPLIT, model=partial(Mixture, stacked), **POINTS)


@pytest.mark.parametrize("stacked", [False, True], ids=["layers", "stacked"])
def test_experts_that_were_saved_undeclared_move_after_one_resume_at_their_degree(tmp_path, stacked):
    model = partial(Mixture, stacked)
    unbroken = trained(TWO, tmp_path / "unbroken", model=partial(model, declared=False), **POINTS)
    for declared in (False, True):
        options = POINTS | {"model": partial(model, declared=declared), "ignore_unmatched_tensors": True}
        error = refusal(THREE, tmp_path / "out", tmp_path / "unbroken", **options)
        assert error.startswith("IncompatibleCheckpointError")
        assert "@expert" in error
        assert "declare_experts" in error
    assert_moves_after_one_resume(tmp_path, unbroken, TWO, THREE, model=model, **POINTS)


def declare_wrongly():
    dist.init_parallel_env()
    errors = []
    for stacked, first, total in [(False, 0, 12), (True, 0, 6), (False, dist.get_rank(), 12)]:
        model = Mixture(stacked, declared=False)
        declare_experts(model.stack if stacked else model.experts, first, total)
        errors.append(attempt(partial(ShardingIO, model)))
    return errors


def test_a_declaration_that_would_lose_experts_is_refused():
    for in_a_list, in_a_stack, by_rank in on_ranks(2, declare_wrongly):
        assert "every rank claims the same experts of experts.N.weight" in in_a_list
        assert "every rank claims the same experts of stack" in in_a_stack
        assert "no rank claims expert 7, 8, 9, 10 and 11 of experts.N.weight" in by_rank
