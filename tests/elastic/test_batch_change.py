"""Another global batch on a resume: the samples, the steps and the learning rate."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import paddle
import pytest
from paddlenlp import trainer as stock
from paddlenlp.trainer.trainer_utils import IterableDatasetShard

from paddle_resume import CheckpointError, ResumeArguments, Trainer, TrainingArguments
from paddle_resume.core.batching import Batching
from paddle_resume.data.loader import ResumableLoader, inspect_loader
from tests.kit import data, models
from tests.kit.runs import assert_exact, build, run

QUIET = {"model": models.Smooth, "logging_steps": 100}
ONCE = {"data": partial(data.ReadOnce, 53), "max_steps": 40}


def chain(folder, hops, **options):
    """Each hop is a batch size, an accumulation and the step from which the next one resumes."""
    results, source = [], None
    for number, (size, accumulation, step) in enumerate(hops):
        sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
        results.append(run(folder / str(number), source, save_steps=step, **QUIET | options | sizes))
        source = folder / str(number) / f"checkpoint-{step}"
    # A plain resume goes on as the changed run did.
    again = run(folder / "again", source, save_strategy="no", **QUIET | options | sizes)
    assert_exact(again, results[-1], step)
    return results


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sampler": "paddle"},
        {"sampler": "pretraining"},
        {"sampler": "random"},
        {"sampler": "paddle", "dataloader_drop_last": True},
        ONCE,
    ],
    ids=str,
)
def test_each_sample_reaches_a_step_once_over_several_changes(tmp_path, options):
    options = {"data": partial(data.Points, 53), "num_train_epochs": 1} | options
    results = chain(tmp_path, [(4, 2, 2), (3, 1, 5), (3, 3, 6), (2, 4, 7)], **options)
    steps = data.trained([[result] for result in results])
    data.assert_each_once(steps, 53, 8, options.get("dataloader_drop_last"))
    assert len(steps) == 9 - bool(options.get("dataloader_drop_last"))


def test_a_rest_with_more_steps_than_an_epoch_has_is_finished(tmp_path):
    options = {"data": partial(data.Points, 28), "sampler": "paddle", "num_train_epochs": 1}
    first = run(tmp_path / "a", save_steps=1, **QUIET | options)
    second = run(tmp_path / "b", tmp_path / "a/checkpoint-1", gradient_accumulation_steps=4, **QUIET | options)
    data.assert_each_once(data.trained([[first], [second]]), 28, 16)
    assert second.steps[-1][1:] == (1.0, 36, 0.0)


@pytest.mark.parametrize(("length", "steps"), [(14, 2), (11, 1)])
def test_the_end_of_a_stream_makes_a_step_if_it_would_have_in_the_saved_parts(tmp_path, length, steps):
    options = QUIET | {"data": partial(data.ReadOnce, length), "max_steps": 9}
    unbroken = run(tmp_path / "a", gradient_accumulation_steps=2, **options)
    parts = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    resumed = run(tmp_path / "b", tmp_path / "a/checkpoint-1", **options | parts)
    assert unbroken.steps[-1][0] == resumed.trainer.state.global_step == steps


@pytest.mark.parametrize("kind", [data.Stream, data.Stateful])
def test_after_a_change_to_a_wider_batch_a_stream_is_padded_alike_on_every_resume(kind):
    def read(cursor, batching):
        dataset, size, ranks = kind(19), batching.batch_size, batching.world_size
        if ranks > 1:
            dataset = IterableDatasetShard(dataset, size, num_processes=ranks, process_index=batching.rank)
        original = paddle.io.DataLoader(dataset, batch_size=size, collate_fn=data.collate)
        loader = ResumableLoader(original, *inspect_loader(original, batching, 0))
        if cursor:
            loader.cursor = cursor
            assert loader.reopen()
        for batch in loader:
            yield batch["index"].tolist(), loader.cursor

    _, after_one = next(read(None, Batching(2)))
    (_, after_two), *rest = read(after_one, Batching(4, 2, rank=1))
    assert [batch for batch, _ in read(after_two, Batching(4, 2, rank=1))] == [batch for batch, _ in rest]


# Two epochs of 48 samples make 24 steps of 4. After 2 of them, 44 steps of 2 are left, and after 6 of those, 13 of 6.
HOPS = [(4, 1, 2), (2, 1, 8), (3, 2, 11)]
SHAPES = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "polynomial": lambda done: 0.95 * (1 - done) ** 2 + 0.05,
    "constant_with_warmup": lambda done: 1,
}


def places(results):
    """After each step of HOPS: where it is in the first run's 24 steps, and the rate."""
    expected = [1, 2, *(2 + step / 2 for step in range(1, 7)), *(5 + 19 * step / 13 for step in range(1, 14))]
    rates = [rate for *_, rate in results[0].steps[:2] + results[1].steps[:6] + results[2].steps]
    return zip(expected, rates, strict=True)


@pytest.mark.parametrize("kind", SHAPES)
def test_the_rate_follows_the_first_schedule_from_inside_its_warmup_to_its_end(tmp_path, kind, log):
    options = {"lr_scheduler_type": kind, "warmup_steps": 4, "power": 2.0, "lr_end": 0.001}
    for place, rate in places(chain(tmp_path, HOPS, data=partial(data.Points, 48), **options)):
        assert rate == pytest.approx(0.02 * (place / 4 if place < 4 else SHAPES[kind]((place - 4) / 20)))
    assert any("steps in all: 46 -> 21" in line for line in log)


class MakesItsOwn(Trainer):
    def create_scheduler(self, num_training_steps):
        # Each of its rates builds on the one before.
        self.lr_scheduler = paddle.optimizer.lr.CosineAnnealingDecay(0.02, num_training_steps)


class CountsForItself(Trainer):
    def create_scheduler(self, num_training_steps):
        return super().create_scheduler(96 // self.args.per_device_train_batch_size)


def test_a_scheduler_from_the_scripts_create_scheduler_is_followed_too(tmp_path):
    for place, rate in places(chain(tmp_path, HOPS, data=partial(data.Points, 48), trainer=MakesItsOwn)):
        assert rate == pytest.approx(0.02 * SHAPES["cosine"](int(place) / 24))


@pytest.mark.parametrize(
    "script",
    [
        {"trainer": CountsForItself},
        {"optimizers": lambda model: (None, stock.trainer_utils.get_scheduler("linear", 0.02, 0, 48))},
    ],
    ids=["counts for itself", "passes one in"],
)
def test_a_scheduler_that_cannot_be_fitted_is_left_alone_with_a_warning(tmp_path, script, log):
    options = QUIET | script | {"data": partial(data.Points, 48), "warmup_steps": 0}
    run(tmp_path / "a", save_steps=16, **options)
    resumed = run(tmp_path / "b", tmp_path / "a", per_device_train_batch_size=2, save_strategy="no", **options)
    assert resumed.steps[0][3] == pytest.approx(0.02 * (1 - 17 / 48))
    assert sum("ends at step 32" in line and "may not reach its end" in line for line in log) == 1


def test_after_a_change_new_flags_still_shape_the_schedule(tmp_path):
    options = QUIET | {"data": partial(data.Points, 16), "warmup_steps": 0}
    run(tmp_path / "a", save_steps=2, **options)
    options["per_device_train_batch_size"] = 2
    changed = run(tmp_path / "b", tmp_path / "a/checkpoint-2", save_steps=4, **options)
    options |= {"save_strategy": "no", "learning_rate": 0.5, "num_train_epochs": 3}
    longer = run(tmp_path / "c", tmp_path / "b/checkpoint-4", **options)
    assert [rate for *_, rate in longer.steps] == pytest.approx([0.5 * (1 - n / 24) for n in range(7, 25)])
    # The same Trainer, once more from the start.
    changed.steps.clear()
    changed.trainer.lr_scheduler.step(0)
    changed.trainer.train(None)
    assert [a[3] - b[3] for a, b in pairwise(changed.steps)] == pytest.approx([0.02 / 16] * 15)


def test_a_run_set_in_steps_keeps_them_and_logs_its_new_sample_total(tmp_path, log):
    unbroken = run(tmp_path / "a", max_steps=10, save_steps=4, **QUIET)
    resumed = run(tmp_path / "b", tmp_path / "a/checkpoint-4", max_steps=10, per_device_train_batch_size=6, **QUIET)
    assert [(step, rate) for step, *_, rate in resumed.steps] == [(step, rate) for step, *_, rate in unbroken.steps[4:]]
    assert resumed.steps[-1][2] == 52
    assert any("samples in all: 40 -> 52" in line for line in log)


def arguments(kind=TrainingArguments, **flags):
    return kind(output_dir="unused", device="cpu", per_device_train_batch_size=4, **flags)


def test_global_batch_size_sets_the_accumulation(tmp_path, log):
    config = tmp_path / "config.json"
    config.write_text('{"output_dir": "unused", "device": "cpu", "global_batch_size": 24, "tensor_parallel_degree": 2}')
    (parsed,) = stock.PdArgumentParser(TrainingArguments).parse_json_file(config)
    assert parsed.gradient_accumulation_steps == 3
    assert arguments(gradient_accumulation_steps=5).gradient_accumulation_steps == 5
    assert not any("ignored" in line for line in log)
    assert arguments(global_batch_size=8, gradient_accumulation_steps=5).gradient_accumulation_steps == 2
    assert any("--gradient_accumulation_steps 5 is ignored" in line for line in log)


@pytest.mark.parametrize(
    ("size", "message"),
    [
        (10, "Use --global_batch_size 8 or 12, or --per_device_train_batch_size 2 or 5."),
        (3, "Use --global_batch_size 4, or --per_device_train_batch_size 3."),
        (0, "must be positive"),
        (-8, "must be positive"),
    ],
)
def test_a_global_batch_size_that_cannot_be_made_is_refused(size, message):
    with pytest.raises(CheckpointError, match=message):
        arguments(global_batch_size=size)


def test_a_global_batch_size_that_would_have_no_effect_is_refused(tmp_path):
    @dataclass
    class WrongOrder(stock.TrainingArguments, ResumeArguments):
        output_dir: str = ""

    class Meddles(TrainingArguments):
        def __post_init__(self):
            super().__post_init__()
            self.per_device_train_batch_size = 2

    ResumeArguments()
    with pytest.raises(CheckpointError, match="must come before TrainingArguments"):
        ResumeArguments(global_batch_size=8)
    for kind in (WrongOrder, Meddles):
        with pytest.raises(CheckpointError, match=r"--global_batch_size is 8, but .* make 4"):
            build(tmp_path, arguments=kind, global_batch_size=8).trainer.train()


def test_a_script_with_its_own_global_batch_size_keeps_its_way(tmp_path):
    @dataclass
    class Own(TrainingArguments):
        global_batch_size: int = 0

        def __post_init__(self):
            super().__post_init__()
            if self.global_batch_size:
                self.per_device_train_batch_size = self.global_batch_size

    options = QUIET | {"arguments": Own, "max_steps": 1, "save_strategy": "no"}
    assert len(run(tmp_path, **options).seen) == 4
    assert len(run(tmp_path, global_batch_size=3, **options).seen) == 3
