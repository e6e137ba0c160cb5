"""Removing the files of withdrawn checkpoints while training goes on. What a kill leaves, `commit.tidy` clears."""

import atexit
import shutil
import threading
import time
from pathlib import Path

_NAME = "paddle_resume sweeper"
_PATIENCE_SECONDS = 30.0


def remove(folder: Path) -> None:
    # A daemon, so that a hung disk cannot keep the process from exiting.
    threading.Thread(target=shutil.rmtree, args=(folder, True), name=_NAME, daemon=True).start()


@atexit.register
def wait(seconds: float = _PATIENCE_SECONDS) -> None:
    deadline = time.monotonic() + seconds
    for thread in threading.enumerate():
        if thread.name == _NAME and thread.is_alive():
            thread.join(max(deadline - time.monotonic(), 0))
