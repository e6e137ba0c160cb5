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


def skipped_in_vain(culprit: int, earlier: Sequence[Rollback]) -> list[Rollback]:
    """Return the rollbacks that skip the steps just before `culprit`, and so did not help."""
    trained = last_trained(culprit - 1, ((each.first, each.last) for each in earlier))
    return [each for each in earlier if trained < each.first < culprit]


def steps_to_skip(culprit: int, earlier: Sequence[Rollback], margin: int, most: int) -> tuple[int, int]:
    """Return the first and the last step to skip, so that `culprit` and `margin` steps on each side are left out.

    After two rollbacks that did not help, the cause may lie before their steps or last beyond them. The skip then
    grows on each side by about as many steps as they skipped, up to `most`.
    """
    first, last = culprit - margin, culprit + margin
    if len(in_vain := skipped_in_vain(culprit, earlier)) > 1:
        start = min(each.first for each in in_vain)
        wider = min(culprit - start - 1, most)
        first, last = min(first, start - wider), max(last, culprit + wider)
    return max(first, 1), last
