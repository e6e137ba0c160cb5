"""On a device, every layout and precision resumes exactly, with dropout from the device's generators."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pytest

from tests.device.kit import ASYNC, LARGE_BF16, POINTS, Masking, assert_travels, emulated, need
from tests.kit import data, layouts, llms, nodes, parallel_models, runs
from tests.kit.forks import job, on_ranks
from tests.kit.layouts import LAYOUTS, Layout, sharded

ONE = LAYOUTS["one process"]
NOISY = {"model": partial(llms.gpt, dropout=0.1), "max_grad_norm": 0.5, "weight_decay": 0.1, "adam_epsilon": 1e-8}
SAMPLE = ("one process", "tensor", "split_param", "pipeline", "stage 2, overlap", "stage 3")
# With accumulation, Paddle adds to gradients that it is still reducing, so even two stock runs can differ.
STEADY = LAYOUTS | {
    "stage 2, overlap": Layout(2, LAYOUTS["stage 2, overlap"].flags | {"gradient_accumulation_steps": 1})
}


@pytest.mark.parametrize("name", [pytest.param(n, marks=[] if n in SAMPLE else pytest.mark.long) for n in LAYOUTS])
def test_a_background_save_resumes_exactly(tmp_path, name):
    assert_travels(tmp_path, STEADY[name], **NOISY, **ASYNC)


@pytest.mark.parametrize("name", ["one process", "stage 1"])
def test_a_blocking_save_resumes_exactly(tmp_path, name):
    assert_travels(tmp_path, LAYOUTS[name], **NOISY)


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (ONE, LARGE_BF16),
        (LAYOUTS["data"], LARGE_BF16),
        (
            ONE,
            POINTS | {"model": partial(parallel_models.Gated, dtype="float16"), "fp16": True, "fp16_opt_level": "O2"},
        ),
        (LAYOUTS["split_param"], LARGE_BF16),
    ],
    ids=["bf16", "bf16, data", "fp16", "bf16, split_param"],
)
def test_half_precision_resumes_exactly(tmp_path, layout, options):
    assert_travels(tmp_path, layout, **options, **ASYNC)


def test_a_run_moves_to_other_layouts(tmp_path):
    others = LAYOUTS["tensor"], LAYOUTS["data"], ONE
    assert_travels(tmp_path, LAYOUTS["stage 3"], *others, model=partial(llms.llama, **llms.FUSED))


def test_experts_move_to_another_degree(tmp_path):
    three, two = (Layout(ranks, {"use_expert_parallel": True}) for ranks in (3, 2))
    assert_travels(tmp_path, three, two, model=parallel_models.Mixture, **POINTS, **ASYNC)


def _from_stock(out, layout, options):
    options |= layout.options() | {"max_steps": 4, "save_steps": 2, "sampler": "paddle"}
    return runs.run_stock(out / "stock", **options), runs.run(out / "ours", out / "stock/checkpoint-2", **options)


# The stock Trainer saves Fleet's tracker only under hybrid parallel.
@pytest.mark.parametrize(
    ("name", "options"),
    [("data", POINTS | {"model": Masking}), ("tensor", NOISY | {"data": partial(data.Tokens, 60)})],
    ids=["data", "tensor"],
)
def test_each_rank_gets_its_own_generator_from_a_stock_checkpoint(tmp_path, name, options):
    need(2)
    for unbroken, resumed in on_ranks(2, _from_stock, tmp_path, LAYOUTS[name], options):
        runs.assert_same_tensors(resumed.weights, unbroken.weights)


def _on_swapped_disks(out, seats):
    options = Layout(len(seats), sharded(1)).options() | {"max_steps": 4, "save_steps": 3}
    return nodes.run_on(out, seats, **options), nodes.run_on(out, seats[1:] + seats[0], "auto", **options)


@pytest.mark.parametrize("seats", [pytest.param("ab", marks=pytest.mark.long), "abc"])
def test_nodes_fetch_from_each_others_disks(tmp_path, seats):
    need(len(seats))
    for unbroken, resumed in on_ranks(len(seats), _on_swapped_disks, tmp_path, seats):
        runs.assert_exact(resumed, unbroken, 3)


def _loss(out):
    return layouts.train(out, LAYOUTS["stage 1"], **NOISY, **ASYNC).train_loss


@emulated
@pytest.mark.long
def test_ranks_that_start_as_on_a_real_device_train_alike(tmp_path, monkeypatch):
    forked = on_ranks(2, _loss, tmp_path / "forked")
    monkeypatch.setenv("TEST_DEVICE_SPAWN", "1")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as parent:
        spawned = parent.submit(job, 2, partial(_loss, tmp_path / "spawned")).result()
    assert [rank.result for rank in spawned] == forked
