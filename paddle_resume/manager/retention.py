"""Which checkpoints to delete after a commit."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import NamedTuple

from paddle_resume.core.manifest import Metric
from paddle_resume.errors import CheckpointError
from paddle_resume.log import logger
from paddle_resume.manager import catalog
from paddle_resume.storage import commit, sweeper


class Candidate(NamedTuple):
    """All that the rules know of a sound checkpoint, wherever it is stored."""

    name: str
    step: int
    metric: Metric | None = None


@dataclass(frozen=True)
class Retention:
    """A checkpoint stays if any rule keeps it. With no rule set, all stay."""

    total_limit: int | None = None  # the last so many, of which the newest is always one
    keep: Collection[str] = ()  # names that stay, and take a place within the limit unless another rule keeps them
    keep_every: int | None = None  # steps that are a multiple of this
    keep_best: int | None = None  # so many, by their metric

    def __post_init__(self) -> None:
        for name in ("keep_every", "keep_best"):
            if (value := getattr(self, name)) is not None and not (isinstance(value, Integral) and int(value) >= 0):
                raise CheckpointError(f"{name} must be a positive whole number, or 0 for no such rule, not {value!r}.")

    @property
    def deletes(self) -> bool:
        return (self.total_limit or 0) > 0 or bool(self.keep_every or self.keep_best)

    def reasons(self, newest_first: Sequence[Candidate]) -> dict[str, str]:
        """Why each checkpoint that stays does, by its name."""
        if not self.deletes:
            return {each.name: "no limit" for each in newest_first}
        names = [each.name for each in newest_first]
        best = self._best(newest_first)
        lasting = {each.name for each in newest_first if self.keep_every and each.step % self.keep_every == 0}
        pinned = {*names[:1], *(name for name in names if name in self.keep and name not in best | lasting)}
        recent = [name for name in names if name not in pinned][: max((self.total_limit or 0) - len(pinned), 0)]
        rules = {"newest": names[:1], "best": {*best, *self.keep}, f"a multiple of {self.keep_every}": lasting}
        found = {name: ", ".join(rule for rule, kept in rules.items() if name in kept) for name in names}
        return {name: reason or "within the limit" for name, reason in found.items() if reason or name in recent}

    def surplus(self, newest_first: Sequence[Candidate]) -> list[Candidate]:
        kept = self.reasons(newest_first)
        return [each for each in newest_first if each.name not in kept]

    def _best(self, newest_first: Sequence[Candidate]) -> set[str]:
        """By the metric that was saved last. As in the Trainer, the earlier of two equals is the better."""
        scored = [(each.name, each.metric) for each in reversed(newest_first) if each.metric]
        if not scored:
            return set()
        last = scored[-1][1]
        values = {name: metric.value for name, metric in scored if metric.name == last.name}
        return set(sorted(values, key=values.__getitem__, reverse=last.greater_is_better)[: self.keep_best or 0])


def candidate(entry: catalog.Entry) -> Candidate:
    return Candidate(entry.path.name, entry.step, entry.metric)


def rotate(run: Path, retention: Retention) -> None:
    """The stock Trainer's checkpoints count too. Damaged ones, links, copies and other folders neither count nor go."""
    if not retention.deletes:
        return
    try:
        sound = [entry for entry in catalog.scan(run) if entry.is_sound and not entry.renamed]
        # A stock checkpoint goes only when a newer one of ours has taken its place.
        superseded = itertools.dropwhile(lambda entry: entry.stock is not None, sound)
        for each in retention.surplus([candidate(entry) for entry in superseded if not entry.path.is_symlink()]):
            sweeper.remove(commit.withdraw(run / each.name))
            logger.info(f"Deleted {run / each.name}, which no retention rule keeps.")
    except (OSError, CheckpointError) as error:
        # The new checkpoint is committed, so this is no reason to stop training.
        logger.warning(f"Could not delete older checkpoints in {run}: {error}")
