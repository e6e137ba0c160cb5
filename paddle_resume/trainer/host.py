"""What we know of the inside of the hosts' Trainers. Where they differ, this asks an adapter in `hosts`."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import paddle

from paddle_resume import installed, lineage, log
from paddle_resume.data.cursor import Batching
from paddle_resume.errors import UnsupportedError
from paddle_resume.formats.stock.file_names import TRAINER_STATE, TRAINING_ARGS
from paddle_resume.trainer.hosts.adapter import Adapter
from paddle_resume.trainer.hosts.matching import adapter_for, require_hooks, warn_untested

# After these, a script may expect the folder of the checkpoint to exist.
SAVE_CALLERS = ("_save_checkpoint", "_maybe_log_save_evaluate")
# The loop's running sums, which all ranks share.
SUMS = ("_total_loss_scalar", "_globalstep_last_logged", "_skip_global_steps", "_skip_steps_since_last_logged")
# With --count_trained_tokens, each rank counts its own.
TOKEN_COUNTS = ("trained_tokens", "trained_effective_tokens")
# Reporters that read the checkpoint's folder in on_save.
FOLDER_READERS = ("SwanLabCallback", "WandbCallback")
REPORTERS = ("TensorBoardCallback", "VisualDLCallback", *FOLDER_READERS)


@dataclass(frozen=True)
class Loop:
    """The arguments of `_inner_training_loop`, in order."""

    args: Any
    model: Any
    train_dataloader: Any
    len_dataloader: int | None
    max_steps: int
    num_train_epochs: Any
    num_update_steps_per_epoch: int
    num_train_samples: int
    resume_from_checkpoint: Any
    ignore_keys_for_eval: Any


class LateEpochs:
    """A number of epochs that is worked out when the host's loop passes it to `range`.

    That is the one moment after on_train_begin and after the host has zeroed its loss sums, at which
    it can still be told to run no epoch. Its running loss, a local variable, is within reach then too.
    """

    def __init__(self, start: Callable[[paddle.Tensor], int]) -> None:
        self._start = start

    def __index__(self) -> int:
        return self._start(sys._getframe(1).f_locals["tr_loss"])


def trainer_class(kind: type[Any]) -> Any:
    """The host's own Trainer among the bases of `kind`, or None."""
    return lineage.ancestor(kind, "Trainer")


def _package(value: object) -> str | None:
    return lineage.package_of(lineage.ancestor(type(value), "Trainer", "TrainingArguments", "PretrainedModel"))


def of(value: object) -> Adapter:
    """The adapter for a Trainer, or for its arguments."""
    return adapter_for(_package(value) or installed.default_host())


def flag(args: Any, name: str, default: Any = None) -> Any:
    """A stock flag, by its name in PaddleNLP 3.0. `default` stands in where the host has no such flag."""
    return getattr(args, of(args).renamed.get(name, name), getattr(args, name, default))


def check_hooks(kind: type[Any]) -> None:
    require_hooks(kind, [field.name for field in fields(Loop)])


def greet(trainer: Any, model: Any, args: Any) -> None:
    """Before the host's __init__, which would fail on the other host's arguments with no word of why."""
    adapter = of(trainer)
    log.follow(adapter.name)
    warn_untested(adapter)
    advice = f"Set {installed.CHOICE} to the host that you train with, or mix ResumeMixin into its Trainer."
    if _package(args) not in (None, adapter.package):
        raise UnsupportedError(f"The Trainer is {adapter.name}'s, and its arguments are {of(args).name}'s. {advice}")
    if _package(model) not in (None, adapter.package):
        log.logger.warning(f"The Trainer is {adapter.name}'s, and the model is {of(model).name}'s. {advice}")


@contextlib.contextmanager
def wrapped(target: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """For the time being, call `wrapper(original, ...)` in place of a method, outside all overrides of it."""
    own = vars(target).get(name)
    setattr(target, name, functools.partial(wrapper, getattr(target, name)))
    try:
        yield
    finally:
        if own is None:
            delattr(target, name)
        else:
            setattr(target, name, own)


def without_saver_pool(trainer: Any) -> contextlib.AbstractContextManager[None]:
    """With --use_async_save, the host's __init__ would spawn a process that we never use."""
    module = sys.modules[f"{of(trainer).package}.trainer.trainer"]
    has_pool = hasattr(module, "AsyncSaver")
    return wrapped(module, "AsyncSaver", lambda original: None) if has_pool else contextlib.nullcontext()


def batching(args: Any) -> Batching:
    return Batching(
        batch_size=args.per_device_train_batch_size,
        world_size=args.dataset_world_size,
        rank=args.dataset_rank,
        accumulation=args.gradient_accumulation_steps,
        drop_last=bool(args.dataloader_drop_last),
        full_only=flag(args, "pipeline_parallel_degree") > 1,
    )


def queued(trainer: Any) -> list[Any]:
    """The batches that wait for a pipeline to run, which it does only when it has a whole step's.

    After an epoch with left-over batches, that no longer falls together with the optimizer's steps.
    """
    return getattr(trainer, "_pp_data_buffer", [])


def set_queued(trainer: Any, batches: list[Any]) -> None:
    trainer._pp_data_buffer = batches


def forget_interruption(trainer: Any) -> None:
    """A train() that Ctrl-C broke off leaves timers running, which the host refuses to start, and requests pending."""
    for timer in (trainer.runtime_timer.timer, *getattr(trainer.timers, "timers", {}).values()):
        if timer.started_:
            timer.reset()
    trainer.control.should_save = trainer.control.should_evaluate = trainer.control.should_log = False


def before_loop(trainer: Any) -> None:
    """Not every host counts the samples."""
    vars(trainer.state).setdefault("consumed_samples", 0)


def before_load(trainer: Any, loop: Loop) -> None:
    """ShardingIO sees an adapter and not the pipeline around its base, which makes the buffers of split_param."""
    if hasattr(loop.model, "register_sharding_comm_overlap_hook"):
        loop.model.register_sharding_comm_overlap_hook(trainer.optimizer)


def after_load(trainer: Any) -> None:
    if flag(trainer.args, "offload_optim"):
        trainer._offload_optimizer()


def overrides(trainer: Any, name: str) -> bool:
    """Whether a class between the script and the host's Trainer, and not ours, defines the method."""
    classes = type(trainer).__mro__
    between = classes[: classes.index(trainer_class(type(trainer)))]
    return any(name in vars(kind) and not kind.__module__.startswith("paddle_resume.") for kind in between)


def write_side_files(trainer: Any, args: Any, folder: Path) -> None:
    """What scripts and tools expect to find in a checkpoint."""
    trainer.state.save_to_json(folder / TRAINER_STATE)
    paddle.save(args, str(folder / TRAINING_ARGS))
    of(trainer).save_preprocessors(trainer, folder)
