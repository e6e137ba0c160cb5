"""Data parallel and sharding stage 1 resume exactly on the same layout, and move across layouts."""

import json
import random
import re
from collections import Counter, defaultdict
from functools import partial
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker
from paddlenlp import trainer as stock
from paddlenlp.transformers import AutoModelForCausalLM

from paddle_resume import get_last_checkpoint
from paddle_resume.storage import FolderStore
from tests.kit import data, models
from tests.kit.files import flip_bit, saved_tensors
from tests.kit.forks import attempt, on_ranks
from tests.kit.runs import (
    assert_close_tensors,
    assert_exact,
    assert_same_tensors,
    moments_of,
    names_in,
    run,
    run_stock,
    weights_of,
)

STAGE1 = {"sharding": "stage1"}
LEFT_OVER = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "num_train_epochs": 3}
EXACT = {
    "stage 1": STAGE1,
    "stage 1, async": STAGE1 | {"use_async_save": True, "evaluation_strategy": "epoch"},
    "stage 1, unified flags": STAGE1 | {"unified_checkpoint": True, "unified_checkpoint_config": "async_save"},
    "stage 1, sharded flags": STAGE1 | {"save_sharded_model": True, "load_sharded_model": True},
    "stage 1, bf16": STAGE1 | {"model": models.Half, "bf16": True, "fp16_opt_level": "O2", "amp_master_grad": True},
    "stage 1, LoRA": STAGE1 | {"model": models.lora, "data": data.Tokens},
    "stage 1, left over": STAGE1 | LEFT_OVER | {"sampler": "paddle", "save_strategy": "epoch"},
    "stage 1, tokens": STAGE1 | {"model": models.llama, "data": data.Tokens, "count_trained_tokens": True},
    "data parallel": {"use_async_save": True, "num_train_epochs": 4},
    "data parallel, left over": LEFT_OVER | {"sampler": "unknown", "save_strategy": "epoch"},
    "pretraining sampler": STAGE1 | {"sampler": "pretraining"},
    "stream": STAGE1 | {"data": partial(data.Stream, noisy=True), "max_steps": 7},
    "stateful stream": STAGE1 | {"data": partial(data.Stateful, noisy=True), "max_steps": 7},
    "stream in workers": {"data": data.Stateful, "max_steps": 5, "dataloader_num_workers": 2},
}
LIKE_STOCK = {
    "paddle": STAGE1 | {"sampler": "paddle", "gradient_accumulation_steps": 2},
    "pretraining": {"sampler": "pretraining"},
    "stream": STAGE1 | {"data": data.Stream, "max_steps": 7},
}
# A global batch of 12 on 1, 2 or 3 ranks. The large epsilon keeps Adam from amplifying rounding.
SMOOTH = {
    "model": models.Smooth,
    "adam_epsilon": 1e-3,
    "per_device_train_batch_size": 2,
    "save_steps": 2,
    "logging_steps": 5,
}
ELASTIC = {
    "default": SMOOTH | {"data": partial(data.Points, 53, noisy=True)},
    "llama": SMOOTH | {"model": models.llama, "data": partial(data.Tokens, 53), "learning_rate": 1e-3},
    "paddle": SMOOTH | {"data": partial(data.Points, 60), "sampler": "paddle"},
    "pretraining": SMOOTH | {"data": partial(data.Points, 60), "sampler": "pretraining"},
    "stream": SMOOTH | {"data": partial(data.Stream, 60, noisy=True), "max_steps": 10},
    "stateful": SMOOTH | {"data": partial(data.Stateful, 60, noisy=True), "max_steps": 10},
}
# Each resumes from the checkpoint of the one before it: (ranks, sharded, step).
CHAIN = [(3, True, 2), (1, False, 4), (2, True, 6), (3, False, 8)]


def elastic(folder, name, hop=None):
    ranks, sharded, step = (2, True, 0) if hop is None else CHAIN[hop]
    options = ELASTIC[name] | (STAGE1 if sharded else {}) | {"gradient_accumulation_steps": 6 // ranks}
    source = folder / f"{name}-{hop - 1 if hop else None}" / f"checkpoint-{step}"
    if hop is None:
        return run(folder / f"{name}-None", **options)
    loaded = {}

    class AtStart(stock.TrainerCallback):
        def on_train_begin(self, args, state, control, model, optimizer, **kwargs):
            loaded.update(weights_of(model) | moments_of(model, optimizer))

    return run(folder / f"{name}-{hop}", source, callbacks=[AtStart], use_async_save=bool(hop % 2), **options), loaded


def draws(folder, out, source):
    """Return the first random numbers that this rank gets after a resume."""
    found = {}

    class Draw(stock.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            with get_rng_state_tracker().rng_state("local_seed"):
                tracked = float(paddle.rand([]))
            values = {"python": random.random(), "numpy": np.random.rand(), "paddle": float(paddle.rand([]))}
            found.setdefault(state.global_step, values | {"tracker": tracked})

        def on_train_begin(self, args, state, control, **kwargs):
            np.random.seed(dist.get_rank())  # this script wants numpy to differ, and leaves Python's alike

    run(folder / out, source and folder / source, callbacks=[Draw], max_steps=3, **STAGE1)
    return found[2]


def failures(folder):
    """Return what each rank gets when only one of them meets a fault."""
    rank, out = dist.get_rank(), folder / "failing"
    unbroken = run(out, **STAGE1)
    dist.barrier()
    if rank == 0:
        flip_bit(out / "checkpoint-6/optimizer-00002-of-00002.safetensors", -1)
    found = {
        "damaged": attempt(lambda: run(out, out / "checkpoint-6", **STAGE1)),
        "fallback": (run(out, "auto", save_strategy="no", **STAGE1), unbroken),
        "mistyped": attempt(lambda: run(out, out / "checkpoint-60", **STAGE1)),
        "disagree": attempt(lambda: run(out, "auto" if rank else None, **STAGE1)),
        "unshared": attempt(lambda: run(folder / f"own-{rank}", **STAGE1)),
        "offload": attempt(lambda: run(folder / "offload", sharding="stage2 offload")),
    }
    real = FolderStore.write

    def full_disk(*args):
        if rank == 1:
            raise OSError(28, "No space left on device")
        real(*args)

    for background in (False, True):
        options = STAGE1 | {"use_async_save": background, "max_steps": 2, "save_steps": 2}
        with mock.patch.object(FolderStore, "write", full_disk):
            found["full", background] = attempt(lambda options=options: run(folder / "full", **options))
    with mock.patch.object(FolderStore, "write", lambda *args: rank or real(*args)):
        found["silent"] = attempt(lambda: run(folder / "full", checkpoint_timeout=0.5, **STAGE1))
    return found


def first_two_ranks(folder):
    results = {}
    for name, options in EXACT.items():
        unbroken = run(folder / name, **options)
        steps = sorted(int(path.name.partition("-")[2]) for path in (folder / name).glob("checkpoint-*"))
        quiet = options | {"save_strategy": "no"}
        resumed = {step: run(folder / "scratch", folder / name / f"checkpoint-{step}", **quiet) for step in steps}
        counts = [int(getattr(result.trainer, "trained_tokens", 0)) for result in (unbroken, *resumed.values())]
        results["exact", name] = unbroken, resumed, counts
    for name, options in LIKE_STOCK.items():
        results["stock", name] = [each(folder / "scratch", save_strategy="no", **options) for each in (run, run_stock)]
    results |= {("elastic", name, None): elastic(folder, name) for name in ELASTIC}
    results["odd"] = run(folder / "odd", sampler="paddle", data=partial(data.Points, 49), **STAGE1)
    return results | {"draws": draws(folder, "draws", None), "failures": failures(folder)}


def then_three_ranks(folder):
    results = {("elastic", name, 0): elastic(folder, name, 0) for name in ELASTIC}
    results["draws"] = [draws(folder, "scratch", "draws/checkpoint-2") for _ in range(2)]
    results["odd"] = run(folder / "odd-3", folder / "odd/checkpoint-2", sampler="paddle", data=partial(data.Points, 49))
    results["drifted"] = run(folder / "scratch", folder / "stage 1/checkpoint-6", max_steps=6, **STAGE1)
    results["redo"] = run(folder / "redo", folder / "stage 1, left over/checkpoint-1", **EXACT["stage 1, left over"])
    return results


def two_ranks_again(folder):
    return {("elastic", name, 2): elastic(folder, name, 2) for name in ELASTIC}


def three_ranks_without_fleet(folder):
    return {("elastic", name, 3): elastic(folder, name, 3) for name in ELASTIC}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("resharding")


@pytest.fixture(scope="module")
def two(folder):
    return on_ranks(2, first_two_ranks, folder)


@pytest.fixture(scope="module")
def three(folder, two):
    return on_ranks(3, then_three_ranks, folder)


@pytest.fixture(scope="module")
def hops(folder, three):
    one = [{("elastic", name, 1): elastic(folder, name, 1) for name in ELASTIC}]
    return [three, one, on_ranks(2, two_ranks_again, folder), on_ranks(3, three_ranks_without_fleet, folder)]


@pytest.mark.parametrize("name", EXACT)
def test_every_rank_resumes_exactly_from_every_checkpoint(two, name):
    for rank in two:
        unbroken, resumed, token_counts = rank["exact", name]
        assert len(resumed) >= 3
        assert len(set(token_counts)) == 1
        for step, result in resumed.items():
            assert_exact(result, unbroken, step)


@pytest.mark.parametrize("name", LIKE_STOCK)
def test_with_the_scripts_own_order_a_run_equals_the_stock_trainers(two, name):
    for rank in two:
        assert_exact(*rank["stock", name], 0)


def by_step(results):
    samples = defaultdict(list)
    for result in results:
        for step, batch in result.batches:
            samples[step] += batch
    return {step: sorted(seen) for step, seen in samples.items()}


@pytest.mark.parametrize("hop", range(len(CHAIN)), ids=str)
@pytest.mark.parametrize("name", ELASTIC)
def test_a_checkpoint_resumes_on_another_layout(folder, two, hops, name, hop):
    _, sharded, step = CHAIN[hop]
    unbroken = [rank["elastic", name, None] for rank in two]
    resumed, loaded = zip(*(rank["elastic", name, hop] for rank in hops[hop]), strict=True)

    saved = saved_tensors(folder / f"{name}-{hop - 1 if hop else None}" / f"checkpoint-{step}")
    assert_same_tensors({key: tensor for state in loaded for key, tensor in state.items()}, saved)
    holders = Counter(key for state in loaded for key in state if key.endswith("moment1"))
    assert set(holders.values()) == {1 if sharded else len(loaded)}

    assert by_step(resumed) == {done: seen for done, seen in by_step(unbroken).items() if done >= step}
    for result in resumed:
        assert_close_tensors(result.weights, unbroken[0].weights)
        assert result.train_loss == pytest.approx(unbroken[0].train_loss, rel=1e-6)
        losses = [
            [log["loss"] for done, log in each.logs if "loss" in log and done > step] for each in (result, unbroken[0])
        ]
        assert losses[0] == pytest.approx(losses[1], rel=1e-6)


def test_paddles_sampler_finishes_the_epoch_in_the_order_of_the_saved_ranks(two, three):
    before = by_step(rank["odd"] for rank in two)
    after = by_step(rank["odd"] for rank in three)
    # 34 of 50 padded positions are left. At 3 x 4, the last batch is filled from 10 to 12.
    epoch = before[0] + before[1] + after[2] + after[3] + after[4]
    assert (set(epoch), len(epoch)) == (set(range(49)), 52)


def test_left_over_batches_are_done_again_on_other_ranks(two, three):
    before = [rank["exact", "stage 1, left over"][0] for rank in two]
    trained = by_step(before)[0]
    redone = [index for rank in three for index in rank["redo"].batches[0][1]]
    assert sorted(trained + redone) == list(range(22))


def test_ranks_keep_their_random_streams_and_new_ranks_get_their_own(two, three):
    first, second = ([rank["draws"][attempt] for rank in three] for attempt in range(2))
    assert first == second
    assert first[:2] == [rank["draws"] for rank in two]
    distinct = {name: len({draw[name] for draw in first}) for name in first[0]}
    assert distinct == {"python": 1, "numpy": 3, "paddle": 3, "tracker": 3}


def test_buffers_that_drifted_apart_are_kept_for_each_rank_and_rank_0s_go_to_another_layout(folder, two, three):
    weights = [rank["exact", "stage 1"][0].weights for rank in two]
    saved = saved_tensors(folder / "stage 1/checkpoint-6")
    assert sorted(name for name in saved if "@" in name) == ["norm._mean@rank1", "norm._variance@rank1"]
    assert saved["norm._mean@rank1"].tobytes() == weights[1]["norm._mean"].tobytes()
    for rank in three:
        assert_same_tensors(rank["drifted"].weights, weights[0])


def test_from_pretrained_opens_what_two_ranks_wrote_between_them(folder, two):
    checkpoint = folder / "llama-None/checkpoint-10"
    assert len(list(checkpoint.glob("model-*"))) == 2
    opened = AutoModelForCausalLM.from_pretrained(str(checkpoint))
    assert_same_tensors(weights_of(opened), two[0]["elastic", "llama", None].weights)
    layout = json.loads((checkpoint / "manifest.json").read_text())["layout"]
    assert layout == {"world_size": 2, "sharding": 2, "sharding_stage": 1}


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("damaged", r"DamagedCheckpointError: .*optimizer-00002-of-00002.safetensors does not match"),
        ("mistyped", r"CheckpointNotFoundError: .*holds checkpoint-1, "),
        ("disagree", r"CheckpointError: The ranks disagree"),
        ("unshared", r"SaveError: .*Rank 1 cannot see what rank 0 writes to its output_dir"),
        ("offload", r'UnsupportedError: .*--sharding "offload"'),
        (("full", False), r"SaveError: .*checkpoint-2 was not saved.*No space left"),
        (("full", True), r"SaveError: .*checkpoint-2 was not saved.*No space left"),
        ("silent", r"SaveError: .*rank 1 did not finish within 0.5 s.*--checkpoint_timeout"),
    ],
    ids=str,
)
def test_if_one_rank_fails_all_raise(folder, two, case, message):
    for rank in two:
        assert re.match(message, rank["failures"][case]), rank["failures"][case]
    assert names_in(folder / "full") == []
    assert get_last_checkpoint(folder / "full") is None


def test_all_ranks_fall_back_together_from_damage_that_one_met(two):
    for rank in two:
        assert_exact(*rank["failures"]["fallback"], 5)
