"""This module records which part of which order each step trained on, and finds a step's samples from that."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import msgspec

from paddle_resume.core.batching import Batching
from paddle_resume.core.sample_orders import ORDERS, DefaultOrder, Order
from paddle_resume.errors import CheckpointError

KEY = "trainer/sample_log"  # among a checkpoint's values
MOST_SEGMENTS = 1000
MOST_SAMPLES = 1 << 24  # in one step
QUEUED = "queued"  # stands for the kind of order where a pipeline's steps lag behind the batches

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class UnknownSamplesError(CheckpointError):
    """The samples of a step cannot be worked out."""


class Segment(msgspec.Struct, frozen=True):
    """A segment is the batches of one epoch that one start of the job read. Its field names are keys on disk.

    Batch n of it counts towards step `first_step + n // accumulation`. So the batches that are left over at an epoch's
    end count towards the next segment's first step, into which the host carries their gradients.
    """

    first_step: _Count
    epoch: _Count
    start: _Count  # the position in the order
    order: dict[str, Any]  # as `Order.describe` gives it; only the kind, if it cannot be computed
    batching: Batching
    batches: _Count = 0  # on each rank

    def batches_of(self, step: int) -> range:
        first = (step - self.first_step) * self.batching.accumulation
        return range(max(first, 0), min(first + self.batching.accumulation, self.batches))


class SampleLog:
    """The log holds the last segments of a run. Finished ones are encoded once, since every save takes all of them."""

    def __init__(self) -> None:
        self._finished: list[bytes] = []
        self._open: Segment | None = None
        self._batches = 0

    def begin(self, segment: Segment) -> None:
        self._finished, self._open, self._batches = self.encode(), segment, 0

    def count_batch(self) -> None:
        self._batches += 1

    def encode(self) -> list[bytes]:
        if not (self._open and self._batches):
            return self._finished
        last = msgspec.json.encode(msgspec.structs.replace(self._open, batches=self._batches), enc_hook=int)
        return [*self._finished[1 - MOST_SEGMENTS :], last]

    def restore(self, saved: object, step: int) -> None:
        """Go on from what `encode` returned at `step`."""
        self._finished, self._open = [msgspec.json.encode(each) for each in decode(saved, step)], None


def decode(saved: object, step: int) -> list[Segment]:
    """Return the saved segments up to the end of `step`. A resume reads an unfinished step's batches again."""
    try:
        found = [msgspec.json.decode(each, type=Segment) for each in msgspec.convert(saved, list[bytes])]
    except msgspec.DecodeError:  # training does not need the log, so one that is not valid counts as none
        return []
    return [
        msgspec.structs.replace(
            each, batches=min(each.batches, (step + 1 - each.first_step) * each.batching.accumulation)
        )
        for each in found
        if each.first_step <= step
        and min(each.batching.batch_size, each.batching.world_size, each.batching.accumulation) > 0
    ]


@dataclass(frozen=True)
class Batch:
    """These are the dataset indices that one data rank read in one batch."""

    epoch: int
    rank: int
    indices: list[int]


def find_batches(segments: Sequence[Segment], step: int) -> list[Batch]:
    """Return the batches of a step, in the order in which they were read, or raise if they cannot be known."""
    if not (held := [each for each in segments if each.batches_of(step)]):
        reach = f"begins at step {segments[0].first_step:,}" if segments else "is missing"
        raise UnknownSamplesError(
            f"the record of samples {reach}. It holds the last {MOST_SEGMENTS:,} epochs and restarts, and nothing that "
            "an earlier release or the stock Trainer trained"
        )
    if sum(each.batching.global_batch for each in held) > MOST_SAMPLES:
        raise UnknownSamplesError(f"the step has over {MOST_SAMPLES:,} samples")
    return [batch for each in held for batch in _read(each, step)]


def _read(segment: Segment, step: int) -> Iterator[Batch]:
    order, batching = _order_of(segment), segment.batching
    for number in segment.batches_of(step):
        for rank in range(batching.world_size):
            positions = order.positions(segment.start + number * batching.width, replace(batching, rank=rank))
            yield Batch(segment.epoch, rank, order.indices(positions))


def _order_of(segment: Segment) -> Order:
    kind = str(segment.order.get("kind"))
    if kind not in ORDERS:
        causes = {
            "stream": "the data is a stream, whose samples have no indices",
            QUEUED: "the pipeline held back batches that were left over from an earlier epoch",
        }
        raise UnknownSamplesError(causes.get(kind, f"the script's own {kind} gave the order, which only it can repeat"))
    try:
        return msgspec.convert(segment.order, ORDERS[kind])
    except msgspec.ValidationError as error:
        raise UnknownSamplesError(f"the recorded order is not valid: {error}") from error


def continued(segments: Sequence[Segment], step: int) -> list[Segment]:
    """Return the segments as they will be at a later `step`, if the run goes on with the same ranks and batch size."""
    if not segments:
        return []
    order, last = _order_of(segments[-1]), segments[-1]
    whole = msgspec.structs.replace(last, batches=order.count(last.start, last.batching))
    following = whole.first_step + whole.batches // last.batching.accumulation
    if step < following:
        return [*segments[:-1], whole]
    batches = order.count(0, last.batching)
    if not (isinstance(order, DefaultOrder) and batches):
        raise UnknownSamplesError("the step lies in a later epoch than the checkpoint, whose order the script decides")
    epochs, into = divmod(step - following, batches // last.batching.accumulation)
    later = replace(order, epoch=order.epoch + epochs + 1)
    return [Segment(step - into, last.epoch + epochs + 1, 0, later.describe(), last.batching, batches)]
