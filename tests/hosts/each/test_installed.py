"""The package as pip installed it. scripts/test_hosts.sh and scripts/test_install.sh run this outside the checkout."""

import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import paddle_resume
from paddle_resume.trainer import hosts
from tests.kit import hosted
from tests.kit.runs import assert_exact, run, warnings_into


def test_the_installed_copy_is_under_test_and_has_its_type_marker():
    package = Path(paddle_resume.__file__).parent
    assert package.parent == Path(sysconfig.get_path("purelib"))
    assert (package / "py.typed").is_file()


def test_only_an_extra_asks_for_paddle_or_a_host():
    always = [each.name for each in map(Requirement, metadata.requires("paddle_resume")) if each.marker is None]
    assert "msgspec" in always
    assert not [name for name in always if name.startswith("paddle")]


def test_a_bare_install_takes_no_ml_dtypes_that_asks_for_numpy_2():
    (wanted,) = (each for each in map(Requirement, metadata.requires("paddle_resume")) if each.name == "ml_dtypes")
    assert list(wanted.specifier.filter(["0.5.4", "0.6.0", "0.7.0"])) == ["0.5.4"]


def test_it_trains_and_resumes_and_the_command_finds_both_ends_equal(tmp_path):
    unbroken = run(tmp_path / "unbroken", max_steps=4, save_steps=2)
    resumed = run(tmp_path / "resumed", tmp_path / "unbroken/checkpoint-2", max_steps=4, save_steps=2)
    assert_exact(resumed, unbroken, 2)

    def command(*words):
        program = Path(sysconfig.get_path("scripts"), "paddle-resume")
        return subprocess.run([program, *words], cwd=tmp_path, timeout=60, check=False).returncode

    assert command("verify", "resumed") == 0
    assert command("diff", "unbroken/checkpoint-4", "resumed/checkpoint-4") == 0
    assert command("diff", "unbroken/checkpoint-2", "resumed/checkpoint-4") == 1


BESIDE_PADDLENLP = """
import os
from paddleformers import trainer as stock
import paddle_resume

class Mine(paddle_resume.ResumeMixin, stock.Trainer): ...

try:
    paddle_resume.Trainer
except paddle_resume.InstallError as error:
    print(error)
os.environ["PADDLE_RESUME_HOST"] = "paddleformers"
assert issubclass(paddle_resume.Trainer, stock.Trainer)
assert issubclass(paddle_resume.TrainingArguments, stock.TrainingArguments)
"""


@pytest.mark.skipif(not hosted.IS_FORMERS, reason="PaddleNLP wins anyway")
def test_beside_a_broken_paddlenlp_the_mixin_works_and_the_variable_chooses(tmp_path):
    (tmp_path / "paddlenlp").mkdir()
    (tmp_path / "paddlenlp/__init__.py").write_text("raise ImportError('no download in aistudio_sdk')")
    with (tmp_path / "output").open("w") as output:
        subprocess.run([sys.executable, "-c", BESIDE_PADDLENLP], cwd=tmp_path, stdout=output, timeout=120, check=True)
    said = (tmp_path / "output").read_text()
    assert "paddlenlp is installed, but does not import: no download in aistudio_sdk" in said
    assert "set PADDLE_RESUME_HOST" in said


def test_the_versions_are_those_that_the_adapter_calls_tested():
    adapter = hosts.adapter_for(hosted.PACKAGE)
    assert metadata.version(hosted.PACKAGE) == adapter.tested
    assert metadata.version("paddlepaddle") == adapter.tested_paddle
    hosts._warn_once.cache_clear()
    with warnings_into(said := []):
        hosts.warn_untested(adapter)
    assert said == []
