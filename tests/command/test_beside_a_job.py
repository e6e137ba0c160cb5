"""The command beside a job that saves and rotates, and when it cannot tell."""

import errno
import fcntl
import threading
from pathlib import Path
from unittest import mock

import pytest

from paddle_resume import get_last_checkpoint
from paddle_resume.cli import main
from paddle_resume.storage import lock
from tests.kit import command
from tests.kit.stores import before, save

pytestmark = pytest.mark.quick


def at_first_read(action):
    """A patch that runs `action` when the first tensor file is opened."""
    real, actions = Path.open, [action]

    def opening(path, mode="r", *args, **kwargs):
        if mode == "rb" and path.suffix == ".safetensors" and actions:
            actions.pop()()
        return real(path, mode, *args, **kwargs)

    return mock.patch.object(Path, "open", opening)


@pytest.mark.parametrize("words", ["verify", "list --verify", "latest"])
def test_a_checkpoint_that_is_rotated_away_meanwhile_is_not_damaged(tmp_path, words):
    for step in (1, 2):
        save(tmp_path, step, step)
    with at_first_read(lambda: save(tmp_path, 3, 3, limit=1)):
        printed = command.run(*words.split(), tmp_path)
    assert (printed.status, "damaged" in (printed.out + printed.err).lower()) == (0, False), printed
    assert words != "latest" or printed.out == f"{tmp_path}/checkpoint-3\n"


def test_nor_is_it_for_get_last_checkpoint(tmp_path):
    save(tmp_path, 1, 1)
    with at_first_read(lambda: save(tmp_path, 2, 2, limit=1)):
        assert get_last_checkpoint(tmp_path, verify=True) == str(tmp_path / "checkpoint-2")


@pytest.mark.parametrize("words", ["verify", "latest", "prune --keep 1 --yes"])
def test_a_read_error_is_not_reported_as_damage(tmp_path, words):
    paths = [save(tmp_path, step, step) for step in (1, 2)]
    real = Path.open

    def failing(path, *args, **kwargs):
        if path.match("checkpoint-2/model-*"):
            raise OSError(errno.EIO, "Input/output error")
        return real(path, *args, **kwargs)

    with mock.patch.object(Path, "open", failing):
        printed = command.run(*words.split(), tmp_path)
    assert printed.status == (0 if "prune" in words else 2), printed
    assert "cannot be read" in printed.out + printed.err
    assert all(path.exists() for path in paths)


def test_a_crash_has_a_status_of_its_own(tmp_path, capsys):
    with before("list_checkpoints", lambda: 1 / 0):
        assert main(["list", str(tmp_path)]) == 3
    assert "ZeroDivisionError" in capsys.readouterr().err


@pytest.mark.parametrize("lease_ends", [True, False])
def test_another_machines_lock_is_waited_out_or_named(tmp_path, monkeypatch, lease_ends):
    for step in (1, 2):
        save(tmp_path, step, step)
    monkeypatch.setattr(lock, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 60 if lease_ends else 0)
    with (tmp_path / ".lock").open("wb", buffering=0) as held:
        held.write(b"process 7 on a-lost-machine")
        fcntl.flock(held, fcntl.LOCK_EX)
        if lease_ends:
            threading.Timer(0.5, fcntl.flock, (held, fcntl.LOCK_UN)).start()
        printed = command.run("prune", tmp_path, "--keep", 1, "--yes")
    assert (printed.status, (tmp_path / "checkpoint-1").exists()) == ((0, False) if lease_ends else (2, True))
    assert f"{tmp_path}/.lock" in printed.err
