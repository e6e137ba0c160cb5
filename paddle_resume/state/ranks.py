"""How ranks talk: only from the main thread, and so that one's failure is everyone's."""

import contextlib
from collections.abc import Iterator
from typing import TypeVar

import paddle.distributed as dist

from paddle_resume.errors import CheckpointError, DamagedCheckpointError

T = TypeVar("T")


def rank() -> int:
    return int(dist.get_rank())


def world_size() -> int:
    return int(dist.get_world_size())


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    if world_size() == 1:
        return [value]
    values: list[T] = []
    dist.all_gather_object(values, value)
    return values


@contextlib.contextmanager
def together() -> Iterator[None]:
    """If the block raises on any rank, raise on all. The block itself must run no collective."""
    error = None
    try:
        yield
    except Exception as raised:
        error = raised
    reports = gather(None if error is None else _report(error))
    failures = [(index, report) for index, report in enumerate(reports) if report]
    if not failures:
        return
    # Damage lets the caller try another checkpoint, so any other failure takes precedence.
    index, (kind, message) = min(failures, key=lambda failure: failure[1][0] is DamagedCheckpointError)
    if error is not None and (index == rank() or _report(error) == (kind, message)):
        raise error
    raise kind(f"On rank {index}: {message}") from error


def _report(error: Exception) -> tuple[type[CheckpointError], str]:
    if isinstance(error, CheckpointError):
        return type(error), str(error)
    return CheckpointError, f"{type(error).__name__}: {error}"
