"""The Trainer with --checkpoint_mirror, against a real S3 server."""

import json
import threading
import time
from pathlib import Path

import pytest
from paddlenlp.trainer import PdArgumentParser, TrainerCallback

from paddle_resume import MirrorError, TrainingArguments
from paddle_resume.distributed.fleet import ranks
from paddle_resume.storage.uploader import Uploader
from tests.kit import runs, s3, stores
from tests.kit.forks import attempt, on_ranks
from tests.kit.preempting import at, stopped

SHORT = {"max_steps": 6, "save_steps": 2}


class StopAt4(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop = state.global_step == 4


def lose_the_machine(folder, port, url):
    options = SHORT | {"sharding": "stage1", "use_async_save": True, "save_total_limit": 1}
    with s3.pointed_at(port):
        unbroken = runs.run(folder / "unbroken", **options)
        options["checkpoint_mirror"] = url
        runs.run(folder / "lost", "auto", init_seed=0, callbacks=[StopAt4], **options)
        # What other ranks do while rank 0 downloads shows in the count of their collectives.
        gather = ranks.gather
        ranks.gather = lambda value: (value is False and (folder / "polled").touch()) or gather(value)
        resumed = runs.run(folder / "empty", "auto", **options)
        options |= {"checkpoint_mirror": "s3://misspelt/run"}
        return unbroken, resumed, attempt(lambda: runs.run(folder / "stopped", "auto", **options))


def test_two_ranks_resume_bit_for_bit_onto_an_empty_disk(tmp_path, store):
    polled = []

    def slow(method, key, environ):
        if method == "GET" and key.endswith(".safetensors") and not polled:
            (tmp_path / "polled").unlink(missing_ok=True)
            polled.append(any(threading.Event().wait(0.02) or (tmp_path / "polled").exists() for _ in range(6000)))

    store.hook = slow
    for unbroken, resumed, error in on_ranks(2, lose_the_machine, tmp_path, store.port, store.url):
        runs.assert_exact(resumed, unbroken, 4)
        assert error.startswith("MirrorError")
        assert "training does not start" in error
    assert polled == [True]
    assert runs.names_in(tmp_path / "stopped") == []
    assert store.folders() == runs.names_in(tmp_path / "empty") == ["checkpoint-6"]
    saved = store.files("checkpoint-6")
    assert saved == s3.files(tmp_path / "empty/checkpoint-6")
    assert not [name for name, data in saved.items() if s3.KEY.encode() in data or s3.SECRET.encode() in data]


def test_training_goes_on_past_a_hung_store_and_a_restart_uploads(tmp_path, store):
    released = store.hold(lambda method, key: method == "PUT")[1]
    result = runs.build(tmp_path, checkpoint_mirror=store.url, checkpoint_mirror_timeout=0.01, **SHORT)
    with pytest.raises(MirrorError, match=f"checkpoint-6 is saved, but did not reach {store.url}.* only slow"):
        result.trainer.train()
    assert [step for step, *_ in result.steps] == [1, 2, 3, 4, 5, 6]
    released.set()
    s3.wait_for_uploads()
    assert runs.run(tmp_path, "auto", checkpoint_mirror=store.url, **SHORT).steps == []
    assert (store.folders(), store.files("checkpoint-6")) == (["checkpoint-6"], s3.files(tmp_path / "checkpoint-6"))


def test_a_store_that_refuses_is_not_blamed_on_the_timeout(tmp_path, store, monkeypatch):
    def refuse(method, key, environ):
        if method == "PUT":
            raise s3.Refusal(400, "InvalidArgument", "not like this")

    # The wait ends with the first refusal, however long that takes.
    monkeypatch.setattr(Uploader, "wait", lambda self, seconds: time.sleep(0.01) or self.status().failures > 0)
    store.hook = refuse
    with pytest.raises(MirrorError, match="not like this") as raised:
        runs.run(tmp_path, checkpoint_mirror=store.url, max_steps=2, save_steps=2)
    assert "timeout" not in str(raised.value).replace(str(tmp_path), "")


def test_a_preempted_run_waits_for_its_upload_and_keeps_its_status_without_the_store(tmp_path, store, log):
    options = {"save_strategy": "no", "save_on_signal": True, "checkpoint_mirror": store.url}
    assert stopped(tmp_path, "auto", callbacks=[at("on_step_end", 1)], **options) == 1
    assert store.files("checkpoint-1") == s3.files(tmp_path / "checkpoint-1")
    store.go_away()
    assert stopped(tmp_path, "auto", callbacks=[at("on_step_end", 2)], checkpoint_mirror_timeout=0.01, **options) == 2
    assert any(line.startswith("ERROR") and "checkpoint-2 is saved, but did not reach" in line for line in log)


def test_the_best_checkpoint_comes_along_and_a_url_can_be_resumed(tmp_path, store):
    options = SHORT | {"evaluation_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    options |= {"metric_for_best_model": "loss", "greater_is_better": True}
    unbroken = runs.run(tmp_path / "unbroken", **options)
    assert Path(unbroken.trainer.state.best_model_checkpoint).name == "checkpoint-2"
    store.copy_in(*runs.checkpoints(tmp_path / "unbroken")[:2])
    runs.assert_exact(runs.run(tmp_path / "by-url", f"{store.url}/checkpoint-4/", **options), unbroken, 4)
    resumed = runs.run(tmp_path / "auto", True, checkpoint_mirror=store.url, save_total_limit=2, **options)
    runs.assert_exact(resumed, unbroken, 4)
    assert store.folders() == ["checkpoint-2", "checkpoint-6"]


def test_a_save_after_training_is_uploaded_and_numbered_after_the_store(tmp_path, store):
    store.copy_in(stores.save(tmp_path / "old", 6, sequence=3))
    trainer = runs.run(tmp_path / "new", checkpoint_mirror=store.url, max_steps=3, save_steps=2).trainer
    trainer._save_checkpoint(trainer.model)
    assert store.files("checkpoint-3") == s3.files(tmp_path / "new/checkpoint-3")
    assert json.loads(store.read("checkpoint-3/manifest.json"))["sequence"] == 5


@pytest.mark.parametrize(
    ("flag", "value", "reason"),
    [
        ("--checkpoint_mirror", "s3://key:hush@bucket/run", "credentials"),
        ("--resume_from_checkpoint", "s3://key:hush@bucket/run", "credentials"),
        ("--output_dir", "s3://key:hush@bucket/run", "as --checkpoint_mirror"),
        ("--checkpoint_mirror_timeout", "nan", "positive number"),
    ],
)
def test_a_bad_flag_is_refused_before_anything_can_print_it(tmp_path, flag, value, reason):
    with pytest.raises(MirrorError, match=f"{flag} .*{reason}") as raised:
        PdArgumentParser(TrainingArguments).parse_args_into_dataclasses(["--output_dir", str(tmp_path), flag, value])
    assert "hush" not in str(raised.value)
