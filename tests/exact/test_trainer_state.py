"""A subclass of Trainer keeps its state, and what no checkpoint restores is named."""

import random

import paddle
import pytest
from paddlenlp import trainer as stock

from paddle_resume import Trainer
from paddle_resume.trainer import caveats
from tests.kit import data, models, preferences
from tests.kit.runs import (
    assert_exact,
    assert_exact_from_every_checkpoint,
    assert_same_tensors,
    build,
    run,
    warned,
    warnings_into,
    weights_of,
)

STEPS = {"model": models.Smooth, "max_steps": 14, "save_steps": 3}
INEXACT = "RESUME MAY NOT BE EXACT"
LEFT_OVER = {"sampler": "paddle", "gradient_accumulation_steps": 4, "save_strategy": "epoch", "max_steps": 3}


class Counting(Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.batches = 0

    def compute_loss(self, model, inputs, return_outputs=False):
        self.batches += 1
        return super().compute_loss(model, inputs) * (1 + self.batches % 4)


class Distilling(Counting):
    """Its teacher is an average of the weights."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.teacher = models.Smooth()

    def compute_loss(self, model, inputs, return_outputs=False):
        for own, students in zip(self.teacher.parameters(), self.model.parameters(), strict=True):
            own.set_value((own + students) / 2)
        return super().compute_loss(model, inputs | {"labels": self.teacher(**inputs)[1].detach() + inputs["labels"]})

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]

    def extra_models(self):
        return super().extra_models() | {"teacher": self.teacher}


@pytest.mark.parametrize("background", [False, True])
def test_a_subclass_adds_values_and_models(tmp_path, background):
    assert_exact_from_every_checkpoint(tmp_path, silently=True, trainer=Distilling, use_async_save=background, **STEPS)


def test_it_may_be_given_up_or_taken_up_at_a_resume(tmp_path):
    run(tmp_path, trainer=Distilling, **STEPS | {"max_steps": 3})
    assert warned(
        run(tmp_path, "auto", **STEPS | {"max_steps": 6}), "extra_models/teacher, which this run does not use"
    )
    assert warned(run(tmp_path, "auto", trainer=Distilling, **STEPS), "does not hold extra_models/teacher")


def logged(trainer, after):
    return {step: line for step, line in trainer.lines.items() if step > after}


@pytest.mark.parametrize("update_steps", [3, -1])
def test_dpo_keeps_its_reference_model_and_its_metrics(tmp_path, update_steps):
    unbroken = preferences.build(tmp_path, update_steps)
    unbroken.train()
    for step in (3, 5):
        resumed = preferences.build(tmp_path / "resumed", update_steps, save_strategy="no")
        with warnings_into(warnings := []):
            resumed.train(tmp_path / f"checkpoint-{step}")
        assert_same_tensors(weights_of(resumed.model), weights_of(unbroken.model))
        assert logged(resumed, step) == logged(unbroken, step) != {}
        assert not warnings
    assert ("ref_model" in (tmp_path / "checkpoint-8/manifest.json").read_text()) == (update_steps > 0)


class Annealed(models.Smooth):
    def __init__(self):
        super().__init__()
        self.temperature, self.width, self.rng = 1.0, 8, random.Random(0)
        self.register_buffer("seen", paddle.zeros([1]), persistable=False)
        self.register_buffer("mask", paddle.ones([1]), persistable=False)

    def forward(self, x, labels):
        self.temperature *= 0.9 + self.rng.random() / self.width
        self.seen += self.mask
        return super().forward(x * self.temperature, labels)


def test_attributes_that_changed_and_are_not_saved_are_named_at_the_resume(tmp_path):
    options = STEPS | {"model": Annealed, "trainer": Counting}
    assert not run(tmp_path, **options).warnings
    changed = "changed Counting.batches, model.rng, model.seen and model.temperature, which"
    assert warned(run(tmp_path, "auto", **options), INEXACT, changed)


def shrinking(event):
    def hook(self, args, state, control, model, **kwargs):
        model.layers[0].weight.set_value(model.layers[0].weight * 0.9)

    return type("Shrink", (stock.TrainerCallback,), {event: hook})


@pytest.mark.parametrize("options", [{}, {"model": models.Half, "bf16": True, "fp16_opt_level": "O2"}], ids=str)
def test_weights_that_a_callback_changes_as_an_epoch_begins_change_once(tmp_path, options):
    callbacks = [shrinking("on_epoch_begin")]
    assert_exact_from_every_checkpoint(tmp_path, silently=True, callbacks=callbacks, **STEPS | options)


@pytest.mark.parametrize(
    ("event", "options"), [("on_train_begin", {}), ("on_save", {}), ("on_epoch_end", LEFT_OVER)], ids=str
)
def test_weights_that_a_callback_changes_where_a_resume_cannot_follow_are_named(tmp_path, event, options):
    options = STEPS | options | {"callbacks": [shrinking(event)]}
    run(tmp_path, **options)
    assert warned(run(tmp_path, "auto", **options), INEXACT, f"Shrink) changed the weights in {event}")


def test_so_is_a_change_to_one_row_of_a_large_weight(tmp_path):
    class Resets(stock.TrainerCallback):
        def on_train_begin(self, args, state, control, model, **kwargs):
            values = model.layers[0].weight.numpy()
            values[2] = 0
            model.layers[0].weight.set_value(values)

    options = {"model": models.Wide, "max_steps": 2, "save_steps": 2, "callbacks": [Resets]}
    run(tmp_path, **options)
    assert warned(run(tmp_path, "auto", **options), INEXACT, "changed the weights in on_train_begin")


def test_what_is_drawn_after_a_save_does_not_reach_training(tmp_path):
    class Draws(stock.TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            random.random(), paddle.rand([3])

    class Script(Trainer):
        def _save_checkpoint(self, model, metrics=None):
            super()._save_checkpoint(model, metrics)
            random.random()

    options = {"callbacks": [Draws], "trainer": Script, "save_steps": 5}
    unbroken = assert_exact_from_every_checkpoint(tmp_path, **options)
    assert_exact(unbroken, run(tmp_path / "unsaved", save_strategy="no"), 0)


def test_a_state_that_changes_in_on_save_is_named(tmp_path):
    class Saves(stock.TrainerCallback):
        count = 0

        def on_save(self, args, state, control, **kwargs):
            self.count += 1

        def state_dict(self):
            return self.count

        def load_state_dict(self, count):
            self.count = count

    assert warned(run(tmp_path, callbacks=[Saves], **STEPS), INEXACT, "Saves changed its state in on_save")


def test_state_that_left_over_batches_changed_is_named(tmp_path):
    options = STEPS | LEFT_OVER | {"trainer": Distilling}
    run(tmp_path, **options)
    assert warned(run(tmp_path, tmp_path / "checkpoint-1", **options), INEXACT, "teacher and the state of WithSampler")


def test_so_is_a_large_buffer_after_a_stop_inside_a_step(tmp_path):
    class Queue(models.Smooth):
        def __init__(self):
            super().__init__()
            self.register_buffer("queue", paddle.zeros([70_000]))

    class Stop(stock.TrainerCallback):
        def on_substep_end(self, args, state, control, **kwargs):
            control.should_training_stop = state.global_step == 1

    options = {"model": Queue, "gradient_accumulation_steps": 2, "save_strategy": "epoch"}
    run(tmp_path, callbacks=[Stop], **options)
    assert warned(run(tmp_path, "auto", **options), INEXACT, "queue cannot be put back")


def test_so_is_an_evaluation_that_is_cut_short_without_workers(tmp_path):
    options = STEPS | {"evaluation_strategy": "steps", "eval_steps": 100, "max_evaluate_steps": 1}
    run(tmp_path, **options)
    assert warned(run(tmp_path, "auto", **options), INEXACT, "--max_evaluate_steps")


def test_so_are_a_gpus_kernels_that_are_not_deterministic(tmp_path, monkeypatch, log):
    noticed = caveats.Caveats(build(tmp_path).trainer, None)
    monkeypatch.setattr(paddle.device, "get_device", lambda: "gpu:0")
    monkeypatch.setattr(paddle, "get_flags", lambda names: {name: "cudnn" in name for name in names})
    noticed.warn_at_resume({})
    assert sum(INEXACT in line and "set FLAGS_embedding_deterministic to 1" in line for line in log) == 1


@pytest.mark.parametrize("rows", [slice(5, 6), slice(-1, None)], ids=["a middle row", "the last row"])
def test_any_other_byte_in_an_adapters_base_is_noticed(tmp_path, rows):
    def changed():
        model = models.lora()
        weight = model.model.llama.embed_tokens.weight
        values = weight.numpy()
        values[rows] += 1e-3
        weight.set_value(values)
        return model

    options = {"data": data.Tokens, "max_steps": 2}
    run(tmp_path, model=models.lora, **options)
    assert not run(tmp_path, "auto", model=models.lora, **options).warnings
    assert warned(run(tmp_path, "auto", model=changed, **options), "base model", "in llama.embed_tokens.weight.")
