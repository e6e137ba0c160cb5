"""The main job: a real SIGKILL of a sharded run, through the launcher and an ordinary script."""

import codecs
import importlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from llm_examples import corpus
from llm_examples.corpus import read_text

pytestmark = pytest.mark.long

EXAMPLES = Path(__file__).parents[2] / "llm_examples"


def demo(*flags):
    command = [sys.executable, EXAMPLES / "demo.py", *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=1300, check=False)


def test_the_demo_on_a_users_text(tmp_path):
    text = tmp_path / "my text.txt"
    text.write_bytes(read_text(None)[:30_000])
    result = demo("--steps", "60", "--text", text, "--output", tmp_path / "out")
    assert result.returncode == 0, result.stderr
    rows = {line[:13].strip(): line[13:].split() for line in result.stdout.splitlines()}
    assert rows["resumed on 2"] == [*rows["unbroken"], "yes", "0"]
    assert rows["resumed on 3"][2:4] == ["1,440", "yes"]
    assert float(rows["unbroken"][1]) < 4 < np.log(256), "it has learnt something"
    assert result.stdout.count("Rolled back at step") == 1
    assert "Rolled back at step 55: the loss was" in result.stdout
    assert "The rollback is bit-identical" in result.stdout


@pytest.mark.gpu
def test_the_demo_on_gpus(tmp_path):
    paddle = importlib.import_module("paddle")
    if not paddle.is_compiled_with_cuda() or paddle.device.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    result = demo("--device", "gpu", "--output", tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_demos_verdict_sees_one_bit_of_a_weight_a_loss_or_a_sample(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    module = importlib.import_module("demo")
    same = {"losses": {1: 2.0}, "samples": {1: [0]}, "weights": {"w": np.float32([1])}}
    others = {"losses": {1: 2.00000001}, "samples": {1: [1]}, "weights": {"w": np.float32([1 + 2**-23])}}
    assert module.compare(module.Run(**same), module.Run(**same), 1)[1]
    for name, other in others.items():
        assert not module.compare(module.Run(**same), module.Run(**same | {name: other}), 1)[1]


def test_the_demo_refuses_bad_input_and_deletes_nothing(tmp_path):
    (tmp_path / "short.txt").write_text("Too short.")
    assert "too short" in demo("--text", tmp_path / "short.txt", "--output", tmp_path / "out").stderr
    assert "Cannot read the text" in demo("--text", tmp_path / "missing.txt", "--output", tmp_path / "out").stderr
    assert "is not empty" in demo("--output", tmp_path).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["short.txt"]


@pytest.mark.parametrize("saved", [codecs.BOM_UTF8 + "é\nb\n".encode(), "é\r\nb\r\n".encode()], ids=str)
def test_text_as_editors_save_it(tmp_path, saved):
    (tmp_path / "text").write_bytes(saved)
    assert read_text(f"{tmp_path}/text ") == "é\nb\n".encode()


@pytest.mark.parametrize(
    ("text", "encoding"), [("é\r\nb\r\n", "utf-16"), ("plain", "utf-16-le"), ("中文", "gbk"), ("café", "latin-1")]
)
def test_text_in_another_encoding_is_refused(tmp_path, text, encoding):
    (tmp_path / "my.txt").write_bytes(text.encode(encoding))
    with pytest.raises(SystemExit, match=r"my\.txt .*Save the file as UTF-8"):
        read_text(f"{tmp_path}/my.txt")


def test_a_long_text_may_be_cut_inside_a_character(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "MAX_BYTES", 4)
    (tmp_path / "text").write_bytes("中文".encode())
    assert read_text(f"{tmp_path}/text") == "中".encode()
