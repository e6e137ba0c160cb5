"""The benchmark's samples as tables and a chart."""

from math import prod
from pathlib import Path
from statistics import fmean, median
from typing import Any

from matplotlib.figure import Figure

BLOCKED, LOST, RESUME = "Blocked by a save", "Training time lost per save", "Resume"
OURS, DEFAULT, UNIFIED, TORCH = "paddle_resume", "stock default", "stock unified async", "PyTorch"

Samples = dict[str, dict[str, list[float]]]


def _samples(figures: dict[str, Any]) -> Samples:
    formats = {DEFAULT: figures["stock"], UNIFIED: figures["unified"], OURS: figures["async"]}
    resumes = formats | {OURS: figures["sync"]}
    samples = {
        BLOCKED: {name: case["blocked"] for name, case in formats.items()},
        LOST: {name: case["lost"] for name, case in formats.items()},
        RESUME: {name: [run["start"] for run in case["resumes"]] for name, case in resumes.items()},
    }
    if "torch" in figures:
        samples[BLOCKED][TORCH] = figures["torch"]["blocked"]
        samples[RESUME][TORCH] = [run["load"] for run in figures["torch"]["resumes"]]
    return samples


def _spread(values: list[float]) -> str:
    return f"{median(values):.3f} ({min(values):.3f} to {max(values):.3f})"


def _state_bytes(figures: dict[str, Any]) -> int:
    return 12 * sum(prod(shape) for shape in figures["sync"]["shapes"])


def _seconds(figures: dict[str, Any]) -> dict[str, str]:
    cases = [figures[name] for name in ("stock", "unified", "sync", "async")]
    rows = {f"{what}: {who}": values for what, group in _samples(figures).items() for who, values in group.items()}
    rows |= {
        f"{BLOCKED}: {OURS}, the first": figures["async"]["blocked"][:1],
        f"Until the commit: {OURS}": figures["async"]["commit"],
        f"Sync save: {OURS}": figures["sync"]["blocked"],
        "A fresh start, measured as a resume": [case["start"] for case in cases],
        "A plain step": [case["step"] for case in cases],
        "The machine: copy": figures["machine"]["copy"],
        "The machine: write and fsync": figures["machine"]["write"],
        "The machine: read": figures["machine"]["read"],
    }
    return {name: _spread(values) if len(values) > 1 else f"{values[0]:.3f}" for name, values in rows.items()}


def _ratios(figures: dict[str, Any]) -> dict[str, str]:
    middle = {what: {who: median(values) for who, values in group.items()} for what, group in _samples(figures).items()}
    size, sync = _state_bytes(figures), figures["sync"]

    def against(what: str, *others: str) -> str:
        best = min((middle[what][name] for name in others if name in middle[what]), default=None)
        return "not installed" if best is None else f"{middle[what][OURS] / best:.3f}"

    def every_step(name: str) -> str:
        run = figures[name]["every step"]
        return f"{run['saving_step'] / run['step']:.2f}"

    write = median(figures["machine"]["write"])
    load_memory = max(run["load_memory"] for run in sync["resumes"])
    async_memory = figures["async"]["resident"] - sync["resident"]
    return {
        "Blocked, to the best stock format | 0.05": against(BLOCKED, DEFAULT, UNIFIED),
        "Blocked, to PyTorch | 0.2": against(BLOCKED, TORCH),
        "Time lost, to the best stock format | 0.2": against(LOST, DEFAULT, UNIFIED),
        "Resume, to the best stock format | 0.5": against(RESUME, DEFAULT, UNIFIED),
        "Resume, to PyTorch's load | 1": against(RESUME, TORCH),
        "Sync save, to a plain write and fsync | 1.5": f"{median(sync['blocked']) / write:.2f}",
        "Extra memory of a sync save, to the state | 0.1": f"{sync['save_memory'] / size:.3f}",
        "Extra memory of a load, to the state | 0.1": f"{load_memory / size:.3f}",
        "Extra memory of async saves, to the state | 1": f"{async_memory / size:.2f}",
        f"A step that saves, to a plain one: {OURS} | ": every_step("async"),
        f"A step that saves, to a plain one: {UNIFIED} | ": every_step("unified"),
    }


def _table(head: list[str], columns: list[dict[str, str]]) -> str:
    rows = [head, ["---"] * len(head), *([name, *(column[name] for column in columns)] for name in columns[0])]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def tables(results: dict[str, Any], shares: list[int]) -> str:
    sizes = [f"{_state_bytes(figures) / 1e9:.2f} GB" for figures in results.values()]
    worst = max(abs(share / fmean(shares) - 1) for share in shares)
    return "\n".join(
        [
            _table(["Ratio of medians", "Target, at most", *sizes], list(map(_ratios, results.values()))),
            f"On {len(shares)} ranks with sharding stage 1, each rank's bytes are within {worst:.1%} of the mean.\n",
            _table(["Seconds: median (range)", *sizes], list(map(_seconds, results.values()))),
        ]
    )


def chart(figures: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(11, 2.8), layout="constrained")
    figure.suptitle(f"Seconds, for {_state_bytes(figures) / 1e9:.2f} GB of state. Bars are medians, and dots samples.")
    for axes, (title, group) in zip(figure.subplots(1, 3), _samples(figures).items(), strict=True):
        names = sorted(group, key=lambda name: name != OURS)
        colours = ["#1f77b4" if name == OURS else "#bbbbbb" for name in names]
        axes.barh(names, [median(group[name]) for name in names], color=colours)
        for name in names:
            axes.plot(group[name], [name] * len(group[name]), "k.", markersize=4)
        axes.set_title(title)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
