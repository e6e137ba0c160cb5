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
# An NFS 4 server keeps the lock of a machine that was lost until its lease ends, by default after 90 seconds.
LEASE_SECONDS = 120.0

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
def locked(run: Path, advice: str) -> Iterator[Path]:
    """Hold the lock, and yield its file. It is a flock, since reading the file would end a POSIX lock."""
    run.mkdir(parents=True, exist_ok=True)
    path = run.resolve() / names.LOCK
    if path not in _descriptors:
        _descriptors[path] = _acquire(path, advice)
    _holders[path] += 1
    try:
        yield path
    finally:
        _holders[path] -= 1
        if not _holders[path] and path in _descriptors:
            # After a move of the folder, the file of that name is another job's.
            with contextlib.suppress(OSError):
                if _is_ours(path, _descriptors[path]):
                    path.unlink()
            os.close(_descriptors.pop(path))


def is_held(run: Path) -> bool:
    """Return True if a live job holds the folder's lock."""
    with contextlib.suppress(OSError), (run / names.LOCK).open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def was_moved(path: Path) -> bool:
    """Return True if the file that this process has locked still exists, but under another path."""
    with contextlib.suppress(OSError):
        return not _is_ours(path, _descriptors[path]) and os.fstat(_descriptors[path]).st_nlink > 0
    return False


def renew(path: Path, advice: str) -> bool:
    """Take a lock again if its file was deleted, and return True if that was needed."""
    if _is_ours(path, _descriptors[path]):
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(OSError):
        fcntl.flock(_descriptors[path], fcntl.LOCK_UN)
    descriptor = _acquire(path, advice)
    os.close(_descriptors[path])
    _descriptors[path] = descriptor
    return True


def _is_ours(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError:  # On NFS, the descriptor of a deleted file is stale.
        return False


def _acquire(path: Path, advice: str) -> int:
    started, has_warned = time.monotonic(), False
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            holder = os.read(descriptor, 200).decode(errors="replace")
            os.close(descriptor)
            is_remote = bool(holder) and not holder.endswith(f" on {socket.gethostname()}")
            if (waited := time.monotonic() - started) > (LEASE_SECONDS if is_remote else PATIENCE_SECONDS):
                raise SaveError(
                    f"Another job ({holder!r}) is saving to {path.parent}. {advice} If you are sure that its machine "
                    f"is gone, delete {path}."
                ) from None
            if waited > PATIENCE_SECONDS and not has_warned:
                has_warned = True
                logger.warning(f"{holder!r} holds {path}. Waiting up to {LEASE_SECONDS:g} s, in case it was lost.")
            time.sleep(0.1)
            continue
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
                os.close(descriptor)
                raise
            logger.warning(f"The file system of {path.parent} has no locks, so a second job there would go unnoticed.")
            return _sign(descriptor)
        # The last holder may have removed the file between our opening and locking it.
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return _sign(descriptor)
        os.close(descriptor)


def _sign(descriptor: int) -> int:
    with contextlib.suppress(OSError):
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
    return descriptor
