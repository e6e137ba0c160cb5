"""This module saves and stops a run when a signal, a request file or the clock asks for it.

`Signals` and `Timetable` notice a cause, `Watch` makes the ranks agree on one, and `Interruptions` acts on it.
"""

import atexit
import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Container, Iterator
from enum import IntEnum
from typing import Any

import paddle
import paddle.distributed as dist

from paddle_resume import lineage
from paddle_resume.core import names
from paddle_resume.distributed.fleet import ranks
from paddle_resume.errors import CheckpointError, Diverged, Preempted
from paddle_resume.log import logger
from paddle_resume.state import rng
from paddle_resume.storage import FolderStore
from paddle_resume.storage.commit import wait_for_deletions
from paddle_resume.trainer import hosts
from paddle_resume.trainer.commits import Commits
from paddle_resume.trainer.hosts import tricks
from paddle_resume.trainer.hosts.protocols import Arguments, Trainer
from paddle_resume.trainer.progress import PendingEvaluation
from paddle_resume.trainer.tracker import Tracker

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_CTRL_C_NOTICE = b"\nSaving at the end of this step. Press Ctrl-C again to stop at once.\n"
_IMPORTED = time.monotonic()
# The time limit keeps this margin for what cannot be measured: the start of the process, a first save, and the exit.
_MARGIN_SECONDS, _MARGIN_SHARE = 60.0, 0.1
# A script that overrides one of these may swap weights or keep state in ways that only the evaluation's end undoes.
_EVALUATORS = ("_maybe_log_save_evaluate", "evaluate", "evaluation_loop")
_EVALUATION_EVENTS = ("on_evaluate", "on_prediction_step")
_DELETION_SECONDS = 5.0  # the next start removes what is left


class Cause(IntEnum):
    """A cause is a reason to save. Where ranks have different ones, the highest wins."""

    NONE = 0
    INTERVAL = 1
    SAVE_FILE = 2
    TIME_LIMIT = 3
    STOP_FILE = 4
    SIGNAL = 5

    @property
    def stops(self) -> bool:
        return self >= Cause.TIME_LIMIT

    def __str__(self) -> str:
        words = {Cause.INTERVAL: "--save_minutes", Cause.TIME_LIMIT: "--time_limit_minutes", Cause.SIGNAL: "a signal"}
        return f"the file {_FILES[self]}" if self in _FILES else words.get(self, "nothing")


_FILES = {Cause.SAVE_FILE: names.SAVE_REQUEST, Cause.STOP_FILE: names.STOP_REQUEST}


class Signals:
    """This notes SIGTERM, SIGUSR1 and the first Ctrl-C while train() runs, so that the process does not die of them."""

    def __init__(self) -> None:
        self.pending: signal.Signals | None = None
        self.answered = False  # the pending signal got its save
        self._previous: dict[int, Any] = {}
        self._process = os.getpid()

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        """Handle the signals within the block. Call on all ranks."""
        stays: list[int] = []
        try:
            with ranks.together():
                self._take_over()
            with tricks.workers_shielded(tuple(self._previous)):
                yield
        except (Preempted, Diverged):
            # The launcher signals the ranks that are slow to exit, which would turn their status into that of a kill.
            stays = [number for number in _SIGNALS if self._previous[number] == signal.SIG_DFL]
            for number in _SIGNALS:
                atexit.register(signal.signal, number, signal.SIG_IGN)
            raise
        finally:
            self._put_back(but=stays)
        if self.pending and not self.answered:
            # It came too late for a save, so it counts as one that came just after train().
            signal.raise_signal(self.pending)

    def _take_over(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise CheckpointError("--save_on_signal needs train() on the main thread, where Python handles signals.")
        # A shell makes its background jobs ignore Ctrl-C, which is then meant for another program.
        hears_ctrl_c = signal.getsignal(signal.SIGINT) != signal.SIG_IGN
        for number in (*_SIGNALS, signal.SIGINT) if hears_ctrl_c else _SIGNALS:
            self._previous[number] = signal.signal(number, self._note) or signal.SIG_DFL
            # Native code that is reading a socket or a file may not expect EINTR.
            signal.siginterrupt(number, False)

    def _put_back(self, but: Container[int] = ()) -> None:
        for number, handler in self._previous.items():
            if number not in but:
                signal.signal(number, handler)

    def _note(self, number: int, frame: object) -> None:
        if os.getpid() == self._process:
            self.pending = signal.Signals(number)
            if number == signal.SIGINT:
                signal.signal(number, self._previous[number])
                # The signal may have interrupted a write to sys.stderr, which is not reentrant.
                with contextlib.suppress(OSError):
                    os.write(2, _CTRL_C_NOTICE)
        else:
            # A process that the script forked has inherited this handler, and must stay one that can be ended.
            self._put_back()
            signal.raise_signal(number)


def prepare_exit() -> None:
    """Wait until no rank has work left, since the launcher ends the others once one has exited. Call on all ranks."""
    wait_for_deletions(_DELETION_SECONDS)
    ranks.gather(None)


def seconds_since_start() -> float:
    return time.monotonic() - _IMPORTED


class Timetable:
    """A timetable says when it is time to save or to stop.

    `clock` returns the seconds since the job began. An interval or a limit of 0 means that there is none.
    """

    def __init__(self, clock: Callable[[], float], interval: float, limit: float) -> None:
        self._clock = clock
        self._interval = interval
        self._limit = limit
        self._saved_at = self._looked_at = clock()
        self._longest_gap = self._longest_save = 0.0

    def saved(self) -> None:
        self._saved_at = self._clock()

    def save_took(self, seconds: float) -> None:
        self._longest_save = max(self._longest_save, seconds)

    def save_is_due(self) -> bool:
        return 0 < self._interval <= self._clock() - self._saved_at

    def stop_is_due(self) -> bool:
        """Return True if a stop at the next call might end after the limit."""
        now = self._clock()
        self._longest_gap, self._looked_at = max(self._longest_gap, now - self._looked_at), now
        # Twice the worst so far, since a save may have to wait for the one before.
        reserve = 2 * (self._longest_gap + self._longest_save) + min(_MARGIN_SECONDS, _MARGIN_SHARE * self._limit)
        return 0 < self._limit <= now + reserve


def _agree(own: Cause) -> Cause:
    """Return the highest cause of any rank, in one all-reduce, since this runs at every step. Call on all ranks."""
    if ranks.world_size() == 1:
        return own
    highest = paddle.full([1], int(own), "int32")
    dist.all_reduce(highest, dist.ReduceOp.MAX)
    return Cause(highest.item())


class Watch:
    """A watch looks for causes on all ranks.

    Any rank may get a signal. Only rank 0 looks at the clock and, on a shared disk, at the request files.
    """

    def __init__(self, args: Arguments, run: FolderStore, signals: Signals, clock: Callable[[], float]) -> None:
        self._signals = signals
        self._files = {cause: run.location / name for cause, name in _FILES.items() if run.reads_own_folder}
        minutes = getattr(args, "save_minutes", 0), getattr(args, "time_limit_minutes", 0)
        self.timetable = Timetable(clock, *(60 * each for each in minutes))

    def look(self) -> Cause:
        """Return the cause that all ranks are to act on, if any. Call on all ranks."""
        causes = {cause: os.path.lexists(path) for cause, path in self._files.items()}
        if ranks.rank() == 0:
            causes |= {Cause.INTERVAL: self.timetable.save_is_due(), Cause.TIME_LIMIT: self.timetable.stop_is_due()}
        causes[Cause.SIGNAL] = self._signals.pending is not None
        return _agree(max((cause for cause, holds in causes.items() if holds), default=Cause.NONE))

    def answered(self, cause: Cause) -> None:
        """Remove the requests that a committed save has met, or the next start would stop at once."""
        self._signals.answered |= cause.stops
        for asked, path in list(self._files.items()):
            try:
                if asked <= cause:
                    path.unlink(missing_ok=True)
            except OSError as error:
                logger.warning(f"Cannot remove {path}: {error.strerror}. This run takes no more notice of it.")
                del self._files[asked]


class _BrokenOff(BaseException):
    """This unwinds an evaluation. It is no `Exception`, so that no handler on the way catches it."""

    def __init__(self, cause: Cause) -> None:
        self.cause = cause


class Interruptions:
    """This makes the saves and stops that the watch asks for, after a step or in an evaluation."""

    def __init__(self, trainer: Trainer, watch: Watch, commits: Commits, tracker: Tracker) -> None:
        self._trainer = trainer
        self._watch = watch
        self._commits = commits
        self._tracker = tracker
        self._saved_step: int | None = trainer.state.global_step or None  # the resumed step needs no new save
        self._undo_evaluation: Callable[[], None] = lambda: None

    def saved(self) -> None:
        """Note that the present step has a checkpoint."""
        self._saved_step = self._trainer.state.global_step
        self._watch.timetable.saved()

    def after_step(self, model: Any, *, last: bool) -> None:
        """Save or stop if asked to. Call on all ranks, after the step's own log, evaluation and save."""
        if last:
            self._commits.wait()
        if saved := self._commits.io.last_save:
            self._watch.timetable.save_took(saved.commit_seconds)
        if cause := self._watch.look():
            self._answer(cause, model)

    def _answer(self, cause: Cause, model: Any) -> None:
        step = self._trainer.state.global_step
        if self._saved_step != step:
            if ranks.rank() == 0:
                logger.info(f"Saving step {step}, for {cause}.")
            self._save(model)
        if cause is not Cause.INTERVAL:
            self._commits.wait()
        self._watch.answered(cause)
        if cause.stops and not self._ended_by_callback():
            prepare_exit()
            logger.warning(f"Stopping at step {step}, which is saved, for {cause}. Exit status {Preempted.STATUS}.")
            raise Preempted(step)

    def _save(self, model: Any) -> None:
        # The step varies from run to run, so nothing here may shift the random numbers or the best checkpoint.
        trainer, generators = self._trainer, rng.snapshot()
        trainer._save_checkpoint(model, metrics=None)
        hosts.fire(trainer, "on_save")
        rng.restore(generators())

    def _ended_by_callback(self) -> bool:
        """Return True if a callback has ended the run. It must not ask for a restart, which would train on."""
        state = self._trainer.state
        return bool(self._trainer.control.should_training_stop and state.global_step < state.max_steps)

    # An evaluation can take longer than a scheduler waits. It is broken off, and the resume does it again.

    @contextlib.contextmanager
    def around_evaluation(self, model: Any) -> Iterator[None]:
        """Let a stop break off an evaluation that the host runs within the block. Call on all ranks."""
        trainer = self._trainer
        if not (trainer.control.should_evaluate and all(ranks.gather(self._can_break_off()))):
            yield
            return
        try:
            with tricks.wrapped(trainer, "evaluate", self._evaluate):
                yield
        except _BrokenOff as broken:
            self._undo_evaluation()
            self._tracker.pending_evaluation = PendingEvaluation(save=bool(trainer.control.should_save))
            self._answer(broken.cause, model)

    def _can_break_off(self) -> bool:
        """Return True if only the host's own code takes part in the evaluation."""
        trainer = self._trainer
        hooks = [getattr(each, event) for each in trainer.callback_handler.callbacks for event in _EVALUATION_EVENTS]
        hooks += [getattr(type(trainer), name) for name in _EVALUATORS] + [vars(trainer).get("evaluate")]
        is_stock = all(lineage.package_of(hook) for hook in hooks if hook is not None)
        return is_stock and not isinstance(trainer.eval_dataset, dict) and not self._ended_by_callback()

    def _evaluate(self, evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._undo_evaluation = self._tracker.undo_point()
        with tricks.wrapped(self._trainer.callback_handler, "on_prediction_step", self._after_batch):
            return evaluate(*args, **kwargs)

    def _after_batch(self, fire: Callable[..., Any], *args: Any) -> Any:
        if (cause := self._watch.look()).stops:
            raise _BrokenOff(cause)
        return fire(*args)
