"""Under expert parallel, no expert is lost, and nothing replicated is written twice."""

from functools import partial

import numpy as np
import paddle.distributed as dist
import pytest

from paddle_resume import ShardingIO
from tests.kit import models
from tests.kit.files import saved_tensors
from tests.kit.forks import attempt, on_ranks
from tests.kit.runs import assert_exact, assert_same_tensors, run

CASES = [(numbering, background) for numbering in ("global", "per rank") for background in (False, True)]
# Clipping takes the norm over each rank's own experts, which makes the replicas drift apart.
OPTIONS = {"max_grad_norm": 0.0, "use_expert_parallel": True, "per_device_train_batch_size": 2, "max_steps": 5}


def train(folder, sharded):
    rank = dist.get_rank()
    # With experts, the host makes neighbouring ranks a data-parallel group.
    expert_rank = rank % 2
    cases = {
        case: {"model": partial(models.Experts, case[0], expert_rank, 2), "use_async_save": case[1]} for case in CASES
    }
    cases["clipped"] = {"model": partial(models.Experts, "global", expert_rank, 2, width=20_000), "max_grad_norm": 0.01}
    cases["no flag"] = cases["per rank", True] | {"use_expert_parallel": sharded}
    layout = {"sharding": "stage1", "sharding_parallel_degree": 2} if sharded else {}
    results = {}
    for case, changes in cases.items():
        out, options = folder / str(case), OPTIONS | layout | changes
        unbroken = run(out, **options)
        assert unbroken.trainer.args.data_parallel_rank == expert_rank
        results[case] = unbroken, run(folder / "scratch", out / "checkpoint-2", **options), expert_rank

    model = models.Experts("global", expert_rank, 2, width=20_000)
    weight = np.zeros((4, 20_000), "float32")
    weight[1, 2] = rank == 1
    model.shared[0].weight.set_value(weight)
    ShardingIO(model).save(folder / "one element", 0)
    return results


def two_ranks(folder):
    return train(folder, sharded=False)


def four_ranks(folder):
    return train(folder, sharded=True)


@pytest.fixture(scope="module", params=[(2, two_ranks), (4, four_ranks)], ids=["data parallel", "data x sharding"])
def job(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    return folder, on_ranks(*request.param, folder)


@pytest.mark.parametrize("case", [*CASES, "clipped", "no flag"], ids=str)
def test_every_rank_resumes_exactly(job, case):
    for rank in job[1]:
        unbroken, resumed, _ = rank[case]
        assert_exact(resumed, unbroken, 2)


@pytest.mark.parametrize(("numbering", "background"), CASES)
def test_every_expert_is_saved_and_one_copy_of_the_rest(job, numbering, background):
    folder, ranks = job
    expected = {}
    for index, rank in enumerate(ranks):
        result, _, expert_rank = rank[numbering, background]
        for name, tensor in (result.weights | result.moments).items():
            if name.startswith("experts.") and numbering == "per rank":
                name += f"@expert{expert_rank}"
            elif name == "routed" and index:
                name += f"@rank{index}"
            assert expected.setdefault(name, tensor).tobytes() == tensor.tobytes(), f"replicas of {name} differ"
    assert len({tensor.tobytes() for name, tensor in expected.items() if "weight/moment1" in name}) == 6 + 3
    checkpoint = folder / str((numbering, background)) / "checkpoint-5"
    assert_same_tensors(saved_tensors(checkpoint), expected)
    assert (checkpoint / "model.safetensors.index.json").exists() == (numbering == "global")


def test_large_replicas_that_clipping_drove_apart_are_noticed(job):
    saved = saved_tensors(job[0] / "clipped/checkpoint-5")
    assert saved["shared.0.weight"].size > 1 << 16, "smaller tensors are compared on every layout"
    assert saved["shared.0.weight@rank1"].tobytes() == job[1][1]["clipped"][0].weights["shared.0.weight"].tobytes()
    assert any("differs between ranks" in warning for warning in job[1][1]["clipped"][0].warnings)
    assert saved_tensors(job[0] / "one element/checkpoint-0")["shared.0.weight@rank1"].sum() == 1


def test_globally_numbered_experts_load_into_one_process(job, tmp_path):
    source = job[0] / str(("global", True)) / "checkpoint-5"
    result = run(tmp_path, source, model=partial(models.Experts, "global"), max_steps=5)
    saved = {name: tensor for name, tensor in saved_tensors(source).items() if "@" not in name}
    assert_same_tensors(result.weights | result.moments, saved)


def test_experts_numbered_per_rank_are_not_guessed_at(job, tmp_path):
    model = partial(models.Experts, "per rank", 0, 2)
    message = attempt(lambda: run(tmp_path, job[0] / str(("per rank", True)), model=model))
    assert message.startswith("IncompatibleCheckpointError")
    assert "experts.0.weight@expert1" in message
    assert "only at the expert-parallel degree that saved them" in message


def expert_groups(folder):
    options = OPTIONS | {"sharding": "stage1", "expert_parallel_degree": 2, "use_async_save": True}
    options["model"] = partial(models.Experts, "global", dist.get_rank(), 2)
    return run(folder / "out", **options), run(folder / "scratch", folder / "out/checkpoint-2", **options)


def test_expert_groups_inside_the_sharding_group(tmp_path):
    for unbroken, resumed in on_ranks(2, expert_groups, tmp_path):
        assert_exact(resumed, unbroken, 2)
    saved = saved_tensors(tmp_path / "out/checkpoint-5")
    assert {f"experts.{index}.weight" for index in range(6)} <= saved.keys()
