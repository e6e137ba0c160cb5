"""What a value of resume_from_checkpoint asks for."""

import os
from pathlib import Path
from typing import NamedTuple

from paddle_resume.errors import CheckpointError
from paddle_resume.manager.catalog import clean_path


class ResumeRequest(NamedTuple):
    path: Path | None  # None: start fresh
    missing_ok: bool = False

    def __str__(self) -> str:
        return "a fresh start" if self.path is None else f'"auto" in {self.path}' if self.missing_ok else str(self.path)


def word(value: str) -> str:
    """Return a flag's value without what an editor or a shell may have added, in lower case."""
    return value.replace("\ufeff", "").strip().lower()


def parse(value: object, output_dir: str | os.PathLike[str]) -> ResumeRequest:
    if value is None or isinstance(value, bool):
        value = str(value)
    if isinstance(value, str):
        if word(value) in ("", "false", "none"):
            return ResumeRequest(None)
        if word(value) in ("auto", "true"):
            return ResumeRequest(Path(output_dir).expanduser(), missing_ok=word(value) == "auto")
    if not isinstance(value, str | os.PathLike):
        raise CheckpointError(
            f"resume_from_checkpoint is {value!r}. Pass a checkpoint's or a run's folder, \"auto\", true or false."
        )
    return ResumeRequest(clean_path(value))
