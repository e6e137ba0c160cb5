"""Which random streams a rank goes on with after a load."""

from collections.abc import Callable
from typing import Any

from paddle_resume.core.layout import Layout
from paddle_resume.distributed import ranks
from paddle_resume.state import rng, topology


def restore(states: rng.States, step: int, saved: Layout, layout: Layout, differed: Callable[[str], bool]) -> None:
    """Collective. `states` are this rank's own if `keeps_streams`, and otherwise those of rank 0."""
    live = rng.capture()
    # For instance, the run has moved to another kind of device.
    seeds = dict.fromkeys(live.keys() - states.keys(), ranks.rank())
    if not keeps_streams(saved, layout):
        leaders = _leaders(live)
        seeds = {name: leader for name in live | states if (leader := leaders.get(name, ranks.rank())) or name in seeds}
    elif saved.world_size < layout.world_size:
        digests = ranks.gather({name: rng.digest(live[name]) for name in rng.OFTEN_SHARED})
        if ranks.rank() >= saved.world_size:
            alike = (name for name in rng.OFTEN_SHARED if all(each[name] == digests[0][name] for each in digests))
            shared = {name for name in alike if not differed(name)}
            seeds = dict.fromkeys((live.keys() | states.keys()) - shared, ranks.rank())
    base = rng.digest(states)
    fresh: rng.States = {}
    for name, rank in seeds.items():
        fresh |= rng.derive([name], rng.mix(base, step, rank))
    rng.restore(states | fresh)


def keeps_streams(saved: Layout, layout: Layout) -> bool:
    """Whether a rank's saved streams still suit the rank of that number."""
    return saved.seats == layout.seats or not (saved.splits_model or layout.splits_model)


def _leaders(live: rng.States) -> dict[str, int]:
    """For each generator, the lowest rank whose stream this one must share, going by how the script seeded them.

    Tensor parallel needs the same dropout masks on replicated activations, and other ones on split activations.
    """
    marks: dict[str, Any] = {
        name: rng.digest(state) if name in rng.OFTEN_SHARED else state[0] for name, state in live.items()
    }
    everyone = ranks.gather(marks)
    return {
        name: next(
            rank
            for rank in (range(len(everyone)) if name in rng.OFTEN_SHARED else topology.tensor_peers())
            if everyone[rank].get(name) == mark
        )
        for name, mark in marks.items()
    }
