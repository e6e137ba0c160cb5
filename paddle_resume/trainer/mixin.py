"""This module has the mixin, and the Trainer's methods that it replaces. `TrainSession` does the work."""

import functools
from typing import TYPE_CHECKING, Any, cast

from paddle_resume.data.samplers import DefaultSampler, StockOrderSampler, has_length, make_sequential_sampler
from paddle_resume.errors import UnsupportedError
from paddle_resume.redaction import redact
from paddle_resume.trainer import hosts, script_state
from paddle_resume.trainer.hosts import tricks
from paddle_resume.trainer.hosts.protocols import Trainer
from paddle_resume.trainer.session import TrainSession

_FOLLOW_THE_FLAG: Any = object()

if TYPE_CHECKING:
    _AnyTrainer = Any
else:
    _AnyTrainer = object


class ResumeMixin:
    """This mixin gives a Trainer exact, elastic and atomic checkpoints: `class Mine(ResumeMixin, SFTTrainer)`."""

    args: Any
    _train_session: TrainSession
    _keeps_host_sampler = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A script skips in its stream before it makes its Trainer, so this cannot wait for __init__.
        tricks.record_skips()
        if (stock := hosts.trainer_class(cls)) is None:
            return
        if cls.__mro__.index(stock) < cls.__mro__.index(ResumeMixin):
            raise UnsupportedError(
                f"{cls.__name__} lists ResumeMixin after its Trainer, where it has no effect. Put it first."
            )
        tricks.insert_hooks(cls, stock, _Hooks)

    def train(self, resume_from_checkpoint: Any = _FOLLOW_THE_FLAG, *args: Any, **kwargs: Any) -> Any:
        """Train, from a checkpoint if asked to. Return once the last save is committed.

        `resume_from_checkpoint` is "auto", True, False, None, or the folder of a checkpoint or of a
        run. Without it, --resume_from_checkpoint decides.
        """
        if resume_from_checkpoint is _FOLLOW_THE_FLAG:
            resume_from_checkpoint = self.args.resume_from_checkpoint
        session = TrainSession(cast(Trainer, self), self._train_session)
        with session.opened(resume_from_checkpoint):
            self._train_session = session
            # The host is told that there is nothing to resume.
            return session.train(functools.partial(super().train, None, *args, **kwargs))  # type: ignore[misc]


class _Hooks(_AnyTrainer):
    """These are the methods that scripts override too. The class goes just before the host's Trainer in the MRO."""

    def __init__(self, model: Any = None, criterion: Any = None, args: Any = None, *more: Any, **kwargs: Any) -> None:
        hosts.check_same_host(self, model, args)
        hosts.trim_output_dir(args)
        self._train_session = TrainSession(self)
        with tricks.without_saver_pool(self):
            super().__init__(model, criterion, args, *more, **kwargs)
        if self.args.distributed_dataloader:
            tricks.mend_distributed_loader(hosts.of(self).package)

    def extra_models(self) -> dict[str, Any]:
        """Return by name the models that training changes beside `self.model`. Checkpoints hold them too."""
        return script_state.reference_model(self)

    def print_config(self, args: Any = None, key: str = "") -> None:
        """Log the arguments without their credentials. The host does this whenever a Trainer is made."""
        args, key = (self.args, "Training") if args is None else (args, key)
        super().print_config(redact(args), key)

    def save_model(self, *args: Any, **kwargs: Any) -> Any:
        """Save as the host does, but keep credentials out of the training_args.bin that people publish."""
        with tricks.saving_instead(self.args, redact):
            return super().save_model(*args, **kwargs)

    def create_scheduler(self, num_training_steps: int) -> Any:
        """Make the scheduler as the host does, and remember that its formula is the host's."""
        is_given = self.lr_scheduler is not None
        scheduler = super().create_scheduler(num_training_steps)
        if not is_given:
            self._train_session.schedulers.made_by_host = scheduler, num_training_steps
        return scheduler

    def _get_train_sampler(self) -> Any:
        if self.train_dataset is None or not has_length(self.train_dataset):
            return None
        order = self._train_session.stock_order
        if self._keeps_host_sampler or (order and order.by_host):
            return super()._get_train_sampler()
        if not hosts.flag(self.args, "dataloader_shuffle", True):
            return make_sequential_sampler(self.train_dataset, hosts.batching(self.args))
        if order:
            return StockOrderSampler(self.train_dataset, hosts.batching(self.args), order)
        return DefaultSampler(self.train_dataset, hosts.batching(self.args), self.args.seed)

    def _save_checkpoint(self, model: Any, metrics: dict[str, Any] | None = None) -> None:
        self._train_session.save(metrics)
