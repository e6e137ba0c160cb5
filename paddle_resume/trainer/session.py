"""This module has `TrainSession`, which holds all that lives for one call of train().

Read `_resuming` for the steps of a resume, and `_save` for those of a save.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from paddle_resume import watchdog
from paddle_resume.core import sample_log
from paddle_resume.core.info import INSIDE_STEP
from paddle_resume.data.samplers import StockSettings
from paddle_resume.distributed.fleet import ranks
from paddle_resume.errors import CheckpointError, CheckpointNotFoundError, SaveError
from paddle_resume.log import logger
from paddle_resume.manager.selection import ResumeSelection
from paddle_resume.redaction import redact
from paddle_resume.sharding_io import Restored, Saved
from paddle_resume.state import rng
from paddle_resume.state.wrappers import model_chain
from paddle_resume.storage import open_job_store
from paddle_resume.trainer import (
    arguments,
    choice,
    distributed_loader,
    flags,
    hangs,
    hosts,
    progress,
    recovery,
    resume,
    retention,
    schedule,
    script_skip,
    script_state,
    second_stage,
    stock_run,
)
from paddle_resume.trainer.caveats import Caveats
from paddle_resume.trainer.commits import Commits
from paddle_resume.trainer.hosts import tricks
from paddle_resume.trainer.hosts.protocols import Loop, Trainer
from paddle_resume.trainer.interruptions import Interruptions, Signals, Watch, seconds_since_start
from paddle_resume.trainer.mirroring import Mirroring
from paddle_resume.trainer.snapshots import Snapshots
from paddle_resume.trainer.steering import Steering
from paddle_resume.trainer.tracker import Tracker


class TrainSession:
    """A session checks the flags, resumes, runs the host's loop and saves, for one call of train().

    The Trainer keeps its last session, so that a script can still save after train(). Until the first train(), it has
    one that was never opened. Call every method on all ranks.
    """

    clock = staticmethod(seconds_since_start)

    def __init__(self, trainer: Trainer, previous: "TrainSession | None" = None) -> None:
        self._trainer = trainer
        self._steering: Steering | None = None
        self._rewind_data: Callable[[], None] = lambda: None
        self.signals = Signals()
        self.stock_order: StockSettings | None = None  # set if the run began under the stock Trainer
        # A Trainer that trains again keeps its scheduler and its stream, so these two pass from session to session.
        self.schedulers: schedule.SchedulerHistory = previous.schedulers if previous else schedule.SchedulerHistory()
        self._skipped: int = previous._skipped if previous else 0  # samples that the script dropped at some resume

    # Starting.

    @contextlib.contextmanager
    def opened(self, resume_from_checkpoint: object) -> Iterator[None]:
        """Check the flags, lock output_dir and choose the checkpoints, before the host spends minutes on the model."""
        trainer, args = self._trainer, self._trainer.args
        hosts.trim_output_dir(args)
        hosts.reset_timers(trainer)
        hosts.clear_requests(trainer.control)
        self._run = run = open_job_store(Path(args.output_dir), ranks, each_node=args.save_on_each_node)
        self._mirroring = Mirroring(args, run)
        self._snapshots = Snapshots(args, run)
        flags.refuse_unsupported(trainer)
        arguments.check_global_batch(args)
        retention.check(args)
        arguments.check_interruptions(args)
        recovery.check(args)
        flags.warn_inert(args)
        flags.warn_bypassed(trainer)
        with (
            self.signals.caught() if getattr(args, "save_on_signal", False) else contextlib.nullcontext(),
            run.claim() if flags.saves(args) else contextlib.nullcontext(),
        ):
            self._chosen = choice.choose(args, run, self._mirroring.fetch(resume_from_checkpoint), self._snapshots)
            with ranks.together():
                choice.warn_if_flag_is_ignored(args, resume_from_checkpoint, self._chosen)
            self._first_stage = second_stage.choose(args, run, self._chosen)
            self.stock_order = stock_run.find_order(args, self._chosen)
            yield

    def train(self, host_train: Callable[[], Any]) -> Any:
        """Run the host's train(), and take over when it reaches its loop."""
        trainer = self._trainer
        create = functools.partial(self.schedulers.create, trainer)
        with (
            tricks.wrapped(trainer, "create_optimizer_and_scheduler", create),
            tricks.wrapped(trainer, "_inner_training_loop", self._run_loop),
        ):
            try:
                return host_train()
            except stock_run.OtherOrder as other:
                # The length of an epoch depends on the order, so the host has to set the run up again.
                self.stock_order = other.order
            return host_train()

    def _run_loop(self, host_loop: Callable[..., Any], *loop_args: Any, **loop_kwargs: Any) -> Any:
        """Resume and train. The host has wrapped the model and the optimizer by now, so they can be restored."""
        trainer, args = self._trainer, self._trainer.args
        steering = self._set_up(Loop(*loop_args, **loop_kwargs))
        if self._first_stage:
            second_stage.load(trainer, self._io, self._first_stage)
        with self._recovery.watching(), contextlib.ExitStack() as resuming:
            weights_only = bool(args.ignore_load_lr_and_optim)
            restored = resuming.enter_context(self._resuming(steering, weights_only=weights_only))
            if flags.saves(args):
                self._io.prepare(args.output_dir)
                self._io.record_resume(args.output_dir)
                self._snapshots.begin(self._io, restored)
            if flags.watches(args):
                watch = Watch(args, self._run, self.signals, self.clock)
                steering.interruptions = Interruptions(trainer, watch, self._commits, self._tracker)
            self._steering = steering
            with (
                self._mirroring.training(trainer.state.global_step),
                self._snapshots.removed_at_end(self._io),
                hangs.watched(trainer),
            ):
                return steering.run(host_loop, functools.partial(self._after_train_begin, resuming))

    def _after_train_begin(self, resuming: contextlib.ExitStack) -> None:
        if self._recovery.may_roll_back:
            self._rewind_data = self._loader.undo_point()
        resuming.close()  # runs the part of `_resuming` that follows its `yield`

    def _set_up(self, loop: Loop) -> Steering:
        """Make the parts that need the wrapped model and the loader."""
        trainer = self._trainer
        self._loop, self._loader = loop, loader = distributed_loader.make_resumable(loop)
        if loop.len_dataloader == 0:
            raise CheckpointError(
                "An epoch has no batch: the dataset is empty, or smaller than the global batch while "
                "--dataloader_drop_last is set. Use more data or a smaller batch."
            )
        self._io = io = resume.TrainerIO(
            # The host wraps a pipelined adapter's base model, and not the adapter.
            loop.model if model_chain(loop.model)[-1] is trainer.model else trainer.model,
            trainer.optimizer,
            lr_scheduler=trainer.lr_scheduler,
            scaler=trainer.scaler if trainer.do_grad_scaling else None,
            timeout=arguments.checkpoint_timeout(trainer.args),
            save_on_each_node=trainer.args.save_on_each_node,
            extra_models=script_state.declared_models(trainer),
        )
        hosts.before_loop(trainer)
        if self._chosen.candidates or self._first_stage:
            hosts.before_load(trainer, loop)
        self._tracker = Tracker(trainer, loop, loader)
        self._script = script_state.ScriptState(trainer)
        self._caveats = Caveats(trainer, io.digest_weights)
        self._commits = Commits(trainer, io, self._run, self._committed)
        self._recovery = recovery.Recovery(trainer, io, self._run, self._snapshots, self._settle, self._go_back)
        parts = self._tracker, self._script, self._caveats, self._commits
        return Steering(
            trainer, loop, loader, io, *parts, check_step=self._recovery.check_step, after_step=self._after_step
        )

    def _committed(self, saved: Saved) -> None:
        self._snapshots.committed(saved.step)
        self._mirroring.committed(saved.path)

    def _after_step(self) -> None:
        """Keep the mirror going, and take a snapshot if one is due."""
        self._mirroring.after_step()
        trainer, step = self._trainer, self._trainer.state.global_step
        is_between_steps = self._steering is not None and self._steering.is_between_steps
        if is_between_steps and not trainer.control.should_training_stop and self._snapshots.is_due(step):
            self._snapshots.take(self._io, step, *self._capture())

    # Resuming.

    def restore(self, resume_from_checkpoint: object) -> None:
        """Put a running train() back to a checkpoint, from which it then goes on. Call it in on_step_end."""
        if self._steering is None or not self._steering.is_between_steps:
            raise CheckpointError("A checkpoint can be restored only while train() runs, in on_step_end.")
        self._settle()
        args = self._trainer.args
        chosen = choice.choose(args, self._run, resume_from_checkpoint)
        if not chosen.candidates:
            raise CheckpointNotFoundError(f"{resume_from_checkpoint!r} names no checkpoint to restore.")
        self._go_back(chosen)
        if flags.saves(args):
            self._io.record_resume(args.output_dir)

    def _settle(self) -> None:
        self._commits.wait()
        self._io.wait_for_snapshot()

    def _go_back(self, chosen: ResumeSelection) -> None:
        args, steering, self._chosen = self._trainer.args, self._steering, chosen
        assert steering is not None
        self._mirroring.went_back()
        with watchdog.allowing(arguments.checkpoint_timeout(args)), steering.leaving_epoch():
            self._rewind_data()
            self._io.clear_padding()
            with arguments.exact_resume(args), self._resuming(steering, weights_only=False) as restored:
                pass  # on_train_begin is not fired again
        if flags.saves(args):
            self._snapshots.begin(self._io, restored)

    @contextlib.contextmanager
    def _resuming(self, steering: Steering, *, weights_only: bool) -> Iterator[Restored | None]:
        """Resume in five steps: choose, read, check, restore, seek.

        The host fires on_train_begin at the `yield`, so callbacks see the restored weights and step in that event.
        The rest must come after it, since callbacks reset themselves there, and the host then zeroes its sums.
        """
        trainer, args, io, loader, loop = self._trainer, self._trainer.args, self._io, self._loader, self._loop

        # Choose: the candidates were listed before anything slow. The load takes the first that is intact.
        candidates = self._chosen

        # Read the checkpoint, check that it fits, and restore the tensors, the scheduler and the generators.
        schedule.reset(trainer.lr_scheduler)
        check = None if weights_only else functools.partial(resume.check, args, loader)
        restored = io.load(candidates, weights_only=weights_only, check=check, **arguments.fit_options(args))
        if restored is None or weights_only:
            if restored:
                logger.info(f"Loaded only the weights of {restored.path}. Training starts at step 0.")
            yield None
            return
        stock_run.confirm_order(args, self.stock_order, restored)
        generators = rng.capture()
        hosts.after_load(trainer)
        restored, saved = resume.read_progress(restored, loader, loop)

        # Restore the Trainer's state, and fit the progress and the schedule to this run's ranks and batch size.
        if not steering.has_begun:
            self._skipped = script_skip.take_over(trainer, loader, saved, restored.metadata.get("script_skip", 0))
        resume.restore_trainer_state(trainer, restored, saved, self._run)
        same_roles = restored.layout is None or restored.layout.rank_roles == io.layout.rank_roles
        now = progress.translate(saved, loader, loop, same_roles=same_roles)
        offset, saved_flags = now.step_offset, restored.metadata["arguments"]
        now = replace(now, stretch=schedule.carry_on(trainer, self.schedulers, loop, saved, offset, saved_flags))
        source = replace(candidates, candidates=candidates.candidates[len(candidates.manager.passed_over) :])
        resumed = resume.Resumed(restored, source, saved, now, generators, *resume.run_length(loop, offset))
        steering.adopt(resumed)
        self._tracker.samples.restore(restored.extra.get(sample_log.KEY, []), saved.step)
        self._recovery.resume(source, restored.extra)
        if ranks.rank() == 0:
            script_state.warn_unmatched(trainer, restored.extra)
            second_stage.warn_of_ignored_data(trainer, resumed)

        yield restored

        # Restore the loop's sums and the callbacks, then the learning rate, which may depend on them.
        self._tracker.restore_sums(now)
        self._tracker.restore_queue(now)
        steering.restore_script_state(resumed)
        rate = resume.settle_rate(args, io, resumed)
        if ranks.rank() == 0:
            resume.report(trainer, io, resumed, loader.batching.global_batch, rate, self.schedulers.stale_flags)
        self._caveats.warn_at_resume(restored.extra)

        # Seek: bring the data and the loop to the saved place.
        steering.seek(resumed)

    # Saving.

    def save(self, metrics: dict[str, Any] | None) -> None:
        """Save the present step, within train() or after it."""
        if self._steering is None:
            raise CheckpointError("There is no checkpoint to save before train(). save_model() saves the weights.")
        with hosts.timing_save(self._trainer):
            self._save(self._steering, metrics)

    def _save(self, steering: Steering, metrics: dict[str, Any] | None) -> None:
        """Wait for the last save, capture, write, and follow the commit."""
        trainer, args, state, started = self._trainer, self._trainer.args, self._trainer.state, time.monotonic()
        self._io.number_after(self._mirroring.highest_sequence)
        if steering.is_updating:
            raise SaveError("Cannot save while the optimizer is in the middle of a step. Save in on_step_end.")

        # Wait, since only one save may be in flight.
        self._commits.wait()

        # Capture all that ShardingIO does not know of.
        metric = retention.track_best(args, state, metrics)
        extra, metadata = self._capture()
        if retention.outlasts_limit(args, state.global_step, metric):
            self._snapshots.await_commit(state.global_step)

        # Write, commit and rotate. Within the loop, that may go on in the background.
        seconds_before = time.monotonic() - started
        path = self._io.save(
            args.output_dir,
            state.global_step,
            extra=extra,
            metadata=metadata,
            weights_only=bool(args.ignore_save_lr_and_optim),
            background=steering.is_running and flags.wants_background(args),
            defer_optimizer_copy=True,
            write_files=functools.partial(hosts.write_side_files, trainer, redact(args)),
            **retention.save_options(args, metric),
        )

        # Follow the commit. Outside the loop, no later step would notice it.
        self._commits.expect(path, seconds_before)
        if not steering.is_running:
            self._commits.poll()
            self._io.close()
        if steering.interruptions:
            steering.interruptions.saved()

    def _capture(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the values and the metadata that a checkpoint or a snapshot holds about the Trainer."""
        state, reached = self._trainer.state, self._tracker.capture()
        with ranks.together():
            extra = reached.to_extra() | self._script.capture() | self._caveats.capture()
        cursor, (losses, rollbacks) = reached.resume_cursor, self._recovery.capture()
        return extra | losses | {sample_log.KEY: self._tracker.samples.encode()}, {
            "cursor": {"epoch": cursor.epoch, "samples": cursor.samples, "order": cursor.kind},
            "consumed_samples": state.consumed_samples,
            "best": retention.describe_best(state),
            "arguments": flags.recorded(self._trainer.args),
            "script_skip": self._skipped,
            **({INSIDE_STEP: True} if reached.mark else {}),
            **rollbacks,
            **stock_run.describe_order(self.stock_order),
        }
