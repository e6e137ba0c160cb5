"""This module records a run's rollbacks, and decides which steps the next one skips."""

from collections.abc import Iterable, Sequence
from typing import Annotated

import msgspec

_Step = Annotated[int, msgspec.Meta(ge=1, le=2**62)]


class Rollback(msgspec.Struct, frozen=True):
    """The run diverged at `step`, and does not train the steps `first` to `last`. The field names are keys on disk."""

    step: _Step
    reason: str
    first: _Step
    last: _Step

    @property
    def skipped(self) -> str:
        return f"step {self.first}" if self.first == self.last else f"steps {self.first} to {self.last}"

    def __str__(self) -> str:
        return f"at step {self.step}, {self.reason}; skips {self.skipped}"


def last_trained(step: int, skipped: Iterable[Sequence[int]]) -> int:
    """Return the highest step up to `step` that lies in none of the closed intervals, or 0."""
    for first, last in sorted(skipped, key=lambda interval: interval[1], reverse=True):
        if first <= step <= last:
            step = first - 1
    return step


def steps_to_skip(culprit: int, earlier: Iterable[Rollback], margin: int, most: int) -> tuple[int, int]:
    """Return the first and the last step to skip, so that `culprit` and `margin` steps on each side are left out.

    If earlier rollbacks skip the steps just before it, they did not help. The margin then grows with their length, up
    to `most`, since the cause may lie before those steps or last beyond them.
    """
    trained = last_trained(culprit - 1, ((each.first, each.last) for each in earlier))
    in_vain = culprit - 1 - trained
    wider = min(in_vain - 1, most)
    first = trained + 1 - wider if wider > 0 else culprit
    return max(min(first, culprit - margin), 1), culprit + max(margin, wider)
