"""Which host `paddle_resume.Trainer` builds on, and what a user is told who lacks something."""

from types import SimpleNamespace

import pytest

import paddle_resume
from paddle_resume import InstallError, installed

pytestmark = pytest.mark.quick


@pytest.fixture
def having(monkeypatch):
    def have(*packages, asked=""):
        monkeypatch.setenv("PADDLE_RESUME_HOST", asked)
        monkeypatch.setattr(installed, "find_spec", dict.fromkeys(packages, SimpleNamespace(origin="there")).get)

    return have


@pytest.mark.parametrize(
    ("packages", "asked", "chosen"),
    [
        (["paddlenlp"], "", "paddlenlp"),
        (["paddleformers"], "", "paddleformers"),
        (["paddleformers", "paddlenlp"], "", "paddlenlp"),
        (["paddleformers", "paddlenlp"], " PaddleFormers", "paddleformers"),
    ],
)
def test_the_variable_chooses_and_otherwise_paddlenlp_comes_first(having, packages, asked, chosen):
    having(*packages, asked=asked)
    assert installed.default_host() == chosen


@pytest.mark.parametrize(
    ("packages", "asked", "message"),
    [
        ([], "", r'neither is installed. Run pip install "\.\[paddlenlp\]"'),
        (["paddlenlp"], "paddleformers", r'not installed. Run pip install "\.\[paddleformers\]"'),
        (["paddlenlp"], "torch", "the hosts are paddlenlp and paddleformers"),
    ],
)
def test_a_missing_host_is_an_error_with_a_way_out(having, packages, asked, message):
    having(*packages, asked=asked)
    with pytest.raises(InstallError, match=message):
        installed.default_host()


@pytest.mark.parametrize("name", ["Trainer", "ResumeMixin", "ShardingIO", "declare_split"])
def test_without_paddle_the_error_says_what_to_install(having, name):
    having("paddlenlp")
    with pytest.raises(ImportError, match="paddlepaddle or paddlepaddle-gpu"):
        getattr(paddle_resume, name)
    assert callable(paddle_resume.get_last_checkpoint)
