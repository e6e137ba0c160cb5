"""This package holds all that paddle_resume knows about the inside of the hosts' Trainers.

This module finds a host's adapter, and reads and writes the Trainer's private attributes for the other modules.
`adapters` says where the hosts differ, `protocols` what they share, and `tricks` how we get into their code.
"""

import contextlib
import functools
import os
import re
import time
from collections.abc import Iterator
from importlib import import_module, metadata
from pathlib import Path
from types import ModuleType
from typing import Any

import paddle

from paddle_resume import installed, lineage, log
from paddle_resume.core.batching import Batching
from paddle_resume.core.user_input import parse_output_dir
from paddle_resume.errors import InstallError, UnsupportedError
from paddle_resume.formats.stock.files import TRAINER_STATE, TRAINING_ARGS
from paddle_resume.trainer import log_history
from paddle_resume.trainer.hosts.adapters import ADAPTERS, Adapter
from paddle_resume.trainer.hosts.protocols import Arguments, Control, Loop, Trainer

# A script that overrides one of these methods may expect the checkpoint's folder to exist after super().
SAVE_CALLERS = ("_save_checkpoint", "_maybe_log_save_evaluate")
# The Trainer's attributes that hold the loop's running sums. They are the same on all ranks.
SUMS = ("_total_loss_scalar", "_globalstep_last_logged", "_skip_global_steps", "_skip_steps_since_last_logged")
# With --count_trained_tokens, each rank counts its own tokens in these attributes.
TOKEN_COUNTS = ("trained_tokens", "trained_effective_tokens")
# The host reads this flag anew for each batch. PaddleNLP 2.8 lacks it.
SKIP_FLAG = "skip_data_intervals"
# Reporters that read the checkpoint's folder in on_save.
FOLDER_READERS = ("SwanLabCallback", "WandbCallback")
REPORTERS = ("TensorBoardCallback", "VisualDLCallback", *FOLDER_READERS)


def version_of(package: str) -> str:
    # PaddleNLP's release 2.8.1 calls itself "2.8.1.post". Only a develop build has a date after that.
    return str(getattr(import_module(package), "__version__", "0")).removesuffix(".post")


def adapter_for(package: str, version: str | None = None) -> Adapter:
    """Return the adapter for a version of a host, by default the one that is installed."""
    major = int(re.sub(r"\D.*", "", version or version_of(package)) or 0)
    return next(each for each in ADAPTERS if each.package == package and each.since <= major)


def default_module() -> ModuleType:
    """Import the `trainer` package of the host that `paddle_resume.Trainer` builds on."""
    package = installed.default_host()
    try:
        module = import_module(f"{package}.trainer")
        module.Trainer  # noqa: B018 (PaddleFormers imports it only now)
    except (ImportError, RuntimeError, AttributeError) as error:
        extra = package
        with contextlib.suppress(metadata.PackageNotFoundError):
            extra = adapter_for(package, metadata.version(package)).extra
        raise InstallError(
            f"{package} is installed, but does not import: {error}. It needs older releases of some packages than it "
            f"asks for, and {installed.command(extra)} brings those. To use another host, set {installed.CHOICE}."
        ) from error
    return module


def warn_untested(adapter: Adapter) -> None:
    """Warn, once in a process, if the version of the host or of Paddle is not the tested one."""
    found = version_of(adapter.package), paddle.__version__.partition(".post")[0]
    if found != (adapter.tested, adapter.tested_paddle):
        _warn_once(
            f"paddle_resume is tested with {adapter.name} {adapter.tested} on Paddle {adapter.tested_paddle}, and "
            f"this is {found[0]} on {found[1]}. Before you rely on it, check that a short run resumes exactly."
        )


@functools.cache
def _warn_once(message: str) -> None:
    log.logger.warning(message)


def trainer_class(kind: type[Any]) -> Any:
    """Return the host's own Trainer among the bases of `kind`, or None."""
    return lineage.ancestor(kind, "Trainer")


def _package(value: object) -> str | None:
    return lineage.package_of(lineage.ancestor(type(value), "Trainer", "TrainingArguments", "PretrainedModel"))


def of(value: object) -> Adapter:
    """Return the adapter for a host's Trainer, arguments or model."""
    return adapter_for(_package(value) or installed.default_host())


def flag(args: Arguments, name: str, default: Any = None) -> Any:
    """Return a stock flag, by its name in PaddleNLP 3.0. `default` stands in where the host has no such flag."""
    return getattr(args, of(args).renamed.get(name, name), getattr(args, name, default))


def check_same_host(trainer: object, model: object, args: object) -> None:
    """Check the host's version, refuse another host's arguments, and trim output_dir. Call before its __init__."""
    adapter = of(trainer)
    log.follow(adapter.name)
    warn_untested(adapter)
    advice = f"Set {installed.CHOICE} to the host that you train with, or mix ResumeMixin into its Trainer."
    if _package(args) not in (None, adapter.package):
        raise UnsupportedError(f"The Trainer is {adapter.name}'s, and its arguments are {of(args).name}'s. {advice}")
    if _package(model) not in (None, adapter.package):
        log.logger.warning(f"The Trainer is {adapter.name}'s, and the model is {of(model).name}'s. {advice}")


def trim_output_dir(args: Any) -> None:
    """Remove stray characters from output_dir, and from the flags whose defaults the host has made of it."""
    typed = getattr(args, "output_dir", None)
    if not isinstance(typed, str) or (meant := parse_output_dir(typed)) == os.path.expanduser(typed):
        return
    log.logger.warning(f"--output_dir {typed!r} has stray characters, and is taken as {meant!r}.")
    for name in ("output_dir", "output_signal_dir", "logging_dir", "run_name"):
        value = getattr(args, name, None)
        if value == typed:
            setattr(args, name, meant)
        elif isinstance(value, str) and value.startswith(inside := os.path.join(typed, "")):
            setattr(args, name, os.path.join(meant, value.removeprefix(inside)))


def batching(args: Arguments) -> Batching:
    """Return how the flags divide samples among ranks and steps."""
    return Batching(
        batch_size=args.per_device_train_batch_size,
        world_size=args.dataset_world_size,
        rank=args.dataset_rank,
        accumulation=args.gradient_accumulation_steps,
        drop_last=bool(args.dataloader_drop_last),
        full_only=flag(args, "pipeline_parallel_degree") > 1,
    )


def queued(trainer: Trainer) -> list[Any]:
    """Return the batches that a pipeline holds back until it has enough for one step.

    After an epoch with left-over batches, some are still held back when the optimizer steps.
    """
    return getattr(trainer, "_pp_data_buffer", [])


def set_queued(trainer: Any, batches: list[Any]) -> None:
    trainer._pp_data_buffer = batches


def loss_divisor(trainer: Any) -> int:
    """Return the number by which `training_step` divides a batch's loss."""
    delays_scaling = getattr(trainer, "_enable_delay_scale_loss", lambda: False)  # PaddleFormers has no such option
    is_whole = flag(trainer.args, "pipeline_parallel_degree") > 1 or delays_scaling()
    return 1 if is_whole else int(trainer.args.gradient_accumulation_steps)


def scaler_skipped(trainer: Trainer) -> bool:
    """Return True if the loss scaler left out the last update. Paddle 2.6 misspells the attribute."""
    names = ("_cache_found_inf", "_cache_founf_inf") if trainer.do_grad_scaling else ()
    return any(bool(getattr(trainer.scaler, name, False)) for name in names)


def clear_requests(control: Control) -> None:
    """Drop the callbacks' pending requests to log, evaluate and save."""
    control.should_save = control.should_evaluate = control.should_log = False


def reset_timers(trainer: Trainer) -> None:
    """Stop the timers that a Ctrl-C left running, since the host refuses to start those again."""
    for timer in (trainer.runtime_timer.timer, *getattr(trainer.timers, "timers", {}).values()):
        if timer.started_:
            timer.reset()


@contextlib.contextmanager
def timing_save(trainer: Trainer) -> Iterator[None]:
    """Put the block's time on the timer that the host logs after a save.

    The timer cannot run meanwhile: stopping it waits for the whole device, and so for a copy in the background.
    """
    trainer.runtime_timer.start("checkpoint saving time")
    trainer.runtime_timer.stop()
    started = time.monotonic()
    yield
    trainer.runtime_timer.timer.elapsed_ += time.monotonic() - started


def before_loop(trainer: Trainer) -> None:
    """Give the Trainer's state a count of samples, which PaddleNLP 2.8 lacks."""
    vars(trainer.state).setdefault("consumed_samples", 0)


def before_load(trainer: Trainer, loop: Loop) -> None:
    """Have a pipeline make the buffers of split_param. ShardingIO cannot, if it sees only the adapter inside."""
    if hasattr(loop.model, "register_sharding_comm_overlap_hook"):
        loop.model.register_sharding_comm_overlap_hook(trainer.optimizer)


def after_load(trainer: Any) -> None:
    """Move the optimizer's state off the device again, if the run keeps it in CPU memory."""
    if flag(trainer.args, "offload_optim"):
        trainer._offload_optimizer()


def overrides(trainer: Trainer, name: str) -> bool:
    """Return True if a subclass of the host's Trainer, other than ours, defines the method."""
    classes = type(trainer).__mro__
    between = classes[: classes.index(trainer_class(type(trainer)))]
    return any(name in vars(kind) and not kind.__module__.startswith("paddle_resume.") for kind in between)


def write_side_files(trainer: Trainer, args: Arguments, folder: Path) -> None:
    """Write the state, the arguments and the tokenizer, which scripts and tools expect in a checkpoint."""
    log_history.write_state(trainer.state, folder / TRAINER_STATE)
    paddle.save(args, str(folder / TRAINING_ARGS))
    of(trainer).save_preprocessors(trainer, folder)


def fire(trainer: Trainer, event: str) -> None:
    """Send the callbacks an event, as the host's loop does."""
    trainer.control = getattr(trainer.callback_handler, event)(trainer.args, trainer.state, trainer.control)
