"""Keeping track of where the loop stands, and putting it back there."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from statistics import fmean
from typing import Any

import paddle

from paddle_resume.data.loader import ResumableLoader
from paddle_resume.distributed import ranks
from paddle_resume.state import rng
from paddle_resume.state.model import ModelState
from paddle_resume.state.objects import has_state
from paddle_resume.state.tensors import SMALL
from paddle_resume.trainer import host, subclasses
from paddle_resume.trainer.progress import Mark, Owed, Progress, Queue

# The host sets these anew for each run and rank.
NOT_SAVED = (
    "max_steps",
    "num_train_epochs",
    "is_local_process_zero",
    "is_world_process_zero",
    "best_model_checkpoint",
)


class Tracker:
    def __init__(self, trainer: Any, loop: host.Loop, loader: ResumableLoader, saved: Progress | None) -> None:
        self._trainer = trainer
        self._loop = loop
        self._loader = loader
        self._saved = saved
        self._model = ModelState(trainer.model)
        self._has_running_values = bool(self._model.running_values())
        self._first = (trainer.state.global_step, trainer.state.consumed_samples)
        self._frozen_by_script = self._frozen_at_start = self._model.frozen()
        self._mark: Mark | None = None
        self._mark_generators: Callable[[], rng.States] = dict
        self._mark_queue: Queue | None = None
        self._queued_from = loader.cursor
        self._handed_out_at: int | None = None  # the global step when the last batch was handed out
        self.loss = paddle.to_tensor(0.0)  # the host's running sum
        self.epoch_at_begin = saved.epoch_at_begin if saved else 0.0
        self.epoch_ended = saved.epoch_ended if saved else False
        self.owed: Owed | None = None

    @property
    def is_inside_step(self) -> bool:
        return bool(self._handed_out_at == self._trainer.state.global_step)

    def start(self, loss: paddle.Tensor) -> None:
        self.loss = loss
        self._frozen_at_start = self._model.frozen()

    def _frozen_by_callbacks(self) -> dict[str, bool]:
        """What was never changed is no state: that is the script's to decide, also on a resume."""
        earlier = self._saved.frozen if self._saved else {}
        return {
            name: frozen
            for name, frozen in self._model.frozen().items()
            if name in earlier or not frozen == self._frozen_by_script.get(name) == self._frozen_at_start.get(name)
        }

    def restore_frozen(self, saved: Progress) -> None:
        self._model.freeze(self._frozen_at_start | saved.frozen)

    def restore_queue(self, saved: Progress) -> None:
        host.set_queued(self._trainer, list(map(copy.copy, saved.queue.batches)) if saved.queue else [])
        self._queued_from = saved.queue.cursor if saved.queue else saved.resume_cursor

    def _queue(self) -> Queue | None:
        # A pipeline empties the batches as it takes them in.
        batches = list(map(copy.copy, host.queued(self._trainer)))
        return Queue(self._queued_from, batches) if batches else None

    def before_batch(self) -> None:
        if not host.queued(self._trainer):
            self._queued_from = self._loader.cursor
        if self.is_inside_step:
            return
        cursor, accumulation = self._loader.place(large_too=False), self._trainer.args.gradient_accumulation_steps
        left = (self._loop.len_dataloader or 0) - cursor.batches
        may_be_left_over = accumulation > 1 and (self._loop.len_dataloader is None or 0 < left < accumulation)
        self._mark = Mark(cursor, {}, self._running_values(large_too=may_be_left_over), self.loss.clone())
        self._mark_generators, self._mark_queue = rng.snapshot(), self._queue()

    def batch_handed_out(self) -> None:
        self._handed_out_at = self._trainer.state.global_step

    def show_place(self) -> None:
        """The host counts epochs and samples as if the run had begun with this call."""
        args, state, cursor = self._trainer.args, self._trainer.state, self._loader.cursor
        batches = self._loop.len_dataloader or args.max_steps * args.gradient_accumulation_steps
        state.epoch = cursor.epoch + max(cursor.batches, 0) / batches
        global_batch = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.dataset_world_size
        first_step, first_samples = self._first
        state.consumed_samples = first_samples + (state.global_step - first_step) * global_batch

    def show_saved_place(self) -> None:
        if self._saved:
            self._trainer.state.epoch = self._saved.trainer_state["epoch"]
            self._trainer.state.consumed_samples = self._saved.trainer_state["consumed_samples"]

    def progress(self) -> Progress:
        """Collective."""
        trainer, cursor = self._trainer, self._loader.place()
        mark = self._mark if self.is_inside_step else None
        counts = {name: int(getattr(trainer, name)) for name in host.TOKEN_COUNTS if hasattr(trainer, name)}
        own_losses = float(self.loss), float(mark.loss) if mark else 0.0
        everyone = ranks.gather((*own_losses, (trainer.args.dataset_rank, counts), self._frozen_by_callbacks()))
        losses, mark_losses, all_counts, all_frozen = zip(*everyone, strict=True)
        # Tensor, pipeline and sep ranks count the same samples. As in the host's log, the first one speaks for all.
        data_counts = dict(reversed(all_counts)).values()
        is_over = cursor.exhausted or bool(trainer.control.should_epoch_stop)
        return Progress(
            cursor=cursor,
            batching=replace(self._loader.batching, rank=0),
            dataset_length=self._loader.dataset_length,
            epoch_ended=self.epoch_ended,
            epoch_over=is_over and (mark is None or (bool(mark.cursor.order) and mark.cursor.epoch == cursor.epoch)),
            epoch_at_begin=self.epoch_at_begin,
            steps_per_epoch=self._loop.num_update_steps_per_epoch,
            step_offset=self._saved.step_offset if self._saved else 0,
            trainer_state={name: value for name, value in vars(trainer.state).items() if name not in NOT_SAVED},
            sums={name: getattr(trainer, name, 0) for name in host.SUMS},
            loss=self.loss,
            mean_loss=fmean(losses),
            tokens={name: (count, sum(each[name] for each in data_counts)) for name, count in counts.items()},
            frozen={name: frozen for each in (*all_frozen, all_frozen[ranks.rank()]) for name, frozen in each.items()},
            mark=mark and replace(mark, generators=self._mark_generators(), mean_loss=fmean(mark_losses)),
            rate=float(trainer.lr_scheduler()) if callable(trainer.lr_scheduler) else None,
            stretch=self._saved.stretch if self._saved else None,
            queue=self._mark_queue if mark else self._queue(),
            owed=self.owed,
        )

    def restore_sums(self, saved: Progress) -> None:
        for name in host.SUMS:
            setattr(self._trainer, name, saved.sums[name])
        for name in host.TOKEN_COUNTS:
            if name in saved.tokens and hasattr(self._trainer, name):
                setattr(self._trainer, name, paddle.to_tensor(saved.tokens[name][0]))
        paddle.assign(saved.loss, self.loss)

    def ahead_of(self, mark: Mark) -> list[str]:
        """Name the state that forward passes may change, and that `go_to_mark` cannot put back."""
        trainer = self._trainer
        buffers = self._model.running_values() if mark.generators else {}
        models = subclasses.declared_models(trainer)
        own = [f"the state of {type(trainer).__name__}"] if has_state(trainer) else []
        return [*(name for name in buffers if name not in mark.running_values), *models, *own]

    def go_to_mark(self, saved: Progress, mark: Mark) -> Callable[[], None]:
        """Undo what the batches of an unfinished step did. Returns a function that goes back to the save."""
        at_save = self._running_values(large_too=True)
        self._set_running_values(mark.running_values)
        paddle.assign(mark.loss, self.loss)
        rng.restore(mark.generators)

        def return_to_save() -> None:
            self._set_running_values(at_save)
            self.restore_sums(saved)

        return return_to_save

    def way_back(self) -> Callable[[], None]:
        """Returns a function that undoes what forward passes from now on will have done."""
        generators, values = rng.snapshot(), self._running_values(large_too=False)

        def go_back() -> None:
            self._set_running_values(values)
            rng.restore(generators())

        return go_back

    def keep_mark(self, saved: Progress) -> None:
        """For a second save of the resumed step, before any batch."""
        if mark := saved.mark:
            self._mark, self._mark_generators, self._mark_queue = mark, lambda: mark.generators, saved.queue
            self._handed_out_at = saved.step

    def _running_values(self, *, large_too: bool) -> dict[str, paddle.Tensor]:
        tensors = self._model.running_values() if self._has_running_values else {}
        return {name: tensor.detach().clone() for name, tensor in tensors.items() if large_too or tensor.size <= SMALL}

    def _set_running_values(self, values: Mapping[str, paddle.Tensor]) -> None:
        for name, tensor in self._model.running_values().items():
            # On another layout, these are rank 0's, which may hold other layers or other parts of them.
            if name in values and values[name].shape == tensor.shape:
                tensor.set_value(values[name])
