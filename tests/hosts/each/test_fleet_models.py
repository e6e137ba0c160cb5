"""A model that follows PaddleFleet's conventions resumes exactly, moves, and trades flex checkpoints with the host."""

import json

import numpy as np
import paddle
import pytest
from paddle.distributed import fleet

import paddle_resume
from paddle_resume.cpu_fleet import formers
from tests.kit import command, hosted, runs
from tests.kit.forks import on_ranks

if not hosted.IS_FORMERS:
    pytest.skip("PaddleFormers alone has such models", allow_module_level=True)

SHARDED = {"sharding": "stage1", "split_param": True, "stage1_reduce_avg": False, "per_device_train_batch_size": 2}
LAYOUTS = {
    "one": (1, {}),
    "tensor": (2, {"tensor_model_parallel_size": 2}),
    "pipeline": (2, {"pipeline_model_parallel_size": 2, "batch_p2p_comm": False, "partial_send_recv": False}),
    "experts": (2, SHARDED | {"use_expert_parallel": True, "expert_model_parallel_size": 2}),
}
# Paddle's own flex save takes stacked experts only under split_param.
STOCK_LAYOUTS = {f"sharded {name}": (4, LAYOUTS[name][1] | SHARDED) for name in ("tensor", "pipeline")}


class Tokens(paddle.io.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        ids = np.random.default_rng(index).integers(0, 16, 5)
        return {"ids": ids[:-1], "labels": ids[1:]}


def _sampler(trainer):
    """The stock Trainer would deal a step's samples to the ranks in another way, and so round differently."""
    args = trainer.args
    return paddle.io.DistributedBatchSampler(
        trainer.train_dataset, args.per_device_train_batch_size, args.dataset_world_size, args.dataset_rank
    )


def _be_rank(out, flags, resume, is_stock, dropout):
    from tests.kit import fleet_model  # it patches the host

    formers.enable()
    flags = {"per_device_train_batch_size": 4, "sharding": "", "split_param": False} | flags
    args = hosted.stock.TrainingArguments(
        str(out),
        device="cpu",
        bf16=True,
        max_steps=6,
        save_steps=3,
        learning_rate=1e-2,
        max_grad_norm=0,
        remove_unused_columns=False,
        report_to="none",
        **flags,
    )
    if args.world_size == 1:  # the host does this if PaddleFleet is installed
        fleet.init(is_collective=True)
        fleet.get_hybrid_communicate_group = fleet.fleet.get_hybrid_communicate_group
    bases = (hosted.stock.Trainer,) if is_stock else (paddle_resume.ResumeMixin, hosted.stock.Trainer)
    kind = type("Trainer", bases, {"_get_train_sampler": _sampler})
    trainer = kind(fleet_model.build(dropout), args=args, train_dataset=Tokens())
    trainer.using_fleet_model = True
    hosted.module("trainer.trainer").is_paddlefleet_available = lambda: True
    trainer.train(resume and str(resume))
    return {name: np.array(tensor) for name, tensor in trainer.model.state_dict().items()}


def train(out, layout, resume=None, *, is_stock=False, dropout=0.0):
    """Return each rank's final weights, with the rank's number before their names."""
    count, flags = (LAYOUTS | STOCK_LAYOUTS)[layout]
    ranks = on_ranks(count, _be_rank, out, flags, resume, is_stock, dropout)
    return {f"{rank}:{name}": array for rank, weights in enumerate(ranks) for name, array in weights.items()}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    root = tmp_path_factory.mktemp("unbroken")
    return {layout: (root / layout / "checkpoint-3", train(root / layout, layout)) for layout in LAYOUTS}


@pytest.mark.parametrize("layout", ["one", "tensor"])
def test_dropout_from_the_models_own_tracker_resumes_exactly(tmp_path, layout):
    expected = train(tmp_path / "out", layout, dropout=0.3)
    runs.assert_same_tensors(train(tmp_path / "again", layout, tmp_path / "out/checkpoint-3", dropout=0.3), expected)
    assert json.loads((tmp_path / "out/checkpoint-3/config.json").read_text())["architectures"] == ["SmallForCausalLM"]


@pytest.mark.parametrize(
    ("saved_on", "moved_to"),
    [("one", "tensor"), ("tensor", "pipeline"), ("pipeline", "experts"), ("experts", "one")],
)
def test_a_move_ends_where_the_unbroken_run_does(tmp_path, unbroken, saved_on, moved_to):
    runs.assert_close_tensors(train(tmp_path, moved_to, unbroken[saved_on][0]), unbroken[moved_to][1])


@pytest.mark.parametrize("layout", [*STOCK_LAYOUTS, "experts"])
def test_flex_checkpoints_go_both_ways(tmp_path, unbroken, layout):
    checkpoint, expected = tmp_path / "out/checkpoint-3", train(tmp_path / "out", layout)
    runs.assert_same_tensors(train(tmp_path / "stock", layout, is_stock=True), expected)
    source = tmp_path / "stock/checkpoint-3"
    if "pipeline" in layout:
        # No stock file says that the last stage's head is a copy of the embedding, so the move takes a save of ours.
        with pytest.raises(AssertionError, match=r"IncompatibleCheckpointError.*shared_head"):
            train(tmp_path / "refused", "one", source)
        runs.assert_same_tensors(train(tmp_path / "same", layout, source), expected)
        source = tmp_path / "same/checkpoint-6"
    runs.assert_close_tensors(train(tmp_path / "ours", "one", source), unbroken["one"][1])
    command.ok("export", checkpoint, tmp_path / "flex", "--format", "flex")
    runs.assert_same_tensors(train(tmp_path / "back", layout, tmp_path / "flex", is_stock=True), expected)
