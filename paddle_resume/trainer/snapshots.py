"""This module is the Trainer's side of --snapshot_dir: when a snapshot is taken, offered to a resume, and removed."""

import contextlib
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from paddle_resume.core import order
from paddle_resume.core.info import IS_SNAPSHOT, CheckpointInfo
from paddle_resume.distributed.fleet import ranks
from paddle_resume.errors import CheckpointError, Diverged, Preempted
from paddle_resume.log import logger
from paddle_resume.manager.manager import CheckpointManager
from paddle_resume.manager.selection import ResumeSelection
from paddle_resume.sharding_io import Restored
from paddle_resume.storage import FolderStore, NodeStore, snapshot_folders
from paddle_resume.storage.snapshot_folders import Note
from paddle_resume.trainer import flags
from paddle_resume.trainer.hosts.protocols import Arguments
from paddle_resume.trainer.resume import TrainerIO


class Snapshots:
    """These are the snapshots of one train(). Call every method on all ranks."""

    def __init__(self, args: Arguments, run: FolderStore) -> None:
        self._run = run
        with ranks.together():
            self._root, self._steps = flags.snapshot_flags(args)
        if len(set(ranks.gather(self._steps))) > 1:
            raise CheckpointError("The ranks disagree on --snapshot_dir or --snapshot_steps. Give all of them both.")
        self._note = Note("")
        self._folder: Path | None = None  # the folder to which this job adds snapshots
        self._step = -1  # of the newest snapshot
        self._awaited: int | None = None  # the step of a checkpoint that must be committed before the next snapshot
        self._was_offered = False

    def _find(self) -> tuple[Note, NodeStore] | None:
        if self._root is None or (note := snapshot_folders.read_note(self._run)) is None:
            return None
        return note, NodeStore(snapshot_folders.folder_of(self._run, self._root, note), ranks)

    def offer(self, chosen: ResumeSelection) -> ResumeSelection:
        """Return the choice of "auto" with each snapshot in front of the checkpoints that are behind it."""
        self._was_offered = True
        if (found := self._find()) is None:
            return chosen
        (self._note, store), candidates = found, list(chosen.candidates)
        manager = CheckpointManager(self._run, store)
        if not (whole := list(filter(store.is_whole, store.list_checkpoints()))):
            self._warn(f"These nodes hold no whole snapshot in {self._root}. The run falls back to its checkpoints.")
        resume_note = self._run.read_resume_note()
        for info in (each for each in whole if not order.is_abandoned(resume_note, each)):
            behind = (each for each in chosen.candidates if not each.fault and (each.step or 0) < (info.step or 0))
            base = next(behind, None)
            at = candidates.index(base) if base else len(candidates)
            problem = self._find_obstacle(info, base, chosen)
            # A load that fails leaves weights behind, which only a checkpoint would overwrite.
            if not (problem or chosen.candidates) and manager.find_damage(info, thorough=True):
                problem = "is damaged"
            if problem is None:
                candidates.insert(at, info)
            elif not any(each in chosen.candidates for each in candidates[:at]):
                self._warn(f"The snapshot of step {info.step} {problem}, and is passed over.")
        return replace(chosen, manager=manager, candidates=candidates)

    def _find_obstacle(self, snapshot: CheckpointInfo, base: CheckpointInfo | None, run: ResumeSelection) -> str | None:
        """Return why "auto" must not take a snapshot. `base` is the newest checkpoint that is behind it."""
        if snapshot.non_finite:
            return "holds NaN or infinity"
        # People go back, or start afresh, by deleting checkpoints.
        if self._note.step > max((info.step or 0 for info in run.candidates), default=-1):
            return f"belongs with checkpoint-{self._note.step}, which is gone"
        return f"was not trained from {base.name}" if base and not snapshot.descends_from(base) else None

    def _warn(self, problem: str) -> None:
        if ranks.rank() == 0:
            logger.warning(problem)

    def begin(self, io: TrainerIO, restored: Restored | None) -> None:
        """Drop all snapshots but the one that was `restored`, since the run now goes another way from there."""
        io.end_snapshots()
        if self._root is None:
            snapshot_folders.forget(self._run)
            return
        step = (restored.step or 0) if restored else -1
        folder = snapshot_folders.folder_of(self._run, self._root, self._note)
        loaded = restored.path if restored and restored.path.parent == folder else None
        if loaded:
            snapshot_folders.write_note(self._run, self._note)  # a new node lacks it
        else:
            self._warn_if_ahead(step)
            is_from_run = restored and restored.path.parent.resolve() == self._run.location.resolve()
            self._note = snapshot_folders.renew(self._run, self._root, step if all(ranks.gather(is_from_run)) else -1)
        self._folder = snapshot_folders.folder_of(self._run, self._root, self._note)
        self._step = step if loaded else -1
        snapshot_folders.make_private(self._run, self._folder)
        io.begin_snapshots(self._folder, loaded)

    def _warn_if_ahead(self, step: int) -> None:
        """Warn a script that finds its checkpoint by itself, and so pays for snapshots that it never uses."""
        found = None if self._was_offered or self._folder else self._find()
        if found and (newest := max((info.step or 0 for info in found[1].list_checkpoints()), default=-1)) > step:
            self._warn(f'The snapshot of step {newest} is dropped. Only train("auto") resumes from a snapshot.')

    def await_commit(self, step: int) -> None:
        """Take no snapshot until the save of this step is committed. A resume from one would never make that save."""
        self._awaited = step

    def committed(self, step: int) -> None:
        if self._folder:
            self._note = self._note._replace(step=step)
            snapshot_folders.write_note(self._run, self._note)
        if step == self._awaited:
            self._awaited = None

    def is_due(self, step: int) -> bool:
        return self._folder is not None and self._awaited is None and step % self._steps == 0 and step > self._step

    def take(self, io: TrainerIO, step: int, extra: Mapping[str, Any], metadata: Mapping[str, Any]) -> None:
        io.snapshot(self._run.location, step, extra, {**metadata, IS_SNAPSHOT: True})
        self._step = step

    @contextlib.contextmanager
    def removed_at_end(self, io: TrainerIO) -> Iterator[None]:
        """Give the memory back when training ends or stops. After a failure, the snapshots stay."""
        try:
            with contextlib.ExitStack() as ending:
                ending.callback(io.end_snapshots)
                yield
        except Preempted:
            if self._note.step >= self._step:
                self._remove()
            raise
        except Diverged:  # no restart will come for them
            self._remove()
            raise
        self._remove()

    def _remove(self) -> None:
        if self._folder:
            snapshot_folders.forget(self._run)
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder = None
