"""Commit, listing and retention: a run's folder always holds its last committed checkpoint."""

import itertools
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_resume import CheckpointError, DamagedCheckpointError, get_last_checkpoint
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.manager import Retention
from paddle_resume.storage import FolderStore
from paddle_resume.trainer.choice import parse
from tests.kit.stores import described, save, weight

pytestmark = pytest.mark.quick

CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "open")


def newest_value(run):
    checkpoint = Checkpoint(Path(get_last_checkpoint(run, verify=True)))
    return int(checkpoint.read(weight(0)[0]).view(np.float32)[0])


def save_and_die(run, step, operation):
    count = itertools.count()
    sys.addaudithook(
        lambda event, _: event in CHANGES and next(count) == operation and os.kill(os.getpid(), signal.SIGKILL)
    )
    save(run, step, 2, limit=1)


@pytest.mark.parametrize("case", ["new", "replacement", "into a script's folder"])
def test_a_kill_at_any_file_operation_leaves_the_old_or_the_new_checkpoint(tmp_path, case):
    step = 1 if case == "replacement" else 2
    outcomes = []
    for operation in itertools.count():
        run = tmp_path / str(operation)
        save(run, 1, 1)
        if case != "new":
            (run / f"checkpoint-{step}").mkdir(exist_ok=True)
            (run / f"checkpoint-{step}/mine.txt").touch()
        process = multiprocessing.get_context("fork").Process(target=save_and_die, args=(run, step, operation))
        process.start()
        process.join(60)
        outcomes.append(newest_value(run))

        FolderStore(run).tidy()
        assert newest_value(run) == outcomes[-1]
        assert {path.name for path in run.iterdir()} <= {"checkpoint-1", "checkpoint-2"}
        if case != "new":
            assert (run / f"checkpoint-{step}/mine.txt").exists()
        if step == 2 and outcomes[-1] == 1:
            assert {path.name for path in run.glob("checkpoint-2/*")} <= {"mine.txt"}
        if process.exitcode != -signal.SIGKILL:
            break
    assert process.exitcode == 0
    assert outcomes == sorted(outcomes)
    assert outcomes.count(1) > 5 < outcomes.count(2)


def test_everything_is_on_disk_before_the_rename_and_rotation_comes_after(tmp_path, monkeypatch):
    save(tmp_path, 1, 1)
    events, fsync, rename = [], os.fsync, os.rename
    monkeypatch.setattr(os, "fsync", lambda descriptor: (fsync(descriptor), events.append(os.fstat(descriptor).st_ino)))
    monkeypatch.setattr(os, "rename", lambda source, to: (rename(source, to), events.append(Path(to).name)))
    target = save(tmp_path, 2, 2, limit=1)
    at = events.index("checkpoint-2")
    assert {path.stat().st_ino for path in (target, *target.iterdir())} <= set(events[:at])
    assert events[at + 1] == tmp_path.stat().st_ino
    assert events[at + 2].startswith(".deleting-")


def test_the_last_saved_is_the_newest_and_the_one_that_stays(tmp_path):
    for sequence, step in enumerate([10, 20, 5], 1):
        save(tmp_path, step, sequence, limit=2)
    assert get_last_checkpoint(f" {tmp_path}/") == str(tmp_path / "checkpoint-5")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-20", "checkpoint-5"]


def test_damaged_and_linked_checkpoints_neither_count_nor_go(tmp_path):
    run = tmp_path / "run"
    next(save(run, 2, 2).glob("model-*")).unlink()
    (run / "checkpoint-1").symlink_to(save(tmp_path / "elsewhere", 1, 1))
    for step in (3, 4, 5):
        save(run, step, step, limit=2)
    assert sorted(int(path.name[-1]) for path in run.iterdir()) == [1, 2, 4, 5]


def test_only_a_folder_without_any_checkpoint_gives_none(tmp_path):
    (tmp_path / "checkpoint-7").mkdir()
    (tmp_path / "checkpoint-7/manifest.json").write_text('{"another": "tool"}')
    (tmp_path / "checkpoint-8").touch()
    assert get_last_checkpoint(tmp_path) is get_last_checkpoint(tmp_path / "missing") is None
    (save(tmp_path, 1, 1) / "manifest.json").write_bytes(b"")
    with pytest.raises(DamagedCheckpointError, match="Every checkpoint"):
        get_last_checkpoint(tmp_path)


@given(st.integers(1, 8), st.integers(1, 8), st.sets(st.integers(0, 7), max_size=2))
def test_retention_keeps_the_newest_the_pinned_and_then_the_most_recent(count, limit, pinned):
    paths = [described(str(age), count - age) for age in range(count)]
    kept = Retention(limit, pinned={str(age) for age in pinned}).reasons(paths)
    expected = {0} | pinned & set(range(count))
    for age in range(count):
        expected |= {age} if len(expected) < limit else set()
    assert set(map(int, kept)) == expected


@given(st.data(), st.sampled_from(["auto", "true", "false", "none", ""]), st.text(" \t\r\n\ufeff", max_size=2))
def test_words_match_however_they_are_typed(data, word, padding):
    typed = "".join(data.draw(st.sampled_from([letter, letter.upper()])) for letter in word)
    expected = {"auto": (Path("out"), True), "true": (Path("out"), False)}.get(word, (None, False))
    assert parse(padding + typed + padding, "out") == expected


def test_a_folder_may_be_named_like_a_word_or_end_in_a_space(tmp_path):
    assert parse(Path("auto"), "out").path == parse("./auto", "out").path == Path("auto")
    (tmp_path / "run ").mkdir()
    assert parse(f"{tmp_path}/run ", "out").path == tmp_path / "run "
    with pytest.raises(CheckpointError):
        parse(["auto"], "out")
