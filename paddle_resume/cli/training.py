"""This module is the `train` command. It checks what it can without Paddle, and then becomes the job's launcher."""

import os
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from paddle_resume import installed
from paddle_resume.errors import CheckpointError, InstallError

MAX_BYTES = 1 << 20


def train(settings: Path, overrides: Sequence[str]) -> NoReturn:
    if settings.suffix not in (".yaml", ".yml", ".json"):
        raise CheckpointError(f"A job's file must end in .yaml, .yml or .json, and {settings} does not. Rename it.")
    if settings.stat().st_size > MAX_BYTES:
        raise CheckpointError(f"{settings} is larger than {MAX_BYTES:,} bytes. Pass the file with the job's settings.")
    if odd := next((word for word in overrides if "=" not in word or word.startswith("-")), None):
        raise CheckpointError(f"{odd!r} is not an override. Write it as KEY=VALUE, such as max_steps=100.")
    installed.require_paddle()
    if find_spec("paddleformers") is None:
        raise InstallError(f"This command needs PaddleFormers. Run {installed.command('paddleformers')}.")
    words = [sys.executable, "-m", "paddle_resume.formers.launching", "train", str(settings), *overrides]
    os.execv(sys.executable, words)
