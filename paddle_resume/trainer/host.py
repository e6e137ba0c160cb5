"""What we know of the inside of PaddleNLP 3.0's Trainer."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import paddle
from paddlenlp.trainer import Trainer as HostTrainer
from paddlenlp.trainer import trainer as host_module
from paddlenlp.trainer.integrations import TensorBoardCallback, VisualDLCallback, WandbCallback

from paddle_resume.data.cursor import Batching
from paddle_resume.trainer import flags

__all__ = ["HostTrainer"]

# Save and load methods that the stock checkpoint code goes through, and ours does not.
BYPASSED = (
    "save_model",
    "_save",
    "_rotate_checkpoints",
    "_sorted_checkpoints",
    "_load_from_checkpoint",
    "_load_from_peft_checkpoint",
    "_load_optimizer_and_scheduler",
    "_load_rng_state",
    "_load_best_model_from_peft_checkpoint",
    "_set_state_dict_in_model",
)
# After these, a script may expect the folder of the checkpoint to exist.
SAVE_CALLERS = ("_save_checkpoint", "_maybe_log_save_evaluate")
# The loop's running sums, which all ranks share.
SUMS = ("_total_loss_scalar", "_globalstep_last_logged", "_skip_global_steps", "_skip_steps_since_last_logged")
# With --count_trained_tokens, each rank counts its own.
TOKEN_COUNTS = ("trained_tokens", "trained_effective_tokens")
# Reporters that read the checkpoint's folder in on_save.
FOLDER_READERS = (WandbCallback,)
REPORTERS = (TensorBoardCallback, VisualDLCallback, WandbCallback)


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


def without_saver_pool() -> contextlib.AbstractContextManager[None]:
    """With --use_async_save, the host's __init__ would spawn a process that we never use."""
    return wrapped(host_module, "AsyncSaver", lambda original: None)


def batching(args: Any) -> Batching:
    return Batching(
        batch_size=args.per_device_train_batch_size,
        world_size=args.dataset_world_size,
        rank=args.dataset_rank,
        accumulation=args.gradient_accumulation_steps,
        drop_last=bool(args.dataloader_drop_last),
        full_only=args.pipeline_parallel_degree > 1,
    )


def queued(trainer: Any) -> list[Any]:
    """The batches that wait for a pipeline to run, which it does only when it has a whole step's.

    After an epoch with left-over batches, that no longer falls together with the optimizer's steps.
    """
    return getattr(trainer, "_pp_data_buffer", [])


def set_queued(trainer: Any, batches: list[Any]) -> None:
    trainer._pp_data_buffer = batches


def before_load(trainer: Any, loop: Loop) -> None:
    """ShardingIO sees an adapter and not the pipeline around its base, which makes the buffers of split_param."""
    if hasattr(loop.model, "register_sharding_comm_overlap_hook"):
        loop.model.register_sharding_comm_overlap_hook(trainer.optimizer)


def after_load(trainer: Any) -> None:
    if trainer.args.offload_optim:
        trainer._offload_optimizer()


def overrides(trainer: Any, name: str) -> bool:
    """Whether a class between the script and the host's Trainer, and not ours, defines the method."""
    classes = type(trainer).__mro__
    between = classes[: classes.index(HostTrainer)]
    return any(name in vars(kind) and not kind.__module__.startswith("paddle_resume.") for kind in between)


def write_side_files(trainer: Any, folder: Path) -> None:
    """What scripts and tools expect to find in a checkpoint."""
    trainer.state.save_to_json(folder / "trainer_state.json")
    paddle.save(flags.without_secrets(trainer.args), str(folder / "training_args.bin"))
    if trainer.tokenizer is not None:
        trainer.tokenizer.save_pretrained(str(folder))
