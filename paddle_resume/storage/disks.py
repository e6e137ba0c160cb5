"""This module finds out which ranks see the same folder, and whether its file system can commit."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from paddle_resume.distributed.coordinator import Coordinator
from paddle_resume.errors import SaveError, listed
from paddle_resume.storage import commit


@dataclass(frozen=True)
class Disk:
    """The ranks that see the same folder as this rank. The first of them locks it, commits to it and rotates it."""

    members: tuple[int, ...]
    index: int = 0
    count: int = 1  # of disks in the job


@contextlib.contextmanager
def writing_to(run: Path, ranks: Coordinator) -> Iterator[None]:
    """If the block fails to write on any rank, raise `SaveError` on all. Call on all ranks."""
    with ranks.together():
        try:
            yield
        except OSError as error:
            raise SaveError(f"Cannot write to {run}: {error}. Earlier checkpoints are intact.") from error


def find_own_disk(run: Path, ranks: Coordinator, take_lock: Callable[[], None], *, must_share: bool) -> Disk:
    """Return this rank's disk. The first rank of each disk calls `take_lock` before it writes. Call on all ranks."""
    groups: list[tuple[int, ...]] = []
    left = list(range(ranks.world_size()))
    while left:
        groups.append(_probe(run, ranks, left, take_lock))
        left = sorted(set(left).difference(groups[-1]))
        if left and must_share:
            raise SaveError(
                f"Rank {listed(left)} cannot see what rank 0 writes to its output_dir. Put that on a disk "
                "that all ranks share, or pass --save_on_each_node true."
            )
    index = next(index for index, group in enumerate(groups) if ranks.rank() in group)
    return Disk(groups[index], index, len(groups))


def _probe(run: Path, ranks: Coordinator, left: list[int], take_lock: Callable[[], None]) -> tuple[int, ...]:
    """Return the ranks that see a folder which the first of `left` makes. Node names do not tell who shares."""
    rank, probe = ranks.rank(), None
    try:
        with writing_to(run, ranks):
            if rank == left[0]:
                take_lock()
                probe = commit.new_staging(run)
        folder = run / str(ranks.gather(probe and probe.name)[left[0]])
        with writing_to(run, ranks):
            if sees := rank in left and _is_visible(folder):
                (folder / str(rank)).touch()
        seeing = tuple(each for each, saw in enumerate(ranks.gather(sees)) if saw)
        with ranks.together():
            if probe:
                _check_rename(probe)
        return seeing
    finally:
        if probe:
            shutil.rmtree(probe, ignore_errors=True)


def _check_rename(probe: Path) -> None:
    try:
        commit.delete(probe)
    except OSError as error:
        raise SaveError(
            f"The file system of {probe.parent} cannot rename a folder that holds files, which a commit needs: "
            f"{error}. If it is a mounted bucket, save to a disk, and pass the bucket as --checkpoint_mirror."
        ) from error


def _is_visible(folder: Path) -> bool:
    """Return True if this rank sees the folder. NFS remembers that a name was absent until its parent is listed."""
    for parent in () if os.path.isdir(folder) else reversed(folder.absolute().parents):
        with contextlib.suppress(OSError):
            os.listdir(parent)
    return folder.is_dir()
