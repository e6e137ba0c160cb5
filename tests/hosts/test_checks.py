"""A host that is untested, lacks a hook, or is mixed up with the other. tests/hosts has the real other hosts."""

import pickle
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import paddle
import paddlenlp
import pytest
from paddlenlp import trainer as stock

from paddle_resume import InstallError, ResumeArguments, ResumeMixin, Trainer, TrainingArguments, UnsupportedError
from paddle_resume.state import engines
from paddle_resume.trainer.hosts import matching
from tests.kit import models
from tests.kit.runs import build


@pytest.mark.parametrize(
    ("package", "version", "found"),
    [(paddlenlp, "3.1.0", "3.1.0 on 3.3.1"), (paddle, "3.0.0", "3.0.0b4 on 3.0.0"), (paddle, "3.3.1", None)],
)
def test_an_untested_version_gets_one_warning(tmp_path, monkeypatch, log, package, version, found):
    monkeypatch.setattr(package, "__version__", version)
    build(tmp_path)
    build(tmp_path)
    warnings = [message for message in log if "is tested with PaddleNLP 3.0.0b4 on Paddle 3.3.1" in message]
    assert [f"this is {found}." in message for message in warnings] == [True] * bool(found)


@pytest.mark.parametrize("hook", ["_inner_training_loop", "_maybe_log_save_evaluate"])
def test_a_missing_hook_is_an_error_that_says_what_to_install(hook):
    older = type("Trainer", (), {name: value for name, value in vars(stock.Trainer).items() if name != hook})
    with pytest.raises(InstallError, match=rf"lacks Trainer\.{hook}\b[^.]*\. Install paddlenlp==3.0.0b4"):
        type("Mine", (ResumeMixin, older), {})


@pytest.mark.parametrize(("version", "extra"), [("2.8.1", "paddlenlp2"), ("3.0.0b4", "paddlenlp")])
def test_a_host_that_does_not_import_is_offered_the_extra_for_its_version(monkeypatch, version, extra):
    monkeypatch.setitem(sys.modules, "paddlenlp.trainer", None)
    monkeypatch.setattr(matching.metadata, "version", lambda package: version)
    with pytest.raises(InstallError, match=rf"does not import.*\[{extra}\]"):
        matching.default_module()


def test_the_other_hosts_arguments_are_refused_and_its_model_gets_a_warning(tmp_path, monkeypatch, log):
    monkeypatch.setitem(sys.modules, "paddleformers", SimpleNamespace(__version__="1.2.0"))
    theirs = {"__module__": "paddleformers.somewhere"}
    with pytest.raises(UnsupportedError, match="is PaddleNLP's, and its arguments are PaddleFormers's"):
        Trainer(model=models.Smooth(), args=type("TrainingArguments", (), theirs)())
    build(tmp_path, model=type("PretrainedModel", (models.Smooth,), theirs))
    assert any("the model is PaddleFormers's" in message for message in log)


def test_a_scripts_own_default_for_use_async_save_stays():
    @dataclass
    class Theirs(stock.TrainingArguments):
        use_async_save: bool = True

    assert dataclass(type("Mine", (ResumeArguments, Theirs), {})).use_async_save is True


def test_the_flags_of_an_earlier_checkpoint_still_unpickle():
    path = Path(__file__).parents[1] / "fixtures/format-1/sharded/checkpoint-2/training_args.bin"
    assert type(pickle.loads(path.read_bytes())) is TrainingArguments


def test_a_generator_that_paddle_2_saved_without_its_engine_starts_from_its_seed():
    generator = paddle.seed(5)
    expected = paddle.rand([4]).tolist()
    generator.set_state(engines.native((5, 0, b""), generator.get_state()))
    assert paddle.rand([4]).tolist() == expected
