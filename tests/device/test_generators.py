"""A device's generators come back on any device, and reading data leaves them to the model."""

from functools import partial

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

from paddle_resume import ShardingIO
from tests.device.kit import ASYNC, Masking, assert_travels, need, noise
from tests.kit import data, devices, llms, models, runs
from tests.kit.forks import on_ranks
from tests.kit.layouts import LAYOUTS


def _seeded(device, seed):
    paddle.set_device(device)
    get_rng_state_tracker().reset()
    get_rng_state_tracker().add("local_seed", seed + 1)
    paddle.seed(seed)
    return ShardingIO(models.Smooth())


def _draw():
    with get_rng_state_tracker().rng_state("local_seed"):
        tracked = float(paddle.rand([]))
    return float(paddle.rand([])), tracked


def _moved(out, saved_on):
    """Return what the saved run draws next, and what two runs with other seeds draw on device 0 after a load."""
    io = _seeded(saved_on, 7)
    _draw()
    io.save(out, 1)
    io.close()
    draws = [_draw()]
    for seed in (50, 60):
        _seeded(f"{devices.KIND}:0", seed).load(out)
        draws.append(_draw())
    return draws


def test_a_rank_gets_its_generators_back_on_another_device(tmp_path):
    need(2)
    ((expected, *resumed),) = on_ranks(1, _moved, tmp_path, f"{devices.KIND}:1")
    assert resumed == [expected] * 2


def test_after_a_run_on_the_cpu_the_device_gets_new_repeatable_streams(tmp_path):
    ((on_cpu, first, second),) = on_ranks(1, _moved, tmp_path, "cpu")
    assert first == second
    assert len({*on_cpu, *first}) == 4


class Drawing(data.Points):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return sample | {"x": sample["x"] + noise()}


class DrawingStream(data.Stateful):
    def __iter__(self):
        return (sample | {"x": sample["x"] + noise()} for sample in super().__iter__())


class DrawingSampler(data.InPlaceSampler):
    def __iter__(self):
        order = paddle.randperm(len(self.indices)).tolist()
        for start in range(0, len(order), self.batch_size):
            yield order[start : start + self.batch_size][:: 1 if noise() < 0.05 else -1]


class WithSampler(runs.Trainer):
    def _get_train_sampler(self):
        return DrawingSampler(self.train_dataset, 4, 0, 1)


def drawing_collate(samples):
    batch = data.collate(samples)
    return batch | {"x": batch["x"] + noise()}


READERS = {
    "dataset": {"data": Drawing},
    "collator": {"collate": drawing_collate},
    "stream": {"data": DrawingStream},
    "sampler": {"trainer": WithSampler},
    "workers": {"data": Drawing, "dataloader_num_workers": 2},
    "stream in workers": {"data": DrawingStream, "dataloader_num_workers": 2},
}


def _reading(out, name):
    options = {"model": Masking, "max_steps": 9, "save_steps": 4, **ASYNC}
    unbroken = runs.assert_exact_from_every_checkpoint(out, **options | READERS[name])
    return unbroken.trainer.model.drawn, runs.run(out / "plain", **options).trainer.model.drawn


@pytest.mark.parametrize("name", READERS)
def test_data_that_draws_on_the_device_resumes_exactly(tmp_path, name):
    ((drawn, undisturbed),) = on_ranks(1, _reading, tmp_path, name)
    # As in the stock loop, a sampler's first draw of an epoch comes from the model's generator.
    assert (drawn == undisturbed) == (name != "sampler")


def _inputs_at(out, size):
    options = {"model": Masking, "data": Drawing, "per_device_train_batch_size": size, "max_steps": 12 // size}
    return np.concatenate(runs.run(out / str(size), **options).inputs).tolist()


def test_what_a_sample_draws_on_the_device_does_not_depend_on_the_batch_size(tmp_path):
    assert on_ranks(1, _inputs_at, tmp_path, 2) == on_ranks(1, _inputs_at, tmp_path, 4)


class Dealing(paddle.io.IterableDataset):
    """Rank 0 deals out the shards, as lazily loaded corpora do."""

    def __iter__(self):
        shards = [[3, 1, 2] if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(shards, 0)
        dist.barrier()
        return (data.sample(100 * shard + index) for shard in shards[0] for index in range(32))


def test_a_dataset_may_run_collectives(tmp_path):
    need(2)
    assert_travels(tmp_path, LAYOUTS["data"], model=models.Dropping, data=Dealing)


def _on_rank_0():
    return None if dist.get_rank() else data.Tokens(60)


class WithoutEvaluation(runs.Trainer):
    def __init__(self, eval_dataset, **options):
        super().__init__(**options)


@pytest.mark.long
def test_one_rank_may_read_for_the_others(tmp_path):
    options = {"model": partial(llms.gpt, dropout=0.1), "data": _on_rank_0, "trainer": WithoutEvaluation}
    assert_travels(tmp_path, LAYOUTS["tensor"], distributed_dataloader=True, **options)
