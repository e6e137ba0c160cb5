"""A background save holds its own step, appears whole or not at all, and reports its failure."""

import re
import shutil
import threading
from types import SimpleNamespace
from unittest import mock

import paddle
import pytest
from paddlenlp import trainer as stock
from paddlenlp.trainer.integrations import WandbCallback

from paddle_resume import SaveError, ShardingIO, get_last_checkpoint
from paddle_resume.engine.buffers import Buffers, Staged
from paddle_resume.storage import FolderStore
from tests.kit import models
from tests.kit.files import saved_tensors
from tests.kit.runs import assert_exact, assert_same_tensors, names_in, run
from tests.kit.stores import before, raising

ASYNC = {"use_async_save": True, "max_steps": 4, "save_steps": 2}


@pytest.fixture
def gate():
    """Holds up the writing of files until it is set."""
    event = threading.Event()
    with before("write", lambda: event.wait(60)):
        yield event
    event.set()


def callback(**hooks):
    """Each hook gets the state and the keyword arguments."""

    def method(hook):
        def call(self, args, state, control, **kwargs):
            hook(state, **kwargs)

        return call

    methods = {name: method(hook) for name, hook in hooks.items()}
    return type("Hooks", (stock.TrainerCallback,), methods)


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"use_async_save": False, "unified_checkpoint": True, "unified_checkpoint_config": "async_save"},
        {"use_async_save": False, "unified_checkpoint_config": "async_save"},
    ],
    ids=str,
)
def test_training_goes_on_while_the_checkpoint_is_absent(tmp_path, gate, flags):
    seen = []

    def look(state, **kwargs):
        if state.global_step == 4:
            seen.append((list(tmp_path.glob("checkpoint-*")), get_last_checkpoint(tmp_path)))
            gate.set()

    hooks = callback(on_step_end=look, on_save=lambda state, **kwargs: None)
    run(tmp_path, callbacks=[hooks], **ASYNC | flags)
    assert seen == [([], None)]
    assert names_in(tmp_path) == ["checkpoint-2", "checkpoint-4"], "train() returns only after the last commit"


def test_a_save_holds_its_own_step_whatever_comes_after(tmp_path, monkeypatch):
    options = ASYNC | {"model": models.Wide}
    scribble = callback(on_save=lambda state, model, **kwargs: model.layers[0].weight.detach().scale_(0.5))
    run(tmp_path / "sync", callbacks=[scribble], **options | {"use_async_save": False})

    # The optimizer's state is not copied until the next step asks for it, or else has run.
    asked, complete, wait_for_copy = threading.Event(), Staged.complete, ShardingIO.wait_for_copy

    def complete_late(snapshot):
        assert snapshot.copies
        asked.wait(60)
        return complete(snapshot)

    monkeypatch.setattr(Staged, "complete", complete_late)
    monkeypatch.setattr(ShardingIO, "wait_for_copy", lambda io: (io.saving and asked.set(), wait_for_copy(io)))
    release = callback(on_optimizer_end=lambda state, **kwargs: state.global_step >= 2 and asked.set())
    run(tmp_path / "async", callbacks=[scribble, release], **options)
    for name in ("checkpoint-2", "checkpoint-4"):
        assert_same_tensors(saved_tensors(tmp_path / "async" / name), saved_tensors(tmp_path / "sync" / name))


def test_files_that_a_script_adds_during_the_save_end_up_in_the_checkpoint(tmp_path, gate):
    def add(state, **kwargs):
        folder = tmp_path / f"checkpoint-{state.global_step}"
        (folder / "mine.txt").write_text("mine")
        (folder / "training_args.bin").write_text("mine")
        if state.global_step == 2:
            assert get_last_checkpoint(tmp_path) is None
            gate.set()

    unbroken = run(tmp_path, callbacks=[callback(on_save=add)], **ASYNC)
    assert names_in(tmp_path) == ["checkpoint-2", "checkpoint-4"]
    assert (tmp_path / "checkpoint-2/training_args.bin").read_text() == "mine"
    assert_exact(run(tmp_path, tmp_path / "checkpoint-2", **ASYNC), unbroken, 2)
    assert (tmp_path / "checkpoint-4/mine.txt").read_text() == "mine", "it outlives the checkpoint's replacement"


def test_weights_and_biases_gets_the_folder_after_the_commit(tmp_path, gate):
    uploads = []

    class Reporter(WandbCallback):
        """The real on_save, over a client that records what it is given."""

        on_train_begin = on_log = on_train_end = lambda *args, **kwargs: None

        def __init__(self):
            self._log_model, self._initialized = "checkpoint", True
            artifact = SimpleNamespace(add_dir=lambda path: uploads.append((path, get_last_checkpoint(tmp_path))))
            self._wandb = mock.Mock(summary={}, Artifact=lambda **kwargs: artifact)

    opener = callback(on_step_end=lambda state, **kwargs: state.global_step == 3 and gate.set())
    run(tmp_path, callbacks=[Reporter, opener], **ASYNC)
    assert uploads == [(str(tmp_path / name),) * 2 for name in ("checkpoint-2", "checkpoint-4")]


@pytest.mark.parametrize("background", [False, True])
def test_a_failed_last_save_is_raised_and_leaves_the_earlier_one(tmp_path, background, monkeypatch):
    def fill_the_disk(state, **kwargs):
        if state.global_step == 4:
            # The save of step 2 may still be in flight, and is through its writing once it is committed.
            while get_last_checkpoint(tmp_path) is None:
                pass
            monkeypatch.setattr(FolderStore, "write", raising(OSError(28, "No space left")))

    options = ASYNC | {"use_async_save": background, "save_total_limit": 1}
    with pytest.raises(SaveError, match=r"checkpoint-4 was not saved.*No space left"):
        run(tmp_path, callbacks=[callback(on_step_end=fill_the_disk)], **options)
    assert names_in(tmp_path) == ["checkpoint-2"]
    assert get_last_checkpoint(tmp_path, verify=True)


def test_a_save_in_flight_commits_although_training_crashes(tmp_path, gate):
    def crash(state, **kwargs):
        if state.global_step == 3:
            gate.set()
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        run(tmp_path, callbacks=[callback(on_step_end=crash)], **ASYNC)
    assert names_in(tmp_path) == ["checkpoint-2"]


@pytest.mark.parametrize("background", [False, True])
def test_a_write_that_hangs_ends_in_an_error(tmp_path, gate, background):
    with pytest.raises(SaveError, match=r"did not finish within 0.1 s.*--checkpoint_timeout"):
        run(tmp_path, checkpoint_timeout=0.1, **ASYNC | {"use_async_save": background})
    assert names_in(tmp_path) == []


def test_an_overdue_writer_cannot_commit_what_is_being_cleared_away(tmp_path, monkeypatch):
    io = ShardingIO(models.Smooth(), timeout=0.5)
    io.save(tmp_path, 1)
    clearing, tried, commit, rmtree = threading.Event(), threading.Event(), FolderStore.commit, shutil.rmtree

    def stalled_commit(*args):
        clearing.wait(60)
        try:
            return commit(*args)
        finally:
            tried.set()

    monkeypatch.setattr(FolderStore, "commit", stalled_commit)
    monkeypatch.setattr(
        shutil, "rmtree", lambda *args, **kwargs: (clearing.set(), tried.wait(60), rmtree(*args, **kwargs))
    )
    with pytest.raises(SaveError, match="did not finish"):
        io.save(tmp_path, 2, total_limit=1)
    assert names_in(tmp_path) == ["checkpoint-1"]


@pytest.mark.parametrize("background", [False, True])
def test_callbacks_hear_of_each_commit_and_may_use_the_checkpoint(tmp_path, background, log):
    heard = []

    def committed(state, checkpoint, model):
        assert get_last_checkpoint(tmp_path / "out", verify=True) == str(checkpoint.path)
        assert checkpoint.bytes == sum(file.stat().st_size for file in checkpoint.path.glob("*.safetensors"))
        assert checkpoint.pause_seconds > 0 < checkpoint.commit_seconds
        heard.append((state.global_step, checkpoint.step, float(paddle.rand([]))))

    options = ASYNC | {"use_async_save": background, "save_total_limit": 1}
    result = run(tmp_path / "out", callbacks=[callback(on_checkpoint_committed=committed)], **options)
    assert [entry[:2] for entry in heard] == [(2, 2), (4, 4)]
    assert sum(bool(re.search(r"Committed .* MB, .* s after .* paused for .* s", line)) for line in log) == 2
    assert_exact(result, run(tmp_path / "plain", **options), 0)


def test_visualdl_gets_each_saves_figures_at_its_step(tmp_path):
    from visualdl import LogReader

    run(tmp_path, report_to="visualdl", logging_dir=str(tmp_path / "log"), **ASYNC)
    reader = LogReader(file_path=str(next(tmp_path.glob("log/vdlrecords*"))))
    for name in ("pause_seconds", "commit_seconds", "bytes"):
        points = reader.get_data("scalar", f"train/checkpoint_{name}")
        assert [(point.id, point.value > 0) for point in points] == [(2, True), (4, True)]


def test_the_buffers_are_there_before_the_first_save(tmp_path, monkeypatch):
    allocated, allocate = [], Buffers.allocate
    monkeypatch.setattr(Buffers, "allocate", lambda *args: allocated.append(allocate(*args)) or allocated[-1])
    run(tmp_path, model=models.Smooth, **ASYNC)
    assert [len(new) for new in allocated] == [6 * 5, 0, 0], "six weights with four slots each, after step 1"


def test_a_deletion_that_hangs_does_not_hold_up_training(tmp_path, monkeypatch):
    io, release = ShardingIO(models.Smooth(), timeout=2), threading.Event()
    io.save(tmp_path, 1)
    monkeypatch.setattr(FolderStore, "delete", lambda store, info: release.wait(600))
    try:
        assert io.save(tmp_path, 2, total_limit=1) == io.last_save.path
    finally:
        release.set()
