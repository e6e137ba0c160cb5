"""One job to a run's folder."""

import contextlib
import errno
import fcntl
import os
import socket
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from paddle_resume.errors import SaveError
from paddle_resume.log import logger
from paddle_resume.store import names

# A scheduler may start the next job while the last one is still dying.
PATIENCE_SECONDS = 5.0

# Closing any descriptor of a file drops the process's lock on it, so nested holders share the first one's.
_holders: Counter[tuple[int, Path]] = Counter()
_descriptors: dict[tuple[int, Path], int] = {}


@contextlib.contextmanager
def locked(run: Path) -> Iterator[None]:
    """Hold a POSIX lock: it works over NFS, ends with the process, and does not pass to a loader's workers."""
    run.mkdir(parents=True, exist_ok=True)
    path = run.resolve() / names.LOCK
    key = os.getpid(), path
    if not _holders[key]:
        _descriptors[key] = _acquire(path)
    _holders[key] += 1
    try:
        yield
    finally:
        _holders[key] -= 1
        if not _holders[key] and key[0] == os.getpid():
            with contextlib.suppress(OSError):
                path.unlink()
            os.close(_descriptors.pop(key))


def _acquire(path: Path) -> int:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            holder = os.read(descriptor, 200).decode(errors="replace")
            os.close(descriptor)
            if time.monotonic() > deadline:
                raise SaveError(
                    f"Another job ({holder!r}) is saving to {path.parent}. Stop it, or use another output_dir."
                ) from None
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
