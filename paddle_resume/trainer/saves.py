"""The Trainer's saves, and what scripts and reporters expect around them."""

import contextlib
import copy
import functools
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from paddle_resume import lineage
from paddle_resume.core import names
from paddle_resume.distributed import ranks
from paddle_resume.redaction import redact
from paddle_resume.sharding_io import ShardingIO
from paddle_resume.state import rng
from paddle_resume.trainer import best, callbacks, choice, flags, host, kept_iterator, retention, stock_order
from paddle_resume.trainer.commits import announce
from paddle_resume.trainer.progress import Progress


class Saves:
    def __init__(self, trainer: Any, io: ShardingIO, more_state: Callable[[], dict[str, Any]]) -> None:
        self._trainer = trainer
        self._io = io
        self._more_state = more_state
        self._generators: Callable[[], rng.States] | None = None  # as the last save took them, if a script may draw
        # Of a save whose commit the callbacks have not heard of: the Trainer's state, and the wait for the one before.
        self._unannounced: tuple[Any, float] | None = None
        self._waiting: list[Any] = []  # reporters whose on_save needs the committed folder
        self._reserved = not (flags.saves(trainer.args) and flags.wants_background(trainer.args))
        self._lent: Path | None = None

    def save(self, metrics: dict[str, Any] | None, progress: Callable[[], Progress], *, in_loop: bool) -> None:
        trainer, args, state = self._trainer, self._trainer.args, self._trainer.state
        waited = self.wait()
        best.track(args, state, metrics, Path(args.output_dir, names.checkpoint_name(state.global_step)))
        reached = progress()
        with ranks.together():
            extra = (
                reached.to_extra() | callbacks.capture(trainer) | kept_iterator.capture(trainer) | self._more_state()
            )
        cursor = reached.resume_cursor
        path = self._io.save(
            args.output_dir,
            state.global_step,
            extra=extra,
            metadata={
                "cursor": {"epoch": cursor.epoch, "samples": cursor.samples, "order": cursor.kind},
                "consumed_samples": state.consumed_samples,
                "best": best.describe(state),
                "arguments": flags.recorded(args),
                "script_skip": trainer._script_skip,
                **stock_order.recorded(trainer._stock_order),
            },
            weights_only=bool(args.ignore_save_lr_and_optim),
            background=in_loop and flags.wants_background(args),
            defer_optimizer_copy=True,
            write_files=functools.partial(host.write_side_files, trainer, redact(args)),
            **retention.options(args, state, metrics),
        )
        self._unannounced = copy.deepcopy(state), waited
        self._generators = rng.snapshot() if self._script_may_write() else None
        # The stock Trainer has made the folder by now, and scripts write to it without asking.
        if self._io.saving and any(ranks.gather(self._script_may_write())):
            path.mkdir(exist_ok=True)
            self._lent = path
        if not in_loop:
            self.after_step()

    def _script_may_write(self) -> bool:
        own_hook = bool(callbacks.with_hook(self._trainer, "on_save"))
        return own_hook or any(host.overrides(self._trainer, name) for name in host.SAVE_CALLERS)

    def on_save(self, call_event: Callable[[], Any]) -> Any:
        """Fire on_save. What is drawn after a save must not shift training's random numbers, as a resume skips it."""
        control = self._fire_on_save(call_event)
        if self._generators:
            rng.restore(self._generators())
        self._generators = None
        return control

    def _fire_on_save(self, call_event: Callable[[], Any]) -> Any:
        """Fire on_save now, but for reporters that would read a folder that is not there yet."""
        handler = self._trainer.callback_handler
        everyone = handler.callbacks
        readers = [each for each in everyone if lineage.is_a(each, *host.FOLDER_READERS)]
        if not (readers and self._io.saving):
            return call_event()
        self._waiting = readers
        handler.callbacks = [each for each in everyone if each not in readers]
        try:
            return call_event()
        finally:
            handler.callbacks = everyone

    def after_step(self) -> None:
        """Hear of a commit or a failure. This costs a small collective only while a save is in flight."""
        committed = self._io.poll()
        self._take_back_folder()
        if committed and self._unannounced:
            (state, waited), readers = self._unannounced, self._waiting
            self._unannounced, self._waiting = None, []
            # After a failed save, the last one is an earlier one.
            if (saved := self._io.last_save) and saved.step == state.global_step:
                announce(self._trainer, replace(saved, pause_seconds=saved.pause_seconds + waited), state, readers)
        if not self._reserved:
            # The optimizer has its state by now.
            self._reserved = True
            self._io.reserve(weights_only=bool(self._trainer.args.ignore_save_lr_and_optim))

    def wait(self) -> float:
        """Returns the seconds for which the last save held us up."""
        self._reserved, started = True, time.monotonic()
        self._io.wait()
        waited = time.monotonic() - started
        self.after_step()
        return waited

    def _take_back_folder(self) -> None:
        # The poll before this showed that every rank is through on_save.
        if self._lent is not None and choice.looks_at_disk(self._trainer.args):
            with contextlib.suppress(OSError):
                self._lent.rmdir()
        self._lent = None
