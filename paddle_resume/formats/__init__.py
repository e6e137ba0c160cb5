"""This package turns the files of a checkpoint's folder into pieces of tensors, and back. It needs no Paddle.

Each way of laying a folder out is a `Format`. A new one is a subclass, and an entry in `FORMATS`.
"""

from pathlib import Path

from paddle_resume.core import names
from paddle_resume.core.info import CheckpointInfo
from paddle_resume.formats.base import Contents, Findings, Format, Meter, list_folder, silent
from paddle_resume.formats.native import NATIVE
from paddle_resume.formats.stock import STOCK, WEIGHTS
from paddle_resume.formats.stock.files import TRAINER_STATES, has_more_than_weights, only_weights
from paddle_resume.formats.stock.values import read_trainer_state

__all__ = [
    "FORMATS",
    "NATIVE",
    "STOCK",
    "TRAINER_STATES",
    "WEIGHTS",
    "describe",
    "detect",
    "has_more_than_weights",
    "list_contents",
    "list_folder",
    "only_weights",
    "read_trainer_state",
    "verify",
]

FORMATS: tuple[Format, ...] = (NATIVE, STOCK, WEIGHTS)


def detect(folder: Path) -> Format | None:
    """Return the first format that claims the folder."""
    return next((each for each in FORMATS if each.claims(folder)), None)


def describe(folder: Path) -> CheckpointInfo:
    """Describe a folder in any format. If none claims it, only its name is known."""
    if found := detect(folder):
        return found.describe(folder)
    return CheckpointInfo(folder, folder.name, step=names.step_of(folder.name))


def list_contents(folder: Path) -> Contents:
    """List the tensors of a folder in any format. If none claims it, list what its unfinished save has left."""
    return (detect(folder) or WEIGHTS).list_contents(folder)


def verify(folder: Path, meter: Meter = silent, *, finite: bool = False) -> Findings:
    """Verify a folder in any format. If none claims it, check whatever weights its unfinished save has left."""
    return (detect(folder) or WEIGHTS).verify(folder, meter, finite=finite)
