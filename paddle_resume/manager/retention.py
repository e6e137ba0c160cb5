"""This module holds the rules for which checkpoints stay. They see only intact checkpoints, and do no I/O."""

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import PurePath
from typing import Protocol

from paddle_resume.core import names as file_names
from paddle_resume.core.info import CheckpointInfo
from paddle_resume.core.user_input import parse_word
from paddle_resume.errors import CheckpointError

NEWEST = "newest"

_Kept = str | os.PathLike[str] | int | None
Keep = _Kept | Iterable[_Kept]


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
    """A checkpoint stays if it is within the limit, is the newest finite one, or a rule keeps it."""

    total_limit: int | None = None  # the last so many stay; with neither a limit nor a rule, all do
    rules: Sequence[Rule] = ()
    pinned: Collection[str] = ()  # these names stay, and take a place within the limit unless a rule keeps them

    @classmethod
    def from_options(
        cls,
        total_limit: int | None = None,
        keep: Keep = (),
        keep_every: int | None = None,
        keep_best: int | None = None,
    ) -> "Retention":
        """Return the retention that the options of `ShardingIO.save`, the flags or `prune` ask for."""
        rules: list[Rule] = []
        for name, rule, value in (("keep_best", KeepBest, keep_best), ("keep_every", KeepEvery, keep_every)):
            if value is not None and not (isinstance(value, Integral) and int(value) >= 0):
                raise CheckpointError(f"{name} must be a positive whole number, or 0 for no such rule, not {value!r}.")
            rules += [rule(value)] if value else []
        return cls(total_limit, rules, _parse_keep(keep))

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
        finite = [info.name for info in newest_first if not info.non_finite][:1]
        keepers = [
            (NEWEST, names[:1]),
            ("newest finite", set(finite) - set(names[:1])),
            ("best", self.pinned),
            *by_rules,
        ]
        found = {name: ", ".join(dict.fromkeys(why for why, kept in keepers if name in kept)) for name in names}
        return {name: reason or "within the limit" for name, reason in found.items() if reason or name in recent}

    def settled(self, reasons: Sequence[tuple[str, str]]) -> set[str]:
        """Return the checkpoints that stay for good and decide nothing about others, given the reasons newest first."""
        for_good = {rule.reason for rule in self.rules if isinstance(rule, KeepEvery)}
        counted = [(name, reason) for name, reason in reasons if reason in for_good]
        return {name for name, _ in counted[max(self.total_limit or 0, 0) :]}


def _parse_keep(keep: Keep) -> frozenset[str]:
    """Return the names of the checkpoints that `keep` means."""
    names = set()
    for each in keep if isinstance(keep, Iterable) and not isinstance(keep, str) else [keep]:
        if not isinstance(each, str | os.PathLike | Integral | None):
            raise CheckpointError(f"keep takes the names, paths or steps of checkpoints, not {each!r}.")
        name = PurePath(parse_word(os.fspath(each) if isinstance(each, os.PathLike) else each)).name
        names.add(file_names.checkpoint_name(int(name)) if name.isdecimal() else name)
    return frozenset(names)
