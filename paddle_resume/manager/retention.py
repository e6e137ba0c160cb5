"""This module holds the rules for which checkpoints stay. They see only intact checkpoints, and do no I/O."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Protocol

from paddle_resume.core.info import CheckpointInfo
from paddle_resume.errors import CheckpointError

NEWEST = "newest"


class Rule(Protocol):
    """A rule keeps some checkpoints, however many the limit allows."""

    @property
    def reason(self) -> str:
        """The words that `paddle-resume prune` prints beside a checkpoint that this rule keeps."""

    def keeps(self, newest_first: Sequence[CheckpointInfo]) -> set[str]:
        """Return the names of the checkpoints that must stay."""


@dataclass(frozen=True)
class KeepEvery:
    """This rule keeps the steps that are a multiple of `steps`."""

    steps: int

    @property
    def reason(self) -> str:
        return f"a multiple of {self.steps}"

    def keeps(self, newest_first: Sequence[CheckpointInfo]) -> set[str]:
        return {info.name for info in newest_first if info.step is not None and info.step % self.steps == 0}


@dataclass(frozen=True)
class KeepBest:
    """This rule keeps the `count` best by the metric that was saved last. Of two equals, the earlier is the better."""

    count: int
    reason = "best"

    def keeps(self, newest_first: Sequence[CheckpointInfo]) -> set[str]:
        scored = [(info.name, info.metric) for info in reversed(newest_first) if info.metric]
        if not scored:
            return set()
        last = scored[-1][1]
        values = {name: metric.value for name, metric in scored if metric.name == last.name}
        return set(sorted(values, key=lambda name: last.rank_of(values[name]))[: self.count])


@dataclass(frozen=True)
class Retention:
    """A checkpoint stays if it is within the limit, or if any rule keeps it. With neither, all stay."""

    total_limit: int | None = None  # the last so many stay, and the newest is always one of them
    rules: Sequence[Rule] = ()
    pinned: Collection[str] = ()  # these names stay, and take a place within the limit unless a rule keeps them

    @classmethod
    def from_options(
        cls,
        total_limit: int | None = None,
        keep: Collection[str] = (),
        keep_every: int | None = None,
        keep_best: int | None = None,
    ) -> "Retention":
        """Return the retention that the options of `ShardingIO.save`, the flags or `prune` ask for."""
        rules: list[Rule] = []
        for name, rule, value in (("keep_best", KeepBest, keep_best), ("keep_every", KeepEvery, keep_every)):
            if value is not None and not (isinstance(value, Integral) and int(value) >= 0):
                raise CheckpointError(f"{name} must be a positive whole number, or 0 for no such rule, not {value!r}.")
            rules += [rule(value)] if value else []
        return cls(total_limit, rules, frozenset(keep))

    @property
    def deletes(self) -> bool:
        return (self.total_limit or 0) > 0 or bool(self.rules)

    def reasons(self, newest_first: Sequence[CheckpointInfo]) -> dict[str, str]:
        """Return the reason for each checkpoint that stays, by its name."""
        names = [info.name for info in newest_first]
        if not self.deletes:
            return dict.fromkeys(names, "no limit")
        by_rules = [(rule.reason, rule.keeps(newest_first)) for rule in self.rules]
        counted = {*names[:1], *set(names).intersection(self.pinned).difference(*(kept for _, kept in by_rules))}
        recent = [name for name in names if name not in counted][: max((self.total_limit or 0) - len(counted), 0)]
        keepers = [(NEWEST, names[:1]), ("best", self.pinned), *by_rules]
        found = {name: ", ".join(dict.fromkeys(why for why, kept in keepers if name in kept)) for name in names}
        return {name: reason or "within the limit" for name, reason in found.items() if reason or name in recent}
