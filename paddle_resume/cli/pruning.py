"""This module implements `paddle-resume prune`, which rotates a run's checkpoints as a save would."""

import contextlib
from collections.abc import Sequence

import click

from paddle_resume.cli import output
from paddle_resume.cli.output import Report
from paddle_resume.cli.sources import Source, shown_path
from paddle_resume.core.info import CheckpointInfo, lookup
from paddle_resume.errors import CheckpointNotFoundError, DamagedCheckpointError
from paddle_resume.formats.base import folder_size
from paddle_resume.manager.manager import DAMAGED, UNREADABLE
from paddle_resume.manager.retention import NEWEST, Retention

_FLAGS = {"limit": "save_total_limit", "keep_every": "save_keep_every", "keep_best": "save_keep_best"}


def prune(run: Source, asked: dict[str, int | None], *, delete: bool) -> Report:
    """Show or delete what may go. `asked` has the keys of `_FLAGS`, and None there stands for the run's own rule."""
    if run.named:
        raise CheckpointNotFoundError(f"{run.location} is one checkpoint. Pass the folder of its run.")
    store, manager = run.store, run.manager
    # Whatever would stop a resume stops this too.
    if not manager.candidates(strict=False):
        raise store.not_found()
    with store.locked("Nothing was deleted. Prune when it has ended.") if delete else contextlib.nullcontext():
        found = manager.list_checkpoints()
        rules = _choose_rules(run, found, asked)
        retention = Retention.from_options(rules["limit"], (), rules["keep_every"], rules["keep_best"])
        kept = manager.plan_rotation(found, retention, just_saved=False)
        has_intact = any(reason.startswith(NEWEST) for reason in kept.values())
        if not has_intact and {DAMAGED, UNREADABLE} & set(kept.values()) and all(info.has_manifest for info in found):
            raise DamagedCheckpointError(
                f"{run.location} holds no intact checkpoint, so nothing was deleted. See paddle-resume verify."
            )
        sizes = {info.path: folder_size(store.open(info, tensors=False)) for info in found}
        if delete:
            manager.delete_others(found, kept)

    doomed = [info for info in found if info.path not in kept]
    freed, verb = sum(sizes[info.path] for info in doomed), "deleted" if delete else "would delete"
    rows = [
        ("keep" if info.path in kept else verb, info.name, output.size(sizes[info.path]), kept.get(info.path, ""))
        for info in found
    ]
    total = f"{verb.capitalize()} {output.counted(len(doomed), 'checkpoint')}, {output.size(freed)}."
    end = "Nothing to delete." if not doomed else total if delete else f"{total} Pass --yes to go ahead."
    data = {
        "run": run.location,
        **rules,
        "dry_run": not delete,
        "delete": list(map(shown_path, doomed)),
        "keep": [{"path": shown_path(info), "reason": kept[info.path]} for info in found if info.path in kept],
        "bytes": freed,
    }
    return Report(data, [*output.table(rows, right=(2,)), "", end])


def _choose_rules(run: Source, found: Sequence[CheckpointInfo], asked: dict[str, int | None]) -> dict[str, int | None]:
    flags = next(filter(None, (lookup(info.metadata, dict, "arguments") for info in found)), None)
    own = {rule: max(lookup(flags, int, flag) or 0, 0) for rule, flag in _FLAGS.items()}
    rules = {rule: (own[rule] if asked[rule] is None else asked[rule]) or None for rule in _FLAGS}
    if asked["keep_best"] and not any(info.metric for info in found):
        raise click.UsageError(
            f"No checkpoint in {run.location} was saved with a metric, so --keep-best cannot rank them."
        )
    if not any(rules.values()):
        raise click.UsageError(
            f"{run.location} was not run with --save_total_limit. Say how many to keep, with --keep."
        )
    return rules
