"""The benchmark's samples as tables and a chart."""

from math import prod
from pathlib import Path
from statistics import fmean, median
from typing import Any

from matplotlib.figure import Figure

BLOCKED, LOST = "Blocked by a save", "Training time lost per save"
COLD, WARM = "Resume, cache dropped", "Resume straight after a save"
OURS, DEFAULT, UNIFIED, TORCH = "paddle_resume", "stock default", "stock unified async", "PyTorch"
FORMERS, FLEX = "paddle_resume on PaddleFormers", "stock flex"

Samples = dict[str, dict[str, list[float]]]


def _samples(figures: dict[str, Any]) -> Samples:
    cases = {DEFAULT: "stock", UNIFIED: "unified", OURS: "async", FLEX: "flex", FORMERS: "formers"}
    formats = {name: figures[case] for name, case in cases.items()}
    resumes = formats | {OURS: figures["sync"]}
    samples = {
        BLOCKED: {name: case["blocked"] for name, case in formats.items()},
        LOST: {name: case["lost"] for name, case in formats.items()},
        COLD: {name: [run["start"] for run in case["cold"]] for name, case in resumes.items()},
        WARM: {name: [run["start"] for run in case["warm"] or case["cold"]] for name, case in resumes.items()},
    }
    if "torch" in figures:
        samples[BLOCKED][TORCH] = figures["torch"]["blocked"]
        samples[COLD][TORCH] = [run["load"] for run in figures["torch"]["cold"]]
    return samples


def _spread(values: list[float]) -> str:
    return f"{median(values):.3f} ({min(values):.3f} to {max(values):.3f})"


def _state_bytes(figures: dict[str, Any]) -> int:
    return 12 * sum(prod(shape) for shape in figures["sync"]["shapes"])


def _fresh_starts(figures: dict[str, Any]) -> list[float]:
    runs = figures["sync"], figures["async"], figures["async"]["every step"], figures["snapshot"]["every step"]
    return [run["start"] for run in runs]


def _seconds(figures: dict[str, Any]) -> dict[str, str]:
    samples, machine = _samples(figures), figures["machine"]
    samples[WARM] = {who: values for who, values in samples[WARM].items() if who not in (OURS, FORMERS)}
    rows = {f"{what}: {who}": values for what, group in samples.items() for who, values in group.items()}
    rows |= {
        f"Until the commit: {OURS}": figures["async"]["commit"],
        f"Sync save: {OURS}": figures["sync"]["blocked"],
        "Resume from a snapshot": [run["start"] for run in figures["snapshot"]["warm"]],
        "A fresh start, measured as a resume": _fresh_starts(figures),
        "A plain step": [figures[name]["step"] for name in ("stock", "unified", "sync", "async")],
        "The machine: copy": machine["copy"],
        "The machine: direct write and fsync": machine["write"],
        "The machine: direct read": machine["read"],
        "The machine: delete": machine["delete"],
    }
    return {name: _spread(values) for name, values in rows.items()}


def _ratios(figures: dict[str, Any]) -> dict[str, str]:
    middle = {what: {who: median(values) for who, values in group.items()} for what, group in _samples(figures).items()}
    size, sync, snapshot = _state_bytes(figures), figures["sync"], figures["snapshot"]
    write, delete = (median(figures["machine"][name]) for name in ("write", "delete"))

    def against(what: str, *others: str, ours: str = OURS) -> str:
        best = min((middle[what][name] for name in others if name in middle[what]), default=None)
        return "not installed" if best is None else f"{middle[what][ours] / best:.3f}"

    def every_step(name: str, least: float = 0) -> str:
        return _spread([saving / max(plain, least) for saving, plain in figures[name]["every step"]["turns"]])

    def extra_memory(run: dict[str, Any]) -> str:
        return f"{(run['resident'] - sync['resident']) / size:.2f}"

    from_snapshot = median(run["start"] for run in snapshot["warm"]) / median(_fresh_starts(figures))
    return {
        "A step that snapshots, to a plain step | 1.10": every_step("snapshot"),
        "A step that saves, to the longer of a plain step and a direct write with a delete | 1.15": every_step(
            "async", write + delete
        ),
        "A step that saves, to a plain step | ": every_step("async"),
        "Blocked, to the best PaddleNLP format | 0.02": against(BLOCKED, DEFAULT, UNIFIED),
        "Time lost, to the best PaddleNLP format | 0.05": against(LOST, DEFAULT, UNIFIED),
        f"{COLD}, to the best PaddleNLP format | 0.4": against(COLD, DEFAULT, UNIFIED),
        f"{WARM}, to the best PaddleNLP format | 0.53": against(WARM, DEFAULT, UNIFIED),
        "Resume from a snapshot, to a fresh start | 1.1": f"{from_snapshot:.2f}",
        "Blocked, to stock flex | 0.05": against(BLOCKED, FLEX, ours=FORMERS),
        "Time lost, to stock flex | 0.2": against(LOST, FLEX, ours=FORMERS),
        f"{COLD}, to stock flex | 0.5": against(COLD, FLEX, ours=FORMERS),
        f"{WARM}, to stock flex | 0.5": against(WARM, FLEX, ours=FORMERS),
        "Blocked, to PyTorch | 0.2": against(BLOCKED, TORCH),
        f"{COLD}, to PyTorch's load | 1": against(COLD, TORCH),
        "Sync save, to a direct write and fsync | 1.2": f"{median(sync['blocked']) / write:.2f}",
        "Extra memory of a sync save, to the state | 0.1": f"{sync['save_memory'] / size:.3f}",
        "Extra memory of a load, to the state | 0.1": f"{max(run['load_memory'] for run in sync['cold']) / size:.3f}",
        "Extra memory of async saves, to the state | 1": extra_memory(figures["async"]),
        "Extra memory of snapshots, to the state | 2": extra_memory(snapshot["every step"]),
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
    figure = Figure(figsize=(12, 5), layout="constrained")
    figure.suptitle(f"Seconds, for {_state_bytes(figures) / 1e9:.2f} GB of state. Bars are medians, and dots samples.")
    for axes, (title, group) in zip(figure.subplots(2, 2).flat, _samples(figures).items(), strict=True):
        names = sorted(group, key=lambda name: OURS not in name)
        colours = ["#1f77b4" if OURS in name else "#bbbbbb" for name in names]
        axes.barh(names, [median(group[name]) for name in names], color=colours)
        for name in names:
            axes.plot(group[name], [name] * len(group[name]), "k.", markersize=4)
        axes.set_title(title)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
