"""This module runs one call of the command, and turns every outcome into a message and an exit status."""

import contextlib
import io
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence

from paddle_resume.cli import output
from paddle_resume.cli.output import CRASHED, DAMAGED_OR_DIFFERENT, WRONG_USE, Report
from paddle_resume.errors import CheckpointError, DamagedCheckpointError
from paddle_resume.log import logger


class _Terminated(BaseException):
    """SIGTERM raises this, so that an export clears up after itself."""


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        output.tell(record.getMessage())


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:
        # Importing numpy would start a spinning thread for each core, and nothing here uses them.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    words = list(sys.argv[1:] if arguments is None else arguments)
    as_json = "--json" in map(str.lower, words)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        with _own_warnings(), _sigterm_raises():
            report = _run_guarded(words)
            output.show(report, as_json=as_json)
            return report.status
    except KeyboardInterrupt:
        output.tell("Interrupted.")
        return 128 + signal.SIGINT
    except _Terminated:
        return 128 + signal.SIGTERM
    except OSError as error:
        # Python flushes once more as it exits, and would complain.
        with contextlib.suppress(OSError, ValueError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return 128 + signal.SIGPIPE
        output.tell(f"Error: cannot print the result: {error}.")
        return WRONG_USE


def _run_guarded(words: list[str]) -> Report:
    try:
        return _run(words)
    except BrokenPipeError:
        raise
    except Exception as error:  # Python would exit with 1, which scripts take for damage.
        return _failure(f"Unexpected {error!r}. This says nothing about the checkpoint.", CRASHED)


def _run(words: list[str]) -> Report:
    # The imports are slow, so they belong where Ctrl-C is caught.
    import click

    from paddle_resume.cli.commands import command

    try:
        # click uses up the list that it is given.
        with command.make_context("paddle-resume", list(words) or ["--help"]) as context:
            report: Report = command.invoke(context)
            return report
    except click.exceptions.Exit:
        return Report(None, [], 0 if words else WRONG_USE)
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else "paddle-resume"
        return _failure(f"{error.format_message()} See {path} --help.", WRONG_USE)
    except DamagedCheckpointError as error:
        return _failure(str(error), DAMAGED_OR_DIFFERENT)
    except BrokenPipeError:
        raise
    except (CheckpointError, OSError) as error:
        return _failure(str(error), WRONG_USE)
    except MemoryError:
        return _failure("Out of memory. This needs room for the manifest and the largest tensor.", WRONG_USE)


def _failure(message: str, status: int) -> Report:
    output.tell(f"Error: {message}")
    return Report({"error": message}, [], status)


@contextlib.contextmanager
def _own_warnings() -> Iterator[None]:
    """Print the library's warnings through `output`, because they quote checkpoints too."""
    handler, propagated = _Warnings(logging.WARNING), logger.propagate
    logger.addHandler(handler)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagated


@contextlib.contextmanager
def _sigterm_raises() -> Iterator[None]:
    def stop(number: int, frame: object) -> None:
        raise _Terminated

    # A handler that was set from C, as Paddle's is, could not be put back.
    is_free = (
        threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    )
    if is_free:
        signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        if is_free:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
