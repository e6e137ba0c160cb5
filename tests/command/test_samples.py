"""`paddle-resume samples` names the samples that the Trainer was seen to train on."""

import functools
import subprocess
import sys

import pytest

from tests.kit import command, data, layouts, llms, models, runs
from tests.kit.diverging import NAN, harmed, stopped
from tests.kit.forks import on_ranks


def indices(path, step):
    return command.ok("samples", path, "--step", step)["indices"]


def hop(out, options):
    return runs.run(out, "auto", model=models.Smooth, data=functools.partial(data.Points, 45), **options)


@pytest.mark.parametrize("sampler", [None, "paddle", "pretraining"])
def test_each_step_is_known_through_changes_of_the_batch_size_and_the_ranks(tmp_path, sampler):
    hops = []
    for ranks, size, accumulation, until in [(1, 4, 1, 3), (2, 2, 2, 11), (1, 3, 4, 20), (1, 5, 1, 24)]:
        options = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
        options |= {"max_steps": until, "sampler": sampler, "save_total_limit": 1}
        hops.append(on_ranks(ranks, hop, tmp_path, options) if ranks > 1 else [hop(tmp_path, options)])
    trained = data.trained(hops)
    assert len(trained) == 24
    assert [sorted(indices(tmp_path, step)) for step in range(1, 25)] == list(map(sorted, trained))


def test_left_over_batches_count_towards_the_step_that_takes_their_gradients(tmp_path):
    options = {"sampler": "paddle", "gradient_accumulation_steps": 4, "save_strategy": "epoch", "num_train_epochs": 3}
    trained = data.trained([[runs.run(tmp_path / "unbroken", **options)]])
    runs.run(tmp_path / "resumed", tmp_path / "unbroken/checkpoint-1", **options)
    assert list(map(len, trained)) == [16, 22, 22]
    for run in ("unbroken", "resumed"):
        assert [indices(tmp_path / run, step) for step in (1, 2, 3)] == trained


def test_the_step_that_stopped_a_run_is_worked_out_from_an_earlier_checkpoint(tmp_path):
    trained = data.trained([[runs.run(tmp_path / "clean", num_train_epochs=3)]])
    stopped(tmp_path / "out", trainer=harmed({5: NAN}), on_divergence="stop", save_steps=3, num_train_epochs=3)
    assert [indices(tmp_path / "out", step) for step in range(1, 19)] == trained
    assert [command.ok("samples", tmp_path / "out", "--step", step)["recorded"] for step in (3, 4)] == [True, False]
    assert "if the run went on with the same" in command.run("samples", tmp_path / "out", "--step", 5).out


def test_a_step_that_a_rollback_skipped_is_named_as_such(tmp_path):
    trained = data.trained([[runs.run(tmp_path / "clean")]])
    runs.run(tmp_path / "out", trainer=harmed({8: NAN}), on_divergence="rollback", save_steps=4)
    found = [command.ok("samples", tmp_path / "out", "--step", step) for step in range(1, 13)]
    assert [each["indices"] for each in found] == trained
    assert [each["step"] for each in found if each["skipped"]] == [8]


@pytest.mark.parametrize(
    ("train", "step", "words"),
    [
        (functools.partial(runs.run, data=data.Stateful, max_steps=3), 2, "the data is a stream"),
        (functools.partial(runs.run, sampler="unknown"), 2, "the script's own sampler"),
        (functools.partial(runs.run, sampler="paddle"), 13, "a later epoch than the checkpoint"),
        (runs.run_stock, 2, "the stock Trainer"),
        (runs.run, 0, "not in the range"),
    ],
)
def test_it_says_where_it_cannot_know(tmp_path, train, step, words):
    train(tmp_path)
    printed = command.run("samples", tmp_path, "--step", step)
    assert (printed.status, printed.out) == (2, "")
    assert words in printed.err


def test_a_run_taken_over_from_the_stock_trainer_is_known_from_there_on(tmp_path):
    runs.run_stock(tmp_path, max_steps=3, model=models.Smooth)
    trained = data.trained([[runs.run(tmp_path, "auto", model=models.Smooth)]])
    assert [indices(tmp_path, step) for step in range(4, 13)] == trained
    assert "begins at step 4" in command.run("samples", tmp_path, "--step", 3).err


def test_a_pipeline_that_lags_behind_its_batches_is_not_guessed_at(tmp_path):
    options = {"model": llms.llama, "sampler": "paddle", "data": functools.partial(data.Tokens, 30)}
    first, _ = layouts.trained(layouts.LAYOUTS["pipeline"], tmp_path, **options)
    assert [indices(tmp_path, step) for step in (1, 2)] == data.trained([[first]])[:2]
    assert "the pipeline held back" in command.run("samples", tmp_path, "--step", 4).err


def test_it_needs_no_paddle(tmp_path):
    runs.run(tmp_path, max_steps=1)
    code = "import sys; sys.modules['paddle'] = None; from paddle_resume.cli import main; sys.exit(main())"
    done = subprocess.run(
        [sys.executable, "-c", code, "samples", tmp_path, "--step", "1"], capture_output=True, check=True
    )
    assert b"Step 1 has 4 samples." in done.stdout
