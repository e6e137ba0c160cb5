"""Which checkpoints to delete after a commit."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from paddle_resume.errors import CheckpointError
from paddle_resume.log import logger
from paddle_resume.store import catalog, commit


@dataclass(frozen=True)
class Retention:
    """Keep `total_limit` checkpoints. The newest and those named in `keep` stay, and count."""

    total_limit: int | None = None
    keep: Collection[str] = ()

    def surplus(self, newest_first: list[Path]) -> list[Path]:
        if self.total_limit is None or self.total_limit <= 0:
            return []
        free = [path for path in newest_first[1:] if path.name not in self.keep]
        pinned = len(newest_first) - len(free)
        return free[max(self.total_limit - pinned, 0) :]


def rotate(run: Path, retention: Retention) -> None:
    """The stock Trainer's checkpoints count too. Damaged ones, links, copies and other folders neither count nor go."""
    if not retention.total_limit:
        return
    try:
        sound = [entry for entry in catalog.scan(run) if entry.is_sound and not entry.renamed]
        # A stock checkpoint goes only when a newer one of ours has taken its place.
        superseded = itertools.dropwhile(lambda entry: entry.stock is not None, sound)
        for path in retention.surplus([entry.path for entry in superseded if not entry.path.is_symlink()]):
            commit.delete(path)
            logger.info(f"Deleted {path}, to keep {retention.total_limit} checkpoints.")
    except (OSError, CheckpointError) as error:
        # The new checkpoint is committed, so this is no reason to stop training.
        logger.warning(f"Could not delete older checkpoints in {run}: {error}")
