"""The table of saved pieces and the census of held ones give back the pieces that went in."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from paddle_resume.core.geometry import first_coverage_fault
from paddle_resume.core.listings import Census, bundle_pieces, decode_listings, encode_bundle
from paddle_resume.core.pieces import Box, Piece
from paddle_resume.core.table import PieceTable, Stored

pytestmark = pytest.mark.quick

pieces = st.builds(
    Piece,
    section=st.sampled_from(["model", "optimizer", "state"]),
    name=st.sampled_from(["", "a", "b", "层"]),
    dtype=st.just("F32"),
    shape=st.just((4,)),
    slot=st.sampled_from(["", "moment1"]),
    boxes=st.sampled_from([(), (Box((2,), (2,)),)]),
    axis=st.just(0),
    span=st.sampled_from([None, (0, 1), (1, 2)]),
    expert=st.sampled_from([None, 0, 1]),
    rank=st.sampled_from([None, 3]),
    part=st.just(""),
)
rows = st.lists(st.builds(Stored, pieces, st.sampled_from("xyz"), st.integers(0, 2**62)), max_size=12)


@given(rows)
def test_a_table_holds_each_piece_with_its_file_and_offset(stored):
    table = PieceTable.of(stored)
    assert len(table) == len(stored)
    assert Counter(table) == Counter(stored)
    for section in ("model", "optimizer", "state"):
        inside = [each.piece for each in stored if each.piece.section == section]
        assert Counter(table.pieces(section)) == Counter(inside)
        assert Counter(table.keys(section)) == Counter({piece.key for piece in inside})
        assert Counter(table.names(section)) == Counter({piece.name for piece in inside})
        for key in table.keys(section):
            assert table.pieces_of(key) == [piece for piece in inside if piece.key == key]


@given(st.lists(rows, max_size=3))
def test_merged_tables_equal_the_table_of_all_their_pieces(parts):
    merged = PieceTable.merged(PieceTable.of(part).columns for part in parts)
    assert list(merged) == list(PieceTable.of(each for part in parts for each in part))


@given(
    st.lists(st.builds(Stored, pieces, st.sampled_from("xy"), st.integers(0, 8)), max_size=4),
    st.dictionaries(st.sampled_from("xy"), st.integers(0, 30)),
)
def test_a_table_finds_the_faults_that_a_look_at_each_piece_finds(stored, sizes):
    table = PieceTable.of(stored)
    outside = [each for each in stored if each.offset + each.piece.nbytes > sizes.get(each.file, -1)]
    assert table.first_outside(sizes) in (outside or [None])
    fault = first_coverage_fault(each.piece for each in stored if each.piece.rank is None)
    assert (table.coverage_fault() is None) == (fault is None)


@given(st.lists(st.lists(pieces, max_size=6), max_size=4), st.sets(st.sampled_from("ab")))
def test_a_census_lists_each_piece_once_and_keeps_only_the_expert_ranks_that_tell_experts_apart(held, known):
    sent = [list(map(encode_bundle, bundle_pieces(own, [False] * len(own))[0])) for own in held]
    everything = [piece for own in held for piece in own if piece.name != "层"]
    experts = Counter(name for name, _ in {(each.name, each.expert) for each in everything if each.expert is not None})
    ambiguous = known | {name for name, count in experts.items() if count > 1}
    named = {each if each.name in ambiguous else replace(each, expert=None) for each in everything}
    assert Counter(Census(decode_listings(sent), known).pieces(lambda name: name != "层")) == Counter(named)
