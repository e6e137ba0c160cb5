"""Where the training loop stands, as a checkpoint records it."""

from dataclasses import dataclass
from typing import Any

import paddle

from paddle_resume.data.cursor import Batching, Cursor
from paddle_resume.state import rng

_READERS = "trainer/readers"


@dataclass(frozen=True)
class Mark:
    """What the batches of a step change before the optimizer runs, as it was before the first of them.

    Their gradients are not saved. A checkpoint from the middle of a step resumes from here instead.
    """

    cursor: Cursor
    generators: rng.States
    running_values: dict[str, paddle.Tensor]
    loss: paddle.Tensor
    mean_loss: float = 0.0  # over all ranks; worked out only for a save


@dataclass(frozen=True)
class Queue:
    """Batches that the loop has consumed, and that a pipeline has yet to train on."""

    cursor: Cursor  # before the first of them
    batches: list[Any]  # this rank's


@dataclass(frozen=True)
class Stretch:
    """How the scheduler's steps lie on the run's first schedule, since the number of steps last changed."""

    steps_per_epoch: int  # of that schedule
    position: float  # in that schedule, at the change
    count: int  # the scheduler's own then; it lags behind the global step after an overflow
    step: int  # the global step then

    def position_at(self, count: int, epochs: float, max_steps: int) -> float:
        left = max(int(self.steps_per_epoch * epochs) - self.position, 0)
        return self.position + (count - self.count) * left / max(max_steps - self.step, 1)


@dataclass(frozen=True)
class Owed:
    """An evaluation was broken off for this save, and a resume starts with it."""

    save: bool  # a scheduled save was to follow it


@dataclass(frozen=True)
class Progress:
    cursor: Cursor
    batching: Batching
    dataset_length: int | None
    epoch_ended: bool  # on_epoch_end has fired for the cursor's epoch
    epoch_over: bool  # the loop takes no more batches from that epoch
    epoch_at_begin: float  # state.epoch as on_epoch_begin saw it
    steps_per_epoch: int
    step_offset: int  # steps done, less the steps that this much data takes at the present batch size
    trainer_state: dict[str, Any]
    sums: dict[str, Any]
    loss: paddle.Tensor  # this rank's since the last log
    mean_loss: float  # the same over all ranks
    tokens: dict[str, tuple[int, int]]  # this rank's count, and that of all data ranks
    frozen: dict[str, bool]  # the parameters that were frozen or thawed during training, on any rank
    mark: Mark | None
    rate: float | None = None  # for the next step
    stretch: Stretch | None = None
    queue: Queue | None = None  # at `resume_cursor`
    owed: Owed | None = None

    @property
    def step(self) -> int:
        return int(self.trainer_state["global_step"])

    def steps_for(self, epochs: float) -> int:
        """The step at which the saved run would have done that many epochs."""
        return int(self.steps_per_epoch * epochs) + self.step_offset

    @property
    def resume_cursor(self) -> Cursor:
        return self.mark.cursor if self.mark else self.cursor

    @property
    def resumes_in_next_epoch(self) -> bool:
        return self.epoch_over and self.mark is None

    def to_extra(self) -> dict[str, Any]:
        """Cursors are values of their own: ranks share them, so they are written once. Their readers differ."""
        loop = dict(vars(self))
        cursors = [vars(loop.pop("cursor"))]
        loop["batching"] = vars(self.batching)
        loop["stretch"] = self.stretch and vars(self.stretch)
        if loop.pop("owed"):
            loop["owed"] = vars(self.owed)
        if self.mark:
            loop["mark"] = dict(vars(self.mark))
            cursors.append(vars(loop["mark"].pop("cursor")))
        if self.queue:
            loop["queue"] = self.queue.batches
            cursors.append(vars(self.queue.cursor))
        shared = [{name: value for name, value in cursor.items() if name != "readers"} for cursor in cursors]
        return {"trainer/loop": loop, "trainer/cursors": shared, _READERS: [cursor["readers"] for cursor in cursors]}

    @classmethod
    def from_extra(cls, extra: dict[str, Any]) -> "Progress | None":
        if "trainer/loop" not in extra:
            return None
        loop = dict(extra["trainer/loop"])
        shared = extra["trainer/cursors"]
        readers = extra.get(_READERS, [{}] * len(shared))
        cursors = [Cursor(**fields, readers=own) for fields, own in zip(shared, readers, strict=True)]
        loop["batching"] = Batching(**loop["batching"])
        loop["stretch"] = loop.get("stretch") and Stretch(**loop["stretch"])
        loop["owed"] = loop.get("owed") and Owed(**loop["owed"])
        loop["mark"] = loop["mark"] and Mark(cursor=cursors[1], **loop["mark"])
        loop["queue"] = Queue(cursors[-1], loop["queue"]) if loop.get("queue") else None
        return cls(cursor=cursors[0], **loop)
