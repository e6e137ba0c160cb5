"""This module is the Trainer's side of --hang_timeout. It says what counts as progress, and when it is watched."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from paddle_resume import watchdog
from paddle_resume.distributed.fleet import ranks
from paddle_resume.log import logger
from paddle_resume.trainer import arguments, hosts
from paddle_resume.trainer.hosts import tricks
from paddle_resume.trainer.hosts.protocols import Trainer


@contextlib.contextmanager
def watched(trainer: Trainer) -> Iterator[None]:
    """Watch for a hang from the first step until on_train_end. Call on all ranks.

    Every event of the loop is progress. So is a forward pass, since a script's own evaluation may fire no event.
    """
    if not (seconds := arguments.hang_timeout(trainer.args)):
        yield
        return

    patience, is_warm = arguments.checkpoint_timeout(trainer.args), False

    def on_event(fire: Callable[..., Any], event: str, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_warm
        watchdog.report_progress()
        if event == "on_step_begin" and not is_warm:
            # The first step may compile. After a restart, it may also be the very step that hung.
            logger.info(f"After {seconds:g} s without progress, this rank will print its stacks and exit with 1.")
            watchdog.start(seconds + patience)
        elif event == "on_step_end" and not is_warm:
            is_warm = True
            watchdog.start(seconds)
        elif event == "on_train_end":
            watchdog.stop()
        return slowly(fire, event, *args, **kwargs) if event == "on_save" else fire(event, *args, **kwargs)

    def slowly(save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Give a script's part of a save as long as a save may take. The other ranks wait for it here."""
        with watchdog.allowing(patience):
            result = save(*args, **kwargs)
            ranks.gather(None)
        return result

    with contextlib.ExitStack() as undo:
        undo.callback(watchdog.stop)
        undo.enter_context(tricks.wrapped(trainer.callback_handler, "call_event", on_event))
        if hosts.overrides(trainer, "_save_checkpoint"):
            undo.enter_context(tricks.wrapped(trainer, "_save_checkpoint", slowly))
        undo.callback(trainer.model.register_forward_pre_hook(lambda *_: watchdog.report_progress()).remove)
        yield
