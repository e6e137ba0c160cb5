"""Ranks that each have an output_dir of their own, and may not open another's."""

import contextlib
import os
import sys
from pathlib import Path

import paddle.distributed as dist

from tests.kit import runs

_fence = []  # the folder of all disks, and this rank's disk


def _audit(event, details):
    if _fence and event in ("open", "os.listdir", "os.scandir") and isinstance(details[0], str | os.PathLike):
        path, (disks, own) = os.fspath(details[0]) + "/", _fence
        assert not path.startswith(f"{disks}/") or path.startswith(f"{own}/") or path == f"{disks}/", path


sys.addaudithook(_audit)


@contextlib.contextmanager
def disk_of(folder, seats):
    """`seats` has a letter for each rank, which names its disk in `folder`."""
    own = Path(folder, seats[dist.get_rank()])
    _fence[:] = folder, own
    try:
        yield own
    finally:
        _fence.clear()


def run_on(folder, seats, resume=runs.NO_ARGUMENT, **options):
    """A `resume` that is a function gets the rank's disk."""
    with disk_of(folder, seats) as own:
        return runs.run(own, resume(own) if callable(resume) else resume, **{"save_on_each_node": True} | options)


def listing(folder):
    return {disk.name: runs.names_in(disk) for disk in sorted(Path(folder).iterdir())}
