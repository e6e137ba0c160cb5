"""This module locks a run's folder, so that only one job saves to it."""

import contextlib
import errno
import fcntl
import os
import socket
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from paddle_resume.core import names
from paddle_resume.errors import SaveError
from paddle_resume.log import logger

# A scheduler may start the next job while the last one is still dying.
PATIENCE_SECONDS = 5.0

# Nested holders in one process share the first one's descriptor.
_holders: Counter[Path] = Counter()
_descriptors: dict[Path, int] = {}


def _forget() -> None:
    """Close the locks in a forked child, so that a loader's worker does not keep them after its job was killed."""
    while _descriptors:
        os.close(_descriptors.popitem()[1])
    _holders.clear()


os.register_at_fork(after_in_child=_forget)


@contextlib.contextmanager
def locked(run: Path, advice: str) -> Iterator[None]:
    """Hold the lock, which ends with the process. It is a flock, since reading the file would end a POSIX lock."""
    run.mkdir(parents=True, exist_ok=True)
    path = run.resolve() / names.LOCK
    if path not in _descriptors:
        _descriptors[path] = _acquire(path, advice)
    _holders[path] += 1
    try:
        yield
    finally:
        _holders[path] -= 1
        if not _holders[path] and path in _descriptors:
            with contextlib.suppress(OSError):
                path.unlink()
            os.close(_descriptors.pop(path))


def _acquire(path: Path, advice: str) -> int:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            holder = os.read(descriptor, 200).decode(errors="replace")
            os.close(descriptor)
            if time.monotonic() > deadline:
                raise SaveError(f"Another job ({holder!r}) is saving to {path.parent}. {advice}") from None
            time.sleep(0.1)
            continue
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
                os.close(descriptor)
                raise
            logger.warning(f"The file system of {path.parent} has no locks, so a second job there would go unnoticed.")
            return descriptor
        # The last holder may have removed the file between our opening and locking it.
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                with contextlib.suppress(OSError):
                    os.ftruncate(descriptor, 0)
                    os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
                return descriptor
        os.close(descriptor)
