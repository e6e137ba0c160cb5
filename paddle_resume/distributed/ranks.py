"""How ranks talk: only from the main thread, and so that one's failure is everyone's."""

import contextlib
import pickle
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import paddle
import paddle.distributed as dist
import xxhash

from paddle_resume.errors import CheckpointError, DamagedCheckpointError

T = TypeVar("T")

_LENGTH = struct.Struct("<Q")
_SHORT = 504  # a value of up to this many bytes travels with its length


def rank() -> int:
    return int(dist.get_rank())


def world_size() -> int:
    return int(dist.get_world_size())


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank. Paddle's all_gather_object takes two rounds and a copy for each rank."""
    if world_size() == 1:
        return [value]
    body = pickle.dumps(value)
    heads = _all_gather(_LENGTH.pack(len(body)) + body[:_SHORT], _LENGTH.size + _SHORT)
    lengths = [_LENGTH.unpack_from(head)[0] for head in heads]
    bodies = [head[_LENGTH.size :] for head in heads] if max(lengths) <= _SHORT else _all_gather(body, max(lengths))
    return [pickle.loads(sent) for sent in bodies]


def _all_gather(message: bytes, size: int) -> list[memoryview]:
    received = paddle.empty([world_size() * size], "uint8")
    dist.stream.all_gather(received, paddle.to_tensor(np.frombuffer(message.ljust(size, b"\0"), np.uint8)))
    return [row.data for row in received.numpy().reshape(-1, size)]


def from_first(compute: Callable[[], T]) -> T:
    return from_rank(0, compute)


def from_rank(source: int, compute: Callable[[], T]) -> T:
    """What `compute` returns on one rank, on every rank. A gather would pad each rank's message to its length."""
    sent: list[Any] = [None]
    with together():
        if rank() == source:
            sent[0] = compute()
    if world_size() > 1:
        dist.broadcast_object_list(sent, source)
    value: T = sent[0]
    return value


def gather_distinct(blobs: Iterable[bytes]) -> list[list[bytes]]:
    """Every rank's blobs, which must differ from each other, on every rank. One that many ranks have travels once."""
    own: dict[bytes, bytes] = {}

    def collect() -> list[bytes]:
        own.update((xxhash.xxh3_128_digest(blob), blob) for blob in blobs)
        return list(own)

    digests = gathered(collect)
    for earlier in digests[: rank()]:
        for digest in earlier:
            own.pop(digest, None)
    known = {digest: blob for sent in gather(own) for digest, blob in sent.items()}
    return [[known[digest] for digest in held] for held in digests]


def gathered(compute: Callable[[], T]) -> list[T]:
    """What `compute` returns on every rank. If it raises on any, raise on all. It must run no collective itself."""
    try:
        value = compute()
    except Exception as error:
        return _agreed(None, error)
    return _agreed(value, None)


@contextlib.contextmanager
def together() -> Iterator[None]:
    """If the block raises on any rank, raise on all. The block itself must run no collective."""
    error = None
    try:
        yield
    except Exception as raised:
        error = raised
    _agreed(None, error)


def _agreed(value: Any, error: Exception | None) -> list[Any]:
    values, reports = zip(*gather((value, None if error is None else _report(error))), strict=True)
    failures = [(index, report) for index, report in enumerate(reports) if report]
    if not failures:
        return list(values)
    # Damage lets the caller try another checkpoint, so any other failure takes precedence.
    index, (kind, message) = min(failures, key=lambda failure: failure[1][0] is DamagedCheckpointError)
    if error is not None and (index == rank() or _report(error) == (kind, message)):
        raise error
    raise kind(f"On rank {index}: {message}") from error


def _report(error: Exception) -> tuple[type[CheckpointError], str]:
    if isinstance(error, CheckpointError):
        return type(error), str(error)
    return CheckpointError, f"{type(error).__name__}: {error}"
