"""The promises on real ranks, on whichever host is installed."""

from functools import partial

import pytest

from paddle_resume import IncompatibleCheckpointError
from tests.kit import data, hosted, layouts, llms, models, nodes, parallel_models, runs
from tests.kit.forks import on_ranks
from tests.kit.hosted import stock
from tests.kit.layouts import LAYOUTS, Layout, sharded

ONE, TWO, THREE = Layout(1, {}), Layout(2, sharded(1)), Layout(3, sharded(1))


@pytest.mark.parametrize("background", [False, True])
def test_stage_1_resumes_exactly_and_moves_from_2_to_3_ranks(tmp_path, background):
    layouts.assert_travels(tmp_path, TWO, THREE, model=models.llama, use_async_save=background)


def _with_dropout(out):
    options = TWO.options() | {"max_steps": 4, "save_steps": 2, "sampler": "paddle"}
    options["max_grad_norm"] = 0.0  # PaddleFormers clips a sharded run only in mixed precision
    classes = {"trainer": stock.Trainer, "arguments": stock.TrainingArguments}
    expected = runs.run(out / "stock", **options | classes | {"save_strategy": "no"})
    ours = runs.run(out / "ours", use_async_save=True, **options)
    return expected, ours, runs.run(out / "again", out / "ours/checkpoint-2", **options)


def test_a_sharded_run_with_dropout_equals_the_stock_trainers_and_resumes_exactly(tmp_path):
    for expected, ours, resumed in on_ranks(2, _with_dropout, tmp_path):
        runs.assert_exact(ours, expected, 0)
        runs.assert_exact(resumed, expected, 2)


def _on_two_disks(out):
    options = TWO.options() | {"max_steps": 4, "save_steps": 3, "max_grad_norm": 0.0}
    return nodes.run_on(out, "ab", **options), nodes.run_on(out, "ba", "auto", **options)


def test_nodes_that_have_swapped_their_own_disks_resume_exactly(tmp_path):
    for unbroken, resumed in on_ranks(2, _on_two_disks, tmp_path):
        runs.assert_exact(resumed, unbroken, 3)


@pytest.mark.parametrize("name", ["data", "split_param", "stage 2", "stage 3", "tensor"])
def test_another_layout_resumes_exactly_and_moves_to_one_process(tmp_path, name):
    options = {"model": parallel_models.Gated, "data": partial(data.Points, 60)}
    layouts.assert_travels(tmp_path, LAYOUTS[name], ONE, **options)


def _assert_loaded(resumed, unbroken):
    runs.assert_same_tensors(layouts.whole(resumed, "start"), layouts.whole(unbroken, layouts.SAVED_AT))


def test_a_pipeline_resumes_exactly_and_moves_to_one_process(tmp_path):
    # With the same weights and samples, PaddleFormers' pipelined Llama has another loss than its plain one.
    check = _assert_loaded if hosted.IS_FORMERS else layouts.assert_moved
    layouts.assert_travels(tmp_path, LAYOUTS["pipeline"], ONE, model=llms.llama, check=check)


@pytest.mark.skipif(hosted.IS_FORMERS, reason="its Llama does not tell how it is split")
def test_a_tensor_parallel_llama_resumes_exactly_and_moves_to_one_process(tmp_path):
    layouts.assert_travels(tmp_path, LAYOUTS["tensor"], ONE, model=llms.llama)


SPLIT_LLAMA = {"model": llms.llama, "data": data.Tokens, "max_steps": 4, "save_steps": 2, "max_grad_norm": 0.0}


def _split_llama(out):
    hosted.module("transformers").LlamaForCausalLM._gen_inv_aoa_config = lambda *_: {"aoa_statements": []}
    options = SPLIT_LLAMA | layouts.TENSOR
    return runs.run(out / "unbroken", **options), runs.run(out / "again", out / "unbroken/checkpoint-2", **options)


@pytest.mark.skipif(not hosted.IS_FORMERS, reason="its Llama has no conversion rules")
def test_a_llama_without_conversion_rules_resumes_exactly_and_refuses_another_degree(tmp_path):
    for unbroken, resumed in on_ranks(2, _split_llama, tmp_path):
        runs.assert_exact(resumed, unbroken, 2)
    with pytest.raises(IncompatibleCheckpointError, match="declare_split"):
        runs.run(tmp_path / "whole", tmp_path / "unbroken", **SPLIT_LLAMA)
