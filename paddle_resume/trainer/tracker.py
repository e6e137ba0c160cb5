"""This module follows the host's loop, captures its place as a `Progress`, and puts it back there."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from statistics import fmean

import paddle

from paddle_resume.core.sample_log import QUEUED, SampleLog, Segment
from paddle_resume.core.sample_orders import ORDERS
from paddle_resume.data.loader import ResumableLoader
from paddle_resume.distributed.fleet import ranks
from paddle_resume.state import rng
from paddle_resume.state.model import ModelState
from paddle_resume.state.objects import has_state
from paddle_resume.state.tensors import SMALL
from paddle_resume.trainer import hosts, script_state
from paddle_resume.trainer.hosts.protocols import Loop, Trainer
from paddle_resume.trainer.progress import NOT_SAVED, PendingEvaluation, Progress, Queue, StepStart

_LOG_IS_DUE = "should_log"  # among the saved sums, if the host had yet to log them


class Tracker:
    """A tracker knows where the loop stands: in the data, in its sums, and within the present step."""

    def __init__(self, trainer: Trainer, loop: Loop, loader: ResumableLoader) -> None:
        self._trainer = trainer
        self._loop = loop
        self._loader = loader
        self._model = ModelState(trainer.model)
        self._has_running_values = bool(self._model.running_values())
        self._frozen_by_script = self._frozen_at_start = self._model.frozen()
        self._step_start: StepStart | None = None
        self._step_start_generators: Callable[[], rng.States] = dict
        self._step_start_queue: Queue | None = None
        self._queued_from = loader.cursor
        self.samples = SampleLog()
        zero = paddle.to_tensor(0.0)
        self._read_loss: Callable[[], paddle.Tensor] = lambda: zero
        self.count_from(None)

    def count_from(self, saved: Progress | None) -> None:
        """Take the Trainer's present state for the start of this run. `saved` is what it was restored from."""
        self._saved = saved
        self._first = (self._trainer.state.global_step, self._trainer.state.consumed_samples)
        self._handed_out_at: int | None = None  # the global step when the last batch was handed out
        self.epoch_at_begin = saved.epoch_at_begin if saved else 0.0
        self.epoch_ended = saved.epoch_ended if saved else False
        self.pending_evaluation: PendingEvaluation | None = None
        self.awaits_follow_up = False  # a step or an epoch has ended, and the host has yet to log, evaluate and save

    @property
    def loss(self) -> paddle.Tensor:
        """The tensor in which the host sums the loss at this moment."""
        return self._read_loss()

    @property
    def is_inside_step(self) -> bool:
        """Whether a batch was handed out that no optimizer step has used yet."""
        return self._handed_out_at == self._trainer.state.global_step

    def start(self, read_loss: Callable[[], paddle.Tensor]) -> None:
        """Follow the host's running loss, once on_train_begin is over."""
        self._read_loss = read_loss
        self._frozen_at_start = self._model.frozen()

    def stop(self) -> None:
        """Keep the last running loss, and let go of the other variables of the host's loop."""
        loss = self.loss
        self._read_loss = lambda: loss

    def _frozen_by_callbacks(self) -> dict[str, bool]:
        """Return the parameters that were frozen or thawed during training. The script decides on all others."""
        earlier = self._saved.frozen if self._saved else {}
        return {
            name: frozen
            for name, frozen in self._model.frozen().items()
            if name in earlier or not frozen == self._frozen_by_script.get(name) == self._frozen_at_start.get(name)
        }

    def restore_frozen(self, saved: Progress) -> None:
        self._model.freeze(self._frozen_at_start | saved.frozen)

    def restore_queue(self, saved: Progress) -> None:
        hosts.set_queued(self._trainer, list(map(copy.copy, saved.queue.batches)) if saved.queue else [])
        self._queued_from = saved.queue.cursor if saved.queue else saved.resume_cursor

    def _queue(self) -> Queue | None:
        # A pipeline empties the batches as it takes them in.
        batches = list(map(copy.copy, hosts.queued(self._trainer)))
        return Queue(self._queued_from, batches) if batches else None

    def before_batch(self) -> None:
        """Remember the state before a step's first batch, in case a save comes before the step ends."""
        if not hosts.queued(self._trainer):
            self._queued_from = self._loader.cursor
        if self.is_inside_step:
            return
        cursor, accumulation = self._loader.place(large_too=False), self._trainer.args.gradient_accumulation_steps
        left = (self._loop.len_dataloader or 0) - cursor.batches
        may_be_left_over = accumulation > 1 and (self._loop.len_dataloader is None or 0 < left < accumulation)
        self._step_start = StepStart(cursor, {}, self._running_values(large_too=may_be_left_over), self.loss.clone())
        self._step_start_generators, self._step_start_queue = rng.snapshot(), self._queue()

    def batch_handed_out(self, *, is_first: bool) -> None:
        """Note that the host has got a batch, which may be the first since it entered an epoch."""
        if is_first:
            at, batching = self._loader.began_at, replace(self._loader.batching, rank=0)
            kind = QUEUED if hosts.queued(self._trainer) else at.kind
            order = at.order if kind in ORDERS else {"kind": kind}
            self.samples.begin(Segment(self._trainer.state.global_step + 1, at.epoch, at.samples, order, batching))
        self.samples.count_batch()
        self._handed_out_at = self._trainer.state.global_step

    def update_state(self) -> None:
        """Correct the epoch and the sample count in the Trainer's state, which the host counts as if from step 0."""
        args, state, cursor = self._trainer.args, self._trainer.state, self._loader.cursor
        batches = self._loop.len_dataloader or args.max_steps * args.gradient_accumulation_steps
        state.epoch = cursor.epoch + max(cursor.batches, 0) / batches
        global_batch = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.dataset_world_size
        first_step, first_samples = self._first
        state.consumed_samples = first_samples + (state.global_step - first_step) * global_batch

    def restore_state(self) -> None:
        """Set the saved epoch and sample count again, which the host zeroes as its loop starts."""
        if self._saved:
            self._trainer.state.epoch = self._saved.trainer_state["epoch"]
            self._trainer.state.consumed_samples = self._saved.trainer_state["consumed_samples"]

    def capture(self) -> Progress:
        """Return where the loop stands. Call on all ranks."""
        trainer, cursor = self._trainer, self._loader.place()
        mark = self._step_start if self.is_inside_step else None
        counts = {name: int(getattr(trainer, name)) for name in hosts.TOKEN_COUNTS if hasattr(trainer, name)}
        own_losses = float(self.loss), float(mark.loss) if mark else 0.0
        everyone = ranks.gather((*own_losses, (trainer.args.dataset_rank, counts), self._frozen_by_callbacks()))
        losses, mark_losses, all_counts, all_frozen = zip(*everyone, strict=True)
        # Tensor, pipeline and sep ranks count the same samples. As in the host's log, the first one speaks for all.
        data_counts = dict(reversed(all_counts)).values()
        is_over = cursor.exhausted or bool(trainer.control.should_epoch_stop)
        sums, owed = {name: getattr(trainer, name, 0) for name in hosts.SUMS}, self.pending_evaluation
        # A callback that saves in on_step_end or on_epoch_end comes before the host's log and evaluation.
        if self.awaits_follow_up and trainer.control.should_log:
            sums[_LOG_IS_DUE] = True
        if self.awaits_follow_up and trainer.control.should_evaluate:
            owed = PendingEvaluation(save=bool(trainer.control.should_save))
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
            sums=sums,
            loss=self.loss,
            mean_loss=fmean(losses),
            tokens={name: (count, sum(each[name] for each in data_counts)) for name, count in counts.items()},
            frozen={name: frozen for each in (*all_frozen, all_frozen[ranks.rank()]) for name, frozen in each.items()},
            mark=mark and replace(mark, generators=self._step_start_generators(), mean_loss=fmean(mark_losses)),
            rate=float(trainer.lr_scheduler()) if callable(trainer.lr_scheduler) else None,
            stretch=self._saved.stretch if self._saved else None,
            queue=self._step_start_queue if mark else self._queue(),
            owed=owed,
        )

    def request_follow_up(self, saved: Progress) -> bool:
        """Ask the host for the log and the evaluation that were due at the save. Return False if there are none."""
        log, owed, control = _LOG_IS_DUE in saved.sums, saved.owed, self._trainer.control
        if log or owed:
            control.should_log, control.should_evaluate, control.should_save = log, bool(owed), bool(owed and owed.save)
        return log or bool(owed)

    def restore_sums(self, saved: Progress) -> None:
        """Restore the loop's running loss, and its other sums and counts."""
        for name in hosts.SUMS:
            setattr(self._trainer, name, saved.sums[name])
        for name in hosts.TOKEN_COUNTS:
            if name in saved.tokens and hasattr(self._trainer, name):
                setattr(self._trainer, name, paddle.to_tensor(saved.tokens[name][0]))
        paddle.assign(saved.loss, self.loss)

    def irreversible_state(self, mark: StepStart) -> list[str]:
        """Name the state that forward passes may change, and that `undo_step` cannot put back."""
        trainer = self._trainer
        buffers = self._model.running_values() if mark.generators else {}
        models = script_state.declared_models(trainer)
        own = [f"the state of {type(trainer).__name__}"] if has_state(trainer) else []
        return [*(name for name in buffers if name not in mark.running_values), *models, *own]

    def undo_step(self, saved: Progress, mark: StepStart) -> Callable[[], None]:
        """Undo what the batches of an unfinished step did. Return a function that goes back to the save."""
        at_save = self._running_values(large_too=True)
        self._set_running_values(mark.running_values)
        paddle.assign(mark.loss, self.loss)
        rng.restore(mark.generators)

        def return_to_save() -> None:
            self._set_running_values(at_save)
            self.restore_sums(saved)

        return return_to_save

    def undo_point(self) -> Callable[[], None]:
        """Return a function that undoes what forward passes from now on will have done."""
        generators, values = rng.snapshot(), self._running_values(large_too=False)

        def go_back() -> None:
            self._set_running_values(values)
            rng.restore(generators())

        return go_back

    def keep_step_start(self, saved: Progress) -> None:
        """Take over the saved start of an unfinished step, for a second save of that step before any batch."""
        if mark := saved.mark:
            self._step_start, self._handed_out_at = mark, saved.step
            self._step_start_generators, self._step_start_queue = lambda: mark.generators, saved.queue

    def _running_values(self, *, large_too: bool) -> dict[str, paddle.Tensor]:
        tensors = self._model.running_values() if self._has_running_values else {}
        return {name: tensor.detach().clone() for name, tensor in tensors.items() if large_too or tensor.size <= SMALL}

    def _set_running_values(self, values: Mapping[str, paddle.Tensor]) -> None:
        for name, tensor in self._model.running_values().items():
            # On another layout, these are rank 0's, which may hold other layers or other parts of them.
            if name in values and values[name].shape == tensor.shape:
                tensor.set_value(values[name])
