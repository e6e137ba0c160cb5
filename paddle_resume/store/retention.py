"""Which checkpoints to delete after a commit."""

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
    """Damaged checkpoints, links, copies and other tools' folders neither count nor go."""
    if not retention.total_limit:
        return
    try:
        sound = [entry.path for entry in catalog.scan(run) if entry.is_sound and not entry.renamed]
        ours = [path for path in sound if not path.is_symlink()]
        for path in retention.surplus(ours):
            commit.delete(path)
            logger.info(f"Deleted {path}, to keep {retention.total_limit} checkpoints.")
    except (OSError, CheckpointError) as error:
        # The new checkpoint is committed, so this is no reason to stop training.
        logger.warning(f"Could not delete older checkpoints in {run}: {error}")
