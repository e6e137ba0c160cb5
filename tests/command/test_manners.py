"""The command as a program: its input, its output, and how it ends."""

import contextlib
import fcntl
import json
import os
import pty
import re
import struct
import subprocess
import sys
import termios
from importlib.metadata import EntryPoint

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_resume import cli
from paddle_resume.cli.inputs import parse_size
from tests.kit import manifests
from tests.kit.command import PROGRAM, PROJECT, fused, ok, run, save

pytestmark = pytest.mark.quick

COMMANDS = ("list", "inspect", "verify", "diff", "latest", "export", "prune")


def test_the_declared_script_is_the_command():
    declared = re.search(r'\[project\.scripts\]\npaddle-resume = "(.*)"', (PROJECT / "pyproject.toml").read_text())
    assert EntryPoint("paddle-resume", declared[1], "console_scripts").load() is cli.main


def test_no_command_imports_paddle(tmp_path):
    script = """
import sys
import paddle_resume
from paddle_resume import cli
run, target = sys.argv[1:]
assert cli.main(["--help"]) == 0 and "numpy" not in sys.modules
for words in ["list"], ["inspect"], ["verify"], ["latest"], ["diff", run], ["prune", "--keep", "1"]:
    assert cli.main([*words, run]) == 0
assert cli.main(["export", run, target]) == 0
paddle_resume.open_checkpoint(run).read("layers.0.bias")
assert not {"paddle", "paddlenlp"} & sys.modules.keys()
"""
    words = [sys.executable, "-c", script, PROJECT / "tests/fixtures/format-1/sharded", tmp_path / "export"]
    done = subprocess.run(words, cwd=PROJECT, capture_output=True, timeout=60, check=False)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help_and_refuses_a_wrong_path(tmp_path, name):
    assert name in run("--help").out
    assert "--json" in run(name, "-h").out
    save(tmp_path, 4)
    second = [tmp_path / "other"] * (name in ("diff", "export"))
    wrong = {
        tmp_path / "checkpoint-40": "holds checkpoint-4.",
        tmp_path / "checkpoint-4/manifest.json": "is a file",
        "s3://user:secret@bucket/run": "URL",
        " ": "not a path",
        "x" * 5000: "too long",
    }
    for path, reason in wrong.items():
        printed = run(name, path, *second, "--json")
        assert (printed.status, reason in printed.json["error"], reason in printed.err) == (2, True, True), printed
        assert "secret" not in printed.err


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("lsit .", "No such command"),
        ("list", "Missing argument"),
        ("prune . --keep 0", "--keep"),
        ("prune .", "Say how many to keep"),
        ("prune checkpoint-1 --keep 1", "Pass the folder of its run"),
        ("diff . . --tolerance nan", "from 0 on"),
        ("export . ../x --dtype int4", "bfloat16"),
        ("export . ../x --shard-size 1,5GB", "such as 5GB"),
        ("export . ../x --format unified --shard-size 1GB", "only one file"),
        ("export . ../x --visible-cards 8", "--format unified"),
    ],
)
def test_wrong_use_is_named(tmp_path, monkeypatch, words, reason):
    monkeypatch.chdir(save(tmp_path, 1).parent)
    printed = run(*words.split())
    assert (printed.status, printed.out, reason in printed.err) == (2, "", True), printed


def test_words_and_paths_as_people_type_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    save(tmp_path / "my run", 1)
    words = ["--DTYPE", " BF16 ", "--max_shard_size=500 mib", "--Format", "Weights"]
    assert ok("Export", " ~/my run/ ", "~/new/export/", *words)["path"] == str(tmp_path / "new/export")
    monkeypatch.chdir(tmp_path / "my run/checkpoint-1")
    assert run("--json", "inspect", ".").json["global_step"] == ok("latest", "..")["global_step"] == 1


UNITS = {"": 1, "B": 1, "kB": 10**3, "MB": 10**6, "G": 10**9, "TB": 10**12, "KiB": 2**10, "Mi": 2**20, "GiB": 2**30}


@given(st.integers(4, 10**6), st.sampled_from(list(UNITS)), st.sampled_from([str, str.lower, str.upper]), st.booleans())
def test_a_size_means_what_it_says(quarters, unit, case, spaced):
    text = (" {} {} " if spaced else "{}{}").format(str(quarters / 4).removesuffix(".0"), case(unit))
    assert parse_size(text) == quarters * UNITS[unit] // 4


@given(st.text() | st.text("0123456789.,-e kmgib", max_size=8))
def test_any_other_text_is_no_size(text):
    with contextlib.suppress(ValueError):
        assert parse_size(text) >= 1
        assert float(text.lower().strip().rstrip("kmgtib")) > 0


def test_text_from_a_checkpoint_stays_text(tmp_path):
    evil = "[bold]\x1b]0;title\x07\x9b2J\r\n\u202e"
    metadata = {"arguments": {evil: evil}, "best": {"name": evil}, "cursor": {"order": evil}}
    files = {"trainer_state.json": '{"log_history": [{"step": 2, "loss": NaN}]}', "a\x1b[2J": ""}
    a = save(tmp_path, 1)
    b = save(tmp_path, 2, {evil: np.array([np.nan], "float32")}, metadata=metadata, files=files, optimizer=evil)
    (b / "a\x1b[2J").unlink()
    calls = [("inspect", b, "--tensors", "--arguments"), ("verify", b, "--finite"), ("diff", a, b)]
    for words in [*calls, ("export", b, tmp_path / "export"), ("latest", evil)]:
        _, out, err = run(*words)
        assert "\\x1b" in out + err
        assert all(line.isprintable() for line in (out + err + run(*words, "--json").out).split("\n"))
    assert ok(*calls[0])["tensors"][0]["name"] == evil
    assert ok("list", tmp_path)["checkpoints"][0]["metric"] == {"name": "loss", "value": "nan"}


@pytest.fixture(scope="module")
def victim(tmp_path_factory):
    metadata = {
        "cursor": {"epoch": 0, "samples": 4, "order": "default"},
        "consumed_samples": 4,
        "best": {"name": "checkpoint-1", "metric": 1.0},
        "arguments": {"save_total_limit": 1, "metric_for_best_model": "loss"},
    }
    state = {"max_steps": 2, "epoch": 0.5, "log_history": [{"step": 1, "loss": 1.0}]}
    tensors = {"weight": np.ones((2, 4), "float32"), "weight/master": np.ones((2, 4), "float32")}
    files = {"trainer_state.json": state, "config.json": {}}
    path = save(tmp_path_factory.mktemp("victim"), 1, tensors, cut=fused, metadata=metadata, files=files)
    intact = save(tmp_path_factory.mktemp("intact"), 1, tensors)
    return path, intact, (path / "manifest.json").read_text(), json.dumps(state)


@settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 60)))
@given(st.data(), manifests.junk)
def test_no_manifest_surprises_a_command(victim, data, junk):
    path, intact, manifest, state = victim
    (path / "manifest.json").write_bytes(manifests.mutated(data, manifest, junk))
    (path / "trainer_state.json").write_bytes(manifests.mutated(data, state, junk))
    export = ("export", path, intact.parent / "export", "--overwrite")
    calls = [
        ("list", path.parent),
        ("inspect", path, "--tensors"),
        ("verify", path, "--finite"),
        ("diff", path, intact),
    ]
    for words in [*calls, ("prune", path.parent), (*export, "--dtype", "fp16"), (*export, "--format", "unified")]:
        printed = run(*words, "--json")
        assert printed.status in (0, 1, 2)
        assert printed.json


def test_a_closed_pipe_ends_it_quietly(tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    words = [*PROGRAM, "inspect", save(tmp_path, 1)]
    done = subprocess.run(words, cwd=PROJECT, stdout=writing, stderr=subprocess.PIPE, timeout=60, check=False)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def test_progress_goes_to_a_terminal_and_a_path_to_the_script(tmp_path):
    path = save(tmp_path / os.fsdecode(b"l\xe4uft \xc3\xa4"), 1)
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    words = [*PROGRAM, "latest", path.parent]
    done = subprocess.run(words, cwd=PROJECT, stdout=subprocess.PIPE, stderr=terminal, timeout=60, check=False)
    os.close(terminal)
    assert b"Checking checkpoint-1" in os.read(screen, 4096)
    os.close(screen)
    assert done.stdout == os.fsencode(path) + b"\n"


@pytest.mark.parametrize(
    ("name", "overrides", "words"),
    [
        ("absent.yaml", [], "No such file"),
        ("job.txt", [], "must end in .yaml"),
        ("large.yaml", [], "is larger than"),
        ("job.yaml", ["--max_steps", "3"], "'--max_steps' is not an override"),
        ("job.yaml", [], "needs PaddleFormers"),
    ],
)
def test_train_says_at_once_what_is_wrong_with_a_job(tmp_path, name, overrides, words):
    (tmp_path / "job.yaml").write_text("max_steps: 1")
    (tmp_path / "large.yaml").write_text("#" * 2**21)
    result = run("train", tmp_path / name, *overrides)
    assert result.status == 2
    assert words in result.err
