"""The promises in one process, on whichever host is installed."""

import threading
from functools import partial

import paddle
import pytest

from paddle_resume import ResumeMixin, ShardingIO, get_last_checkpoint
from paddle_resume.storage import FolderStore
from tests.kit import command, data, hosted, models, preempting, schedulers, streams
from tests.kit.hosted import stock
from tests.kit.runs import (
    assert_exact,
    assert_exact_from_every_checkpoint,
    assert_same_tensors,
    names_in,
    run,
    run_stock,
    weights_of,
)

only_formers = pytest.mark.skipif(not hosted.IS_FORMERS, reason="PaddleFormers alone has it")
LLAMA = {"data": data.Tokens, "max_steps": 4, "save_steps": 2}
LEFT_OVER = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 3}
RUNS = {
    "plain": {},
    "background": {"use_async_save": True, "evaluation_strategy": "steps", "eval_steps": 2},
    "left-over batches": LEFT_OVER | {"sampler": "paddle", "save_strategy": "epoch", "num_train_epochs": 3},
    "pretraining sampler": {"sampler": "pretraining", "save_steps": 5},
    "workers": {"data": partial(data.Points, noisy=True), "dataloader_num_workers": 1, "save_steps": 5},
    "stream": {"data": data.Stream, "max_steps": 9, "save_steps": 4},
    "shuffled stream": {"data": streams.HUGGING_FACE["shuffle"], "max_steps": 22, "save_steps": 10},
    "looped stream": {"data": streams.HUGGING_FACE["loop"], "max_steps": 27, "save_steps": 11},
    "own scheduler and optimizer": {
        "optimizers": schedulers.scheduled("phases", kind=schedulers.Averaging),
        "save_steps": 5,
    },
    "stream that ends early": {"data": data.ReadOnce, "max_steps": 9, "save_steps": 2},
    "master weights": {"model": models.Half, "bf16": True, "fp16_opt_level": "O2", "save_steps": 5},
    "large tensors": {"model": models.Wide, "use_async_save": True, "max_steps": 4, "save_steps": 2},
    "llama": LLAMA | {"model": models.llama},
    "lora": LLAMA | {"model": models.lora},
}


@pytest.mark.parametrize("name", RUNS)
def test_a_resume_is_exact(tmp_path, name):
    assert_exact_from_every_checkpoint(tmp_path, **RUNS[name])


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": "paddle"},
        {"sampler": "paddle", **LEFT_OVER},
        {"sampler": "pretraining", "model": models.llama, **LLAMA},
        {"data": data.Stream, "max_steps": 8},
    ],
    ids=["paddle", "left-over batches", "llama", "stream"],
)
def test_with_the_scripts_own_order_a_run_equals_the_stock_trainers(tmp_path, options):
    expected = run_stock(tmp_path / "stock", **options | {"save_strategy": "no"})
    assert_exact(run(tmp_path / "ours", use_async_save=True, **options), expected, 0)


class WithStockSampler(stock.Trainer):
    _get_train_sampler = stock.Trainer._get_train_sampler


class Mixed(ResumeMixin, WithStockSampler):
    pass


@only_formers
def test_the_hosts_own_sampler_keeps_its_order_and_resumes(tmp_path):
    unbroken = assert_exact_from_every_checkpoint(tmp_path, every=3, trainer=Mixed)
    assert_exact(unbroken, run_stock(tmp_path / "stock", save_strategy="no"), 0)
    assert unbroken.seen[:22] != unbroken.seen[22:]


@only_formers
def test_data_stays_in_order_without_dataloader_shuffle(tmp_path):
    unbroken = assert_exact_from_every_checkpoint(tmp_path, every=5, dataloader_shuffle=False)
    assert unbroken.seen == [*range(22)] * 2
    assert_exact(unbroken, run_stock(tmp_path / "stock", save_strategy="no", dataloader_shuffle=False), 0)


@pytest.mark.parametrize("flags", [{"use_async_save": True}, {"unified_checkpoint_config": "async_save"}], ids=str)
def test_training_goes_on_while_a_background_save_is_unwritten(tmp_path, monkeypatch, flags):
    gate, write, seen = threading.Event(), FolderStore.write, []
    monkeypatch.setattr(FolderStore, "write", lambda *args: (gate.wait(20), write(*args)))

    class Look(stock.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 4:
                seen.append(get_last_checkpoint(tmp_path / "out"))
                gate.set()

    options = {"max_steps": 4, "save_steps": 2, **flags}
    unbroken = run(tmp_path / "out", callbacks=[Look], **options)
    assert seen == [None]
    assert names_in(tmp_path / "out") == ["checkpoint-2", "checkpoint-4"]
    assert_exact(run(tmp_path / "again", tmp_path / "out/checkpoint-2", **options), unbroken, 2)


def test_early_stopping_and_the_best_model_survive_a_resume(tmp_path):
    stopper = partial(stock.EarlyStoppingCallback, early_stopping_patience=3, early_stopping_threshold=100.0)
    options = {"evaluation_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    unbroken = run(tmp_path / "out", callbacks=[stopper], **options)
    assert unbroken.steps[-1][0] == 4
    assert_exact(run(tmp_path / "again", tmp_path / "out/checkpoint-3", callbacks=[stopper], **options), unbroken, 3)


def test_a_signal_breaks_off_an_evaluation_and_the_resume_does_it_again(tmp_path):
    options = {"save_strategy": "no", "evaluation_strategy": "steps", "eval_steps": 5, "per_device_eval_batch_size": 2}
    unbroken = run(tmp_path / "unbroken", model=preempting.Evaluated, **options)
    options["save_on_signal"] = True
    assert preempting.stopped(tmp_path / "out", model=preempting.in_evaluation(2), **options) == 5
    resumed = run(tmp_path / "out", "auto", model=preempting.Evaluated, **options)
    assert "eval_loss" in resumed.logs[0][1]
    assert_exact(resumed, unbroken, 5)


def test_from_pretrained_gives_the_right_weights_or_an_error(tmp_path):
    trained = run(tmp_path, model=models.llama, **LLAMA)
    kind, folder, options = type(trained.trainer.model), tmp_path / "checkpoint-4", {}
    if hosted.IS_FORMERS:
        with pytest.raises(OSError, match="model"):
            kind.from_pretrained(str(folder))
        exported = command.ok("export", folder, tmp_path / "export")
        folder, options = exported["path"], {"convert_from_hf": False, "load_checkpoint_format": None}
        assert "convert_from_hf=False and load_checkpoint_format=None" in exported["notes"][0]
    opened = kind.from_pretrained(str(folder), **options)
    assert_same_tensors(weights_of(opened), trained.weights)
    assert paddle.load(str(tmp_path / "checkpoint-4/training_args.bin")).max_steps == 4


def test_a_stock_checkpoint_resumes(tmp_path):
    options = {"model": models.Smooth, "sampler": "paddle", "save_steps": 4}
    unbroken = run_stock(tmp_path / "stock", **options)
    resumed = run(tmp_path / "ours", tmp_path / "stock/checkpoint-8", **options)
    assert resumed.batches == unbroken.batches[8:]
    assert_same_tensors(resumed.weights, unbroken.weights)
    assert_same_tensors(resumed.moments, unbroken.moments)


def test_a_buffer_that_views_part_of_another_tensor_is_loaded_into_just_that_part(tmp_path):
    model, base = paddle.nn.Linear(2, 2), paddle.arange(8, dtype="float32").reshape([2, 4])
    model.register_buffer("middle", base[:, 1:3])
    io = ShardingIO(model)
    io.save(tmp_path, 1)
    base.zero_()
    io.load(tmp_path)
    assert base.tolist() == [[0, 1, 2, 0], [0, 5, 6, 0]]
