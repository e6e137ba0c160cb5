"""This module records where a save stands among other saves, in a way that survives copying between folders.

Each start of a job takes a random id, and counts its own saves. A history is then a vector clock: for each start, the
count of its last save. Two saves of which neither has seen the other have no known order.
"""

import json
from collections.abc import Iterable, Mapping

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from paddle_resume.core.rollbacks import Rollback
from paddle_resume.errors import CheckpointError

Clock = dict[str, int]

STOCK = "stock"  # in an ancestry, this key holds the step of the stock checkpoint that the run began from


class History(Struct, frozen=True):
    """The place of one save. Its field names are keys on disk."""

    start: str  # the id of the start that made the save; empty if the manifest has no history
    seen: Clock  # this save, and those that were in the run's folder or were resumed from before it
    ancestry: Clock  # this save, and those that its state was trained from
    folder: str = ""  # a hash of the path of the run's folder

    @classmethod
    def from_sequence(cls, sequence: int, origins: Iterable[str]) -> "History":
        """Return a history for a manifest without one. Its sequence number counts only among saves of its origins."""
        clock = dict.fromkeys(origins, sequence) or {"": sequence}
        return cls("", clock, clock)

    def begin(self, start: str, parent: "History | None") -> "History":
        """Return the history of a new start that has seen all of this one, and trains on from `parent`."""
        seen, ancestry = (parent.seen, parent.ancestry) if parent else ({}, {})
        return History(start, merge(self.seen, seen) | {start: 0}, ancestry | {start: 0}, self.folder)

    def next_save(self) -> "History":
        count = {self.start: self.seen[self.start] + 1}
        return replace(self, seen=self.seen | count, ancestry=self.ancestry | count)

    def including(self, other: "History") -> "History":
        """Return this history with a save that another saver made of the same state."""
        return replace(self, seen=merge(self.seen, other.seen), ancestry=merge(self.ancestry, other.ancestry))

    def has_seen(self, other: "History") -> bool:
        """Return True if `other` is this save, or is known to be an earlier one."""
        return _includes(self.seen, other)

    def descends_from(self, other: "History") -> bool:
        return _includes(self.ancestry, other)


def _includes(clock: Clock, save: History) -> bool:
    own = {save.start: save.seen.get(save.start, 0)} if save.start else save.ancestry
    return all(clock.get(start, -1) >= count for start, count in own.items())


def merge(first: Mapping[str, int], second: Mapping[str, int]) -> Clock:
    return {start: max(first.get(start, 0), second.get(start, 0)) for start in {**first, **second}}


def length(clock: Clock) -> int:
    """Return a number that is higher for a later save."""
    return sum(clock.values()) + len(clock)


class ResumeNote(Struct, frozen=True):
    """This note in a run's folder says that a job went back, by hand or in a rollback."""

    history: History  # of that start, before its first save
    written_at: str
    source: str  # the key of the checkpoint
    path: str  # where it was, for messages only
    passed: str = ""  # the key of the folder's newest checkpoint at that time
    is_optional: bool = False  # if set, a resume goes on without a word when `source` is gone
    rollbacks: tuple[Rollback, ...] = ()  # all that the run has had, including any that no save records yet

    def encode(self) -> bytes:
        # Python's JSON keeps a path that is not valid UTF-8, which msgspec's refuses.
        return json.dumps(msgspec.to_builtins(self)).encode()

    @classmethod
    def decode(cls, data: bytes, path: object) -> "ResumeNote":
        try:
            return msgspec.convert(json.loads(data), cls)
        except (ValueError, RecursionError) as error:
            raise CheckpointError(
                f"{path} should say which checkpoint the last job went back to, and is not valid: {error}. "
                "Delete it to go on from the last save."
            ) from error
