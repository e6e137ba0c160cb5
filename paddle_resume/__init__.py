"""This package gives the Trainer of PaddleNLP and PaddleFormers exact, elastic and atomic checkpoints."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from paddle_resume import installed
from paddle_resume.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    DamagedCheckpointError,
    Diverged,
    IncompatibleCheckpointError,
    InstallError,
    MirrorError,
    Preempted,
    SaveError,
    UnreadableCheckpointError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from paddle_resume.manager.selection import get_last_checkpoint
    from paddle_resume.reader import CheckpointReader, open_checkpoint
    from paddle_resume.sharding_io import Restored, Saved, ShardingIO
    from paddle_resume.state.places import declare_experts
    from paddle_resume.state.splits import declare_split
    from paddle_resume.trainer.arguments import ResumeArguments
    from paddle_resume.trainer.mixin import ResumeMixin
    from paddle_resume.trainer.stand_ins import Trainer, TrainingArguments

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "CheckpointNotFoundError",
    "CheckpointReader",
    "DamagedCheckpointError",
    "Diverged",
    "IncompatibleCheckpointError",
    "InstallError",
    "MirrorError",
    "Preempted",
    "Restored",
    "ResumeArguments",
    "ResumeMixin",
    "SaveError",
    "Saved",
    "ShardingIO",
    "Trainer",
    "TrainingArguments",
    "UnreadableCheckpointError",
    "UnsupportedError",
    "declare_experts",
    "declare_split",
    "get_last_checkpoint",
    "open_checkpoint",
]

# Importing Paddle takes seconds, and looking at a checkpoint does not need it.
_HOMES = {
    "CheckpointReader": "reader",
    "Restored": "sharding_io",
    "ResumeArguments": "trainer.arguments",
    "ResumeMixin": "trainer.mixin",
    "Saved": "sharding_io",
    "ShardingIO": "sharding_io",
    "Trainer": "trainer.stand_ins",
    "TrainingArguments": "trainer.stand_ins",
    "declare_experts": "state.places",
    "declare_split": "state.splits",
    "get_last_checkpoint": "manager.selection",
    "open_checkpoint": "reader",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _HOMES[name].startswith(("sharding_io", "state", "trainer")):
        installed.require_paddle()
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
