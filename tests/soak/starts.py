"""One start of the job, from the ranks' side. They write down what they do, since they may be killed."""

import json
import os
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import paddle
import paddle.distributed as dist
from paddlenlp import trainer as stock

from paddle_resume import Preempted
from tests.kit import data, llms, runs, wholes
from tests.kit.layouts import GLOBAL_BATCH, LAYOUTS, SMOOTH
from tests.kit.nodes import disk_of

SAMPLES = 120
STEPS_IN_EPOCH = SAMPLES // GLOBAL_BATCH
# Training amplifies rounding. At 1e-3, two layouts differ by more than the tolerance even with no checkpoint at all.
LEARNING_RATE = 3e-4
# A start waits this many steps after its cue for the blow, so that a busy machine cannot let the run get ahead.
LEASH = 3


@dataclass
class Start:
    disks: Path
    notes: Path
    epochs: int
    layout: str
    seats: str  # each rank's disk
    flags: dict
    seed: int  # of the weights that the script starts with
    resume: str | None = None  # the name of a checkpoint to go back to, in place of "auto"
    diverges: bool = False  # the start only saves some steps whose weights are NaN
    cue: int | None = None  # after so many steps, the blow may come. None: it never does
    last_step: int | None = None  # the start stops there, although the schedule goes on
    is_unbroken: bool = False
    takes_snapshots: bool = False

    def records(self):
        """A kill may cut a line short."""
        lines = (line for path in sorted(self.notes.glob("rank-*")) for line in path.read_text().split("\n")[:-1])
        return [json.loads(line) for line in lines]


class Diary(stock.TrainerCallback):
    def __init__(self, start):
        self.start = start
        self.file = os.open(start.notes / f"rank-{dist.get_rank()}", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
        self.steps = 0
        self.states = {}  # by step

    def note(self, **record):
        os.write(self.file, json.dumps(record).encode() + b"\n")

    def on_train_begin(self, args, state, control, **kwargs):
        self.note(began=state.global_step)
        if any((self.start.disks.parent / "memory").glob(f"*/*/checkpoint-{state.global_step}")):
            self.note(snapshot=state.global_step)

    def on_step_end(self, args, state, control, **kwargs):
        samples = [index for step, batch in self.result.batches if step == state.global_step - 1 for index in batch]
        self.note(step=state.global_step, share=args.dataset_rank, samples=samples)
        self.steps += 1
        if self.start.is_unbroken and state.global_step % STEPS_IN_EPOCH == 0:
            self.states[state.global_step] = wholes.local_state(self.result.trainer)
        if state.global_step == self.start.last_step:
            control.should_training_stop = True
        if self.steps == self.start.cue:
            (self.start.notes / "cue").touch()
        if self.start.cue is not None and self.steps == self.start.cue + LEASH:
            while not (self.start.notes / "struck").exists():
                time.sleep(0.002)

    def on_checkpoint_committed(self, args, state, control, **kwargs):
        self.note(committed=state.global_step)

    def on_train_end(self, args, state, control, **kwargs):
        self.states[state.global_step] = wholes.local_state(self.result.trainer)


class Diverge(stock.TrainerCallback):
    """Saves more steps with NaN than the limit keeps. The NaN is gone during a step, or the host would raise."""

    steps = 0

    def on_step_begin(self, args, state, control, model, **kwargs):
        model.parameters()[-1].set_value(paddle.nan_to_num(model.parameters()[-1]))

    def on_step_end(self, args, state, control, model, **kwargs):
        model.parameters()[-1].set_value(paddle.full_like(model.parameters()[-1], float("nan")))
        self.steps += 1
        control.should_save, control.should_training_stop = True, self.steps > args.save_total_limit


def train(start):
    """The rank's weights and optimizer state by step, or the step at which it was asked to stop."""
    diary = Diary(start)
    options = SMOOTH | {"learning_rate": LEARNING_RATE} | LAYOUTS[start.layout].options() | start.flags
    with disk_of(start.disks, start.seats) as own:
        if start.takes_snapshots:
            options["snapshot_dir"] = str(start.disks.parent / "memory" / own.name)
        diary.result = runs.build(
            own,
            model=partial(llms.llama, **llms.FUSED, tie_word_embeddings=True),
            data=partial(data.Tokens, SAMPLES),
            callbacks=[lambda: diary, *[Diverge] * start.diverges],
            num_train_epochs=start.epochs,
            init_seed=start.seed,
            **options,
        )
        if start.cue == 0:
            (start.notes / "cue").touch()
        try:
            diary.result.trainer.train(own / start.resume if start.resume else "auto")
        except Preempted as stop:
            return stop.step
    return diary.states
