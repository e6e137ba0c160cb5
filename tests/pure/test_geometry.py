"""Pieces, cut any way at all, against numpy's slicing."""

import itertools
import tempfile
from collections import Counter
from math import prod
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_resume import SaveError
from paddle_resume.plan.geometry import coverage_fault
from paddle_resume.plan.pieces import Box, Piece
from paddle_resume.plan.reads import misfits
from paddle_resume.plan.writes import Listing, choose_copies, plan_writes
from paddle_resume.store.checkpoint import Checkpoint
from tests.kit.stores import save

shapes = st.lists(st.integers(1, 6), min_size=1, max_size=4).map(tuple)


@st.composite
def cuts(draw, size):
    return list(itertools.pairwise(sorted({0, size, *draw(st.lists(st.integers(0, size), max_size=4))})))


@st.composite
def partitions(draw, shape):
    """Slabs along an axis, dealt to ranks as fused weights are, and each rank's cut into flat ranges."""
    axis = draw(st.integers(0, len(shape) - 1))
    slabs = draw(st.permutations(draw(cuts(shape[axis]))))
    ranks = draw(st.integers(1, len(slabs)))
    pieces = []
    for rank in range(ranks):
        boxes = tuple(
            Box(tuple(a * (i == axis) for i in range(len(shape))), (*shape[:axis], b - a, *shape[axis + 1 :]))
            for a, b in slabs[rank::ranks]
        )
        size = sum(prod(box.shape) for box in boxes)
        pieces += [Piece("model", "w", "I32", shape, boxes=boxes, axis=axis, span=span) for span in draw(cuts(size))]
    return pieces


def cut_out(whole, piece):
    parts = [whole[tuple(slice(a, a + n) for a, n in zip(box.offset, box.shape, strict=True))] for box in piece.boxes]
    return np.concatenate(parts, piece.axis).reshape(-1)[slice(*piece.span)]


def numbered(shape):
    return np.arange(prod(shape), dtype=np.int32).reshape(shape)


@given(st.data(), shapes)
def test_any_cut_loads_from_any_other(data, shape):
    whole = numbered(shape)
    with tempfile.TemporaryDirectory() as run:
        contents = [(piece, cut_out(whole, piece)) for piece in data.draw(partitions(shape))]
        checkpoint = Checkpoint(save(Path(run), 1, 1, contents))
        assert checkpoint.read(Piece("model", "w", "I32", shape)).tobytes() == whole.tobytes()
        for piece in data.draw(partitions(shape)):
            assert checkpoint.read(piece).tobytes() == cut_out(whole, piece).tobytes()


@given(st.data(), shapes)
def test_coverage_is_accepted_just_if_every_element_is_held_once(data, shape):
    first, second = data.draw(partitions(shape)), data.draw(partitions(shape))
    pieces = first[data.draw(st.integers(0, 1)) :] + data.draw(st.lists(st.sampled_from(first + second), max_size=1))
    if pieces:
        held = Counter(np.concatenate([cut_out(numbered(shape), piece) for piece in pieces]).tolist())
        assert (coverage_fault(pieces) is None) == (held == Counter(range(prod(shape))))


def test_an_overlap_that_makes_up_for_a_gap_is_found():
    assert "overlap" in coverage_fault([Piece("model", "w", "F32", (2, 3), span=span) for span in [(0, 3), (2, 5)]])


@pytest.mark.parametrize(
    "fields",
    [
        {"dtype": "F128"},
        {"shape": (-1, 2)},
        {"shape": (1,) * 17},
        {"span": (0, 7)},
        {"span": (3, 2)},
        {"boxes": (Box((1, 0), (2, 3)),)},
        {"boxes": (Box((0,), (2,)),)},
        {"boxes": (Box((0, 0), (1, 3)), Box((1, 0), (1, 2)))},
        {"boxes": (Box((0, 0), (1, 3)),), "axis": 2},
    ],
    ids=str,
)
def test_an_impossible_piece_cannot_be_made(fields):
    with pytest.raises(ValueError, match="w"):
        Piece(**{"section": "model", "name": "w", "dtype": "F32", "shape": (2, 3)} | fields)


def piece(name, size=1, **fields):
    return Piece("model", str(name), "U8", (size,), **fields)


@given(st.lists(st.tuples(st.integers(1, 100), st.sets(st.integers(0, 3), min_size=1)), max_size=30))
def test_each_piece_is_written_once_by_a_rank_that_holds_it(tensors):
    held = [[piece(name, size) for name, (size, ranks) in enumerate(tensors) if rank in ranks] for rank in range(4)]
    shares = plan_writes([Listing(tuple(pieces)) for pieces in held])
    written = [(held[rank][at], stored) for rank, share in enumerate(shares) for at, stored in share.writes.items()]
    assert all(live == stored for live, stored in written)
    assert sorted(int(stored.name) for _, stored in written) == list(range(len(tensors)))


@given(st.lists(st.integers(1, 100), min_size=1, max_size=40), st.integers(1, 5))
def test_replicas_are_balanced_to_within_one_tensor(sizes, ranks):
    shares = plan_writes([Listing(tuple(itertools.starmap(piece, enumerate(sizes))))] * ranks)
    loads = [sum(stored.nbytes for stored in share.writes.values()) for share in shares]
    assert max(loads) - min(loads) <= max(sizes)


def test_an_expert_keeps_its_rank_only_where_its_name_is_not_enough():
    listings = [
        Listing((piece("local", expert=rank % 2), piece(f"no{rank % 2}", expert=rank % 2))) for rank in range(4)
    ]
    stored = [stored for share in plan_writes(listings) for stored in share.writes.values()]
    assert sorted(str(each.key) for each in stored) == ["local@expert0", "local@expert1", "no0", "no1"]
    assert "expert-parallel degree" in misfits(stored, [*stored, piece("local", expert=2)])[-1]


@pytest.mark.parametrize("other", [piece("w", 5), piece("w", 4, span=(0, 2))])
def test_ranks_that_disagree_on_a_tensor_cannot_save(other):
    with pytest.raises(SaveError, match=r"\bw\b"):
        plan_writes([Listing((piece("w", 4),)), Listing((other,))])


@given(st.data(), st.lists(st.sampled_from([None, 0, 1, 2]), min_size=1, max_size=5))
def test_every_rank_can_get_its_own_value_back_and_the_common_one_is_written_once(data, values):
    holders = [rank for rank, value in enumerate(values) if value is not None]
    digests = [{} if value is None else {"x": value} for value in values]
    preferred = {"x": data.draw(st.sampled_from(holders))} if holders else {}
    written = [(own, values[rank]) for rank in holders for own in choose_copies(digests, rank, preferred).values()]
    assert [value for own, value in written if own is None] == [values[rank] for rank in holders[:1]]
    assert [dict(written).get(rank, dict(written)[None]) for rank in holders] == [values[rank] for rank in holders]
    assert len(written) == bool(holders) + sum(values[rank] != values[holders[0]] for rank in holders)
