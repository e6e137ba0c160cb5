"""A checkpoint that does not fit is refused, by name and before anything has changed."""

from functools import partial

import paddle
import pytest
from paddlenlp.utils.optimizer import AdamWMini

from paddle_resume import CheckpointError, ShardingIO, declare_experts, declare_split
from tests.kit import data, llms, runs, wholes
from tests.kit.forks import attempt, on_ranks
from tests.kit.layouts import LAYOUTS, assert_travels, refusal, train, trained, whole
from tests.kit.parallel_models import Cast, Gated

ONE = LAYOUTS["one process"]
POINTS = {"data": partial(data.Points, 60)}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, whole(trained(LAYOUTS["tensor"], folder, model=llms.llama), 2)


def load_into_a_trained_run(layout, out, source, model, strict):
    result = train(out, layout, model=model, max_steps=2)
    trainer = result.trainer
    io = ShardingIO(trainer.model_wrapped, trainer.optimizer)
    error = attempt(lambda: io.load(source / "checkpoint-2", strict=strict))
    return error, result.states[2][1], wholes.local_state(trainer)[1]


@pytest.mark.parametrize(
    ("layout", "changes", "strict", "message"),
    [
        ("pipeline", {"num_hidden_layers": 3}, True, "not in the checkpoint: llama.layers.2."),
        ("split_param", {"num_hidden_layers": 1}, True, "only in the checkpoint: llama.layers.1."),
        ("stage 3", {"vocab_size": 34}, False, "llama.embed_tokens.weight (saved F32[32, 16], now F32[34, 16])"),
    ],
    ids=["missing", "surplus", "reshaped"],
)
def test_a_changed_model_is_refused_on_every_rank_and_left_as_it_was(tmp_path, saved, layout, changes, strict, message):
    layout, model = LAYOUTS[layout], partial(llms.llama, **changes)
    for error, before, after in on_ranks(
        layout.ranks, load_into_a_trained_run, layout, tmp_path, saved[0], model, strict
    ):
        assert error.startswith("IncompatibleCheckpointError")
        assert message in error
        assert ("--ignore_unmatched_tensors" in error) == strict
        runs.assert_same_tensors(after, before)


@pytest.mark.parametrize(("layout", "layers"), [("stage 1", 1), ("pipeline", 3), ("split_param", 3)])
def test_one_flag_accepts_missing_and_surplus_tensors(tmp_path, saved, layout, layers):
    options = {"model": partial(llms.llama, num_hidden_layers=layers), "ignore_unmatched_tensors": True}
    resumed = trained(LAYOUTS[layout], tmp_path, saved[0], **options)
    start, end = whole(resumed, "start"), whole(resumed, 4)
    kept = {name: tensor for name, tensor in saved[1].items() if layers > 1 or ".layers.1." not in name}
    runs.assert_same_tensors({name: tensor for name, tensor in start.items() if ".layers.2." not in name}, kept)
    assert any(f"llama.layers.{min(layers, 2)}." in warning for warning in resumed[0].warnings)
    if layers == 3:
        new = "llama.layers.2.mlp.up_proj.weight"
        assert end[new].tobytes() != start[new].tobytes()
        assert end[f"{new}/beta1_pow_acc"] == pytest.approx(0.9**3), "two steps, and Paddle counts the next"


def mini(model):
    return AdamWMini(1e-3, epsilon=1e-3, parameters=model.parameters(), weight_decay=0.0), None


def test_state_that_sums_up_a_shard_loads_only_into_that_shard(tmp_path):
    options = POINTS | {"model": Gated, "optimizers": mini}
    assert_travels(tmp_path, LAYOUTS["tensor"], **options)
    error = refusal(ONE, tmp_path / "out", tmp_path / "unbroken", ignore_unmatched_tensors=True, **options)
    assert "gate_up.weight/moment2" in error
    assert "loads only into the same shard" in error


class Sometimes(Gated):
    """One layer has had a step fewer than the others."""

    def __init__(self):
        super().__init__()
        self.late = paddle.nn.LayerList(Cast(4, 4) for _ in range(4))
        self.calls = 0

    def forward(self, x, labels):
        self.calls += 1
        for layer in self.late if self.calls > 1 else self.late[::2]:
            x = layer(x)
        return super().forward(x, labels)


def test_tensor_fusion_cannot_take_parameters_of_different_ages(tmp_path):
    trained(ONE, tmp_path / "one", model=Sometimes, **POINTS)
    error = refusal(
        LAYOUTS["stage 1, fusion and overlap"], tmp_path / "out", tmp_path / "one", model=Sometimes, **POINTS
    )
    assert "_pow_acc differ" in error
    assert "Resume without tensor fusion" in error


def save_without_the_optimizer(layout, out):
    trainer = train(out, layout, model=Gated, max_steps=1, **POINTS).trainer
    return attempt(lambda: ShardingIO(trainer.model).save(out, 9))


def test_weights_that_only_the_optimizer_can_gather_are_not_saved_without_it(tmp_path):
    for error in on_ranks(2, save_without_the_optimizer, LAYOUTS["split_param, overlap"], tmp_path):
        assert error.startswith("UnsupportedError: With enable_stage1_allgather_overlap")


@pytest.mark.parametrize(
    ("declare", "arguments", "message"),
    [
        (declare_split, (2,), "has no axis 2"),
        (declare_split, (1, (1, 1, 1)), "cannot be cut into blocks"),
        (declare_split, (1, 2), "positive whole numbers"),
        (declare_experts, (1, 4), "4 experts from number 1 on do not lie within 4"),
        (declare_experts, ("0", 4), "from number '0'"),
    ],
)
def test_a_declaration_that_cannot_be_true_is_named(declare, arguments, message):
    with pytest.raises(CheckpointError, match=message):
        declare(paddle.zeros([4, 8]), *arguments)
