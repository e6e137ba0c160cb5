"""This module takes over from a script that finds its own place in a stream, as run_finetune.py does with --lazy.

Such a script calls `skip` on the dataset and sets ignore_data_skip. That leaves a stream which ends after one epoch,
and the script's count includes packed samples that were only read ahead. So we undo the skip, and use the cursor.
"""

from typing import Any

from paddle_resume import lineage
from paddle_resume.data.loader import ResumableLoader
from paddle_resume.distributed.fleet import ranks
from paddle_resume.errors import IncompatibleCheckpointError
from paddle_resume.log import logger
from paddle_resume.trainer import hosts
from paddle_resume.trainer.hosts import tricks
from paddle_resume.trainer.hosts.protocols import Arguments, Trainer
from paddle_resume.trainer.progress import Progress

_MOST_WRAPPERS = 8


def take_over(trainer: Trainer, loader: ResumableLoader, saved: Progress, stayed: int) -> int:
    """If the script has skipped what the checkpoint consumed, undo that and clear ignore_data_skip.

    `stayed` is a skip that the saved run could not undo, so that its cursor counts from there. Return this run's.
    Call on all ranks.
    """
    # With --distributed_dataloader, some ranks have no data.
    stream = _stream(trainer.train_dataset)
    if trainer.args.ignore_data_skip:
        count = _consumed(trainer.args, saved)
        matches, fits = zip(*ranks.gather((tricks.last_skip(stream) == count, _fits(loader, saved))), strict=True)
        if not any(matches):
            return 0
        if not all(fits):
            logger.warning(
                f"The checkpoint's place does not fit this loader, so the script's own skip of {count:,} samples "
                "stays. Samples may be lost or repeated, and the stream ends with this epoch."
            )
            return count
        tricks.undo_last_skip(stream)
        trainer.args.ignore_data_skip = False
        logger.info("The script skipped the consumed samples itself. The checkpoint's exact place is used instead.")
    if stayed and stream is not None:
        stream.skip(stayed)
    return stayed


def _consumed(args: Arguments, saved: Progress) -> int:
    """Return the consumed samples as the script works them out. A skip of any other length is part of its data."""
    by_steps = saved.step * hosts.batching(args).global_batch
    return int((saved.trainer_state.get("trial_params") or {}).get("zero_padding_global_step", by_steps))


def _stream(dataset: Any) -> Any:
    """Return the host's IterDataset within the wrappers, if there is one."""
    for _ in range(_MOST_WRAPPERS):
        if lineage.is_a(dataset, "IterDataset"):
            return dataset
        own = getattr(dataset, "__dict__", {})
        dataset = own.get("data", own.get("dataset"))
    return None


def _fits(loader: ResumableLoader, saved: Progress) -> bool:
    """Return True if the loader can go on from the saved cursor. With another number of workers, it may not."""
    try:
        loader.check(saved.resume_cursor, saved.dataset_length, epoch_over=saved.resumes_in_next_epoch)
    except IncompatibleCheckpointError:
        return False
    return True
