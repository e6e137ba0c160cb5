"""A run's folder while a job saves to it, on one disk or on each node's.

Nodes commit on their own. Only once all have does any of them delete what the new save takes the place of.
"""

import contextlib
import uuid
from collections.abc import Callable
from pathlib import Path

from paddle_resume.core.manifest import Node
from paddle_resume.distributed import ranks
from paddle_resume.engine import disks
from paddle_resume.engine.disks import Disk
from paddle_resume.errors import CheckpointError
from paddle_resume.log import logger
from paddle_resume.manager import catalog, retention
from paddle_resume.manager.retention import Retention
from paddle_resume.storage import commit
from paddle_resume.storage.inventory import Sightings


class RunFolder:
    def __init__(self, path: Path, disk: Disk) -> None:
        """Collective. Finishes or takes back a save that a kill cut short, and clears away what it left."""
        self.path = path
        self.disk = disk
        self._begun_by_stock: set[Path] = set()
        own, everywhere = self._survey()
        # Before the recovery, so that a number is not given out again that another disk may still have.
        self.sequence = max((entry.sequence or 0 for entry in everywhere.entries), default=0)
        known = {origin for entry in everywhere.entries for origin in entry.origins}
        self.origins = tuple(sorted(known)) or (ranks.gather(uuid.uuid4().hex[:16])[0],)
        with disks.writing(path):
            for entry in own:
                if entry.unconfirmed and everywhere.is_committed(entry):
                    commit.confirm(entry.path)
                elif entry.unconfirmed:
                    logger.info(f"Removing {entry.path}, which not every node committed.")
                    commit.take_back(entry.path)
        with disks.writing(path):
            if disk.is_led_here:
                commit.tidy(path)
                self._begun_by_stock.update(filter(catalog.was_begun_by_stock, catalog.numbered_folders(path)))

    def _survey(self) -> tuple[list[catalog.Entry], Sightings]:
        """Collective. The checkpoints of this disk, if this rank leads it, and those of all disks."""
        with ranks.together():
            own = [entry for entry in catalog.scan(self.path) if not entry.stock] if self.disk.is_led_here else []
        leaders = [rank for rank, leads in enumerate(ranks.gather(self.disk.is_led_here)) if leads]
        return own, Sightings(entry for leader in leaders for entry in ranks.from_rank(leader, lambda: own))

    def is_stock(self, target: Path) -> bool:
        """An unfinished save counts only if it was there from the start. A later one is a script's save_model()."""
        return (catalog.was_begun_by_stock if target in self._begun_by_stock else catalog.is_stock)(target)

    def node(self, save: str, pieces: int) -> Node | None:
        return Node(save, self.disk.index, self.disk.count, pieces) if self.disk.count > 1 else None

    def confirm(self, target: Path, rules: Retention) -> None:
        """Collective. Every node has committed `target`.

        A later job may take back a folder that is unconfirmed, so no node deletes anything until none is.
        """
        if not all(ranks.gather(self._succeeds(commit.confirm, target))):
            return
        with ranks.together():
            if self.disk.is_led_here and self._succeeds(commit.retire_replaced, target):
                retention.rotate(self.path, rules)

    def _succeeds(self, step: Callable[[Path], None], target: Path) -> bool:
        try:
            if self.disk.is_led_here:
                step(target)
        except (OSError, CheckpointError) as error:
            logger.warning(f"{target} is saved, but older checkpoints are not deleted this time: {error}.")
            return False
        return True

    def give_up(self, staging: Path, target: Path | None = None, node: Node | None = None) -> None:
        """A save has failed, perhaps only on another node."""
        if not self.disk.is_led_here:
            return
        disks.discard(staging)
        if target and node and catalog.examine(target, 0).identity == node.save:
            with contextlib.suppress(OSError, CheckpointError):
                commit.take_back(target)
