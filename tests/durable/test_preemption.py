"""Signals, request files and the clock in one process. The unbroken run uses none of them."""

import json
import multiprocessing
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from paddlenlp import trainer as stock

from paddle_resume import CheckpointError
from paddle_resume.trainer.interruptions import Timetable, Watch
from tests.kit.preempting import Evaluated, at, in_evaluation, send, stopped, with_clock
from tests.kit.runs import assert_exact, assert_same_tensors, build, names_in, run

PLAIN = {"save_strategy": "no", "max_steps": 8}
ON = PLAIN | {"save_on_signal": True}


@pytest.fixture(autouse=True)
def heard():
    """The script's own handler."""
    numbers = []
    previous = signal.signal(signal.SIGTERM, lambda number, frame: numbers.append(number))
    yield numbers
    signal.signal(signal.SIGTERM, previous)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run(tmp_path_factory.mktemp("unbroken"), **PLAIN)


@pytest.mark.parametrize(
    ("event", "when", "step"), [("on_train_begin", 0, 1), ("on_epoch_end", 6, 6), ("on_step_end", 8, 8)]
)
def test_a_signal_stops_the_run_with_a_save(tmp_path, unbroken, heard, event, when, step):
    ended = at("on_train_end", step, pytest.fail)
    assert stopped(tmp_path, callbacks=[at(event, when), ended], **ON) == step
    assert names_in(tmp_path) == [f"checkpoint-{step}"]
    assert not heard
    send()
    assert heard == [signal.SIGTERM], "the script has its handler back"
    assert_exact(run(tmp_path, "auto", **ON), unbroken, step)


@pytest.fixture
def ctrl_c():
    """Python's own handler, which a test run in the background of a shell does not have."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield partial(send, signal.SIGINT)
    signal.signal(signal.SIGINT, previous)


def test_the_first_ctrl_c_saves_and_stops(tmp_path, unbroken, ctrl_c, capfd):
    assert stopped(tmp_path, callbacks=[at("on_step_begin", 2, ctrl_c)], **ON) == 3
    assert "Press Ctrl-C again" in capfd.readouterr().err
    with pytest.raises(KeyboardInterrupt):
        ctrl_c()
    assert_exact(run(tmp_path, "auto", **ON), unbroken, 3)


def test_the_second_ctrl_c_stops_at_once(tmp_path, ctrl_c):
    pressed = []
    press = at("on_step_begin", 2, lambda: [pressed.append(ctrl_c()) for _ in range(3)])
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, callbacks=[press], **ON)
    assert (len(pressed), names_in(tmp_path)) == (1, [])


def test_a_job_that_ignores_ctrl_c_goes_on_ignoring_it(tmp_path, ctrl_c):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    assert len(run(tmp_path, callbacks=[at("on_step_end", 1, ctrl_c)], **ON | {"max_steps": 2}).steps) == 2


def test_a_signal_after_the_last_chance_to_save_goes_to_the_script(tmp_path, heard):
    run(tmp_path, callbacks=[at("on_train_end", 1)], **ON | {"max_steps": 1})
    assert heard == [signal.SIGTERM]


def test_a_run_that_a_callback_has_ended_is_not_sent_back_to_the_queue(tmp_path, heard):
    class End(stock.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop = True
            send()

    assert len(run(tmp_path, callbacks=[End], **ON).steps) == 1
    assert (names_in(tmp_path), heard) == (["checkpoint-1"], [])


def test_a_process_that_the_script_forks_can_still_be_ended(tmp_path):
    statuses = []

    def fork_and_end():
        context = multiprocessing.get_context("fork")
        ready = context.Event()
        child = context.Process(target=lambda: [ready.set(), *(time.sleep(0.1) for _ in range(600))])
        child.start()
        ready.wait()
        child.terminate()
        child.join()
        statuses.append(child.exitcode)

    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    run(tmp_path, callbacks=[at("on_step_end", 1, fork_and_end)], **ON | {"max_steps": 1})
    assert statuses == [-signal.SIGTERM]


EVALUATED = {"per_device_eval_batch_size": 4, "metric_for_best_model": "loss", "load_best_model_at_end": True}
BY_STEPS = EVALUATED | {"evaluation_strategy": "steps", "eval_steps": 2, "save_steps": 2, "max_steps": 4}
# Two of an epoch's six batches are left over, and their gradients go into the next epoch.
BY_EPOCHS = EVALUATED | {"evaluation_strategy": "epoch", "save_strategy": "epoch", "gradient_accumulation_steps": 4}
BY_EPOCHS |= {"sampler": "paddle", "logging_strategy": "epoch"}


def history(out, step):
    state = json.loads((out / f"checkpoint-{step}/trainer_state.json").read_text())
    logs = [(entry["step"], entry.get("loss"), entry.get("eval_loss")) for entry in state["log_history"]]
    return logs, state["best_metric"]


def same_end(resumed, unbroken):
    assert resumed.train_loss == unbroken.train_loss
    assert_same_tensors(resumed.weights, unbroken.weights)
    assert_same_tensors(resumed.moments, unbroken.moments)


@pytest.mark.parametrize(("options", "steps"), [(BY_STEPS, (2, 4)), (BY_EPOCHS, (1, 2))], ids=["steps", "epochs"])
def test_an_evaluation_is_broken_off_and_done_again(tmp_path, options, steps):
    """The first stop is in the first evaluation, the second in its repetition, and the third in the last one."""
    plain, out = tmp_path / "plain", tmp_path / "out"
    unbroken = run(plain, model=Evaluated, **options)
    options = options | {"save_on_signal": True}
    for batch, step, resume in ((1, steps[0], ()), (2, steps[0], ["auto"]), (3, steps[1], ["auto"])):
        assert stopped(out, *resume, model=in_evaluation(batch), **options) == step
        assert not [log for log in history(out, step)[0] if log[0] == step and log[2]], "it did not run to its end"
    same_end(run(out, "auto", model=Evaluated, **options), unbroken)
    assert [history(out, step) for step in steps] == [history(plain, step) for step in steps]


def test_an_evaluation_that_the_script_takes_part_in_is_finished_first(tmp_path):
    evaluated = []
    callback = at("on_evaluate", 2, lambda: evaluated.append(2))
    assert stopped(tmp_path, model=in_evaluation(1), callbacks=[callback], save_on_signal=True, **BY_STEPS) == 2
    assert evaluated == [2]


def test_files_ask_for_a_save_and_for_a_stop_once(tmp_path, unbroken):
    asks = [at("on_step_end", 2, (tmp_path / "SAVE").touch), at("on_step_begin", 4, (tmp_path / "STOP").touch)]
    draws = at("on_save", 2, random.random)
    assert stopped(tmp_path, callbacks=[*asks, draws], use_async_save=True, **ON) == 5
    assert names_in(tmp_path) == ["checkpoint-2", "checkpoint-5"]
    assert_exact(run(tmp_path, "auto", **ON), unbroken, 5)


def test_a_request_that_cannot_be_removed_is_followed_once(tmp_path):
    (tmp_path / "SAVE").mkdir()
    assert any("Cannot remove" in line for line in run(tmp_path, **ON | {"max_steps": 3}).warnings)
    assert names_in(tmp_path) == ["SAVE", "checkpoint-1"]


def test_the_clock_saves_beside_the_steps_and_stops_in_time(tmp_path, unbroken):
    options = {"max_steps": 8, "save_steps": 3, "save_minutes": 120, "time_limit_minutes": 9 * 60}
    assert stopped(tmp_path, trainer=with_clock(lambda step: 3600 * step), **options) == 7, (
        "two steps and a minute before the limit"
    )
    assert names_in(tmp_path) == [f"checkpoint-{step}" for step in (2, 3, 5, 6, 7)]
    assert_exact(run(tmp_path, "auto", **PLAIN), unbroken, 7)


@pytest.mark.parametrize(("step", "save"), [(1, 0), (7, 100), (200, 30)])
def test_the_last_save_fits_within_the_limit(step, save):
    now = 0
    timetable = Timetable(lambda: now, 0, 3600)
    timetable.save_took(save)
    while not timetable.stop_is_due():
        now += step
    assert 3600 - 2 * (step + save) - 60 <= now < 3600 - 2 * save


def test_without_the_flags_ranks_do_not_confer_and_files_mean_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(Watch, "look", pytest.fail)
    (tmp_path / "STOP").touch()
    assert len(run(tmp_path, **PLAIN | {"max_steps": 2}).steps) == 2


@pytest.mark.parametrize("flag", [{"save_minutes": -1}, {"time_limit_minutes": float("nan")}], ids=str)
def test_bad_minutes_are_refused(tmp_path, flag):
    with pytest.raises(CheckpointError, match=f"--{next(iter(flag))} must be"):
        run(tmp_path, **flag)


def test_a_stop_that_could_not_be_resumed_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="cannot be resumed"):
        run(tmp_path, ignore_save_lr_and_optim=True, **ON)


def test_signals_need_the_main_thread(tmp_path):
    with ThreadPoolExecutor() as pool, pytest.raises(CheckpointError, match="main thread"):
        pool.submit(build(tmp_path, **ON).trainer.train).result()
