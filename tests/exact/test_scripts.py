"""A script's own data, optimizer and models on several ranks."""

import random
from functools import partial

import numpy as np
import paddle
import pytest
from paddle.distributed import fleet

from paddle_resume import ShardingIO, Trainer
from tests.kit import data, layouts, llms, models, runs, streams, wholes
from tests.kit.forks import on_ranks
from tests.kit.layouts import LAYOUTS, Layout, sharded, train, trained
from tests.kit.runs import assert_exact, assert_same_tensors, run, warned
from tests.kit.schedulers import Anchored, Averaging, scheduled

pytestmark = pytest.mark.long
STALE = "STALE GRADIENTS"
SMOOTH = {"model": models.Smooth, "data": partial(data.Points, 60)}


class Jittered(data.Points):
    def __init__(self):
        super().__init__(60)
        self.rng = random.Random(paddle.distributed.get_rank())

    def __getitem__(self, index):
        sample = data.sample(index)
        return sample | {"x": sample["x"] + np.float32(self.rng.random())}


def making(optimizers):
    """Under sharding, the host takes an optimizer only from a subclass."""

    def create(self, num_training_steps):
        self.optimizer, scheduler = optimizers(self.model)
        self.lr_scheduler = scheduler or self.create_scheduler(num_training_steps)

    return type("Script", (Trainer,), {"create_optimizer_and_scheduler": create})


def _exact_on_this_rank(folder):
    scripts = {
        "packer": {"data": partial(streams.Packer, 200)},
        "shuffle": {"data": streams.HUGGING_FACE["shuffle"]},
        "own generator": {"data": Jittered},
        "state_dict": {"trainer": making(scheduled("phases", kind=Averaging))},
        "accumulators": {"trainer": making(scheduled("cosine", kind=Anchored))},
    }
    for name, options in scripts.items():
        options = SMOOTH | {"max_steps": 18, "save_steps": 6} | sharded(1) | options
        unbroken = run(folder / name, **options)
        resumed = run(folder / "resumed", folder / name / "checkpoint-12", **options | {"save_strategy": "no"})
        assert_exact(resumed, unbroken, 12)
        assert set(resumed.warnings) <= set(unbroken.warnings), name


def test_they_resume_exactly_and_a_move_says_what_it_cannot_carry(tmp_path):
    on_ranks(2, _exact_on_this_rank, tmp_path)
    options = SMOOTH | {"max_steps": 13, "per_device_train_batch_size": 8, "save_strategy": "no"}
    moved = run(tmp_path / "a", tmp_path / "own generator/checkpoint-12", **options | {"data": Jittered})
    assert not warned(moved, "DATA ORDER CHANGED")
    averaging = scheduled("phases", kind=Averaging)
    moved = run(tmp_path / "b", tmp_path / "state_dict/checkpoint-12", optimizers=averaging, **options)
    assert warned(moved, "Averaging adds to its state_dict differed between ranks")


class Following(Trainer):
    """Its second model takes the weights of the first after step 1."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        fleet.meta_parallel.get_rng_state_tracker().states_.pop("model_parallel_rng", None)
        self.follower = llms.llama()

    def extra_models(self):
        return {"follower": self.follower}

    def _maybe_log_save_evaluate(self, *args, **kwargs):
        if self.state.global_step == 1:
            for own, leaders in zip(self.follower.parameters(), self.model.parameters(), strict=True):
                own.set_value(leaders * 2)
        super()._maybe_log_save_evaluate(*args, **kwargs)


def _follower(layout, out, source):
    trainer = train(out, layout, source, trainer=Following, model=llms.llama).trainer
    trainer.model, trainer.optimizer = trainer.follower, paddle.optimizer.SGD(parameters=trainer.follower.parameters())
    return wholes.local_state(trainer)


def test_an_extra_model_moves_between_layouts(tmp_path):
    def follower(name, source=None):
        layout = LAYOUTS[name]
        return wholes.put_together(on_ranks(layout.ranks, _follower, layout, tmp_path / name, source))

    saved = follower("tensor")
    for name in ("one process", "pipeline"):
        assert_same_tensors(follower(name, tmp_path / "tensor"), saved)


def _base(folder, seed):
    paddle.seed(seed)
    llms.llama(**llms.FUSED).save_pretrained(str(folder))


@pytest.mark.parametrize("target", ["tensor", "one process", "stage 3"])
def test_an_adapters_base_is_compared_on_any_layout(tmp_path, target):
    for seed in (1, 2):
        on_ranks(1, _base, tmp_path / f"base-{seed}", seed)
    trained(
        LAYOUTS["tensor" if target != "stage 3" else target],
        tmp_path / "out",
        model=partial(llms.lora, tmp_path / "base-1"),
    )
    # Another layout can compare only the tensors that it cuts alike, and these are all cut.
    for seed, is_noticed in [(1, False), (2, target != "one process")]:
        model = partial(llms.lora, tmp_path / f"base-{seed}")
        results = trained(LAYOUTS[target], tmp_path / f"resumed-{seed}", tmp_path / "out", model=model)
        assert [warned(result, "frozen base model") for result in results] == [is_noticed] * len(results)


class InGroups(Trainer):
    def create_optimizer(self, lr_scheduler=None):
        self.optimizer = paddle.optimizer.AdamW(lr_scheduler, parameters=[{"params": self.model.parameters()}])


def test_stage_3_with_parameter_groups_is_named(tmp_path):
    layout, options = Layout(2, sharded(3)), SMOOTH | {"model": partial(models.Smooth, 40), "max_steps": 1}
    assert warned(trained(layout, tmp_path / "a", trainer=InGroups, **options)[0], STALE, "parameter groups")
    assert not warned(trained(layout, tmp_path / "b", **options)[0], STALE)


def _split_param_warnings():
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": 1, "pp_degree": 1, "sharding_degree": 2}
    strategy.hybrid_configs["sharding_configs"].split_param = True
    fleet.init(is_collective=True, strategy=strategy)
    model = models.Smooth()
    optimizer = fleet.distributed_optimizer(paddle.optimizer.AdamW(parameters=model.parameters()))
    with runs.warnings_into(warnings := []):
        ShardingIO(fleet.distributed_model(model), optimizer)
    return warnings


def test_so_is_split_param_without_master_gradients(tmp_path):
    (warning,) = on_ranks(2, _split_param_warnings)[0]
    assert STALE in warning
    assert "--amp_master_grad" in warning
    assert not warned(trained(Layout(2, sharded(1, "split_param")), tmp_path, max_steps=1, **SMOOTH)[0], STALE)


def _after_other_models(layout, out, source, layers_before):
    with paddle.utils.unique_name.guard():
        for _ in range(layers_before):
            paddle.utils.unique_name.generate("linear")
        return train(out, layout, source, **SMOOTH)


def test_stage_3_on_three_ranks_says_when_it_sums_in_another_order(tmp_path):
    def start(name, source, layers_before):
        return on_ranks(3, _after_other_models, LAYOUTS["stage 3"], tmp_path / name, source, layers_before)

    unbroken = start("unbroken", None, 0)
    in_order = start("in order", tmp_path / "unbroken", 3)
    layouts.assert_exact(in_order, unbroken)
    assert not in_order[0].warnings
    # Now linear_10 comes before linear_9.
    assert warned(start("other order", tmp_path / "unbroken", 9)[0], "order of Paddle's generated names")
