"""This module holds the tricks by which paddle_resume gets into a host's code without copying it.

A trick decides nothing: it only hands control or a value to its caller. Each relies on a detail of the host or of
Paddle, which is checked before training starts, so that an unknown version fails by name. docs/hosts.md lists them.
"""

import contextlib
import dis
import functools
import inspect
import multiprocessing
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import fields
from importlib import import_module
from typing import Any

import paddle
from paddle.io.dataloader import dataloader_iter

from paddle_resume import lineage
from paddle_resume.errors import InstallError, listed
from paddle_resume.trainer import hosts
from paddle_resume.trainer.hosts.protocols import Loop

# The methods that we override or wrap, besides the loop.
_TRAINER_METHODS = (
    "_get_train_sampler",
    "_maybe_log_save_evaluate",
    "_save_checkpoint",
    "create_optimizer_and_scheduler",
    "create_scheduler",
    "evaluate",
    "save_model",
    "training_step",
)
_HANDLER_METHODS = ("call_event", "on_optimizer_begin", "on_prediction_step")
_LAST_SKIP = "_paddle_resume_skip"


@contextlib.contextmanager
def wrapped(target: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Within the block, call `wrapper(original, ...)` in place of a method, outside all overrides of it."""
    own = vars(target).get(name)
    stand_in: Any = functools.partial(wrapper, original := getattr(target, name))
    stand_in.__wrapped__ = original  # the host looks at the signature of training_step
    setattr(target, name, stand_in)
    try:
        yield
    finally:
        if own is None:
            delattr(target, name)
        else:
            setattr(target, name, own)


# Checks.


def _uses(owner: object, method: str, pattern: str) -> bool:
    """Return True if the names that a method's bytecode loads, joined by spaces, contain the pattern.

    A method that a script has patched says nothing about the version, so it passes.
    """
    function = inspect.unwrap(getattr(owner, method, object))
    if lineage.is_scripts(function):
        return True
    code = getattr(function, "__code__", None)
    loads = (each.argval for each in dis.get_instructions(code) if "LOAD_" in each.opname) if code else ()
    return bool(re.search(rf"\b{pattern}\b", re.sub(r"\W+", " ", " ".join(map(str, loads)))))


def _require(package: str, needs: Mapping[str, bool]) -> None:
    """Raise `InstallError` unless the host meets all needs. The keys name them for the user."""
    if missing := [need for need, is_met in needs.items() if not is_met]:
        adapter = hosts.adapter_for(package)
        raise InstallError(
            f"{adapter.name} {hosts.version_of(package)} lacks {listed(missing)}, which paddle_resume needs. "
            f"Install {package}=={adapter.tested}."
        )


def _check_trainer(stock: type[Any]) -> None:
    """Check all that the tricks on the Trainer itself rely on."""
    package, handler = str(lineage.package_of(stock)), getattr(import_module(stock.__module__), "CallbackHandler", None)
    loop, arguments = "_inner_training_loop", [field.name for field in fields(Loop)]
    found = list(inspect.signature(getattr(stock, loop)).parameters)[1:] if hasattr(stock, loop) else None
    methods = {f"Trainer.{name}": hasattr(stock, name) for name in _TRAINER_METHODS}
    methods |= {f"CallbackHandler.{name}": hasattr(handler, name) for name in _HANDLER_METHODS}
    _require(package, methods | {f"Trainer.{loop}({', '.join(arguments)})": found == arguments})
    has_pool = _uses(stock, "__init__", "use_async_save")
    details = {
        f"a loop over range(num_train_epochs) in Trainer.{loop}": _uses(stock, loop, r"range( \w+)? num_train_epochs"),
        f"the variable tr_loss in Trainer.{loop}": _uses(stock, loop, "tr_loss"),
        "the call of AsyncSaver in Trainer.__init__": not has_pool or _uses(stock, "__init__", "AsyncSaver"),
        "the call paddle.save(self.args) in Trainer._save": _uses(stock, "_save", "paddle save self args"),
    }
    _require(package, details)


# The class in the MRO.


@functools.cache
def _with_hooks(stock: type[Any], hooks: type[Any]) -> type[Any]:
    _check_trainer(stock)
    return type("_Hooked", (hooks, stock), {"__module__": hooks.__module__})


def insert_hooks(kind: type, stock: type, hooks: type) -> None:
    """Put `hooks` into the MRO of `kind` just before the host's Trainer, where every super() call arrives."""
    if kind.__mro__[kind.__mro__.index(stock) - 1] is not hooks:
        end = 1 + max(index for index, base in enumerate(kind.__bases__) if issubclass(base, stock))
        before, after = kind.__bases__[:end], kind.__bases__[end:]
        kind.__bases__ = (*(base for base in before if base is not stock), _with_hooks(stock, hooks), *after)


# The lazy epoch count, and the read of tr_loss.


class LateEpochs:
    """This number of epochs calls `count` when the host's loop passes it to `range`.

    That is the only moment after on_train_begin, and after the host has zeroed its loss sums, at which the loop can
    still be told to run no epoch. `count` gets a function that returns the loop's running loss. That is a local
    variable of the host, which holds a new tensor after each batch.
    """

    def __init__(self, count: Callable[[Callable[[], paddle.Tensor]], int]) -> None:
        self._count = count

    def __index__(self) -> int:
        loop = sys._getframe(1)
        return self._count(lambda: loop.f_locals["tr_loss"])


def instead_of_loss_check(trainer: object, check: Callable[[], object]) -> contextlib.AbstractContextManager[None]:
    """Within the block, call `check` where the host reads the loss and raises on NaN. PaddleNLP 2.8 does neither."""
    name = "_check_loss_valid"
    return wrapped(trainer, name, lambda *_: check()) if hasattr(trainer, name) else contextlib.nullcontext()


# Patches that reach the whole process.


def without_saver_pool(trainer: object) -> contextlib.AbstractContextManager[None]:
    """Within the block, keep the host's __init__ from spawning the process of --use_async_save, which we never use."""
    module = sys.modules[f"{hosts.of(trainer).package}.trainer.trainer"]
    has_pool = hasattr(module, "AsyncSaver")
    return wrapped(module, "AsyncSaver", lambda original: None) if has_pool else contextlib.nullcontext()


def saving_instead(value: object, replace: Callable[[Any], object]) -> contextlib.AbstractContextManager[None]:
    """Within the block, make `paddle.save` write `replace(value)` when it is given `value`."""

    def save(original: Callable[..., Any], given: object, *args: Any, **kwargs: Any) -> Any:
        return original(replace(given) if given is value else given, *args, **kwargs)

    return wrapped(paddle, "save", save)


def record_skips() -> None:
    """Make `IterDataset.skip` keep the source that it replaces, in each host that is imported."""
    for package in lineage.PACKAGES:
        if module := sys.modules.get(f"{package}.datasets.dataset"):
            _record_skips_of(package, getattr(module, "IterDataset", None))


@functools.cache
def _record_skips_of(package: str, kind: Any) -> None:
    _require(package, {"an IterDataset.skip that wraps self.data": _uses(kind, "skip", "self data")})
    stock_skip = kind.skip

    @functools.wraps(stock_skip)
    def skip(dataset: Any, n: int) -> Any:
        setattr(dataset, _LAST_SKIP, (n, dataset.data))
        return stock_skip(dataset, n)

    kind.skip = skip


def last_skip(dataset: object) -> int | None:
    """Return the number of samples that the last `skip` dropped from an IterDataset, if there was one."""
    return getattr(dataset, _LAST_SKIP, (None,))[0]


def undo_last_skip(dataset: Any) -> None:
    if hasattr(dataset, _LAST_SKIP):
        _, dataset.data = vars(dataset).pop(_LAST_SKIP)


def mend_distributed_loader(package: str) -> None:
    """Make DistDataLoader pass its inner loader's arguments by name, since Paddle has put a new one among them."""
    _mend_init(package, getattr(import_module(f"{package}.data"), "DistDataLoader", None))


@functools.cache
def _mend_init(package: str, loader: Any) -> None:
    is_known = _uses(loader, "__init__", "paddle io DataLoader")
    _require(package, {"the call of paddle.io.DataLoader in DistDataLoader.__init__": is_known})
    stock_init = loader.__init__
    names = list(inspect.signature(stock_init).parameters)[1:]

    def by_name(make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return make(**dict(zip(names, args, strict=False)), **kwargs)

    @functools.wraps(stock_init)
    def init(*args: Any, **kwargs: Any) -> None:
        with wrapped(paddle.io, "DataLoader", by_name):
            stock_init(*args, **kwargs)

    loader.__init__ = init


@contextlib.contextmanager
def workers_shielded(signals: Collection[int]) -> Iterator[None]:
    """Within the block, make new loader workers survive `signals`, and forward all but SIGINT to their rank.

    Launchers signal a whole process group, and Paddle fails a rank as soon as a worker of its loader dies.
    """
    kind: Any = getattr(dataloader_iter, "_DataLoaderIterMultiProcess", None)
    if not (_uses(kind, "_init_workers", "_worker_loop") and _uses(kind, "_init_workers", "self _workers")):
        raise InstallError(
            f"Paddle {paddle.__version__} lacks a _DataLoaderIterMultiProcess._init_workers that starts _worker_loop, "
            "which paddle_resume needs. Leave out --save_on_signal, or install a tested version of Paddle."
        )
    start = kind._init_workers

    def start_shielded(iterator: Any) -> None:
        ending = multiprocessing.RawValue("b", False)
        # Workers inherit the mask, so no handler that Paddle gives them sees these signals.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        try:
            with wrapped(dataloader_iter, "_worker_loop", functools.partial(_run_worker, signals, os.getpid(), ending)):
                start(iterator)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for worker in iterator._workers:
            # At exit, multiprocessing calls this method directly, and not worker.terminate.
            worker._popen.terminate = functools.partial(_end_worker, ending, worker._popen.terminate)

    kind._init_workers = start_shielded
    try:
        yield
    finally:
        kind._init_workers = start


def _end_worker(ending: Any, terminate: Callable[[], None]) -> None:
    """Tell a worker that the next SIGTERM comes from its own rank, which is exiting and waits for it."""
    ending.value = True
    terminate()


def _run_worker(signals: Collection[int], rank_pid: int, ending: Any, work: Callable[..., None], *args: Any) -> None:
    def forward_signals() -> None:
        while True:
            received = signal.sigtimedwait(signals, 1)
            # Paddle's worker would outlive a rank that was killed, and hold on to its memory through the restart.
            if ending.value or os.getppid() != rank_pid:
                os._exit(0)
            # A terminal sends Ctrl-C to the rank too, which would take a forwarded one for the second.
            if received and received.si_signo != signal.SIGINT:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(rank_pid, received.si_signo)

    threading.Thread(target=forward_signals, daemon=True).start()
    work(*args)
