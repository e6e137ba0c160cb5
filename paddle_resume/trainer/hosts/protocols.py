"""This module declares what paddle_resume uses of a host's Trainer. Every host has these members.

Flags that only some hosts have are read with `hosts.flag`. Our own flags are read with `getattr`, because a script
may pass the host's arguments without `ResumeArguments`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any, Protocol


class Arguments(Protocol):
    """The host's TrainingArguments."""

    output_dir: str
    resume_from_checkpoint: str | None
    seed: int
    max_steps: int
    num_train_epochs: float
    per_device_train_batch_size: int
    per_device_eval_batch_size: int
    gradient_accumulation_steps: int
    dataset_world_size: int
    dataset_rank: int
    dataloader_drop_last: bool
    dataloader_num_workers: int
    distributed_dataloader: bool
    enable_auto_parallel: bool
    flatten_param_grads: bool
    sharding: list[Enum]
    optim: Enum
    save_strategy: str
    evaluation_strategy: str
    save_total_limit: int | None
    save_on_each_node: bool
    metric_for_best_model: str | None
    greater_is_better: bool | None
    load_best_model_at_end: bool
    ignore_data_skip: bool
    ignore_load_lr_and_optim: bool
    ignore_save_lr_and_optim: bool


class State(Protocol):
    """The host's TrainerState."""

    epoch: float
    global_step: int
    max_steps: int
    num_train_epochs: int
    consumed_samples: int  # PaddleNLP 2.8 gets it from `hosts.before_loop`
    best_metric: float | None
    best_model_checkpoint: str | None
    log_history: list[dict[str, Any]]
    save_to_json: Callable[[Path], None]


class Control(Protocol):
    """The host's TrainerControl, through which callbacks ask the loop for something."""

    should_log: bool
    should_evaluate: bool
    should_save: bool
    should_epoch_stop: bool
    should_training_stop: bool


class Trainer(Protocol):
    """The host's Trainer."""

    args: Arguments
    state: State
    control: Control
    callback_handler: Any
    model: Any
    criterion: Any
    optimizer: Any
    lr_scheduler: Any
    scaler: Any
    do_grad_scaling: bool
    tokenizer: Any
    train_dataset: Any
    eval_dataset: Any
    timers: Any
    runtime_timer: Any
    create_scheduler: Callable[[int], Any]
    get_eval_dataloader: Callable[[Any], Any]
    _save_checkpoint: Callable[..., None]
    _maybe_log_save_evaluate: Callable[..., None]


@dataclass(frozen=True)
class Loop:
    """The arguments of the host's `_inner_training_loop`, in order."""

    args: Arguments
    model: Any
    train_dataloader: Any
    len_dataloader: int | None
    max_steps: int
    num_train_epochs: Any
    num_update_steps_per_epoch: int
    num_train_samples: int
    resume_from_checkpoint: None
    ignore_keys_for_eval: list[str] | None
