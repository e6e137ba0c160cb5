"""Which ranks share a disk, and locking a run's folder on each."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from paddle_resume.distributed import ranks
from paddle_resume.errors import CheckpointError, SaveError, listed
from paddle_resume.storage import commit, lock


@dataclass(frozen=True)
class Disk:
    """The ranks that see the same folder as this one. To a save, they are a node."""

    members: tuple[int, ...]
    index: int
    count: int  # of disks in the job

    @property
    def is_led_here(self) -> bool:
        """One rank locks the folder, commits to it and rotates it."""
        return ranks.rank() == self.members[0]


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Collective."""
    with ranks.together():
        try:
            yield
        except OSError as error:
            raise SaveError(f"Cannot write to {folder}: {error}. Earlier checkpoints are intact.") from error


def check_flag(each_node: bool) -> None:
    """Collective. Ranks that differ in this would wait for each other in different collectives."""
    if len(set(ranks.gather(bool(each_node)))) > 1:
        raise CheckpointError("The ranks disagree on --save_on_each_node. Give all of them the same.")


@contextlib.contextmanager
def claimed(run: Path, *, each_node: bool = False) -> Iterator[Disk]:
    """Collective. Keep other jobs out of a run's folder, on every disk that has one.

    Host names do not tell who shares a disk. So the lowest rank that is left makes a folder, and the others look.
    """
    check_flag(each_node)
    groups: list[tuple[int, ...]] = []
    left = list(range(ranks.world_size()))
    with contextlib.ExitStack() as held:
        while left:
            groups.append(_sharing_with_first(left, run, held))
            left = sorted(set(left).difference(groups[-1]))
            if left and not each_node:
                raise SaveError(
                    f"Rank {listed(left)} cannot see what rank 0 writes to its output_dir. Put that on a disk that all "
                    "ranks share, or pass --save_on_each_node true."
                )
        index = next(index for index, group in enumerate(groups) if ranks.rank() in group)
        yield Disk(groups[index], index, len(groups))


def found(run: Path, *, each_node: bool) -> Disk:
    """Collective. Without `each_node`, a run that never saves must not be asked to share a disk."""
    check_flag(each_node)
    if not each_node:
        return Disk(tuple(range(ranks.world_size())), 0, 1)
    with claimed(run, each_node=True) as disk:
        return disk


def _sharing_with_first(left: list[int], run: Path, held: contextlib.ExitStack) -> tuple[int, ...]:
    probe = None
    try:
        with writing(run):
            if ranks.rank() == left[0]:
                held.enter_context(lock.locked(run))
                probe = commit.new_staging(run)
        folder = run / str(ranks.gather(probe and probe.name)[left[0]])
        with writing(run):
            if sees := ranks.rank() in left and folder.is_dir():
                (folder / str(ranks.rank())).touch()
        return tuple(rank for rank, saw in enumerate(ranks.gather(sees)) if saw)
    finally:
        if probe:
            discard(probe)


def discard(staging: Path) -> None:
    # This renames it first, so that an overdue writer cannot commit it half deleted.
    with contextlib.suppress(OSError):
        commit.delete(staging)
