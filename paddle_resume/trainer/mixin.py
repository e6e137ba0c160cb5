"""The Trainer mixin."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import paddle

from paddle_resume.data.inherited import Inherited, InheritedSampler
from paddle_resume.data.samplers import DefaultSampler, has_length, in_order
from paddle_resume.distributed import ranks
from paddle_resume.engine.disks import claimed
from paddle_resume.engine.saving import DEFAULT_TIMEOUT
from paddle_resume.errors import CheckpointError, UnsupportedError, listed
from paddle_resume.log import logger
from paddle_resume.manager.locate import Located
from paddle_resume.redaction import redact
from paddle_resume.state.wrappers import model_chain
from paddle_resume.trainer import (
    arguments,
    choice,
    clock,
    distributed_loader,
    flags,
    host,
    resume,
    retention,
    schedule,
    script_skip,
    stock_order,
    subclasses,
    watch,
)
from paddle_resume.trainer.mirroring import Mirroring
from paddle_resume.trainer.reuse import Reuse
from paddle_resume.trainer.signals import Signals
from paddle_resume.trainer.steering import Steering
from paddle_resume.trainer.trainer_io import TrainerIO

_FOLLOW_THE_FLAG: Any = object()

if TYPE_CHECKING:
    _AnyTrainer = Any
else:
    _AnyTrainer = object


class _Hooks(_AnyTrainer):
    """The methods that scripts override. This class goes just above the host's, where every super() arrives."""

    _steering: Steering | None = None
    _signals: Signals
    _clock = staticmethod(clock.since_start)
    _stock_order: Inherited | None = None  # set if the run began under the stock Trainer
    _script_skip = 0  # samples that the script dropped from its stream at some resume
    _mirroring: Mirroring
    _host_scheduler: tuple[Any, int] | None = None  # the last that the host made, and for how many steps

    def __init__(self, model: Any = None, criterion: Any = None, args: Any = None, *more: Any, **kwargs: Any) -> None:
        host.greet(self, model, args)
        self._reuse = Reuse()
        with host.without_saver_pool(self):
            super().__init__(model, criterion, args, *more, **kwargs)
        if self.args.distributed_dataloader:
            distributed_loader.mend_loader(host.of(self).package)

    def extra_models(self) -> dict[str, Any]:
        """Return by name the models that training changes beside `self.model`. Checkpoints hold them too."""
        return subclasses.extra_models(self)

    def print_config(self, args: Any = None, key: str = "") -> None:
        """Log the arguments without their credentials. The host does this whenever a Trainer is made."""
        args, key = (self.args, "Training") if args is None else (args, key)
        super().print_config(redact(args), key)

    def save_model(self, *args: Any, **kwargs: Any) -> Any:
        """Save as the host does, but keep credentials out of the training_args.bin that people publish."""

        def save(original: Callable[..., Any], value: Any, *more: Any, **options: Any) -> Any:
            return original(redact(value) if value is self.args else value, *more, **options)

        with host.wrapped(paddle, "save", save):
            return super().save_model(*args, **kwargs)

    def _get_train_sampler(self) -> Any:
        if self.train_dataset is None or not has_length(self.train_dataset):
            return None
        if not host.flag(self.args, "dataloader_shuffle", True):
            return in_order(self.train_dataset, host.batching(self.args))
        if self._stock_order:
            return InheritedSampler(self.train_dataset, host.batching(self.args), self._stock_order)
        return DefaultSampler(self.train_dataset, host.batching(self.args), self.args.seed)

    def create_scheduler(self, num_training_steps: int) -> Any:
        is_given = self.lr_scheduler is not None
        scheduler = super().create_scheduler(num_training_steps)
        if not is_given:
            self._host_scheduler = scheduler, num_training_steps
        return scheduler

    def _save_checkpoint(self, model: Any, metrics: dict[str, Any] | None = None) -> None:
        if self._steering is None:
            raise CheckpointError("There is no checkpoint to save before train(). save_model() saves the weights.")
        self.runtime_timer.start("checkpoint saving time")
        self._mirroring.before_save()
        self._steering.save(metrics)
        self.runtime_timer.stop()


@functools.cache
def _hooks_on(stock: type[Any]) -> type[Any]:
    host.check_hooks(stock)
    return type("_Hooked", (_Hooks, stock), {"__module__": __name__})


class ResumeMixin:
    """Gives a host's Trainer exact, elastic and atomic checkpoints: `class Mine(ResumeMixin, SFTTrainer)`."""

    args: Any
    _reuse: Reuse

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        script_skip.note_skips()
        if (stock := host.trainer_class(cls)) is None:
            return
        order = cls.__mro__
        if order.index(stock) < order.index(ResumeMixin):
            raise UnsupportedError(
                f"{cls.__name__} lists ResumeMixin after its Trainer, where it has no effect. Put it first."
            )
        if order[order.index(stock) - 1] is not _Hooks:
            trainers = [index for index, base in enumerate(cls.__bases__) if issubclass(base, stock)]
            before, after = cls.__bases__[: trainers[-1] + 1], cls.__bases__[trainers[-1] + 1 :]
            cls.__bases__ = (*(base for base in before if base is not stock), _hooks_on(stock), *after)

    def train(self, resume_from_checkpoint: Any = _FOLLOW_THE_FLAG, *args: Any, **kwargs: Any) -> Any:
        """Train, from a checkpoint if asked to. Returns once the last save is committed.

        `resume_from_checkpoint` is "auto", True, False, None, or the folder of a checkpoint or of a
        run. Without it, --resume_from_checkpoint decides.
        """
        if resume_from_checkpoint is _FOLLOW_THE_FLAG:
            resume_from_checkpoint = self.args.resume_from_checkpoint
        host.forget_interruption(self)
        self._mirroring = Mirroring(self.args)
        flags.refuse_unsupported(self)
        arguments.check_global_batch(self.args)
        retention.check(self.args)
        watch.check(self.args)
        flags.warn_inert(self.args)
        _warn_bypassed(self)
        self._signals = Signals()
        claim = claimed(Path(self.args.output_dir), each_node=self.args.save_on_each_node)
        with (
            self._signals.caught() if getattr(self.args, "save_on_signal", False) else contextlib.nullcontext(),
            claim if flags.saves(self.args) else contextlib.nullcontext(),
        ):
            located = choice.choose(self.args, self._mirroring.fetch(resume_from_checkpoint))
            with ranks.together():
                choice.warn_if_flag_is_ignored(self.args, resume_from_checkpoint, located)
            self._stock_order = stock_order.inherited(self.args, located)
            with (
                host.wrapped(self, "create_optimizer_and_scheduler", functools.partial(self._reuse.create, self)),
                host.wrapped(self, "_inner_training_loop", functools.partial(_steer, self, located)),
            ):
                try:
                    return super().train(None, *args, **kwargs)  # type: ignore[misc]
                except stock_order.OtherOrder as other:
                    # The length of an epoch depends on the order, so the host has to set the run up again.
                    self._stock_order = other.order
                return super().train(None, *args, **kwargs)  # type: ignore[misc]


def _steer(trainer: Any, located: Located, host_loop: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """By now the host has wrapped the model and the optimizer, so this is where they are restored."""
    loop, loader = distributed_loader.resumable(host.Loop(*args, **kwargs))
    if loop.len_dataloader == 0:
        raise CheckpointError(
            "An epoch has no batch: the dataset is empty, or smaller than the global batch while "
            "--dataloader_drop_last is set. Use more data or a smaller batch."
        )
    io = TrainerIO(
        # The host wraps a pipelined adapter's base model, and not the adapter.
        loop.model if model_chain(loop.model)[-1] is trainer.model else trainer.model,
        trainer.optimizer,
        lr_scheduler=trainer.lr_scheduler,
        scaler=trainer.scaler if trainer.do_grad_scaling else None,
        timeout=getattr(trainer.args, "checkpoint_timeout", DEFAULT_TIMEOUT),
        save_on_each_node=trainer.args.save_on_each_node,
        extra_models=subclasses.declared_models(trainer),
    )
    host.before_loop(trainer)
    schedule.reset(trainer.lr_scheduler)
    resumed = resume.load(trainer, io, located, loader, loop)
    if flags.saves(trainer.args):
        io.prepare(trainer.args.output_dir)
    trainer._steering = Steering(trainer, loop, io, loader, resumed)
    with trainer._mirroring.training(io, trainer.state):
        return trainer._steering.run(host_loop)


def _warn_bypassed(trainer: Any) -> None:
    if bypassed := [name for name in host.of(trainer).bypassed if host.overrides(trainer, name)]:
        logger.warning(
            f"{type(trainer).__name__} overrides {listed(bypassed, most=len(bypassed))}, which paddle_resume's "
            "checkpoints do not go through. To add files, override _save_checkpoint; to save and restore state, "
            "give the Trainer or a callback state_dict and load_state_dict."
        )
