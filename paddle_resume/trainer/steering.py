"""Steering the host's training loop from outside. The host is told that nothing is being resumed."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import paddle

from paddle_resume.data.fingerprints import warn_unrepeatable
from paddle_resume.data.loader import ResumableLoader
from paddle_resume.distributed import ranks
from paddle_resume.errors import SaveError, listed
from paddle_resume.log import logger, warn_inexact
from paddle_resume.state import rng
from paddle_resume.trainer import arguments, best, callbacks, caveats, flags, host, kept_iterator, resume
from paddle_resume.trainer.epoch_counters import EpochCounters
from paddle_resume.trainer.interruptions import Interruptions
from paddle_resume.trainer.progress import Mark, Progress
from paddle_resume.trainer.resume import Resumed
from paddle_resume.trainer.saves import Saves
from paddle_resume.trainer.tracker import Tracker
from paddle_resume.trainer.trainer_io import TrainerIO
from paddle_resume.trainer.watch import Watch


class Steering:
    """One call of the host's loop. It stands in for the loader, and sees every event before the callbacks."""

    def __init__(
        self, trainer: Any, loop: host.Loop, io: TrainerIO, loader: ResumableLoader, resumed: Resumed | None
    ) -> None:
        self._trainer = trainer
        self._loop = loop
        self._io = io
        self._loader = loader
        self._resumed = resumed
        self._counters = EpochCounters(trainer)
        self._caveats = caveats.Caveats(trainer, io)
        self._saves = Saves(trainer, io, lambda: self._counters.capture() | self._caveats.capture())
        self._tracker = Tracker(trainer, loop, loader, resumed.progress if resumed else None)
        watch = Watch(trainer.args, trainer._signals, trainer._clock) if flags.watches(trainer.args) else None
        self._interruptions = watch and Interruptions(trainer, watch, io, self._saves, self._tracker)
        self._stepped = False  # between on_step_end and the logging, evaluation and saving after it
        self._epochs = resumed.epochs if resumed else loop.num_train_epochs
        self._next_epoch = 0
        self._running = False
        self._updating = False  # from on_optimizer_begin until the step is counted
        self._muted: set[str] = set()  # events that the callbacks have had already
        self._closing = False  # between on_epoch_end and the logging, evaluation and saving after it
        self._after_redo: Callable[[], None] | None = None  # set while left-over batches are done again
        self._hidden = contextlib.ExitStack()

    def run(self, host_loop: Callable[..., Any]) -> Any:
        loop = replace(
            self._loop,
            train_dataloader=self,
            max_steps=self._resumed.max_steps if self._resumed else self._loop.max_steps,
            num_train_epochs=host.LateEpochs(self._start),
        )
        with (
            host.wrapped(self._trainer.callback_handler, "call_event", self._call_event),
            host.wrapped(self._trainer, "_maybe_log_save_evaluate", self._log_save_evaluate),
            contextlib.closing(self._io),
            contextlib.closing(self._loader),
            self._hidden,
        ):
            try:
                return host_loop(*vars(loop).values())
            finally:
                self._running = False

    def save(self, metrics: dict[str, Any] | None) -> None:
        if self._updating:
            raise SaveError("Cannot save while the optimizer is in the middle of a step. Save in on_step_end.")
        self._saves.save(metrics, self._tracker.progress, in_loop=self._running)
        if self._interruptions:
            self._interruptions.saved()
        if not self._running:
            self._io.close()

    # The loader, as the host sees it.

    def __len__(self) -> int:
        return self._loop.len_dataloader or len(self._loader.original)

    def __iter__(self) -> Iterator[Any]:
        self._tracker.epoch_ended = False
        self._tracker.before_batch()
        is_empty = True
        for batch in self._loader:
            is_empty = False
            self._tracker.batch_handed_out()
            yield batch
            self._tracker.before_batch()
            if self._after_redo and self._redo_is_done():
                return
        if is_empty:  # PaddleNLP 2.8 notices that only in its first epoch, and would spin for ever in a later one
            self._trainer.control.should_training_stop = True

    # Events.

    def _call_event(
        self, call: Callable[..., Any], event: str, args: Any, state: Any, control: Any, **more: Any
    ) -> Any:
        self._hidden.close()
        if event in self._muted:
            self._muted.remove(event)
            return control
        fire = functools.partial(call, event, args, state, control, **more)
        watching: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        match event:
            case "on_train_begin":
                state.num_train_epochs = self._epochs
                self._tracker.show_saved_place()
                self._trainer.callback_handler.train_dataloader = self._loader.original
                if self._resumed:
                    watching = self._caveats.watching_weights(event)
            case "on_epoch_begin":
                self._tracker.epoch_at_begin = state.epoch
                self._loader.begin_epoch(self._next_epoch)
                self._next_epoch += 1
            case "on_optimizer_begin":
                self._io.wait_for_copy()
                self._updating = True
            case "on_step_end":
                self._updating, self._stepped = False, True
                # At another batch size, left-over batches may make up a step. The epoch then ends as any other.
                self._after_redo = None
                self._tracker.show_place()
            case "on_epoch_end":
                self._loader.end_epoch()
                self._tracker.epoch_ended = self._closing = True
                if self._after_redo:
                    return control
                if self._tracker.is_inside_step and not flags.is_never(args.save_strategy):
                    watching = self._caveats.watching_weights(event)
            case "on_prediction_step":
                kept_iterator.count_batch(self._trainer)
            case "on_save":
                watching, fire = self._caveats.watching_on_save(), functools.partial(self._saves.on_save, fire)
        with watching, self._counters.around(event) if event in callbacks.EPOCH_EVENTS else contextlib.nullcontext():
            return fire()

    def _log_save_evaluate(
        self, original: Callable[..., None], loss: paddle.Tensor, model: Any, epoch: int, *args: Any, **kwargs: Any
    ) -> None:
        self._tracker.loss = loss
        if not self._closing:
            # The host comes here without on_step_end for the steps of --skip_data_intervals.
            self._tracker.show_place()
        is_due = True
        if self._closing and self._after_redo:
            self._after_redo()
            self._after_redo = None
            is_due = self._ask_for_owed()
        if is_due:
            with self._interruptions.around_evaluation(model) if self._interruptions else contextlib.nullcontext():
                original(loss, model, self._next_epoch - 1, *args, **kwargs)
            self._saves.after_step()
            self._trainer._mirroring.after_step()
        last = self._closing and self._running and self._is_last_epoch()
        if self._interruptions and self._running and is_due and (self._stepped or self._closing):
            self._interruptions.after_step(model, last=last)
        self._stepped = self._closing = False
        if last:
            self._finish()

    def _is_last_epoch(self) -> bool:
        return bool(self._trainer.control.should_training_stop) or self._next_epoch >= self._epochs

    # The two ends of the loop.

    def _start(self, loss: paddle.Tensor) -> int:
        """Returns the number of epochs that the host is to run."""
        self._tracker.start(loss)
        self._caveats.start()
        epochs = max(self._resume(self._resumed) if self._resumed else self._epochs, 0)
        self._running = True
        if not epochs:
            self._finish()
        return int(epochs)

    def _finish(self) -> None:
        self._saves.wait()
        self._running = False
        args, state = self._trainer.args, self._trainer.state
        if args.load_best_model_at_end and state.best_model_checkpoint is not None:
            best.load(state, self._io, strict=arguments.is_strict(args))
            # The host would now look for files of its own format. The next event brings the flag back.
            args.load_best_model_at_end = False
            self._hidden.callback(setattr, args, "load_best_model_at_end", True)

    # Resuming.

    def _resume(self, resumed: Resumed) -> int:
        trainer, saved = self._trainer, resumed.progress
        self._tracker.restore_sums(saved)
        self._tracker.restore_queue(saved)
        self._restore_callbacks(resumed)
        rate = resume.settle_rate(trainer, self._io, resumed)
        if ranks.rank() == 0:
            resume.report(trainer, self._io, resumed, self._loader.batching.global_batch, rate)
        self._caveats.warn_at_resume(resumed.extra)
        finished = trainer.state.global_step >= resumed.max_steps or callbacks.patience_is_spent(trainer)
        cursor = self._loader.cursor = saved.cursor if finished else saved.resume_cursor
        self._next_epoch = cursor.epoch
        inside = bool(cursor.order) and not finished and not saved.resumes_in_next_epoch
        unclosed = bool(cursor.order) and not saved.epoch_ended

        if not finished:
            with ranks.together():
                repeats = self._loader.catch_up(epoch_over=saved.resumes_in_next_epoch)
            # A callback may have set the data up for that epoch, and its events are not repeated.
            if not (repeats or callbacks.with_hook(trainer, *callbacks.EPOCH_EVENTS)):
                warn_unrepeatable("data")
        if inside or unclosed:
            self._repeat_epoch_begin(resumed)
            with ranks.together():
                inside = inside and self._loader.reopen()
            self._restore_callbacks(resumed)
        kept_iterator.restore(trainer, resumed.extra)
        # Only now, since everything above may draw random numbers.
        rng.restore(resumed.generators)
        if saved.mark and not finished and (inside or not saved.epoch_over):
            self._go_back_to_mark(resumed, saved.mark)
        elif self._ask_for_owed():
            inside = self._evaluate_again(saved, finished) and inside

        if inside:
            self._muted.add("on_epoch_begin")
            return resumed.epochs - cursor.epoch
        self._next_epoch = cursor.epoch + bool(cursor.order)
        if unclosed:
            self._close_epoch()
        if finished:
            logger.info(f"The run had ended at step {trainer.state.global_step}. There is nothing left to train.")
        epochs = 0 if finished or trainer.control.should_training_stop else resumed.epochs - self._next_epoch
        return epochs if epochs <= 0 or self._loop.len_dataloader or self._stream_goes_on() else 0

    def _stream_goes_on(self) -> bool:
        """The host stops at an empty epoch, but crashes if that is its first."""
        self._fire("on_epoch_begin")
        if self._loader.open():
            self._muted.add("on_epoch_begin")
            return True
        logger.warning(f"The stream has no more data. Training ends at step {self._trainer.state.global_step}.")
        self._close_epoch()
        return False

    def _fire(self, event: str) -> None:
        trainer = self._trainer
        trainer.control = getattr(trainer.callback_handler, event)(trainer.args, trainer.state, trainer.control)

    def _restore_callbacks(self, resumed: Resumed) -> None:
        callbacks.restore(self._trainer, resumed.extra)
        self._counters.restore(resumed.extra)
        self._tracker.restore_frozen(resumed.progress)

    def _repeat_epoch_begin(self, resumed: Resumed) -> None:
        """Callbacks set up the epoch here. They see the state.epoch that they saw the first time.

        The checkpoint holds what they did to the tensors and the rates then, so that is undone.
        """
        trainer, io = self._trainer, self._io
        is_taken = bool(callbacks.with_hook(trainer, "on_epoch_begin"))
        before, put_rates_back = is_taken and io.digest(), io.rates.undo_point()
        self._counters.restore(resumed.extra, at_begin=True)
        reached, trainer.state.epoch = trainer.state.epoch, resumed.progress.epoch_at_begin
        self._fire("on_epoch_begin")
        trainer.state.epoch = reached
        put_rates_back()
        if any(ranks.gather(is_taken and io.digest() != before)):
            resume.reload(trainer, io, resumed)

    def _ask_for_owed(self) -> bool:
        """Whether the save that was resumed broke off an evaluation."""
        if owed := self._resumed and self._resumed.progress.owed:
            control = self._trainer.control
            control.should_log, control.should_evaluate, control.should_save = False, True, owed.save
        return bool(owed)

    def _evaluate_again(self, saved: Progress, finished: bool) -> bool:
        """Returns whether the epoch may go on after it."""
        control = self._trainer.control
        control.should_epoch_stop, self._closing = saved.epoch_over, saved.epoch_ended
        if finished:
            self._tracker.keep_mark(saved)
        self._call_log_save_evaluate()
        return not (self._trainer.control.should_training_stop or self._trainer.control.should_epoch_stop)

    def _close_epoch(self) -> None:
        """What the host does after an epoch's last batch. It cannot be given an epoch without one."""
        self._fire("on_epoch_end")
        self._call_log_save_evaluate()

    def _call_log_save_evaluate(self) -> None:
        trainer, loop = self._trainer, self._loop
        trainer._maybe_log_save_evaluate(self._tracker.loss, loop.model, 0, loop.ignore_keys_for_eval, inputs=None)

    def _go_back_to_mark(self, resumed: Resumed, mark: Mark) -> None:
        """The host carries the gradients of left-over batches into the next epoch: compute them again."""
        if ahead := self._tracker.ahead_of(mark):
            warn_inexact(
                f"the batches of an unfinished step are done again, but {listed(ahead)} cannot be put back to before "
                "them. Save at the end of a step"
            )
        return_to_save = self._tracker.go_to_mark(resumed.progress, mark)

        def after_redo() -> None:
            # The saved state includes on_epoch_end and the evaluation, so those are not repeated.
            return_to_save()
            self._restore_callbacks(resumed)
            rng.restore(resumed.generators)

        if resumed.progress.epoch_over:
            self._after_redo = after_redo

    def _redo_is_done(self) -> bool:
        """A callback may have ended the epoch before its data did."""
        assert self._resumed is not None
        reached = self._resumed.progress.cursor
        return not reached.exhausted and self._loader.cursor.samples >= reached.samples
