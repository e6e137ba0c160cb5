"""Saves and stops that no step number asks for."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from paddle_resume import lineage
from paddle_resume.distributed import ranks
from paddle_resume.errors import Preempted
from paddle_resume.log import logger
from paddle_resume.sharding_io import ShardingIO
from paddle_resume.state import rng
from paddle_resume.storage import sweeper
from paddle_resume.trainer import host
from paddle_resume.trainer.progress import Owed
from paddle_resume.trainer.saves import Saves
from paddle_resume.trainer.tracker import Tracker
from paddle_resume.trainer.watch import Cause, Watch

# Around an evaluation, a script may swap weights or keep state in ways that only its end undoes.
_EVALUATORS = ("_maybe_log_save_evaluate", "evaluate", "evaluation_loop")
_EVALUATION_EVENTS = ("on_evaluate", "on_prediction_step")
_SWEEP_SECONDS = 5.0  # the next start removes what is left


class _BrokenOff(BaseException):
    def __init__(self, cause: Cause) -> None:
        self.cause = cause


class Interruptions:
    def __init__(self, trainer: Any, watch: Watch, io: ShardingIO, saves: Saves, tracker: Tracker) -> None:
        self._trainer = trainer
        self._watch = watch
        self._io = io
        self._saves = saves
        self._tracker = tracker
        self._saved_step: int | None = trainer.state.global_step or None  # a resume comes from a checkpoint
        self._undo_evaluation: Callable[[], None] = lambda: None

    def saved(self) -> None:
        self._saved_step = self._trainer.state.global_step
        self._watch.timetable.saved()

    def after_step(self, model: Any, *, last: bool) -> None:
        """Collective. After the step's own log, evaluation and save, so that a resume owes none of them."""
        if last:
            self._saves.wait()
        if self._io.last_save:
            self._watch.timetable.save_took(self._io.last_save.commit_seconds)
        if cause := self._watch.look():
            self._answer(cause, model)

    def _answer(self, cause: Cause, model: Any) -> None:
        step = self._trainer.state.global_step
        if self._saved_step != step:
            if ranks.rank() == 0:
                logger.info(f"Saving step {step}, for {cause}.")
            self._save(model)
        if cause is not Cause.INTERVAL:
            self._saves.wait()
        self._watch.answered(cause)
        if cause.stops and not self._ended_by_callback():
            # No rank may exit while another has work left: the launcher would end that one.
            sweeper.wait(_SWEEP_SECONDS)
            ranks.gather(None)
            logger.warning(f"Stopping at step {step}, which is saved, for {cause}. Exit status {Preempted.STATUS}.")
            raise Preempted(step)

    def _save(self, model: Any) -> None:
        # The step varies from run to run, so nothing here may shift the random numbers or the best checkpoint.
        trainer, generators = self._trainer, rng.snapshot()
        trainer._save_checkpoint(model, metrics=None)
        trainer.control = trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
        rng.restore(generators())

    def _ended_by_callback(self) -> bool:
        """Such a run is finished, and a restart would train on."""
        state = self._trainer.state
        return bool(self._trainer.control.should_training_stop and state.global_step < state.max_steps)

    # An evaluation can take longer than a scheduler waits. It is broken off, and the resume does it again.

    @contextlib.contextmanager
    def around_evaluation(self, model: Any) -> Iterator[None]:
        """Collective. For the host's logging, evaluation and saving after a step."""
        trainer = self._trainer
        if not (trainer.control.should_evaluate and all(ranks.gather(self._can_break_off()))):
            yield
            return
        try:
            with host.wrapped(trainer, "evaluate", self._evaluate):
                yield
        except _BrokenOff as broken:
            self._undo_evaluation()
            self._tracker.owed = Owed(save=bool(trainer.control.should_save))
            self._answer(broken.cause, model)

    def _can_break_off(self) -> bool:
        trainer = self._trainer
        hooks = [getattr(each, event) for each in trainer.callback_handler.callbacks for event in _EVALUATION_EVENTS]
        hooks += [getattr(type(trainer), name) for name in _EVALUATORS] + [vars(trainer).get("evaluate")]
        is_stock = all(lineage.package_of(hook) for hook in hooks if hook is not None)
        return is_stock and not isinstance(trainer.eval_dataset, dict) and not self._ended_by_callback()

    def _evaluate(self, evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._undo_evaluation = self._tracker.way_back()
        with host.wrapped(self._trainer.callback_handler, "on_prediction_step", self._after_batch):
            return evaluate(*args, **kwargs)

    def _after_batch(self, fire: Callable[..., Any], *args: Any) -> Any:
        if (cause := self._watch.look()).stops:
            raise _BrokenOff(cause)
        return fire(*args)
