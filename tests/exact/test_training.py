"""On the same layout, a resumed run ends bit for bit where the unbroken one does."""

from collections import deque
from contextlib import nullcontext
from functools import partial

import numpy as np
import paddle
import pytest
from paddle.optimizer import lr
from paddlenlp import trainer as stock

from paddle_resume import SaveError, Trainer
from tests.kit import data, models
from tests.kit.runs import (
    assert_exact,
    assert_exact_from_every_checkpoint,
    assert_same_tensors,
    build,
    checkpoints,
    run,
    weights_of,
)
from tests.kit.scaling import scaled

EACH_EPOCH = {"evaluation_strategy": "epoch", "logging_strategy": "epoch"}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_async_save": True},
        {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2, "dataloader_drop_last": True},
        {"num_train_epochs": 1.5},
        {"max_steps": 14},
        {"evaluation_strategy": "steps", "eval_steps": 2},
        EACH_EPOCH,
        {"skip_data_intervals": [[3, 4], [7, 7]]},
        {"arguments": stock.TrainingArguments},
        {"offload_optim": True},
        {"release_grads": True},
    ],
    ids=str,
)
def test_from_every_step(tmp_path, options):
    assert_exact_from_every_checkpoint(tmp_path, **options)


@pytest.mark.parametrize("saving", [{}, {"save_strategy": "epoch"}, {"save_strategy": "epoch", **EACH_EPOCH}], ids=str)
@pytest.mark.parametrize(
    "reading",
    [
        {"sampler": "paddle"},
        {"sampler": "unknown"},
        {"data": data.Stream, "max_steps": 7},
        {"data": data.Stateful, "max_steps": 7},
    ],
    ids=["paddle", "unknown", "stream", "stateful"],
)
def test_with_batches_left_over_from_accumulation(tmp_path, saving, reading):
    options = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 3, "num_train_epochs": 3}
    unbroken = assert_exact_from_every_checkpoint(tmp_path, **options, **saving, **reading)
    assert len([batch for step, batch in unbroken.batches if step == 2]) == 5, "two left over, and three new"


def test_saving_by_epoch(tmp_path):
    assert_exact_from_every_checkpoint(tmp_path, save_strategy="epoch", num_train_epochs=3, **EACH_EPOCH)


def stop_at(step, event="on_step_end"):
    def hook(self, args, state, control, **kwargs):
        control.should_training_stop |= state.global_step == step

    return type("Stop", (stock.TrainerCallback,), {event: hook})


@pytest.mark.parametrize("options", [{}, {"sampler": "unknown"}, {"data": data.Stateful, "max_steps": 12}], ids=str)
def test_resumed_again_and_again_in_one_folder(tmp_path, options):
    unbroken = run(tmp_path / "unbroken", **options)
    run(tmp_path / "out", callbacks=[stop_at(1)], **options)
    for step in (2, 5, 6, 7, 11):
        run(tmp_path / "out", "auto", callbacks=[stop_at(step)], **options)
    assert_exact(run(tmp_path / "out", "auto", **options), unbroken, 11)


@pytest.mark.parametrize("step", [0, 1, 3])
def test_a_run_stopped_inside_a_step_does_that_step_again(tmp_path, step):
    options = {"gradient_accumulation_steps": 2, "save_strategy": "epoch"}
    unbroken = run(tmp_path / "unbroken", **options)
    run(tmp_path / "out", callbacks=[stop_at(step, "on_substep_end")], **options)
    assert_exact(run(tmp_path / "out", "auto", **options), unbroken, step)


@pytest.mark.parametrize("event", ["on_step_begin", "on_optimizer_begin"])
def test_a_save_after_an_interrupt_is_exact_or_refused(tmp_path, event):
    def interrupt(self, args, state, control, **kwargs):
        if state.global_step == 2:
            raise KeyboardInterrupt

    trainer = build(
        tmp_path / "out", callbacks=[type("Interrupt", (stock.TrainerCallback,), {event: interrupt})]
    ).trainer
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    with pytest.raises(SaveError, match="middle of a step") if "optimizer" in event else nullcontext():
        trainer._save_checkpoint(trainer.model)
    assert_exact(run(tmp_path / "out", "auto"), run(tmp_path / "unbroken"), 2)


def test_left_over_batches_count_once_in_a_large_buffer(tmp_path):
    class Queue(models.Smooth):
        def __init__(self):
            super().__init__()
            self.register_buffer("queue", paddle.zeros([70_000]))

        def forward(self, x, labels):
            self.queue = self.queue + x.mean()
            return super().forward(x + self.queue[0], labels)

    options = {"sampler": "paddle", "gradient_accumulation_steps": 4, "save_strategy": "epoch", "num_train_epochs": 3}
    assert_exact_from_every_checkpoint(tmp_path, model=Queue, **options)


@pytest.mark.parametrize("name", ["AdamW", "Momentum", "Adagrad"])
def test_tensors_large_enough_to_be_read_in_place(tmp_path, name):
    def optimizers(model):
        return getattr(paddle.optimizer, name)(1e-5, parameters=model.parameters()), None

    assert_exact_from_every_checkpoint(tmp_path, model=models.Wide, optimizers=optimizers, max_steps=4, save_steps=2)


def test_a_model_whose_state_dict_hands_out_copies(tmp_path):
    def model():
        network = models.Net()
        network.register_state_dict_hook(lambda state: {name: tensor.clone() for name, tensor in state.items()})
        return network

    assert_exact_from_every_checkpoint(tmp_path, model=model, save_steps=5)


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_with_epochs_that_a_callback_cuts_short(tmp_path, strategy):
    class Short(stock.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_epoch_stop = state.global_step % 3 == 0

    assert_exact_from_every_checkpoint(
        tmp_path, callbacks=[Short], sampler="unknown", num_train_epochs=3, save_strategy=strategy
    )


def test_the_same_trainer_can_go_back_to_an_earlier_step(tmp_path):
    result = run(tmp_path)
    # At step 2 `late` had no optimizer state. It has some now, which must go.
    result.trainer.train(tmp_path / "checkpoint-2")
    assert_same_tensors(weights_of(result.trainer.model), result.weights)


OPTIMIZERS = {
    "SGD": {},
    "Momentum": {},
    "Adam": {},
    "AdamW": {"amsgrad": True},
    "Adamax": {},
    "Adagrad": {},
    "Adadelta": {},
    "RMSProp": {"centered": True, "momentum": 0.5},
    "Lamb": {},
    "NAdam": {},
    "RAdam": {},
    "ASGD": {"batch_num": 3},
    "Rprop": {},
}


def test_every_optimizer_of_paddle_is_listed():
    assert set(paddle.optimizer.__all__) - set(OPTIMIZERS) == {"Optimizer", "LBFGS"}, "L-BFGS is in test_sharding_io"


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer(tmp_path, name):
    def optimizers(model):
        rate = 0.01 if name == "Rprop" else lr.ExponentialDecay(0.02, 0.9)
        optimizer = getattr(paddle.optimizer, name)(rate, parameters=model.parameters(), **OPTIMIZERS[name])
        return optimizer, None if name == "Rprop" else rate

    assert_exact_from_every_checkpoint(tmp_path, optimizers=optimizers, save_steps=4)


def groups(model):
    parameters = model.parameters()
    return paddle.optimizer.AdamW(
        0.02, parameters=[{"params": parameters[:3]}, {"params": parameters[3:], "beta1": 0.5}]
    )


@pytest.mark.parametrize(
    "make",
    [
        groups,
        lambda model: paddle.optimizer.Momentum(0.02, parameters=model.parameters(), name="named"),
        lambda model: paddle.incubate.LookAhead(paddle.optimizer.Adam(0.02, parameters=model.parameters()), k=3),
    ],
    ids=["groups", "named", "lookahead"],
)
def test_unusual_optimizers(tmp_path, make):
    assert_exact_from_every_checkpoint(tmp_path, optimizers=lambda model: (make(model), None), save_steps=4)


def test_the_hosts_adamw_mini(tmp_path):
    assert_exact_from_every_checkpoint(tmp_path, optim="adamw_mini", save_steps=4)


@pytest.mark.parametrize(
    "make",
    [
        lambda: lr.CosineAnnealingWarmRestarts(0.02, T_0=3, T_mult=2),
        lambda: lr.CosineAnnealingDecay(0.02, T_max=9),
        lambda: lr.LinearWarmup(lr.LinearLR(0.02, total_steps=9), 3, 0.0, 0.02),
        lambda: lr.OneCycleLR(0.02, total_steps=13),
    ],
)
def test_any_scheduler(tmp_path, make):
    def optimizers(model):
        rate = make()
        return paddle.optimizer.AdamW(rate, parameters=model.parameters()), rate

    assert_exact_from_every_checkpoint(tmp_path, optimizers=optimizers, save_steps=4)


def test_a_criterion_with_parameters_of_its_own(tmp_path):
    class Weighted(Trainer):
        def create_optimizer(self, lr_scheduler=None):
            self.weight = paddle.create_parameter([1], "float32")
            self.optimizer = paddle.optimizer.Adam(lr_scheduler, parameters=[*self.model.parameters(), self.weight])

        def compute_loss(self, model, inputs, return_outputs=False):
            return super().compute_loss(model, inputs) * self.weight.exp() - self.weight

    assert_exact_from_every_checkpoint(tmp_path, trainer=Weighted, save_steps=4)


@pytest.mark.parametrize(
    "model",
    [models.llama, partial(models.llama, tie_word_embeddings=True), models.lora],
    ids=["llama", "tied", "lora"],
)
def test_language_models(tmp_path, model):
    assert_exact_from_every_checkpoint(tmp_path, model=model, data=data.Tokens, save_steps=4)


@pytest.mark.parametrize("changes", [{3: True}, {0: True, 3: False}, {0: True, 2: False, 4: True}], ids=str)
@pytest.mark.parametrize("model", [models.llama, models.lora])
def test_layers_that_a_callback_freezes_and_thaws(tmp_path, model, changes):
    class Freeze(stock.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            if state.global_step in changes:
                model.lm_head.weight.stop_gradient = changes[state.global_step]

        on_train_begin = on_step_end

    options = {"model": model, "data": data.Tokens, "callbacks": [Freeze]}
    assert_exact_from_every_checkpoint(tmp_path, save_steps=5, **options)


def test_lora_that_rewrites_its_base(tmp_path):
    assert_exact_from_every_checkpoint(tmp_path, model=partial(models.lora, pissa=True), data=data.Tokens, save_steps=4)


@pytest.mark.parametrize(
    "options", [{}, {"amp_master_grad": True, "use_async_save": True}, {"model": partial(models.Half, 20_000)}]
)
def test_master_weights(tmp_path, options):
    options = {"model": models.Half, "bf16": True, "fp16_opt_level": "O2"} | options
    unbroken = assert_exact_from_every_checkpoint(tmp_path, save_steps=4, **options)
    assert unbroken.weights["layers.0.weight"].itemsize == 2
    assert unbroken.moments["layers.0.weight/master"].dtype == np.float32


def test_the_loss_scaler(tmp_path):
    options = {"trainer": scaled(Trainer), "fp16": True, "model": models.Smooth}
    unbroken = assert_exact_from_every_checkpoint(tmp_path, **options)
    scales = unbroken.trainer.scales
    assert scales == [64, 64, 64, 32, 32, 32, 16, 16, 16, 32, 32, 32]
    assert run(tmp_path / "again", tmp_path / "unbroken/checkpoint-7", **options).trainer.scales == scales[7:]


class Steering(stock.TrainerCallback):
    """Its state shapes the weights, and every event changes it."""

    def on_train_begin(self, args, state, control, **kwargs):
        self.state = {"events": 0, "recent": deque(maxlen=2), "average": None, 3: (np.float32(1), {"a"})}

    def on_epoch_begin(self, args, state, control, **kwargs):
        self.state["events"] += 1
        self.epoch = int(state.epoch)

    def on_epoch_end(self, args, state, control, **kwargs):
        self.state["events"] += 10

    def on_step_end(self, args, state, control, model, **kwargs):
        bias, average = model.last.bias, self.state["average"]
        self.state["average"] = bias.detach().clone() if average is None else (average + bias.detach()) / 2
        self.state["recent"].append(state.global_step)
        bias.set_value(self.state["average"] + 1e-3 * (self.state["events"] + sum(self.state["recent"]) + self.epoch))

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.mark.parametrize(
    "options", [{}, {"save_strategy": "epoch", "sampler": "paddle", "gradient_accumulation_steps": 4}], ids=str
)
def test_callbacks_with_state(tmp_path, options):
    assert_exact_from_every_checkpoint(tmp_path, callbacks=[Steering, Steering], num_train_epochs=3, **options)


def test_a_callback_whose_state_cannot_be_saved_is_named(tmp_path):
    class Odd(stock.TrainerCallback):
        load_state_dict = print

        def state_dict(self):
            return {"handle": object()}

    with pytest.raises(SaveError, match=r"callback/Odd.*type object"):
        build(tmp_path, callbacks=[Odd]).trainer.train()
    assert not checkpoints(tmp_path)
