"""This module defines the errors that the package raises."""

from collections.abc import Iterable


class CheckpointError(Exception):
    """Anything that goes wrong with a checkpoint. The message names the cause and the way out."""


class CheckpointNotFoundError(CheckpointError):
    """The path holds no checkpoint."""


class DamagedCheckpointError(CheckpointError):
    """A file is missing, or is not what the manifest says."""


class UnreadableCheckpointError(CheckpointError):
    """The system failed to read a file, or a link leads nowhere. The checkpoint itself may well be intact."""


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


class Diverged(SystemExit):
    """train() has stopped because the run diverged. It would do so again, so no scheduler should requeue it."""

    STATUS = 65  # EX_DATAERR

    def __init__(self, step: int, checkpoint: str | None, message: str) -> None:
        super().__init__(self.STATUS)
        self.step = step
        self.checkpoint = checkpoint  # the last good one
        self._message = message

    def __str__(self) -> str:
        return self._message


def unsupported(what: str, advice: str = "Run without it, or with the stock Trainer.") -> UnsupportedError:
    return UnsupportedError(f"paddle_resume cannot checkpoint {what}. {advice}")


def read_failure(path: object, error: OSError) -> CheckpointError:
    """Return the error for a failed read. Only a file that is not there is damage."""
    if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
        return DamagedCheckpointError(f"{path} is missing.")
    return UnreadableCheckpointError(f"{path} cannot be read: {error.strerror or error}.")


def listed(names: Iterable[object], most: int = 8) -> str:
    """Join names for a message: "a, b and 3 more"."""
    words = [str(name) for name in names]
    if len(words) > most:
        words[most:] = [f"{len(words) - most} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
