"""This module is the Trainer's side of --snapshot_dir: when a snapshot is taken, offered to a resume, and removed."""

import contextlib
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from paddle_resume.core.info import CheckpointInfo, lookup
from paddle_resume.distributed.fleet import ranks
from paddle_resume.errors import CheckpointError, Preempted
from paddle_resume.log import logger
from paddle_resume.manager.manager import CheckpointManager
from paddle_resume.manager.selection import ResumeSelection
from paddle_resume.sharding_io import Restored
from paddle_resume.storage import FolderStore, snapshot_folders
from paddle_resume.trainer import flags
from paddle_resume.trainer.hosts.protocols import Arguments
from paddle_resume.trainer.resume import TrainerIO

_AFTER = "snapshot_after"  # in a snapshot's metadata, the step of the last checkpoint that was committed before it


class Snapshots:
    """These are the snapshots of one train(). Call every method on all ranks."""

    def __init__(self, args: Arguments, run: FolderStore) -> None:
        self._run = run
        with ranks.together():
            self._root, self._steps = flags.snapshot_flags(args)
        if len(set(ranks.gather(self._steps))) > 1:
            raise CheckpointError("The ranks disagree on --snapshot_dir or --snapshot_steps. Give all of them both.")
        self._offered: Path | None = None  # the folder from which `offer` took snapshots
        self._folder: Path | None = None  # the folder to which this job adds them
        self._after = -1
        self._step = -1  # of the newest snapshot
        self._awaited: int | None = None  # the step of a checkpoint that must be committed before the next snapshot

    def offer(self, chosen: ResumeSelection) -> ResumeSelection:
        """Return the choice of "auto" with the snapshots in front that are ahead of its checkpoints."""
        if self._root is None or (store := snapshot_folders.find(self._run, self._root)) is None:
            return chosen
        newest = next((info for info in chosen.candidates if info.fault is None), None)
        whole, usable = list(filter(store.is_whole, store.list_checkpoints())), []
        for info in (info for info in whole if newest is None or (info.step or 0) > (newest.step or 0)):
            if problem := _find_obstacle(info, chosen, newest):
                self._warn(f"The snapshot of step {info.step} {problem}, and is passed over.")
            else:
                usable.append(info)
        if not whole:
            self._warn(f"These nodes hold no whole snapshot in {self._root}. The run falls back to its checkpoints.")
        self._offered = store.location
        manager = CheckpointManager(self._run, store)
        return replace(chosen, manager=manager, candidates=usable + chosen.candidates)

    def _warn(self, problem: str) -> None:
        if ranks.rank() == 0:
            logger.warning(problem)

    def begin(self, io: TrainerIO, restored: Restored | None) -> None:
        """Drop all snapshots but the one that was `restored`, since the run now goes another way from there."""
        io.end_snapshots()
        loaded = restored if restored and restored.path.parent == self._offered else None
        if loaded:
            self._folder, self._step, self._after = loaded.path.parent, loaded.step or 0, loaded.metadata[_AFTER]
        elif self._root:
            self._folder, self._step = snapshot_folders.renew(self._run, self._root), -1
            is_from_run = restored and restored.path.parent.resolve() == self._run.location.resolve()
            self._after = (restored.step or 0) if restored and all(ranks.gather(is_from_run)) else -1
        else:
            snapshot_folders.forget(self._run)
            return
        snapshot_folders.make_private(self._run, self._folder)
        io.begin_snapshots(self._folder, loaded.path if loaded else None)

    def await_commit(self, step: int) -> None:
        """Take no snapshot until the save of this step is committed. A resume from one would never make that save."""
        self._awaited = step

    def committed(self, step: int) -> None:
        self._after = step
        if step == self._awaited:
            self._awaited = None

    def is_due(self, step: int) -> bool:
        return self._folder is not None and self._awaited is None and step % self._steps == 0 and step > self._step

    def take(self, io: TrainerIO, step: int, extra: Mapping[str, Any], metadata: Mapping[str, Any]) -> None:
        io.snapshot(self._run.location, step, extra, {**metadata, _AFTER: self._after})
        self._step = step

    @contextlib.contextmanager
    def removed_at_end(self, io: TrainerIO) -> Iterator[None]:
        """Give the memory back when training ends, or stops at a checkpoint. After a failure, the snapshots stay."""
        try:
            with contextlib.ExitStack() as ending:
                ending.callback(io.end_snapshots)
                yield
        except Preempted:
            if self._after >= self._step:
                self._remove()
            raise
        self._remove()

    def _remove(self) -> None:
        if self._folder:
            snapshot_folders.forget(self._run)
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder = None


def _find_obstacle(snapshot: CheckpointInfo, chosen: ResumeSelection, newest: CheckpointInfo | None) -> str | None:
    """Return why "auto" must not take a snapshot, given the run's newest checkpoint."""
    if snapshot.non_finite:
        return "holds NaN or infinity"
    if (after := lookup(snapshot.metadata, int, _AFTER)) is None:
        return "cannot be read"
    # People go back, or start afresh, by deleting checkpoints.
    if after > max((info.step or 0 for info in chosen.candidates), default=-1):
        return f"follows checkpoint-{after}, which is gone"
    return f"was not trained from {newest.name}" if newest and not snapshot.descends_from(newest) else None
