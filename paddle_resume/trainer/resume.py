"""This module has the steps of a resume that interpret a checkpoint. `TrainSession` calls them in order."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec
import paddle

from paddle_resume.data.loader import ResumableLoader
from paddle_resume.distributed.fleet import ranks
from paddle_resume.engine.saving import Request
from paddle_resume.engine.slots import SnapshotSaver
from paddle_resume.errors import DamagedCheckpointError, IncompatibleCheckpointError
from paddle_resume.formats.stock.files import WEIGHTS_ONLY_ADVICE
from paddle_resume.log import logger
from paddle_resume.manager.selection import ResumeSelection
from paddle_resume.sharding_io import Restored, ShardingIO
from paddle_resume.state import rng
from paddle_resume.state.checksums import checksums
from paddle_resume.state.rates import RateChange, Rates
from paddle_resume.storage import FolderStore
from paddle_resume.trainer import flags, retention, schedule, stock_run
from paddle_resume.trainer.hosts.protocols import Arguments, Loop, Trainer
from paddle_resume.trainer.progress import Progress


class TrainerIO(ShardingIO):
    """This ShardingIO leaves the learning rate to `settle_rate`, since a scheduler may read a callback's state.

    It also takes snapshots, which have a saver of their own, since they go on while a checkpoint is being written.
    """

    _load_settles_rates = False
    _snapshots: tuple[SnapshotSaver, Path] | None = None

    def begin_snapshots(self, folder: Path, loaded: Path | None) -> None:
        self._snapshots = SnapshotSaver(self._state, self._saver.timeout, folder, loaded), folder

    def snapshot(self, run: Path, step: int, extra: Mapping[str, Any], metadata: Mapping[str, Any]) -> None:
        """Begin a snapshot that descends from the checkpoints which were saved to `run`."""
        assert self._snapshots is not None
        saver, folder = self._snapshots
        request = Request(folder, step, extra, metadata, background=True, defer_optimizer_copy=True)
        saver.take(request, self.store_at(run).history)

    def end_snapshots(self) -> None:
        """Give the last snapshot a moment to commit, and let go of the slots. This talks to no other rank."""
        if self._snapshots:
            self._snapshots[0].close()
            self._snapshots = None

    @property
    def is_copying(self) -> bool:
        """Whether a save or a snapshot may still be copying the optimizer's state."""
        return self.saving or bool(self._snapshots and self._snapshots[0].saving)

    def wait_for_copy(self) -> None:
        super().wait_for_copy()
        if self._snapshots:
            self._snapshots[0].wait_for_copy()

    def wait_for_snapshot(self) -> None:
        if self._snapshots:
            self._snapshots[0].wait()

    @property
    def rates(self) -> Rates:
        return self._state.rates

    def store_at(self, run: Path) -> FolderStore:
        """Return the store that saves to `run`. Its history is that of the live state."""
        return self._saver.store_at(run)

    def has_finite_weights(self) -> bool:
        """Return False if one of this rank's trained weights holds NaN or infinity."""
        trained = (live.tensor for live in self._state.weights() if live.is_trained)
        verdicts = [paddle.isfinite(tensor.astype("float32")).all().astype("int32") for tensor in trained]
        return not verdicts or bool(paddle.stack(verdicts).min())

    def clear_padding(self) -> None:
        self._state.sharding.clear_padding()

    def digest(self) -> list[int]:
        """Return the checksums of all tensors that this rank would save."""
        saved = self._state.tensors(self._state.optimizer_state(), weights_only=False)
        return checksums([live.tensor for live in saved])

    def digest_weights(self) -> list[int]:
        """Return the checksums of this rank's weights."""
        return checksums([live.tensor for live in self._state.weights()])


@dataclass(frozen=True)
class Resumed:
    """This is a checkpoint that was loaded, and what follows from it for this run."""

    restored: Restored
    source: ResumeSelection  # loads it again
    saved: Progress  # as the checkpoint holds it
    progress: Progress  # translated to this run's ranks and batch size
    generators: rng.States  # as the load set them
    max_steps: int
    epochs: int  # of the whole run


class _Best(msgspec.Struct):
    name: str


class _Arguments(msgspec.Struct):
    max_steps: int | float


class _Metadata(msgspec.Struct):
    """This is what a resume reads of the manifest's metadata."""

    arguments: _Arguments
    best: _Best | None
    script_skip: Annotated[int, msgspec.Meta(ge=0, le=2**62)] = 0


def check(args: Arguments, loader: ResumableLoader, restored: Restored) -> None:
    """Raise unless this run's data can go on from the checkpoint. The load calls this before it changes a tensor."""
    # The place of a stock run is worked out later, by all ranks together.
    if not restored.stock:
        _check_data(args, loader, _saved_progress(restored))


def _check_data(args: Arguments, loader: ResumableLoader, progress: Progress) -> None:
    if not args.ignore_data_skip:
        loader.check(progress.resume_cursor, progress.dataset_length, epoch_over=progress.resumes_in_next_epoch)


def _saved_progress(restored: Restored) -> Progress:
    try:
        progress = Progress.from_extra(restored.extra)
        if progress is not None:
            msgspec.convert(restored.metadata, _Metadata)
    except (LookupError, TypeError, ValueError, msgspec.ValidationError) as error:
        raise DamagedCheckpointError(f"The Trainer's progress in {restored.path} is not valid: {error!r}.") from error
    if progress is None:
        raise IncompatibleCheckpointError(
            f"{restored.path} was saved by ShardingIO alone, and has no Trainer's progress. {WEIGHTS_ONLY_ADVICE}"
        )
    return progress


def read_progress(restored: Restored, loader: ResumableLoader, loop: Loop) -> tuple[Restored, Progress]:
    """Return the checkpoint with its flags in the metadata, whoever wrote it, and its progress. Call on all ranks."""
    if not restored.stock:
        return restored, _saved_progress(restored)
    saved = stock_run.infer_progress(restored.stock, loader, loop)
    with ranks.together():
        _check_data(loop.args, loader, saved)
    saved_flags = flags.recorded(loop.args) | flags.as_json(restored.stock.arguments)
    return replace(restored, metadata=restored.metadata | {"arguments": saved_flags}), saved


def restore_trainer_state(trainer: Trainer, restored: Restored, saved: Progress, run: FolderStore) -> None:
    """Set the fields of the Trainer's state that this host has. Call on all ranks."""
    state = vars(trainer.state)
    state.update({name: value for name, value in saved.trainer_state.items() if name in state})
    trainer.state.best_model_checkpoint = retention.find_best(restored, run)


def run_length(loop: Loop, step_offset: int) -> tuple[int, int]:
    """Return the steps and the epochs of the whole run. The flags fix one, and the offset moves the other."""
    if loop.args.max_steps <= 0:
        return loop.max_steps + step_offset, loop.num_train_epochs
    if loop.len_dataloader is None:
        return loop.max_steps, loop.num_train_epochs
    return loop.max_steps, -((step_offset - loop.max_steps) // loop.num_update_steps_per_epoch)


def settle_rate(args: Arguments, io: TrainerIO, resumed: Resumed) -> RateChange:
    """Work out the rate of the next step, once the callbacks are restored. Call on all ranks."""
    is_new = schedule.has_new_flags(resumed.restored.metadata["arguments"], args)
    with ranks.together():
        return io.rates.settle(has_new_flags=is_new or resumed.progress.stretch is not None)


def _new_total(trainer: Trainer, saved: Progress, max_steps: int, batch: int) -> list[str]:
    """Describe what a new global batch changes: the steps of a run set in epochs, or else its samples."""
    if saved.batching.global_batch == batch:
        return []
    if trainer.args.max_steps <= 0:
        return [f"steps in all: {saved.steps_for(trainer.args.num_train_epochs):,} -> {max_steps:,}"]
    done, left = trainer.state.consumed_samples, max(max_steps - saved.step, 0)
    before, now = done + left * saved.batching.global_batch, done + left * batch
    return [f"samples in all: {before:,} -> {now:,}, since --max_steps fixes the steps"]


def report(trainer: Trainer, io: TrainerIO, resumed: Resumed, batch: int, rate: RateChange, stale: list[str]) -> None:
    """Log where the run resumes and what has changed, but for the `stale` flags, which have no effect."""
    restored, saved = resumed.restored, resumed.saved
    cursor = saved.resume_cursor
    place = f"{cursor.samples:,} of them in epoch {cursor.epoch + 1}"
    if trainer.args.ignore_data_skip:
        place += "; with --ignore_data_skip, an epoch starts over"
    flagged = flags.changed(restored.metadata["arguments"], flags.recorded(trainer.args))
    changed = {name: line for name, line in flagged.items() if name not in stale}
    if not rate.is_new and rate.now == rate.saved and "learning_rate" in changed:
        logger.warning(
            f"{changed.pop('learning_rate')} has no effect, since the script does not pass it on to its own "
            f"optimizer or {type(trainer.lr_scheduler).__name__}. The rate stays {rate.now:.3e}."
        )
    lines = [
        f"Resuming from {restored.path}" + (", which the stock Trainer wrote" if restored.stock else ""),
        f"step: {restored.step:,} of {resumed.max_steps:,}",
        f"samples consumed: {trainer.state.consumed_samples:,} ({place})",
        f"layout: {restored.layout} -> {io.layout}",
        f"global batch: {saved.batching.global_batch} -> {batch}",
        *_new_total(trainer, saved, resumed.max_steps, batch),
        "changed flags, whose new values apply:" if changed else "changed flags: none",
        *(f"  {line}" for line in changed.values()),
    ]
    logger.info("\n  ".join(lines))
    if rate.now is not None:
        before = "not saved" if rate.saved is None else f"{rate.saved:.6g}"
        logger.info(f"The learning rate of the next step: {before} -> {rate.now:.6g}")
