"""A tensor that has grown keeps its saved rows and its new ones, or else is refused before anything has changed."""

from functools import partial
from math import prod

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from paddle import nn

from paddle_resume import IncompatibleCheckpointError, ShardingIO, declare_split
from paddle_resume.core.geometry import move
from paddle_resume.core.growth import find_growth, plan_kept_rows, plan_new_rows
from tests.elastic.test_geometry import cut_out, moved_out, partitions, shapes
from tests.kit import data, llms, runs
from tests.kit.files import flip_bit


@given(st.data(), shapes, st.integers(1, 5))
def test_any_piece_of_a_grown_tensor_is_numpys_concatenation(drawn, shape, added):
    axis = drawn.draw(st.integers(0, len(shape) - 1))
    saved = np.arange(prod(shape), dtype="int32").reshape(shape)
    initial = np.pad(saved, [(0, added * (at == axis)) for at in range(len(shape))])
    initial = -1 - np.arange(initial.size, dtype="int32").reshape(initial.shape)
    expected = np.concatenate([saved, np.split(initial, [shape[axis]], axis)[1]], axis)
    growth = find_growth(shape, initial.shape)
    for piece in drawn.draw(partitions(initial.shape)):
        live = cut_out(initial, piece).copy()
        for kept, transfer in plan_kept_rows(piece, growth):
            move(transfer, moved_out(saved.reshape(-1).view("uint8"), kept), live.view("uint8"), "I32")
        np.testing.assert_array_equal(live, cut_out(expected, piece))
        for transfer in plan_new_rows(piece, growth):
            move(transfer, np.zeros(4 * prod(transfer.shape), "uint8"), live.view("uint8"), "I32")
        np.testing.assert_array_equal(live, cut_out(np.maximum(expected, 0), piece))


class Table(nn.Layer):
    def __init__(self, shape, name="table", blocks=None):
        super().__init__()
        self.add_parameter(name, self.create_parameter(shape, default_initializer=nn.initializer.Normal()))
        if blocks:
            declare_split(self.parameters()[0], 1, blocks)


def stepped(model, make=paddle.optimizer.AdamW):
    """Train one step in plain Paddle, and return the ShardingIO and the optimizer."""
    optimizer = make(0.1, parameters=model.parameters())
    io = ShardingIO(model, optimizer)
    (model.parameters()[0] ** 2).sum().backward()
    optimizer.step()
    return io, optimizer


@pytest.mark.parametrize(
    ("shape", "options"),
    [([3, 6], {}), ([5, 8], {}), ([4, 8], {"name": "gate_up"}), ([4, 8], {"blocks": (1, 1)})],
    ids=["shrunk", "two axes", "fused by name", "declared as fused"],
)
def test_only_appended_rows_are_accepted(tmp_path, shape, options):
    stepped(Table([4, 6], **options))[0].save(tmp_path, 1)
    model = Table(shape, **options)
    before = runs.weights_of(model)
    with pytest.raises(IncompatibleCheckpointError, match="takes only a tensor that is longer along one axis"):
        ShardingIO(model).load(tmp_path, allow_grown=True)
    with pytest.raises(IncompatibleCheckpointError, match=r"Build the model that saved it\.$"):
        ShardingIO(model).load(tmp_path)
    runs.assert_same_tensors(runs.weights_of(model), before)


def test_a_hosts_fused_weight_is_refused(tmp_path):
    ShardingIO(llms.llama(**llms.FUSED)).save(tmp_path, 1)
    with pytest.raises(IncompatibleCheckpointError, match="gate_up_fused_proj") as refusal:
        ShardingIO(llms.llama(**llms.FUSED, intermediate_size=24)).load(tmp_path, allow_grown=True)
    assert "down_proj" not in str(refusal.value)


@pytest.mark.parametrize("rows", [4, 20_000], ids=["copied", "read in place"])
def test_new_rows_get_the_first_state_of_their_optimizer_even_if_it_has_stepped(tmp_path, rows):
    adagrad = partial(paddle.optimizer.Adagrad, initial_accumulator_value=0.5)
    io, optimizer = stepped(old := Table([rows, 6]), adagrad)
    io.save(tmp_path, 1)
    (saved,) = runs.moments_of(old, optimizer).values()
    io, optimizer = stepped(model := Table([rows, 9]), adagrad)
    initial = model.table.numpy()
    with pytest.raises(IncompatibleCheckpointError, match=r"--allow_grown_tensors true \(allow_grown=True\)"):
        io.load(tmp_path)
    io.load(tmp_path, allow_grown=True)
    np.testing.assert_array_equal(model.table.numpy(), np.hstack([old.table.numpy(), initial[:, 6:]]))
    (moment,) = runs.moments_of(model, optimizer).values()
    np.testing.assert_array_equal(moment, np.hstack([saved, np.full([rows, 3], 0.5)]))


def test_an_extra_model_grows_too_and_a_new_run_keeps_its_own(tmp_path):
    ShardingIO(Table([4, 6]), extra_models={"mean": (old := Table([4, 6]))}).save(tmp_path, 1)
    initial = (mean := Table([7, 6])).table.numpy()
    ShardingIO(Table([7, 6]), extra_models={"mean": mean}).load(tmp_path, allow_grown=True, new_run=True)
    np.testing.assert_array_equal(mean.table.numpy(), initial)
    ShardingIO(Table([7, 6]), extra_models={"mean": mean}).load(tmp_path, allow_grown=True)
    np.testing.assert_array_equal(mean.table.numpy(), np.vstack([old.table.numpy(), initial[4:]]))


def test_rows_that_a_damaged_checkpoint_overwrote_are_not_trained_on(tmp_path):
    stepped(old := Table([4, 6]))[0].save(tmp_path, 1)
    io, _ = stepped(Table([7, 6]))
    io.load(tmp_path, allow_grown=True)
    flip_bit(next(io.save(tmp_path, 2).glob("optimizer-*")), -1)
    io.close()

    def restart():
        model = Table([7, 6])
        io = ShardingIO(model, paddle.optimizer.AdamW(0.1, parameters=model.parameters()))
        initial = model.table.numpy()
        assert io.load(tmp_path, allow_grown=True).step == 1
        np.testing.assert_array_equal(model.table.numpy(), np.vstack([old.table.numpy(), initial[4:]]))

    with pytest.raises(IncompatibleCheckpointError, match="a damaged, newer checkpoint has overwritten"):
        restart()
    restart()


def test_a_best_model_from_before_the_growth_is_not_mixed_with_trained_rows_in_silence(tmp_path):
    class Worse(runs.Trainer):
        def evaluate(self, *args, **kwargs):
            return {"eval_loss": float(self.state.global_step)}

    name = "lm_head.weight"
    flags = {"data": data.Tokens, "trainer": Worse, "evaluation_strategy": "steps", "eval_steps": 1, "warmup_steps": 0}
    flags |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "allow_grown_tensors": True}
    best = runs.run(tmp_path, model=llms.llama, max_steps=2, **flags).weights[name]
    flags |= {"model": partial(llms.llama, vocab_size=40), "init_seed": 3}
    initial = runs.weights_of(runs.build(tmp_path, **flags).trainer.model)[name]
    grown = runs.run(tmp_path, "auto", max_steps=4, **flags)
    np.testing.assert_array_equal(grown.weights[name], np.hstack([best, initial[:, 32:]]))
    assert runs.warned(grown, "checkpoint-1 was saved", "go back to their initial values")
    restarted = runs.run(tmp_path, "auto", max_steps=5, **flags)
    assert runs.warned(restarted, "checkpoint-1 was saved", "keep their present values")
