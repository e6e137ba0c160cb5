"""This module follows a save until its commit, and tells the log, the reporters and the callbacks."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from paddle_resume import lineage
from paddle_resume.distributed.fleet import ranks
from paddle_resume.log import logger
from paddle_resume.sharding_io import Saved, ShardingIO
from paddle_resume.state import rng
from paddle_resume.storage import FolderStore
from paddle_resume.trainer import flags, hosts, log_history, script_state
from paddle_resume.trainer.hosts.protocols import State, Trainer


@dataclass
class _PendingCommit:
    trainer_state: State
    seconds_before: float  # spent waiting for the previous save, and capturing the loop
    reporters: list[Any] = field(default_factory=list)  # whose on_save needs the committed folder


class Commits:
    """This hides from scripts and reporters that a background save commits some steps after it began."""

    def __init__(self, trainer: Trainer, io: ShardingIO, run: FolderStore, on_commit: Callable[[Saved], None]) -> None:
        self.io = io
        self._trainer = trainer
        self._run = run
        self._on_commit = on_commit
        self._pending: _PendingCommit | None = None
        self._generators: Callable[[], rng.States] | None = None  # as the last save took them, if a script may draw
        self._early_folder: Path | None = None  # made for the script before the commit
        self._needs_buffers = flags.saves(trainer.args) and flags.wants_background(trainer.args)

    def expect(self, path: Path, seconds_before: float) -> None:
        """Follow the save to `path` that has just begun. Call on all ranks."""
        trainer = self._trainer
        self._pending = _PendingCommit(log_history.copy_state(trainer.state), seconds_before)
        overrides_save = any(hosts.overrides(trainer, name) for name in hosts.SAVE_CALLERS)
        script_takes_part = overrides_save or bool(script_state.callbacks_taking(trainer, "on_save"))
        self._generators = rng.snapshot() if script_takes_part else None
        # The stock Trainer has made the folder by now, and scripts write to it without asking.
        if self.io.saving and any(ranks.gather(script_takes_part)):
            path.mkdir(exist_ok=True)
            self._early_folder = path

    def fire_on_save(self, fire: Callable[[], Any]) -> Any:
        """Fire on_save. Reporters that would read the folder get the event only after the commit."""
        handler = self._trainer.callback_handler
        everyone = handler.callbacks
        readers = [each for each in everyone if lineage.is_a(each, *hosts.FOLDER_READERS)]
        with contextlib.ExitStack() as undo:
            if readers and self._pending and self.io.saving:
                self._pending.reporters = readers
                handler.callbacks = [each for each in everyone if each not in readers]
                undo.callback(setattr, handler, "callbacks", everyone)
            control = fire()
        # What is drawn after a save must not shift training's random numbers, since a resume skips those draws.
        if self._generators:
            rng.restore(self._generators())
        self._generators = None
        return control

    def poll(self) -> None:
        """Announce a commit, or raise a failure. Ranks talk only while a save is in flight. Call on all ranks."""
        with self._removing_early_folder():
            committed = self.io.poll()
        if committed and (pending := self._pending):
            self._pending = None
            # After a failed save, `last_save` is an earlier one.
            if (saved := self.io.last_save) and saved.step == pending.trainer_state.global_step:
                self._announce(replace(saved, pause_seconds=saved.pause_seconds + pending.seconds_before), pending)
        if self._needs_buffers:
            # The first poll follows the first step, so the optimizer has its state.
            self._needs_buffers = False
            self.io.reserve(weights_only=bool(self._trainer.args.ignore_save_lr_and_optim))

    def wait(self) -> None:
        """Wait for the last save and announce it. Call on all ranks."""
        self._needs_buffers = False
        with self._removing_early_folder():
            self.io.wait()
        self.poll()

    @contextlib.contextmanager
    def _removing_early_folder(self) -> Iterator[None]:
        """Remove the empty folder after a poll, even a failing one. The poll shows that all ranks are past on_save."""
        try:
            yield
        finally:
            if self._early_folder is not None and self._run.reads_own_folder:
                with contextlib.suppress(OSError):
                    self._early_folder.rmdir()
            self._early_folder = None

    def _announce(self, saved: Saved, pending: _PendingCommit) -> None:
        trainer = self._trainer
        if ranks.rank() == 0:
            logger.info(
                f"Committed {saved.path}: {saved.bytes / 1e6:,.1f} MB, {saved.commit_seconds:.2f} s after the save "
                f"began. Training paused for {saved.pause_seconds:.3f} s."
            )
        figures = {
            "checkpoint_pause_seconds": saved.pause_seconds,
            "checkpoint_commit_seconds": saved.commit_seconds,
            "checkpoint_bytes": saved.bytes,
        }
        # The step at which a commit is seen varies, so nothing here may steer training or shift its random numbers.
        event = trainer.args, pending.trainer_state, copy.copy(trainer.control)
        generators = rng.snapshot()
        for reporter in pending.reporters:
            reporter.on_save(*event, model=trainer.model)
        for callback in list(trainer.callback_handler.callbacks):
            # Other callbacks take every on_log for a training or an evaluation log.
            if lineage.is_a(callback, *hosts.REPORTERS):
                callback.on_log(*event, model=trainer.model, logs=dict(figures))
            if hook := getattr(callback, "on_checkpoint_committed", None):
                hook(*event, model=trainer.model, checkpoint=saved)
        rng.restore(generators())
        self._on_commit(saved)
