import contextlib
import itertools
import logging
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import paddle
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

from paddle_resume import Trainer, TrainingArguments, cpu_fleet
from tests.kit import data as datasets
from tests.kit import devices, hosted, models
from tests.kit.hosted import stock

cpu_fleet.enable()
logging.getLogger(hosted.LOGGER).setLevel(logging.WARNING)

FLAGS = {
    "device": devices.KIND,
    "report_to": "none",
    "disable_tqdm": True,
    "per_device_train_batch_size": 4,
    "num_train_epochs": 2,
    "learning_rate": 0.02,
    "weight_decay": 0.01,
    "warmup_steps": 2,
    "logging_steps": 3,
    "save_steps": 1,
}
NO_ARGUMENT = object()
_model_seeds = itertools.count(1000)


@dataclass
class Result:
    weights: dict = field(default_factory=dict)
    moments: dict = field(default_factory=dict)
    logs: list = field(default_factory=list)  # (step, what was logged)
    steps: list = field(default_factory=list)  # (step, epoch, samples consumed, learning rate)
    batches: list = field(default_factory=list)  # (steps done before, indices)
    inputs: list = field(default_factory=list)
    first_step: int = 0
    train_loss: float = 0.0
    trainer: object = None
    states: dict = field(default_factory=dict)  # kept by `layouts.train`
    warnings: list = field(default_factory=list)

    def __getstate__(self):
        return vars(self) | {"trainer": None}

    @property
    def seen(self):
        return [index for _, batch in self.batches for index in batch]


def _indices(column):
    return (column[:, 0] if column.ndim > 1 else column).tolist()


class Recorder(stock.TrainerCallback):
    def __init__(self, result):
        self.result = result

    def on_train_begin(self, args, state, control, **kwargs):
        self.result.first_step = state.global_step

    def on_load_data_end(self, args, state, control, inputs, **kwargs):
        self.result.batches.append((state.global_step, _indices(inputs.pop("index"))))
        self.result.inputs.append(next(iter(inputs.values())).numpy())

    def on_step_end(self, args, state, control, optimizer, **kwargs):
        batch = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.dataset_world_size
        samples = getattr(state, "consumed_samples", state.global_step * batch)  # the stock PaddleNLP 2.8 has none
        self.result.steps.append((state.global_step, state.epoch, samples, optimizer.get_lr()))

    def on_log(self, args, state, control, logs, **kwargs):
        if "global_save_step" in logs:  # PaddleFormers logs its saves
            return
        kept = {key: logs[key] for key in ("loss", "eval_loss", "learning_rate", "progress_or_epoch") if key in logs}
        self.result.logs.append((state.global_step, kept))


@contextlib.contextmanager
def warnings_into(messages):
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger(hosted.LOGGER).addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger(hosted.LOGGER).removeHandler(handler)


def weights_of(model):
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()}


def moments_of(model, optimizer):
    """From Paddle's own state_dict, so that this owes nothing to our way of finding the state."""
    state = optimizer.state_dict()
    moments = {}
    for name, parameter in model.named_parameters():
        for key, tensor in state.items():
            if key.startswith(parameter.name + "_"):
                slot = key.removeprefix(parameter.name).rpartition("_")[0].split("master_")[-1].lstrip("0123456789_")
                moments[f"{name}/{slot}"] = tensor.numpy()
        if parameter.name in state.get("master_weights", {}):
            moments[f"{name}/master"] = state["master_weights"][parameter.name].numpy()
    return moments


def build(
    out,
    *,
    model=models.Net,
    data=datasets.Points,
    sampler=None,
    collate=datasets.collate,
    callbacks=(),
    optimizers=None,
    trainer=Trainer,
    arguments=TrainingArguments,
    init_seed=0,
    **flags,
):
    """A Trainer as a script would make it. Classes and factories are called, so that runs share no object."""
    args = arguments(output_dir=str(out), **hosted.spelled(FLAGS | flags))
    get_rng_state_tracker().reset()  # as in a new process
    paddle.seed(init_seed)
    network = model()
    if sampler:
        get = lambda self: datasets.make_sampler(sampler, self.train_dataset, self.args)  # noqa: E731
        trainer = type("WithSampler", (trainer,), {"_get_train_sampler": get})
    result = Result()
    result.trainer = trainer(
        model=network,
        args=args,
        train_dataset=data(),
        eval_dataset=[{key: datasets.sample(index)[key] for key in ("x", "labels")} for index in range(100, 108)],
        data_collator=collate,
        callbacks=[Recorder(result), *(callback() for callback in callbacks)],
        optimizers=optimizers(network) if optimizers else (None, None),
    )
    return result


def run(out, resume=NO_ARGUMENT, **options):
    """Train. A run that resumes starts from other weights, so that it cannot be right by accident."""
    if resume is not NO_ARGUMENT:
        options.setdefault("init_seed", next(_model_seeds))
    result = build(out, **options)
    trainer = result.trainer
    with warnings_into(result.warnings):
        output = trainer.train() if resume is NO_ARGUMENT else trainer.train(resume_from_checkpoint=resume)
    result.train_loss = output.training_loss
    result.weights = weights_of(trainer.model)
    result.moments = moments_of(trainer.model, trainer.optimizer)
    return result


def run_stock(out, resume=NO_ARGUMENT, **options):
    resume = str(resume) if isinstance(resume, Path) else resume
    return run(out, resume, trainer=stock.Trainer, arguments=stock.TrainingArguments, **options)


def checkpoints(out):
    return sorted(Path(out).glob("checkpoint-*[0-9]"), key=lambda path: int(path.name.partition("-")[2]))


def steps_in(out):
    return [int(path.name.removeprefix("checkpoint-")) for path in checkpoints(out)]


def names_in(out):
    return sorted(path.name for path in Path(out).iterdir() if path.name != ".lock")


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert actual[name].dtype == expected[name].dtype, name
        assert actual[name].tobytes() == expected[name].tobytes(), name


def assert_close_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=0, atol=2e-6, err_msg=name)


def assert_exact(resumed, unbroken, step):
    """`resumed` took up at `step`, and from there on did all that `unbroken` did."""
    assert resumed.first_step == step
    assert resumed.batches == [batch for batch in unbroken.batches if batch[0] >= step]
    assert resumed.steps == [entry for entry in unbroken.steps if entry[0] > step]
    assert resumed.logs == unbroken.logs[-len(resumed.logs) :]
    assert [log for log in resumed.logs if log[0] > step] == [log for log in unbroken.logs if log[0] > step]
    assert resumed.train_loss == unbroken.train_loss
    assert_same_tensors(resumed.weights, unbroken.weights)
    assert_same_tensors(resumed.moments, unbroken.moments)


def assert_exact_from_every_checkpoint(tmp_path, every=1, *, silently=False, **options):
    """With `silently`, a resume must also give no warning that the unbroken run did not."""
    unbroken = run(tmp_path / "unbroken", **options)
    saved = checkpoints(tmp_path / "unbroken")
    assert len(saved) >= 2
    # Saving in the resumed run would only slow the test down.
    quiet = {} if options.get("load_best_model_at_end") else {"save_strategy": "no"}
    for checkpoint in saved[::every]:
        resumed = run(tmp_path / f"from-{checkpoint.name}", checkpoint, **options | quiet)
        assert_exact(resumed, unbroken, int(checkpoint.name.partition("-")[2]))
        assert not silently or set(resumed.warnings) <= set(unbroken.warnings), checkpoint
    return unbroken


def warned(result, *words):
    return any(all(word in warning for word in words) for warning in result.warnings)
