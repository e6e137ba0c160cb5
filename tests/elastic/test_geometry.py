"""Pieces that are cut in any way agree with numpy's slicing."""

import itertools
import tempfile
from collections import Counter
from math import prod
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_resume.core import geometry, teams
from paddle_resume.core.geometry import coverage_fault, move
from paddle_resume.core.pieces import Box, Cut, Piece, Place, cut_evenly
from paddle_resume.formats import checkpoint as reading
from paddle_resume.formats.checkpoint import Checkpoint
from tests.kit.stores import save

pytestmark = pytest.mark.quick

shapes = st.lists(st.integers(1, 6), min_size=1, max_size=4).map(tuple)


@st.composite
def cuts(draw, size):
    return list(itertools.pairwise(sorted({0, size, *draw(st.lists(st.integers(0, size), max_size=4))})))


@st.composite
def partitions(draw, shape):
    """Draw slabs along an axis, deal them to ranks as for a fused weight, and cut each rank's into flat ranges."""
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


def moved_out(data, piece):
    """Return the bytes of `piece`, taken by our transfers from the bytes of its whole tensor."""
    part = np.empty(piece.nbytes, np.uint8)
    for transfer in geometry.plan_transfers(piece.whole(), piece):
        move(transfer, data, part, piece.dtype)
    return part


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
def test_a_piece_comes_out_of_a_whole_array(data, shape):
    whole = numbered(shape)
    for piece in data.draw(partitions(shape)):
        assert moved_out(whole.reshape(-1).view(np.uint8), piece).tobytes() == cut_out(whole, piece).tobytes()


def test_columns_are_read_a_few_rows_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_STRIDED_BYTES", 4 * 2 * 30)
    whole = numbered((7, 5, 6))
    checkpoint = Checkpoint(save(tmp_path, 1, 1, [(Piece("model", "w", "I32", whole.shape), whole)]))
    piece = Piece("model", "w", "I32", whole.shape, boxes=(Box((0, 1, 2), (7, 3, 3)),))
    assert checkpoint.read(piece).tobytes() == whole[:, 1:4, 2:5].tobytes()


@given(st.lists(st.integers(1, 3), min_size=1, max_size=3), st.integers(1, 4), st.integers(1, 3), st.booleans())
def test_a_fused_weight_is_split_block_by_block(blocks, degree, unit, stacked):
    whole = numbered((6, sum(blocks) * degree * unit))
    rows = slice(2, 4) if stacked else slice(0, 6)
    parts = np.split(whole[rows], np.cumsum(blocks)[:-1] * degree * unit, axis=1)
    for rank in range(degree):
        local = np.concatenate([np.split(part, degree, axis=1)[rank] for part in parts], axis=1)
        place = Place("w", local.shape).cut(cut_evenly(1, local.shape[1], rank, degree, blocks))
        piece = place.cut(Cut(0, 6, ((rows.start, rows.stop),))).piece("model", "I32")
        assert moved_out(whole.reshape(-1).view(np.uint8), piece).tobytes() == local.tobytes()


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


@given(st.data(), shapes, st.integers(1, 200))
def test_a_team_reads_all_that_each_member_needs_in_order_and_by_one_reader(data, shape, limit):
    whole = numbered(shape)
    with tempfile.TemporaryDirectory() as run, mock.patch.object(teams, "_BATCH_BYTES", (limit, limit)):
        contents = [(piece, cut_out(whole, piece)) for piece in data.draw(partitions(shape))]
        checkpoint, wanted = Checkpoint(save(Path(run), 1, 1, contents)), data.draw(partitions(shape))
        needs = {at: [teams.Need(checkpoint.position(piece), piece) for piece in wanted[at::3]] for at in range(3)}
        [batches] = filter(None, teams.plan_team_reads(needs).values())
        found = dict.fromkeys(wanted, b"")
        for batch in batches:
            for part, read in zip(batch, checkpoint.read_all([part.piece for part in batch]), strict=True):
                piece = needs[part.member][part.need].piece
                assert 4 * part.start == len(found[piece])
                found[piece] += read.tobytes()
    assert found == {piece: cut_out(whole, piece).tobytes() for piece in wanted}


def test_a_team_is_the_ranks_that_share_saved_shards():
    assert [list(teams.team_of(rank, 4, 2)) for rank in range(4)] == [[0, 1], [0, 1], [2, 3], [2, 3]]
    assert [list(teams.team_of(1, *degrees)) for degrees in [(2, 2), (2, 4), (3, 2)]] == [[1], [1], [0, 1, 2]]
