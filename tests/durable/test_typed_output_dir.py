"""An output_dir with a stray space, CR or BOM works like the clean one."""

import os
from pathlib import Path

import pytest

from paddle_resume import TrainingArguments
from tests.kit.hosted import stock
from tests.kit.runs import build, names_in, run, warnings_into


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.mark.parametrize("arguments", [TrainingArguments, stock.TrainingArguments], ids=["ours", "stock"])
@pytest.mark.parametrize("typed", ["runs/out ", " ~/runs/out", "runs/out\r", "\ufeffruns/out", "runs\r/out"], ids=ascii)
def test_the_run_resumes_and_writes_only_to_the_clean_folder(tmp_path, typed, arguments):
    run("runs/out", max_steps=1)
    with warnings_into(said := []):
        resumed = run(typed, "auto", max_steps=2, arguments=arguments)
    resumed.trainer.save_model()
    args = resumed.trainer.args
    assert resumed.first_step == 1
    assert (os.listdir(), os.listdir("runs")) == (["runs"], ["out"])
    assert {"checkpoint-2", "training_args.bin"} <= set(names_in("runs/out"))
    assert Path(args.logging_dir).absolute().parent == tmp_path / "runs/out/runs"
    assert args.run_name == args.output_signal_dir == args.output_dir
    assert ["stray characters" in line for line in said] == [True]


def test_a_script_sees_the_clean_folder_before_it_has_a_trainer():
    assert TrainingArguments("out\r", device="cpu").output_dir == "out"


def test_the_typed_folder_counts_only_once_it_holds_checkpoints():
    Path("out /logs").mkdir(parents=True)
    assert build("out ").trainer.args.output_dir == "out"
    run("out", max_steps=1)
    Path("out/checkpoint-1").rename("out /checkpoint-1")
    assert run("out ", "auto", max_steps=2).first_step == 1
    assert "checkpoint-2" in names_in("out ")
