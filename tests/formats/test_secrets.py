"""No credential among the arguments reaches a checkpoint, an export or the log."""

import logging
import subprocess
import sys
from dataclasses import dataclass, field

import paddle

from paddle_resume import TrainingArguments
from tests.kit import data, models
from tests.kit.runs import run


@dataclass
class WithSecrets(TrainingArguments):
    secret_key: str = "hush"
    HF_TOKEN: str = "hush"
    accessKeyId: str = "hush"
    corpus: str = "https://me:hush@example.org/corpus?signature=hush"
    storage: dict = field(default_factory=lambda: {"Password": "hush", "region": "north"})
    text_key: str = "content"


def test_credentials_stay_out_of_files_and_logs(tmp_path, log):
    logging.getLogger("PaddleNLP").setLevel(logging.DEBUG)
    options = {"arguments": WithSecrets, "model": models.llama, "data": data.Tokens}
    run(tmp_path / "out", max_steps=1, **options)
    options |= {"report_to": "visualdl", "logging_dir": str(tmp_path / "reports")}
    trainer = run(tmp_path / "out", "auto", max_steps=2, corpus="s3://me:hush@other", **options).trainer
    trainer.save_model(str(tmp_path / "model"))
    args = trainer.args
    args.print_config()
    last = tmp_path / "out/checkpoint-2"
    command = [
        sys.executable,
        "-m",
        "paddle_resume",
        "export",
        last,
        tmp_path / "export",
        "--format",
        "unified",
    ]
    subprocess.run(command, check=True, timeout=60)

    assert (tmp_path / "model/training_args.bin").exists()
    assert any(b"text_key" in path.read_bytes() for path in tmp_path.glob("reports/*"))
    assert any("text_key" in line for line in log)
    assert [line for line in [*log, str(args), repr(args)] if "hush" in line] == []
    assert [path for path in tmp_path.rglob("*") if path.is_file() and b"hush" in path.read_bytes()] == []
    saved = paddle.load(str(tmp_path / "export/training_args.bin"))
    assert (saved.text_key, saved.storage, saved.corpus) == ("content", {"region": "north"}, "s3://***@other")
    assert (args.secret_key, args.storage["Password"]) == ("hush", "hush")
