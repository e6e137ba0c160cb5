"""A save leaves the learning rate alone, a resume keeps it, and a new one applies from the first step."""

import time

import paddle
import pytest
from paddle.optimizer import lr
from paddlenlp import trainer as stock

from paddle_resume import ShardingIO, Trainer
from tests.kit import models
from tests.kit.runs import (
    assert_exact,
    assert_exact_from_every_checkpoint,
    assert_same_tensors,
    run,
    warned,
    warnings_into,
    weights_of,
)
from tests.kit.schedulers import SCHEDULERS, Rates, scheduled

STEPS = {"model": models.Smooth, "max_steps": 12, "save_steps": 4, "callbacks": [Rates]}


def rates(result, after=0):
    return {step: rate for step, rate in result.trainer.model.rates.items() if step > after}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_saving_changes_no_rate_and_a_resume_keeps_each(tmp_path, name):
    options = STEPS | {"optimizers": scheduled(name), "save_steps": 2}
    unbroken = assert_exact_from_every_checkpoint(tmp_path, every=2, silently=True, **options)
    assert_exact(unbroken, run(tmp_path / "unsaved", save_strategy="no", **options), 0)


@pytest.mark.parametrize("name", [name for name in SCHEDULERS if name != "drawn"])
def test_a_new_rate_gives_the_rates_of_a_run_that_began_with_it(tmp_path, name, log):
    old = run(tmp_path, optimizers=scheduled(name), **STEPS)
    lower = STEPS | {"optimizers": scheduled(name, 0.005), "learning_rate": 0.005}
    resumed, expected = run(tmp_path / "a", tmp_path / "checkpoint-8", **lower), run(tmp_path / "b", **lower)
    assert rates(resumed) == rates(expected, after=8)
    assert not resumed.warnings
    assert f"INFO The learning rate of the next step: {rates(old)[9]:.6g} -> {rates(expected)[9]:.6g}" in log


def test_it_does_so_without_a_trainer(tmp_path):
    def stepped(rate, steps):
        scheduler, model = SCHEDULERS["cosine"](rate), models.Smooth()
        io = ShardingIO(model, paddle.optimizer.SGD(scheduler, parameters=model.parameters()))
        for _ in range(steps):
            scheduler.step()
        return io, scheduler

    io, _ = stepped(0.1, 5)
    io.save(tmp_path, 5)
    io.close()
    io, scheduler = stepped(0.01, 0)
    io.load(tmp_path)
    assert scheduler() == stepped(0.01, 5)[1]()


def fixed(rate):
    return lambda model: (paddle.optimizer.AdamW(rate, parameters=model.parameters()), None)


@pytest.mark.parametrize("optimizers", [scheduled("cosine"), fixed(0.02)], ids=["scheduler", "fixed"])
def test_a_flag_that_the_script_does_not_pass_on_is_not_said_to_apply(tmp_path, optimizers, log):
    old = run(tmp_path, optimizers=optimizers, **STEPS)
    resumed = run(tmp_path, tmp_path / "checkpoint-8", optimizers=optimizers, learning_rate=0.5, **STEPS)
    assert rates(resumed) == rates(old, after=8)
    assert warned(resumed, "--learning_rate: 0.02 -> 0.5 has no effect")
    assert not [line for line in log if "Resuming from" in line and "--learning_rate" in line]


def test_a_rate_that_no_replay_can_reach_is_named(tmp_path, log):
    def saved_or_loaded(rate):
        scheduler, model = lr.ReduceOnPlateau(rate), models.Smooth()
        return ShardingIO(model, lr_scheduler=scheduler), scheduler

    io, scheduler = saved_or_loaded(0.1)
    scheduler.step(1.0)
    io.save(tmp_path, 1)
    io.close()
    io, scheduler = saved_or_loaded(0.01)
    io.load(tmp_path)
    assert (scheduler(), scheduler.best, scheduler.last_epoch) == (0.1, 1.0, 1)
    assert any("cannot be applied to the rate of ReduceOnPlateau" in line for line in log)


class Plateau(stock.TrainerCallback):
    """It halves the factor after the scheduler has worked out the next step's rate."""

    latest = None

    def __init__(self):
        self.factor, Plateau.latest = 1.0, self

    def on_step_end(self, args, state, control, **kwargs):
        self.factor /= 1 + (state.global_step % 4 == 0)

    def state_dict(self):
        return self.factor

    def load_state_dict(self, factor):
        self.factor = factor


def following(rate):
    def optimizers(model):
        plateau = Plateau.latest
        scheduler = lr.LambdaDecay(rate, lambda step: plateau.factor)
        return paddle.optimizer.AdamW(scheduler, parameters=model.parameters()), scheduler

    return optimizers


def test_a_rate_that_reads_a_callback(tmp_path):
    options = STEPS | {"callbacks": [Plateau, Rates], "save_steps": 2}
    assert_exact_from_every_checkpoint(tmp_path, silently=True, optimizers=following(0.02), **options)
    lower = run(tmp_path / "lower", tmp_path / "unbroken/checkpoint-6", optimizers=following(0.008), **options)
    assert rates(lower)[7] == 0.004


def halving(event, halve):
    def hook(self, args, state, control, optimizer, lr_scheduler, **kwargs):
        if event != "on_step_end" or state.global_step % 5 == 0:
            halve(optimizer, lr_scheduler)

    return type("Halving", (stock.TrainerCallback,), {event: hook})


@pytest.mark.parametrize("event", ["on_step_end", "on_epoch_begin", "on_train_begin"])
@pytest.mark.parametrize(
    ("optimizers", "halve"),
    [
        (fixed(0.02), lambda optimizer, _: optimizer.set_lr(optimizer.get_lr() / 2)),
        (None, lambda _, scheduler: setattr(scheduler, "base_lr", scheduler.base_lr / 2)),
        (None, lambda optimizer, _: setattr(optimizer, "_weight_decay", optimizer._weight_decay / 2)),
        (None, lambda optimizer, _: setattr(optimizer._grad_clip, "clip_norm", optimizer._grad_clip.clip_norm / 8)),
    ],
    ids=["set_lr", "base_lr", "weight decay", "clipping"],
)
def test_hyperparameters_that_a_callback_changes(tmp_path, optimizers, halve, event):
    options = STEPS | {"optimizers": optimizers, "callbacks": [halving(event, halve)], "save_steps": 3}
    assert_exact_from_every_checkpoint(tmp_path, silently=True, **options)


def test_a_scheduler_that_a_callback_replaces_with_a_number(tmp_path):
    def replace(optimizer, scheduler):
        optimizer._learning_rate = 1.0
        optimizer.set_lr(0.001)

    fix = halving("on_step_end", replace)
    assert_exact_from_every_checkpoint(tmp_path, silently=True, **STEPS | {"callbacks": [fix]})


def test_a_number_that_has_no_say_in_the_rate_is_no_new_setting(tmp_path):
    def optimizers(model):
        optimizer, scheduler = scheduled("cosine")(model)
        scheduler.made_at = time.time()
        return optimizer, scheduler

    halve = halving("on_step_end", lambda _, scheduler: setattr(scheduler, "last_lr", scheduler.last_lr / 2))
    assert_exact_from_every_checkpoint(tmp_path, silently=True, optimizers=optimizers, **STEPS | {"callbacks": [halve]})


def test_a_new_fixed_rate_wins_over_one_that_a_callback_had_set(tmp_path):
    options = STEPS | {"callbacks": [halving("on_step_end", lambda optimizer, _: optimizer.set_lr(0.001)), Rates]}
    run(tmp_path, optimizers=fixed(0.02), **options)
    assert rates(run(tmp_path, tmp_path / "checkpoint-8", optimizers=fixed(0.5), **options))[9] == 0.5


class OwnScheduler(Trainer):
    def create_scheduler(self, num_training_steps):
        self.lr_scheduler = lr.CosineAnnealingDecay(self.args.learning_rate, num_training_steps)


@pytest.mark.parametrize("trainer", [Trainer, OwnScheduler])
def test_a_trainer_that_is_used_again_takes_a_new_rate_and_a_new_length(tmp_path, trainer):
    used, changes = run(tmp_path, trainer=trainer, **STEPS), {"learning_rate": 0.004, "max_steps": 15}
    expected = run(tmp_path / "new", tmp_path / "checkpoint-8", trainer=trainer, **STEPS | changes)
    vars(used.trainer.args).update(changes)
    used.trainer.train(tmp_path / "checkpoint-8")
    assert rates(used, after=8) == rates(expected)
    assert_same_tensors(weights_of(used.trainer.model), expected.weights)


def test_it_says_so_if_its_script_makes_no_second_scheduler(tmp_path):
    class Once(Trainer):
        def create_optimizer_and_scheduler(self, num_training_steps):
            if self.optimizer is None:
                super().create_optimizer_and_scheduler(num_training_steps)

    used = run(tmp_path, trainer=Once, **STEPS)
    used.trainer.args.max_steps = 14
    with warnings_into(used.warnings):
        used.trainer.train("auto")
    assert used.trainer.state.global_step == 14
    assert warned(used, "keeps the schedule", "12 steps")


def test_it_names_the_flags_that_its_optimizer_cannot_take(tmp_path, log):
    used = run(tmp_path, **STEPS)
    used.trainer.args.weight_decay, used.trainer.args.logging_steps = 0.5, 2
    with warnings_into(used.warnings):
        used.trainer.train(tmp_path / "checkpoint-8")
    assert warned(used, "--weight_decay has no effect")
    (block,) = [line for line in log if "Resuming from" in line]
    assert "--logging_steps" in block
    assert "--weight_decay" not in block
