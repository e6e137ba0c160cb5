"""This module defines the cursor, which is a place in the data, and the interface of the sources that move it."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from paddle_resume.errors import IncompatibleCheckpointError

SKIP_ADVICE = (
    "pass --ignore_data_skip true to go on from the start of the epoch. To train on other data, begin a new run with "
    "--init_from"
)


class DataResume(Enum):
    """The values of --data_resume, which say how a resume brings a dataset back to its place."""

    AUTO = "auto"  # load its state, check that, and replay if the check fails
    REPLAY = "replay"
    STATE = "state"


@dataclass(frozen=True)
class Cursor:
    """The place in the data up to which the training loop has been handed batches. Prefetched ones do not count.

    The field names, and the keys inside `order` and `readers`, are keys in checkpoints.
    """

    epoch: int = 0
    samples: int = 0  # in this epoch, by all ranks
    batches: int = 0  # in this epoch, by this rank
    exhausted: bool = False  # the epoch's data is known to have run out
    order: dict[str, Any] = field(default_factory=dict)  # how to get back here; empty until the epoch starts
    readers: dict[str, Any] = field(default_factory=dict)  # this rank's state of a map-style dataset; see `indexed`

    @property
    def kind(self) -> str | None:
        return self.order.get("kind")

    def require(self, kind: str) -> None:
        """Raise unless the cursor lies in an order of this kind."""
        if self.kind != kind:
            raise IncompatibleCheckpointError(
                f'The checkpoint stopped inside an epoch in "{self.kind}" order, and this run reads in "{kind}" order. '
                f"Use the sampler and the loader that saved it, or {SKIP_ADVICE}."
            )


Batches = Generator[tuple[Any, Cursor], None, None]


class Source(ABC):
    """A reader of one kind of training data.

    Each epoch calls `start`, `batches` and `end_epoch`. A resume calls `check` and `catch_up`, and then `batches` with
    the saved cursor. A save calls `completed`.
    """

    kind: str

    @abstractmethod
    def start(self, epoch: int, previous: Cursor) -> Cursor:
        """Return the cursor at the start of an epoch. `previous` is where the epoch before it ended."""

    @abstractmethod
    def batches(self, cursor: Cursor) -> Batches:
        """Yield the rest of the epoch, each batch with the cursor after it."""

    def check(self, cursor: Cursor) -> None:
        """Raise unless an epoch can be finished from `cursor`."""
        cursor.require(self.kind)

    def catch_up(self, cursor: Cursor, *, epoch_over: bool) -> bool:
        """Bring objects that remember earlier epochs to where those epochs left them.

        Return False if the cursor's epoch is over, and the data does not repeat that epoch's end.
        """
        return True

    def completed(self, cursor: Cursor, *, large_too: bool) -> Cursor:
        """Return the present cursor with whatever callbacks have changed in the data since its batch was read."""
        return cursor

    def end_epoch(self) -> None:  # noqa: B027
        """Take note that the training loop is done with the epoch."""
