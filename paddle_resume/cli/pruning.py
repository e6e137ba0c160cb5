"""paddle-resume prune."""

import contextlib
from dataclasses import replace
from pathlib import Path

import click

from paddle_resume.cli import output
from paddle_resume.cli.output import Report
from paddle_resume.errors import CheckpointNotFoundError, DamagedCheckpointError
from paddle_resume.formats import nodes
from paddle_resume.manager import catalog
from paddle_resume.manager.retention import Retention, candidate
from paddle_resume.offline import choosing, summaries
from paddle_resume.offline.summaries import Summary, lookup
from paddle_resume.storage import commit, lock


def prune(
    run: Path, *, keep: int | None, delete: bool, keep_every: int | None = None, keep_best: int | None = None
) -> Report:
    if choosing.is_checkpoint(run):
        raise CheckpointNotFoundError(f"{run} is one checkpoint. Pass the folder of its run.")
    if not catalog.candidates(run):
        raise choosing.nothing_at(run)
    with lock.locked(run, "Nothing was deleted. Prune when it has ended.") if delete else contextlib.nullcontext():
        found, reasons, rules = _plan(run, Retention(keep, (), keep_every, keep_best))
        doomed = [each for each in found if each.path not in reasons]
        # The oldest go first, so that an interruption leaves the newest.
        for each in reversed(doomed) if delete else ():
            commit.delete(each.path)

    freed, verb = sum(each.bytes for each in doomed), "deleted" if delete else "would delete"
    rows = [
        ("keep" if each.path in reasons else verb, each.path.name, output.size(each.bytes), reasons.get(each.path, ""))
        for each in found
    ]
    total = f"{verb.capitalize()} {output.counted(len(doomed), 'checkpoint')}, {output.size(freed)}."
    end = "Nothing to delete." if not doomed else total if delete else f"{total} Pass --yes to go ahead."
    data = {
        "run": run,
        "limit": rules.total_limit,
        "keep_every": rules.keep_every,
        "keep_best": rules.keep_best,
        "dry_run": not delete,
        "delete": [each.path for each in doomed],
        "keep": [{"path": each.path, "reason": reasons[each.path]} for each in found if each.path in reasons],
        "bytes": freed,
    }
    return Report(data, [*output.table(rows, right=(2,)), "", end])


def _with_the_runs_own(asked: Retention, flags: object) -> Retention:
    def rule(given: int | None, flag: str) -> int | None:
        return (max(lookup(flags, int, flag) or 0, 0) if given is None else given) or None

    return Retention(
        rule(asked.total_limit, "save_total_limit"),
        keep_every=rule(asked.keep_every, "save_keep_every"),
        keep_best=rule(asked.keep_best, "save_keep_best"),
    )


def _plan(run: Path, asked: Retention) -> tuple[list[Summary], dict[Path, str], Retention]:
    """All checkpoints, why each one that stays does, and the rules."""
    found = {entry.path: (entry, summaries.summarise(entry.path)) for entry in catalog.scan(run)}
    rules = _with_the_runs_own(asked, next((each.arguments for _, each in found.values() if each.arguments), None))
    if asked.keep_best and not any(entry.metric for entry, _ in found.values()):
        raise click.UsageError(f"No checkpoint in {run} was saved with a metric, so --keep-best cannot rank them.")
    if not rules.deletes:
        raise click.UsageError(f"{run} was not run with --save_total_limit. Say how many to keep, with --keep.")

    reasons: dict[Path, str] = {}
    best: set[str] = set()
    newest = None
    for path, (entry, summary) in found.items():
        # A resume may fall back to any checkpoint down to the newest sound one, and will look for that one's best.
        if newest is None and (name := lookup(summary.best, str, "name")):
            best.add(name)
        if not entry.is_sound:
            reasons[path] = "damaged"
        # Another node may lack this one, and then only an older one is whole.
        elif newest is None and entry.node and not nodes.stands_alone(path):
            reasons[path] = "needs other nodes' folders"
        elif entry.renamed or path.is_symlink():
            reasons[path] = "a link or a copy"
        # As in a rotation: the stock Trainer takes no lock, and nothing proves its newest checkpoint sound.
        elif newest is None and entry.stock:
            reasons[path] = "stock, with no newer checkpoint of paddle_resume"
        # Sizes alone would let a flipped bit in the newest checkpoint cost the last good one.
        elif newest is None and choosing.obstacle(path, output.meter, thorough=True):
            reasons[path] = "damaged"
        elif newest is None:
            newest = path
    if newest is None and "damaged" in reasons.values() and not any(entry.stock for entry, _ in found.values()):
        raise DamagedCheckpointError(
            f"{run} holds no sound checkpoint, so nothing was deleted. See paddle-resume verify."
        )

    counted = [candidate(entry) for path, (entry, _) in found.items() if path not in reasons]
    reasons |= {run / name: reason for name, reason in replace(rules, keep=best).reasons(counted).items()}
    return [summary for _, summary in found.values()], reasons, rules
