"""This module defines the errors that the package raises."""

from collections.abc import Iterable


class CheckpointError(Exception):
    """Anything that goes wrong with a checkpoint. The message names the cause and the way out."""


class CheckpointNotFoundError(CheckpointError):
    """The path holds no checkpoint."""


class DamagedCheckpointError(CheckpointError):
    """A file is missing, unreadable or not what the manifest says."""


class IncompatibleCheckpointError(CheckpointError):
    """The checkpoint is intact, but does not fit this model, optimizer, data or release."""


class InstallError(CheckpointError, ImportError):
    """Paddle or the host is missing, or is a version that cannot be used."""


class MirrorError(CheckpointError):
    """The object store cannot be used, or lacks the last checkpoint. Those on the disk are intact."""


class SaveError(CheckpointError):
    """A save did not commit. Earlier checkpoints are intact."""


class UnsupportedError(CheckpointError):
    """The run uses something whose state cannot be saved correctly."""


class Preempted(SystemExit):
    """train() has saved and stopped before the run's end. It is no `Exception`, so that no script takes it for done."""

    STATUS = 75  # EX_TEMPFAIL: try again later

    def __init__(self, step: int) -> None:
        super().__init__(self.STATUS)
        self.step = step


def unsupported(what: str, advice: str = "Run without it, or with the stock Trainer.") -> UnsupportedError:
    return UnsupportedError(f"paddle_resume cannot checkpoint {what}. {advice}")


def listed(names: Iterable[object], most: int = 8) -> str:
    """Join names for a message: "a, b and 3 more"."""
    words = [str(name) for name in names]
    if len(words) > most:
        words[most:] = [f"{len(words) - most} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
