"""paddle-resume list and latest."""

from pathlib import Path
from typing import Any

from paddle_resume.cli import output
from paddle_resume.cli.output import DAMAGED_OR_DIFFERENT, FINE, Report
from paddle_resume.core import names
from paddle_resume.errors import CheckpointError
from paddle_resume.manager import catalog
from paddle_resume.offline import choosing, summaries
from paddle_resume.offline.summaries import DAMAGED, SOUND, Summary


def latest(run: Path, *, quick: bool) -> Report:
    if not (
        choosing.is_checkpoint(run)
        and (catalog.is_ours(run) or catalog.is_stock(run) or names.step_of(run.name) is not None)
    ):
        path = choosing.newest_sound(run, output.meter, thorough=not quick)
    elif fault := choosing.obstacle(path := run, output.meter, thorough=not quick):
        raise fault
    return Report({"path": path, "global_step": summaries.summarise(path).global_step}, [path])


def examined(path: Path, *, thorough: bool = False) -> Summary:
    """With the state that a resume would find."""
    summary = summaries.summarise(path)
    must_read = thorough or catalog.has_damage_note(path)
    if summary.state == SOUND and must_read and (fault := choosing.obstacle(path, output.meter, thorough=True)):
        summaries.set_fault(summary, fault)
    return summary


def list_run(run: Path, *, verify: bool) -> Report:
    if not run.is_dir():
        raise choosing.nothing_at(run)
    is_one = choosing.is_checkpoint(run)
    found = [examined(path, thorough=verify) for path in ([run] if is_one else summaries.folders_of(run))]
    auto, problem = (None, None) if is_one else _auto(run, found)
    best = summaries.lookup(auto and auto.best, str, "name")
    marks = [{"auto": each is auto, "best": each.path.name == best} for each in found]
    data = {
        "run": run,
        "auto": auto and auto.path,
        "best": next((each.path for each in found if each.path.name == best), None),
        "checkpoints": [described(each) | mark for each, mark in zip(found, marks, strict=True)],
    }
    head = ("CHECKPOINT", "STEP", "SAMPLES", "AGE", "SIZE", "LAYOUT", "METRIC", "STATE", "")
    rows = [head, *map(_row, found, marks)]
    lines = output.table(rows, right=(1, 2, 3, 4)) if found else [f"{run} holds no checkpoint."]
    if problems := list(dict.fromkeys(filter(None, [*(each.problem for each in found), problem]))):
        lines += ["", *problems]
    is_damaged = verify and any(each.state == DAMAGED for each in found)
    return Report(data, lines, DAMAGED_OR_DIFFERENT if is_damaged else FINE)


def _auto(run: Path, found: list[Summary]) -> tuple[Summary | None, str | None]:
    """What it takes, or why it stops."""
    sound = {each.path: each for each in found if each.state == SOUND}
    try:
        return next((sound[path] for path in catalog.candidates(run) if path in sound), None), None
    except CheckpointError as error:
        return None, str(error)


def described(summary: Summary) -> dict[str, Any]:
    fields = {name: value for name, value in vars(summary).items() if name not in ("arguments", "best")}
    return {"name": summary.path.name, **fields, "age_seconds": summary.age}


def number(value: object) -> str | None:
    return None if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.6g}"


def _row(each: Summary, marks: dict[str, bool]) -> tuple[object, ...]:
    return (
        each.path.name,
        number(each.global_step),
        number(each.consumed_samples),
        None if each.age is None else output.duration(each.age),
        output.size(each.bytes),
        each.layout and each.layout["description"],
        each.metric and f"{each.metric['name']} {number(each.metric['value'])}",
        each.state if each.format in (summaries.OURS, None) else f"{each.state} ({each.format})",
        ", ".join(name for name, is_marked in marks.items() if is_marked),
    )
