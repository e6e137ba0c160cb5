"""Every layout resumes exactly on itself, and reads the others' checkpoints.

`make test` moves each to and from one process, and from the layout before it. `make test-moves` does all pairs.
"""

import itertools
import os
from functools import partial

import pytest

from tests.kit import llms
from tests.kit.forks import in_new_process
from tests.kit.layouts import LAYOUTS, assert_exact, assert_moved, on_layout, train, whole

ONE = "one process"
if os.environ.get("EVERY_MOVE"):
    MOVES = list(itertools.permutations(LAYOUTS, 2))
else:
    others = [name for name in LAYOUTS if name != ONE]
    MOVES = [*((ONE, name) for name in others), *itertools.pairwise(others), *((name, ONE) for name in others)]
LLAMA = {"model": partial(llms.llama, **llms.FUSED, tie_word_embeddings=True)}
NOISY = {"model": partial(llms.gpt, dropout=0.1), "max_grad_norm": 0.5, "weight_decay": 0.1, "adam_epsilon": 1e-8}


def moves_to(folder, name, sources, layout):
    return {
        (source, name): train(folder / f"{source} to {name}", layout, folder / source, **LLAMA) for source in sources
    }


def first_visit(folder, name, sources, layout):
    """Each layout saves once in the foreground, and once in the background."""
    background = list(LAYOUTS).index(name) % 2 == 0
    noisy = NOISY | {"use_async_save": not background}
    return moves_to(folder, name, sources, layout) | {
        name: train(folder / name, layout, use_async_save=background, **LLAMA),
        (name, "noisy"): train(folder / f"{name}, noisy", layout, **noisy),
        (name, "resumed"): train(folder / f"{name}, resumed", layout, folder / f"{name}, noisy", **noisy),
    }


def visit_all(folder):
    found = {}
    for visit in (first_visit, moves_to):
        for name, layout in LAYOUTS.items():
            sources = [move[0] for move in MOVES if move[1] == name and move[0] in found and move not in found]
            if sources or visit is first_visit:
                found |= on_layout(layout, partial(visit, folder, name, sources))
    return found


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return in_new_process(visit_all, tmp_path_factory.mktemp("layouts"))


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_resumes_bit_for_bit_on_itself(found, name):
    assert_exact(found[name, "resumed"], found[name, "noisy"])


@pytest.mark.parametrize(("source", "target"), MOVES)
def test_a_checkpoint_moves(found, source, target):
    assert len(whole(found[source], 2)) == 5 * 14, "weights, two moments and two powers"
    assert_moved(found[source, target], found[source])
