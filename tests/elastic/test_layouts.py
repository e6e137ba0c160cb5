"""Every layout resumes exactly on itself, and reads the others' checkpoints.

`make test` runs a sample. `make test-long` runs the rest: it moves each layout to and from one process, and from the
layout before it. `make test-moves` does all pairs.
"""

import itertools
import os
from functools import partial
from unittest import mock

import paddle
import paddle.distributed as dist
import psutil
import pytest

from paddle_resume import ShardingIO
from paddle_resume.core.manifest import BLOCK_SIZE
from paddle_resume.state import transfer
from tests.kit import llms, runs
from tests.kit.forks import on_ranks
from tests.kit.layouts import LAYOUTS, assert_exact, assert_moved, on_layout, train, whole

ONE = "one process"
if os.environ.get("EVERY_MOVE"):
    MOVES = list(itertools.permutations(LAYOUTS, 2))
else:
    others = [name for name in LAYOUTS if name != ONE]
    MOVES = [*((ONE, name) for name in others), *itertools.pairwise(others), *((name, ONE) for name in others)]
# The sample has each way of cutting a tensor: by axis, into flat slices of state, by stage, and into flat weights.
SAMPLE = [ONE, "tensor", "split_param", "pipeline", "stage 3"]
SAMPLE_MOVES = list(itertools.pairwise([*SAMPLE, ONE]))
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


def visit_all(folder, names, moves):
    """Launch each layout at most twice: to save and to load from the layouts before it, then from those after it."""
    found = {}
    for visit in (first_visit, moves_to):
        for name in names:
            sources = [move[0] for move in moves if move[1] == name and move[0] in found and move not in found]
            if sources or visit is first_visit:
                found |= on_layout(LAYOUTS[name], partial(visit, folder, name, sources))
    return found


@pytest.fixture(scope="module")
def found(request, tmp_path_factory):
    """The results of just the layouts and the moves that the selected tests ask for."""
    items = (item for item in request.session.items if item.path == request.path and "found" in item.fixturenames)
    cases = [item.callspec.params for item in items]
    needed = {name for case in cases for name in case.values()}
    moves = [(case["source"], case["target"]) for case in cases if "source" in case]
    return visit_all(tmp_path_factory.mktemp("layouts"), [name for name in LAYOUTS if name in needed], moves)


def long_unless(is_in_sample, *values):
    return pytest.param(*values, marks=() if is_in_sample else pytest.mark.long)


@pytest.mark.parametrize("name", [long_unless(name in SAMPLE, name) for name in LAYOUTS])
def test_a_layout_resumes_bit_for_bit_on_itself(found, name):
    assert_exact(found[name, "resumed"], found[name, "noisy"])


@pytest.mark.parametrize(("source", "target"), [long_unless(move in SAMPLE_MOVES, *move) for move in MOVES])
def test_a_checkpoint_moves(found, source, target):
    assert len(whole(found[source], 2)) == 5 * 14, "weights, two moments and two powers"
    assert_moved(found[source, target], found[source])


def varied_model(seed):
    """Return a model with tensors of each size and type that travel differently from rank to rank."""
    paddle.seed(seed)
    model = paddle.nn.Sequential(*(paddle.nn.Linear(700, 700) for _ in range(12)))
    model[0].to(dtype="bfloat16")
    for dtype in ("int64", "bool", "float64"):
        model.register_buffer(f"of_{dtype}", paddle.randint(0, 2, [2_500_000]).astype(dtype))
    return model


def load_and_count(folder):
    dist.init_parallel_env()
    ShardingIO(varied_model(0)).save(folder, 1)
    model = varied_model(1 + dist.get_rank())
    before = psutil.Process().io_counters().read_chars
    with mock.patch.object(transfer, "broadcast"):  # sockets count as reads
        ShardingIO(model).load(folder, weights_only=True)
    read = psutil.Process().io_counters().read_chars - before
    ShardingIO(model).load(folder, weights_only=True)
    runs.assert_same_tensors(runs.weights_of(model), runs.weights_of(varied_model(0)))
    return read


@pytest.mark.long
def test_one_rank_reads_a_replica_and_passes_it_on(tmp_path):
    read = on_ranks(3, load_and_count, tmp_path)
    saved = sum(path.stat().st_size for path in tmp_path.glob("checkpoint-1/model-*"))
    assert saved <= sum(read) <= saved + 4 * BLOCK_SIZE, "two ranks may share the block at which their runs meet"
