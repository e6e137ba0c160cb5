"""Optimizers that change as they run, or that add state of their own, resume exactly."""

import random
from types import SimpleNamespace

import paddle
import pytest
from paddlenlp import trainer as stock

from paddle_resume import ShardingIO, UnsupportedError
from tests.kit import models
from tests.kit.runs import assert_exact, assert_exact_from_every_checkpoint, run, warned
from tests.kit.schedulers import Anchored, Averaging, scheduled

STEPS = {"max_steps": 9, "save_steps": 2}


@pytest.mark.parametrize("kind", [Averaging, Anchored])
def test_the_state_that_a_subclass_adds(tmp_path, kind):
    assert_exact_from_every_checkpoint(tmp_path, silently=True, optimizers=scheduled("cosine", kind=kind), **STEPS)


class Pair:
    """It is no Optimizer, holds two under names of its own, and keeps objects in its state_dict."""

    def __init__(self, model, handle=None):
        self.rng, self.stats, self.handle = random.Random(1), SimpleNamespace(steps=0), handle
        body, head = model.layers[:4].parameters(), model.layers[4].parameters()
        self.parts = [paddle.optimizer.AdamW(0.02, parameters=body), paddle.optimizer.Momentum(0.02, parameters=head)]
        self.get_lr = self.parts[0].get_lr

    def step(self):
        self.stats.steps += 1
        for part in self.parts[: 1 + (self.stats.steps % 3 == 1 or self.rng.random() < 0.5)]:
            part.step()

    def clear_grad(self):
        for part in self.parts:
            part.clear_grad()

    def state_dict(self):
        parts = [part.state_dict() for part in self.parts]
        return {"parts": parts, "rng": self.rng, "stats": self.stats, "handle": self.handle}

    def set_state_dict(self, state):
        self.rng, self.stats = state["rng"], state["stats"]
        for part, own in zip(self.parts, state["parts"], strict=True):
            part.set_state_dict(own)


def test_a_wrapper_of_several_optimizers(tmp_path):
    options = STEPS | {"model": models.Smooth, "optimizers": lambda model: (Pair(model), None)}
    assert_exact_from_every_checkpoint(tmp_path, silently=True, **options)


def test_an_entry_that_cannot_be_saved_is_named(tmp_path):
    options = STEPS | {"model": models.Smooth, "optimizers": lambda model: (Pair(model, object()), None)}
    run(tmp_path, **options)
    assert warned(run(tmp_path, "auto", **options), "handle in the state_dict of Pair could not be saved")


def test_a_count_that_a_subclass_keeps_out_of_its_state_dict_is_named(tmp_path):
    class Counting(paddle.optimizer.SGD):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.steps_taken = 0

        def step(self):
            self.steps_taken += 1
            super().step()

    options = STEPS | {"optimizers": scheduled("cosine", kind=Counting)}
    run(tmp_path, **options)
    assert warned(run(tmp_path, "auto", **options), "RESUME MAY NOT BE EXACT", "Counting.steps_taken")


def head_only(grouped):
    def optimizers(model):
        body, head = model.layers[:4].parameters(), model.layers[4].parameters()
        for parameter in body:
            parameter.stop_gradient = True
        return paddle.optimizer.AdamW(0.02, parameters=[{"params": head}] if grouped else head), None

    return optimizers


class Thaw(stock.TrainerCallback):
    """It keeps no state, and so adds the group again after a resume."""

    is_done = False

    def is_due(self, step):
        return step >= 3 and not self.is_done

    def add(self, optimizer, parameters):
        optimizer._add_param_group({"params": parameters, "learning_rate": 0.5, "weight_decay": 0.2})

    def on_step_begin(self, args, state, control, model, optimizer, **kwargs):
        if self.is_due(state.global_step):
            self.is_done = True
            for parameter in model.layers[:4].parameters():
                parameter.stop_gradient = False
            self.add(optimizer, model.layers[:4].parameters())


class ThawOnce(Thaw):
    def is_due(self, step):
        return step == 3


class ThawLate(Thaw):
    on_step_begin, on_step_end = stock.TrainerCallback.on_step_begin, Thaw.on_step_begin


@pytest.mark.parametrize("callback", [Thaw, ThawOnce, ThawLate])
def test_a_group_that_a_callback_adds(tmp_path, callback):
    options = STEPS | {"model": models.Smooth, "optimizers": head_only(grouped=True), "callbacks": [callback]}
    unbroken = assert_exact_from_every_checkpoint(tmp_path, silently=True, **options)
    assert "layers.0.weight/moment1" in unbroken.moments
    run(tmp_path / "again", tmp_path / "unbroken/checkpoint-4", **options)
    assert_exact(run(tmp_path / "third", tmp_path / "again/checkpoint-6", **options), unbroken, 6)


def test_parameters_that_a_callback_appends_to_a_plain_list(tmp_path):
    class Append(Thaw):
        def add(self, optimizer, parameters):
            optimizer._parameter_list.extend(parameters)

    options = STEPS | {"model": models.Smooth, "optimizers": head_only(grouped=False), "callbacks": [Append]}
    assert_exact_from_every_checkpoint(tmp_path, **options)
    assert warned(run(tmp_path / "unbroken", "auto", **options), "appended layers.0.bias")


@pytest.mark.parametrize("name", ["_add_param_group", "_add_accumulator"])
def test_a_private_method_that_paddle_no_longer_has_is_named(tmp_path, monkeypatch, name):
    model = models.Smooth()
    optimizer, _ = head_only(grouped=True)(model)
    io = ShardingIO(model, optimizer)
    optimizer._add_param_group({"params": model.layers[:4].parameters()})
    io.save(tmp_path, 1)
    io.close()
    io = ShardingIO(model, head_only(grouped=True)(model)[0])
    for kind in (paddle.optimizer.AdamW, paddle.optimizer.Optimizer):
        if name in vars(kind):
            monkeypatch.delattr(kind, name)
    with pytest.raises(UnsupportedError, match=f"AdamW .* has no {name}"):
        io.load(tmp_path)
