"""This module holds `ShardingIO`, which saves and loads checkpoints for a loop of your own, or for the Trainer."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from paddle_resume.core.layout import Layout
from paddle_resume.core.user_input import parse_path
from paddle_resume.distributed.fleet import ranks
from paddle_resume.engine import loading
from paddle_resume.engine.growing import InitialRows
from paddle_resume.engine.opened import LoadOptions, Restored
from paddle_resume.engine.saving import DEFAULT_TIMEOUT, Request, Saved, Saver
from paddle_resume.errors import CheckpointError
from paddle_resume.manager.retention import Keep, Retention
from paddle_resume.manager.selection import ResumeSelection, select_for_resume
from paddle_resume.state.training import TrainingState
from paddle_resume.storage import open_job_store

__all__ = ["Restored", "Saved", "ShardingIO"]


class ShardingIO:
    """Checkpoints of a model, its optimizer, scheduler and loss scaler, and the random generators.

    Pass the model and the optimizer as Fleet wrapped them. Every rank must make the same calls in
    the same order; if one fails, all raise. `timeout` is how many seconds a save may take. With
    `save_on_each_node`, ranks need not share a disk: each node saves to its own, and a load fetches from peers.
    `extra_models` are further models by name, such as an average of the weights, whose tensors are saved too.
    """

    _load_settles_rates = True

    def __init__(
        self,
        model: Any,
        optimizer: Any = None,
        *,
        lr_scheduler: Any = None,
        scaler: Any = None,
        timeout: float = DEFAULT_TIMEOUT,
        save_on_each_node: bool = False,
        extra_models: Mapping[str, Any] | None = None,
    ) -> None:
        if not timeout > 0:
            raise CheckpointError(f"The checkpoint timeout must be a positive number of seconds, not {timeout}.")
        self._state = TrainingState(model, optimizer, lr_scheduler, scaler, extra_models or {})
        self.layout: Layout = self._state.layout
        self._each_node = bool(save_on_each_node)
        self._saver = Saver(self._state, timeout, each_node=self._each_node)
        self._initial_rows = InitialRows()

    def prepare(self, output_dir: str | os.PathLike[str]) -> None:
        """Lock `output_dir`, check that all ranks can write to it, and clear away what a killed save left.

        The first save does this too. Call it earlier to learn of a fault before training.
        """
        self._saver.prepare(parse_path(output_dir))
        with ranks.together():
            self._state.base.describe()  # or the first save would pause to hash an adapter's base model

    def record_resume(self, output_dir: str | os.PathLike[str]) -> None:
        """Make a load of `output_dir` take the checkpoint that was just loaded, until the next save there.

        Call it after going back to an earlier checkpoint, so that a restart does not return to the abandoned steps.
        """
        self._saver.record_resume(parse_path(output_dir))

    def number_after(self, sequence: int) -> None:
        """Give later saves a higher sequence number than this, which is taken elsewhere. One rank may call it."""
        self._saver.least_sequence = sequence

    def reserve(self, *, weights_only: bool = False) -> None:
        """Get the plan and the memory for background saves ready. Call it after the first optimizer step."""
        self._saver.reserve(weights_only=weights_only)

    def save(
        self,
        output_dir: str | os.PathLike[str],
        step: int,
        *,
        extra: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
        weights_only: bool = False,
        background: bool = False,
        defer_optimizer_copy: bool = False,
        total_limit: int | None = None,
        keep: Keep = (),
        keep_every: int | None = None,
        keep_best: int | None = None,
        metric: tuple[str, float] | None = None,
        greater_is_better: bool = False,
        write_files: Callable[[Path], None] | None = None,
    ) -> Path:
        """Save `output_dir`/checkpoint-`step`, and return that path.

        Args:
            extra: Further named values, which `load` hands back. They may differ between ranks.
            metadata: JSON for the manifest. Rank 0's is saved.
            weights_only: Leave out the optimizer's tensors. Such a checkpoint cannot be resumed.
            background: Return once the state is copied, and write meanwhile. End with `wait`.
            defer_optimizer_copy: Copy even the optimizer's state in the background. You must then
                call `wait_for_copy` before the next optimizer step.
            total_limit: After the commit, delete older checkpoints beyond this number.
            keep: Checkpoints that are never deleted, or one of them, by name, path or step.
            keep_every: Also keep every checkpoint whose step is a multiple of this.
            keep_best: Also keep this many with the best `metric`.
            metric: A name and this checkpoint's value, such as ("loss", 0.5). Rank 0's is saved.
            greater_is_better: Whether the best value is the highest.
            write_files: Called on one rank of each disk with a folder, to add files to the checkpoint.
        """
        request = Request(
            run=parse_path(output_dir),
            step=step,
            extra=extra or {},
            metadata=metadata or {},
            weights_only=weights_only,
            background=background,
            defer_optimizer_copy=defer_optimizer_copy,
            retention=Retention.from_options(total_limit, keep, keep_every, keep_best),
            write_files=write_files,
            metric=metric,
            greater_is_better=greater_is_better,
        )
        return self._saver.save(request)

    @property
    def saving(self) -> bool:
        """Whether a background save has yet to be seen committed by `poll` or `wait`."""
        return self._saver.saving

    @property
    def last_save(self) -> Saved | None:
        """The last save that was seen committed."""
        return self._saver.last

    def wait_for_copy(self) -> None:
        """Block until the optimizer may step again. Ranks need not call this together."""
        self._saver.wait_for_copy()

    def poll(self) -> bool:
        """Return True if the last save is committed. Raises `SaveError` if it failed."""
        return self._saver.poll()

    def wait(self) -> None:
        """Block until the last save is committed. Raises `SaveError` if it failed."""
        self._saver.wait()

    def close(self) -> None:
        """Give the last save a moment to commit, and unlock. It talks to no other rank, so is safe after an error."""
        self._saver.close()

    def load(
        self,
        path: str | os.PathLike[str] | ResumeSelection,
        *,
        weights_only: bool = False,
        new_run: bool = False,
        missing_ok: bool = False,
        strict: bool = True,
        allow_grown: bool = False,
        check: Callable[[Restored], None] | None = None,
    ) -> Restored | None:
        """Restore from a checkpoint's folder, or from the newest intact checkpoint in a run's folder.

        Args:
            weights_only: Restore only the model. A folder from `save_pretrained` will do for that.
            new_run: Restore only the model and the optimizer's state, to begin another run. The scheduler, the loss
                scaler, the generators and the extra models stay as they are, and later saves do not descend from it.
            missing_ok: Return None, and do not raise, if `path` holds no checkpoint at all.
            strict: If false, tensors that only the model or only the checkpoint has get a warning, not an error.
            allow_grown: Load a tensor that is now longer along one axis. Its new rows keep their initial values.
            check: Called before any tensor is changed. It raises to refuse the checkpoint.
        """
        self.wait()
        options = LoadOptions(weights_only, new_run and not weights_only, strict, allow_grown)
        if not isinstance(path, ResumeSelection):
            store = open_job_store(parse_path(path), ranks, each_node=self._each_node)
            path = select_for_resume(store, weights_only=not options.resumes, missing_ok=missing_ok)
        if (loaded := loading.load(self._state, path, options, self._initial_rows, check)) is None:
            return None
        info, restored = loaded
        if options.resumes:
            self._saver.descend_from(info, path.store.location if path.is_run else None)
            with ranks.together():
                if self._load_settles_rates:
                    self._state.rates.settle()
        return restored
