"""Telling the log, the reporters and the callbacks that a checkpoint is committed."""

import copy
from typing import Any

from paddle_resume import lineage
from paddle_resume.distributed import ranks
from paddle_resume.log import logger
from paddle_resume.sharding_io import Saved
from paddle_resume.state import rng
from paddle_resume.trainer import host


def announce(trainer: Any, saved: Saved, state: Any, waiting_for_on_save: list[Any]) -> None:
    """`state` is the Trainer's at the save."""
    if ranks.rank() == 0:
        logger.info(
            f"Committed {saved.path}: {saved.bytes / 1e6:,.1f} MB, {saved.commit_seconds:.2f} s after the save began. "
            f"Training paused for {saved.pause_seconds:.3f} s."
        )
    figures = {
        "checkpoint_pause_seconds": saved.pause_seconds,
        "checkpoint_commit_seconds": saved.commit_seconds,
        "checkpoint_bytes": saved.bytes,
    }
    # The step at which a commit is heard of varies, so nothing here may steer training or shift its random numbers.
    event = trainer.args, state, copy.copy(trainer.control)
    generators = rng.snapshot()
    for reporter in waiting_for_on_save:
        reporter.on_save(*event, model=trainer.model)
    for callback in list(trainer.callback_handler.callbacks):
        # Other callbacks take every on_log for a training or an evaluation log.
        if lineage.is_a(callback, *host.REPORTERS):
            callback.on_log(*event, model=trainer.model, logs=dict(figures))
        if hook := getattr(callback, "on_checkpoint_committed", None):
            hook(*event, model=trainer.model, checkpoint=saved)
    rng.restore(generators())
    trainer._mirroring.committed(saved.path, state)
