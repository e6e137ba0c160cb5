"""Removing the files of withdrawn checkpoints while training goes on. What an exit leaves, `commit.tidy` clears."""

import atexit
import shutil
import threading
import time
from pathlib import Path

_PATIENCE_SECONDS = 30.0
_at_work: set[threading.Thread] = set()


def remove(folder: Path) -> None:
    def work() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        _at_work.discard(thread)

    # A daemon, so that a hung disk cannot keep the process from exiting.
    thread = threading.Thread(target=work, name="paddle_resume sweeper", daemon=True)
    _at_work.add(thread)
    thread.start()


@atexit.register
def wait(seconds: float = _PATIENCE_SECONDS) -> None:
    """A removal that outlasts this is not waited for again."""
    deadline = time.monotonic() + seconds
    for thread in _at_work.copy():
        _at_work.discard(thread)
        if thread.is_alive():
            thread.join(max(deadline - time.monotonic(), 0))
