"""A script that finds its own place in a stream, as PaddleNLP's run_finetune.py does with --lazy.

It calls `skip` on the dataset and sets ignore_data_skip. That leaves a stream which ends after one epoch, and its
count of packed samples includes some that were only read ahead. So the skip is undone, and the cursor is used.
"""

import functools
import sys
from typing import Any, NamedTuple

from paddle_resume import lineage
from paddle_resume.data.loader import ResumableLoader
from paddle_resume.distributed import ranks
from paddle_resume.errors import IncompatibleCheckpointError
from paddle_resume.log import logger
from paddle_resume.trainer import host
from paddle_resume.trainer.progress import Progress

_LAST_SKIP = "_paddle_resume_skip"
_MOST_WRAPPERS = 8


class _Skip(NamedTuple):
    samples: int
    data_before: Any


def note_skips() -> None:
    """A skip drops the dataset's hold on its source, and comes before the script makes its Trainer."""
    for package in lineage.PACKAGES:
        if module := sys.modules.get(f"{package}.datasets.dataset"):
            _note_skips_of(module.IterDataset)


@functools.cache
def _note_skips_of(kind: Any) -> None:
    stock_skip = kind.skip

    @functools.wraps(stock_skip)
    def skip(dataset: Any, n: int) -> Any:
        setattr(dataset, _LAST_SKIP, _Skip(n, dataset.data))
        return stock_skip(dataset, n)

    kind.skip = skip


def take_over(trainer: Any, loader: ResumableLoader, saved: Progress, stayed: int) -> int:
    """Collective. If the script has skipped what the checkpoint consumed, undo that and clear ignore_data_skip.

    `stayed` is a skip that the saved run could not undo, so that its cursor counts from there. Returns this run's.
    """
    # With --distributed_dataloader, some ranks have no data.
    stream = _stream(trainer.train_dataset)
    if trainer.args.ignore_data_skip:
        count, last = _consumed(trainer.args, saved), getattr(stream, _LAST_SKIP, None)
        matches, fits = zip(*ranks.gather((last and last.samples == count, _fits(loader, saved))), strict=True)
        if not any(matches):
            return 0
        if not all(fits):
            logger.warning(
                f"The checkpoint's place does not fit this loader, so the script's own skip of {count:,} samples "
                "stays. Samples may be lost or repeated, and the stream ends with this epoch."
            )
            return count
        if last:
            stream.data = vars(stream).pop(_LAST_SKIP).data_before
        trainer.args.ignore_data_skip = False
        logger.info("The script skipped the consumed samples itself. The checkpoint's exact place is used instead.")
    if stayed and stream is not None:
        stream.skip(stayed)
    return stayed


def _consumed(args: Any, saved: Progress) -> int:
    """As the script works it out. Any other skip is part of its data."""
    by_steps = saved.step * host.batching(args).global_batch
    return int((saved.trainer_state.get("trial_params") or {}).get("zero_padding_global_step", by_steps))


def _stream(dataset: Any) -> Any:
    """The host's IterDataset within the wrappers, if there is one."""
    for _ in range(_MOST_WRAPPERS):
        if lineage.is_a(dataset, "IterDataset"):
            return dataset
        own = getattr(dataset, "__dict__", {})
        dataset = own.get("data", own.get("dataset"))
    return None


def _fits(loader: ResumableLoader, saved: Progress) -> bool:
    """Where the cursor does not, as with another number of workers, the script's skip is the best there is."""
    try:
        loader.check(saved.resume_cursor, saved.dataset_length, epoch_over=saved.resumes_in_next_epoch)
    except IncompatibleCheckpointError:
        return False
    return True
