"""This module finds out what is installed, and tells a user how to get what is missing."""

import os
from importlib.util import find_spec

from paddle_resume.errors import InstallError, listed
from paddle_resume.lineage import PACKAGES

CHOICE = "PADDLE_RESUME_HOST"


def command(extra: str) -> str:
    # The package is on no index, so its bare name must never be offered to pip.
    return f'pip install ".[{extra}]" in a clone of paddle_resume'


def require_paddle() -> None:
    if find_spec("paddle") is None:
        raise InstallError(
            "paddle_resume needs Paddle to train, and it is not installed. Install the build for your machine "
            f"(paddlepaddle or paddlepaddle-gpu), or run {command('cpu')}, which also brings PaddleNLP."
        )


def default_host() -> str:
    """Return the package that `paddle_resume.Trainer` builds on. The order of a script's imports does not matter."""
    asked = os.environ.get(CHOICE, "").strip().lower()
    if asked and asked not in PACKAGES:
        raise InstallError(f"{CHOICE} is {asked!r}, and the hosts are {listed(PACKAGES)}. Name one, or unset it.")
    for package in [asked] if asked else PACKAGES:
        # A folder of that name in the working directory has no origin.
        if (spec := find_spec(package)) and spec.origin:
            return package
    if asked:
        raise InstallError(f"{CHOICE} asks for {asked}, which is not installed. Run {command(asked)}.")
    raise InstallError(
        "paddle_resume's Trainer builds on that of PaddleNLP or PaddleFormers, and neither is installed. "
        f'Run {command("paddlenlp")}, or ".[paddleformers]".'
    )
