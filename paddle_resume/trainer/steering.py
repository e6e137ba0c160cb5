"""This module steers the host's training loop from outside, so that the loop never has to be copied.

The host is told that nothing is being resumed. `Steering` stands in for its loader, sees every event before the
callbacks do, and decides when the last epoch has ended.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import paddle

from paddle_resume import watchdog
from paddle_resume.data.fingerprints import warn_unrepeatable
from paddle_resume.data.loader import ResumableLoader
from paddle_resume.distributed.fleet import ranks
from paddle_resume.errors import listed
from paddle_resume.log import logger, warn_inexact
from paddle_resume.state import rng
from paddle_resume.trainer import arguments, flags, hosts, resume, script_state
from paddle_resume.trainer.caveats import Caveats
from paddle_resume.trainer.commits import Commits
from paddle_resume.trainer.hosts import tricks
from paddle_resume.trainer.hosts.protocols import Arguments, Control, Loop, State, Trainer
from paddle_resume.trainer.interruptions import Interruptions
from paddle_resume.trainer.progress import Progress, StepStart
from paddle_resume.trainer.resume import Resumed, TrainerIO
from paddle_resume.trainer.script_state import EPOCH_EVENTS, ScriptState
from paddle_resume.trainer.tracker import Tracker


class Steering:
    """This steers one call of the host's loop, and can move that loop to a saved place."""

    def __init__(
        self,
        trainer: Trainer,
        loop: Loop,
        loader: ResumableLoader,
        io: TrainerIO,
        tracker: Tracker,
        script: ScriptState,
        caveats: Caveats,
        commits: Commits,
        check_step: Callable[[], bool],
        after_step: Callable[[], None],
    ) -> None:
        self._trainer, self._loop, self._loader, self._io = trainer, loop, loader, io
        self._tracker, self._script, self._caveats, self._commits = tracker, script, caveats, commits
        self._check_step = check_step  # returns True if it has put the run back to an earlier step
        self._after_step = after_step
        self.interruptions: Interruptions | None = None
        self.has_begun = False
        self.is_running = False  # the host's loop is under way, and will poll for a commit
        self.is_updating = False  # from on_optimizer_begin until the step is counted
        self._resumed: Resumed | None = None
        self._is_finished = False
        self._step_ended = False  # from on_step_end until the logging, evaluation and saving after it
        self._epoch_ended = False  # the same for on_epoch_end
        self._is_leaving = False  # the host's present epoch is given up for a restored one
        self._next_epoch, self._epochs = 0, loop.num_train_epochs
        self._has_epochs_left = loop.num_train_epochs > 0
        self._epoch_has_begun = False  # the callbacks have had the host's next on_epoch_begin already
        self._after_redo: Callable[[], bool] | None = None  # set while left-over batches are done again
        self._batches: Any = None  # the iterator over the present epoch
        self._until_next_event = contextlib.ExitStack()

    @property
    def is_between_steps(self) -> bool:
        return self.is_running and self._step_ended

    def adopt(self, resumed: Resumed) -> None:
        """Take over a resumed run's length, which differs from the host's count after a change of the batch size."""
        self._resumed, self._epochs = resumed, resumed.epochs
        self._trainer.state.max_steps = int(resumed.max_steps)
        self._tracker.count_from(resumed.progress)

    def run(self, host_loop: Callable[..., Any], after_train_begin: Callable[[], None]) -> Any:
        """Run the host's loop, and call `after_train_begin` just before its first epoch."""

        def count_epochs(read_loss: Callable[[], paddle.Tensor]) -> int:
            self.has_begun = True
            self._tracker.start(read_loss)
            self._caveats.start()
            after_train_begin()
            self._go_on()
            # A restore may add epochs, so the host gets no limit, and `_log_save_evaluate` ends its loop.
            return sys.maxsize if self.is_running else 0

        steps, epochs = (self._resumed or self._loop).max_steps, tricks.LateEpochs(count_epochs)
        loop = replace(self._loop, train_dataloader=self, max_steps=steps, num_train_epochs=epochs)
        with (
            tricks.wrapped(self._trainer.callback_handler, "call_event", self._call_event),
            tricks.wrapped(self._trainer, "_maybe_log_save_evaluate", self._log_save_evaluate),
            contextlib.closing(self._io),
            contextlib.closing(self._loader),
            self._until_next_event,
        ):
            try:
                return host_loop(*vars(loop).values())
            finally:
                self.is_running = False
                self._tracker.stop()

    def _go_on(self) -> None:
        self.is_running = True
        if not self._has_epochs_left:
            self._finish()

    def _finish(self) -> None:
        """Wait for the last save, and load the best model if asked to."""
        self._commits.wait()
        self._io.wait_for_snapshot()
        self.is_running, self._is_finished = False, True
        args, state = self._trainer.args, self._trainer.state
        if args.load_best_model_at_end and state.best_model_checkpoint is not None:
            logger.info(f"Loading the best model, {state.best_model_checkpoint} (score: {state.best_metric}).")
            watchdog.stop()
            self._io.load(state.best_model_checkpoint, weights_only=True, **arguments.fit_options(args))
            # Otherwise the host would now look for files of its own format.
            self._set_until_next_event(args, "load_best_model_at_end", False)

    def _set_until_next_event(self, owner: object, name: str, value: bool) -> None:
        """Set an attribute so that the host sees the value, and the callbacks do not."""
        self._until_next_event.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    # The loader, as the host sees it.

    def __len__(self) -> int:
        return self._loop.len_dataloader or len(self._loader.original)

    def __iter__(self) -> Iterator[Any]:
        self._tracker.epoch_ended = False
        self._tracker.before_batch()
        is_empty = True
        self._batches = iter(self._loader)
        with contextlib.closing(self._batches) as batches:
            for batch in batches:
                self._tracker.batch_handed_out(is_first=is_empty)
                is_empty = False
                yield batch
                self._tracker.before_batch()
                if self._after_redo and self._redo_is_done():
                    return
        if is_empty:  # PaddleNLP 2.8 notices that only in its first epoch, and would spin for ever in a later one
            self._trainer.control.should_training_stop = True

    # Events.

    def _call_event(
        self, call: Callable[..., Any], event: str, args: Arguments, state: State, control: Control, **more: Any
    ) -> Any:
        """Keep up with the loop, then pass the event on to the callbacks unless they have had it."""
        self._until_next_event.close()
        if self._is_leaving:
            self._epoch_ended = event == "on_epoch_end"
            return control
        if self._io.is_copying and script_state.may_change_optimizer(self._trainer, event):
            self._io.wait_for_copy()
        fire = functools.partial(call, event, args, state, control, **more)
        watching: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        match event:
            case "on_train_begin":
                state.num_train_epochs = self._epochs
                self._tracker.restore_state()
                self._trainer.callback_handler.train_dataloader = self._loader.original
                if self._resumed:
                    watching = self._caveats.watching_weights(event)
            case "on_epoch_begin" if self._epoch_has_begun:
                self._epoch_has_begun = False
                return control
            case "on_epoch_begin":
                self._tracker.epoch_at_begin = state.epoch
                self._loader.begin_epoch(self._next_epoch)
                self._next_epoch += 1
            case "on_optimizer_begin":
                self._io.wait_for_copy()
                self.is_updating = True
            case "on_step_end":
                self.is_updating, self._step_ended = False, True
                # At another batch size, left-over batches may make up a step. The epoch then ends as any other.
                self._after_redo = None
                self._tracker.update_state()
                self._tracker.awaits_follow_up = True
                # No callback may see, log or save a step that has diverged.
                if self._check_step():
                    return control
            case "on_epoch_end":
                self._loader.end_epoch()
                self._tracker.epoch_ended = self._tracker.awaits_follow_up = self._epoch_ended = True
                if self._after_redo:
                    return control
                if self._tracker.is_inside_step and not flags.is_never(args.save_strategy):
                    watching = self._caveats.watching_weights(event)
            case "on_prediction_step":
                script_state.count_evaluated_batch(self._trainer)
            case "on_save":
                watching, fire = self._caveats.watching_on_save(), functools.partial(self._commits.fire_on_save, fire)
        with watching, self._script.watching_counters(event) if event in EPOCH_EVENTS else contextlib.nullcontext():
            return fire()

    def _log_save_evaluate(
        self, original: Callable[..., None], loss: paddle.Tensor, model: Any, epoch: int, *args: Any, **kwargs: Any
    ) -> None:
        """Wrap the host's logging, evaluation and saving, which follow each step and each epoch."""
        self._tracker.awaits_follow_up = False
        if not self._is_leaving:
            self._follow_up(model, lambda: original(loss, model, self._next_epoch - 1, *args, **kwargs))
        elif self._epoch_ended:
            self._is_leaving = self._epoch_ended = False
            self._go_on()
        if self._is_finished:
            self._set_until_next_event(self._trainer.control, "should_training_stop", True)

    def _follow_up(self, model: Any, log_save_evaluate: Callable[[], None]) -> None:
        """Let the host log, evaluate and save. Then look for a commit, for a request to stop, and for the run's end."""
        if not self._epoch_ended:
            # The host comes here without on_step_end for the steps of --skip_data_intervals.
            self._tracker.update_state()
            # If it skips the last step, nothing tells it to stop, and it would train on in the next epoch.
            if not self._step_ended and self._trainer.state.global_step >= self._trainer.state.max_steps:
                self._trainer.control.should_training_stop = True
        is_due = self._after_redo() if self._epoch_ended and self._after_redo else True
        if is_due:
            with self.interruptions.around_evaluation(model) if self.interruptions else contextlib.nullcontext():
                log_save_evaluate()
            self._commits.poll()
            self._after_step()
        is_last_epoch = self._trainer.control.should_training_stop or self._next_epoch >= self._epochs
        last = bool(self._epoch_ended and self.is_running and is_last_epoch)
        if self.interruptions and self.is_running and is_due and (self._step_ended or self._epoch_ended):
            self.interruptions.after_step(model, last=last)
        self._step_ended = self._epoch_ended = False
        if last:
            self._finish()

    # Moving the loop to a saved place.

    @contextlib.contextmanager
    def leaving_epoch(self) -> Iterator[None]:
        """Give up the host's present epoch for a restore within the block. The callbacks do not hear of its end."""
        self._batches.close()
        self.is_running = self._step_ended = False
        control = self._trainer.control
        hosts.clear_requests(control)
        control.should_epoch_stop = control.should_training_stop = False
        yield
        self._is_leaving = True
        if self.interruptions:
            self.interruptions.saved()

    def restore_script_state(self, resumed: Resumed) -> None:
        """Restore the callbacks and the script's other objects, and which parameters they had frozen."""
        self._script.restore(resumed.restored.extra)
        self._tracker.restore_frozen(resumed.progress)

    def seek(self, resumed: Resumed) -> None:
        """Bring the data to the saved place, and do what the saved run had left to do there. Call on all ranks."""
        trainer, saved = self._trainer, resumed.progress
        finished = trainer.state.global_step >= resumed.max_steps or script_state.patience_is_spent(trainer)
        cursor = self._loader.cursor = saved.cursor if finished else saved.resume_cursor
        self._next_epoch = cursor.epoch
        inside_epoch = bool(cursor.order) and not finished and not saved.resumes_in_next_epoch
        lacks_epoch_end = bool(cursor.order) and not saved.epoch_ended

        # Bring the data to the cursor.
        if not finished:
            with ranks.together():
                repeats = self._loader.catch_up(epoch_over=saved.resumes_in_next_epoch)
            # A callback may have set the data up for that epoch, and its events are not repeated.
            if not (repeats or script_state.callbacks_taking(trainer, *EPOCH_EVENTS)):
                warn_unrepeatable("data")
        if inside_epoch or lacks_epoch_end:
            self._repeat_epoch_begin(resumed)
            with ranks.together():
                inside_epoch = inside_epoch and self._loader.reopen()
            self.restore_script_state(resumed)
        script_state.restore_kept_iterator(trainer, resumed.restored.extra)
        # The generators come last, since everything above may draw random numbers.
        rng.restore(resumed.generators)

        # Take up the step, log or evaluation that was unfinished at the save.
        if saved.mark and not finished and (inside_epoch or not saved.epoch_over):
            self._redo_step(resumed, saved.mark)
        elif self._tracker.request_follow_up(saved):
            inside_epoch = self._follow_up_again(saved, finished) and inside_epoch

        # Go on inside the epoch, or end it and go on with the next.
        if inside_epoch:
            self._epoch_has_begun, self._has_epochs_left = True, cursor.epoch < self._epochs
            return
        self._next_epoch = cursor.epoch + bool(cursor.order)
        if lacks_epoch_end:
            self._end_epoch()
        if finished:
            logger.info(f"The run had ended at step {trainer.state.global_step}. There is nothing left to train.")
        is_over = finished or trainer.control.should_training_stop or self._next_epoch >= self._epochs
        self._has_epochs_left = not is_over and bool(self._loop.len_dataloader or self._stream_goes_on())

    def _repeat_epoch_begin(self, resumed: Resumed) -> None:
        """Fire on_epoch_begin again, since callbacks set up the epoch there. They see what they saw the first time.

        The checkpoint already holds what they did to the tensors and the rates then, so a second change is undone.
        """
        trainer, io = self._trainer, self._io
        is_taken = bool(script_state.callbacks_taking(trainer, "on_epoch_begin"))
        before, put_rates_back = is_taken and io.digest(), io.rates.undo_point()
        self._script.restore_counters(resumed.restored.extra, "at_begin")
        reached, trainer.state.epoch = trainer.state.epoch, resumed.progress.epoch_at_begin
        hosts.fire(trainer, "on_epoch_begin")
        trainer.state.epoch = reached
        put_rates_back()
        if any(ranks.gather(is_taken and io.digest() != before)):
            io.load(resumed.source, **arguments.fit_options(trainer.args))
            hosts.after_load(trainer)
            resume.settle_rate(trainer.args, io, resumed)

    def _stream_goes_on(self) -> bool:
        """Begin the next epoch, and return False if it is empty. The host crashes if its first epoch is."""
        hosts.fire(self._trainer, "on_epoch_begin")
        if self._loader.open():
            self._epoch_has_begun = True
            return True
        logger.warning(f"The stream has no more data. Training ends at step {self._trainer.state.global_step}.")
        self._end_epoch()
        return False

    def _end_epoch(self) -> None:
        """Do what the host does after an epoch's last batch, since it cannot be given an epoch without a batch."""
        hosts.fire(self._trainer, "on_epoch_end")
        self._call_log_save_evaluate()

    def _call_log_save_evaluate(self) -> None:
        trainer, loop = self._trainer, self._loop
        trainer._maybe_log_save_evaluate(self._tracker.loss, loop.model, 0, loop.ignore_keys_for_eval, inputs=None)

    def _follow_up_again(self, saved: Progress, finished: bool) -> bool:
        """Run the log and the evaluation that were due at the save. Return True if the epoch may go on after them."""
        self._trainer.control.should_epoch_stop, self._epoch_ended = saved.epoch_over, saved.epoch_ended
        if finished:
            self._tracker.keep_step_start(saved)
        self._call_log_save_evaluate()
        return not (self._trainer.control.should_training_stop or self._trainer.control.should_epoch_stop)

    def _redo_step(self, resumed: Resumed, start: StepStart) -> None:
        """Go back to the start of an unfinished step, so that the host computes its gradients again.

        At an epoch's end, these are the left-over batches, whose gradients the host carries into the next epoch.
        """
        if ahead := self._tracker.irreversible_state(start):
            warn_inexact(
                f"the batches of an unfinished step are done again, but {listed(ahead)} cannot be put back to before "
                "them. Save at the end of a step"
            )
        return_to_save = self._tracker.undo_step(resumed.progress, start)

        def after_redo() -> bool:
            """Return to the saved state, which includes on_epoch_end. Return True if a log or evaluation is due."""
            self._after_redo = None
            return_to_save()
            self.restore_script_state(resumed)
            rng.restore(resumed.generators)
            return self._tracker.request_follow_up(resumed.progress)

        if resumed.progress.epoch_over:
            self._after_redo = after_redo

    def _redo_is_done(self) -> bool:
        """Return True at the place where a callback had ended the saved epoch, before its data ran out."""
        assert self._resumed is not None
        reached = self._resumed.progress.cursor
        return not reached.exhausted and self._loader.cursor.samples >= reached.samples
