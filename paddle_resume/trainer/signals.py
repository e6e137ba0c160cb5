"""Noting SIGTERM and SIGUSR1 while train() runs, in place of dying of them."""

import atexit
import contextlib
import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Container, Iterator
from typing import Any

from paddle.io.dataloader import dataloader_iter

from paddle_resume.distributed import ranks
from paddle_resume.errors import CheckpointError, Preempted
from paddle_resume.trainer import host

CAUGHT = (signal.SIGTERM, signal.SIGUSR1)


class Signals:
    def __init__(self) -> None:
        self.pending: signal.Signals | None = None
        self.answered = False  # a save was made for it
        self._previous: dict[int, Any] = {}
        self._process = os.getpid()

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        """Collective."""
        stays: list[int] = []
        try:
            with ranks.together():
                self._take_over()
            with _workers_shielded():
                yield
        except Preempted:
            # The launcher signals the ranks that are slow to exit, which would turn their status into that of a kill.
            stays = [number for number, handler in self._previous.items() if handler == signal.SIG_DFL]
            for number in CAUGHT:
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
        for number in CAUGHT:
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
        else:
            # A process that the script forked has inherited this handler, and must stay one that can be ended.
            self._put_back()
            signal.raise_signal(number)


@contextlib.contextmanager
def _workers_shielded() -> Iterator[None]:
    """Launchers signal a whole process group, and Paddle fails a rank as soon as a worker of its loader dies."""
    kind = dataloader_iter._DataLoaderIterMultiProcess
    start = kind._init_workers

    def start_shielded(iterator: Any) -> None:
        ending = multiprocessing.RawValue("b", False)
        # Workers inherit the mask, which holds whatever handlers Paddle gives them.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, CAUGHT)
        try:
            with host.wrapped(dataloader_iter, "_worker_loop", functools.partial(_work, os.getpid(), ending)):
                start(iterator)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for worker in iterator._workers:
            # At exit, multiprocessing goes past worker.terminate to this one.
            worker._popen.terminate = functools.partial(_end, ending, worker._popen.terminate)

    kind._init_workers = start_shielded
    try:
        yield
    finally:
        kind._init_workers = start


def _end(ending: Any, terminate: Callable[[], None]) -> None:
    """As it exits, a rank ends its workers with a SIGTERM of its own, and waits for them."""
    ending.value = True
    terminate()


def _work(rank_process: int, ending: Any, loop: Callable[..., None], *args: Any) -> None:
    threading.Thread(target=_pass_on, args=(rank_process, ending), daemon=True).start()
    loop(*args)


def _pass_on(rank_process: int, ending: Any) -> None:
    while True:
        received = signal.sigtimedwait(CAUGHT, 1)
        # Paddle's worker would outlive a rank that was killed, and hold on to its memory through the restart.
        if ending.value or os.getppid() != rank_process:
            os._exit(0)
        if received:
            with contextlib.suppress(ProcessLookupError):
                os.kill(rank_process, received.si_signo)
