"""A host that is untested, lacks a hook, or is mixed up with the other. tests/hosts has the real other hosts."""

import inspect
import pickle
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import paddle
import paddlenlp
import pytest
from paddle.io.dataloader import dataloader_iter
from paddlenlp import trainer as stock
from paddlenlp.data import DistDataLoader
from paddlenlp.datasets import IterDataset

from paddle_resume import InstallError, ResumeArguments, ResumeMixin, Trainer, TrainingArguments, UnsupportedError
from paddle_resume.state import rng
from paddle_resume.trainer import hosts
from tests.kit import models
from tests.kit.runs import build, run


@pytest.mark.parametrize(
    ("package", "version", "found"),
    [
        (paddlenlp, "3.1.0", "3.1.0 on 3.3.1"),
        (paddlenlp, "3.0.0b4.post20261227", "3.0.0b4.post20261227 on 3.3.1"),
        (paddlenlp, "3.0.0b4.post", None),
        (paddle, "3.0.0", "3.0.0b4 on 3.0.0"),
        (paddle, "3.3.1", None),
    ],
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


def rewritten(method, old, new):
    """Return the method as a later version might have it."""
    source, names = textwrap.dedent(inspect.getsource(method)), {}
    assert old in source
    exec(source.replace(old, new), dict(inspect.unwrap(method).__globals__), names)
    return names[method.__name__]


@pytest.mark.parametrize(
    ("method", "old", "new", "named"),
    [
        ("_inner_training_loop", "range(epochs_trained, num_train_epochs)", "count()", "range(num_train_epochs)"),
        ("_inner_training_loop", "tr_loss", "running_loss", "the variable tr_loss"),
        ("_inner_training_loop", "len_dataloader", "batches", "Trainer._inner_training_loop(args, model,"),
        ("__init__", "AsyncSaver", "SaverPool", "AsyncSaver in Trainer.__init__"),
        ("_save", "paddle.save(self.args", "save(self.args", "paddle.save(self.args) in Trainer._save"),
    ],
)
def test_a_trainer_on_which_a_trick_would_not_work_is_refused_by_name(method, old, new, named):
    later = type("Trainer", (), vars(stock.Trainer) | {method: rewritten(getattr(stock.Trainer, method), old, new)})
    with pytest.raises(InstallError, match=r"PaddleNLP 3\.0\.0b4 lacks") as refusal:
        type("Mine", (ResumeMixin, later), {})
    assert named in str(refusal.value)


def test_a_method_that_a_script_has_patched_is_not_taken_for_another_version():
    patched = type("Trainer", (), vars(stock.Trainer) | {"_save": lambda self, *args, **kwargs: None})
    assert issubclass(type("Mine", (ResumeMixin, patched), {}), patched)


def test_a_stream_that_skips_in_another_way_is_refused(monkeypatch):
    later = type("IterDataset", (), {"skip": rewritten(IterDataset.skip, "self.data", "self.source")})
    monkeypatch.setattr("paddlenlp.datasets.dataset.IterDataset", later)
    with pytest.raises(InstallError, match=r"lacks an IterDataset\.skip"):
        type("Mine", (ResumeMixin, stock.Trainer), {})


def test_a_distributed_loader_that_is_made_in_another_way_is_refused(tmp_path, monkeypatch):
    init = rewritten(inspect.unwrap(DistDataLoader.__init__), "paddle.io.DataLoader(", "make_loader(")
    monkeypatch.setattr("paddlenlp.data.DistDataLoader", type("DistDataLoader", (), {"__init__": init}))
    args = TrainingArguments(str(tmp_path), device="cpu", report_to="none")
    args.distributed_dataloader = True
    with pytest.raises(InstallError, match=r"lacks the call of paddle\.io\.DataLoader in DistDataLoader"):
        Trainer(model=models.Smooth(), args=args)


def test_a_paddle_that_starts_its_workers_in_another_way_is_refused(tmp_path, monkeypatch):
    kind = dataloader_iter._DataLoaderIterMultiProcess
    monkeypatch.setattr(kind, "_init_workers", rewritten(kind._init_workers, "_worker_loop", "_work"))
    with pytest.raises(InstallError, match=r"Paddle 3\.3\.1 lacks a _DataLoaderIterMultiProcess\._init_workers"):
        run(tmp_path, save_on_signal=True)


@pytest.mark.parametrize(("version", "extra"), [("2.8.1", "paddlenlp2"), ("3.0.0b4", "paddlenlp")])
def test_a_host_that_does_not_import_is_offered_the_extra_for_its_version(monkeypatch, version, extra):
    monkeypatch.setitem(sys.modules, "paddlenlp.trainer", None)
    monkeypatch.setattr("importlib.metadata.version", lambda package: version)
    with pytest.raises(InstallError, match=rf"does not import.*\[{extra}\]"):
        hosts.default_module()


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
    generator.set_state(rng.from_plain((5, 0, b""), generator.get_state()))
    assert paddle.rand([4]).tolist() == expected
