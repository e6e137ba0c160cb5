"""The plans say who writes and who reads each piece, and which saved tensor fills which needed one."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_resume import SaveError
from paddle_resume.core.listings import bundle_pieces, decode_listings, encode_bundle
from paddle_resume.core.pieces import Piece
from paddle_resume.core.reads import SavedTensors, assign_readers
from paddle_resume.core.writes import copies_to_write, plan_writes

pytestmark = pytest.mark.quick


def piece(name, size=1, dtype="U8", slot="", **fields):
    return Piece("optimizer" if slot else "model", str(name), dtype, (size,), slot, **fields)


def plan(held, drifts=lambda piece: False, node_of=lambda rank: None):
    """Return each rank's pieces in the order of its listing, and its share. The listings go through the encoding."""
    own = [bundle_pieces(pieces, list(map(drifts, pieces))) for pieces in held]
    everyone = decode_listings([list(map(encode_bundle, listing)) for listing, _ in own])
    ordered = [[pieces[at] for at in order] for pieces, (_, order) in zip(held, own, strict=True)]
    return ordered, [plan_writes(everyone, rank, node_of(rank)) for rank in range(len(held))]


sizes_and_holders = st.lists(st.tuples(st.integers(1, 100), st.sets(st.integers(0, 3), min_size=1)), max_size=30)


def pieces_by_rank(tensors):
    return [[piece(name, size) for name, (size, ranks) in enumerate(tensors) if rank in ranks] for rank in range(4)]


@given(sizes_and_holders)
def test_each_piece_is_written_once_by_a_rank_that_holds_it(tensors):
    held, shares = plan(pieces_by_rank(tensors))
    written = [(held[rank][at], stored) for rank, share in enumerate(shares) for at, stored in share.writes.items()]
    assert all(live == stored for live, stored in written)
    assert sorted(int(stored.name) for _, stored in written) == list(range(len(tensors)))


@given(sizes_and_holders, st.lists(st.integers(0, 2), min_size=4, max_size=4))
def test_each_node_writes_one_copy_of_all_that_its_ranks_hold(tensors, disks):
    def node_of(rank):
        return [other for other in range(4) if disks[other] == disks[rank]]

    held, shares = plan(pieces_by_rank(tensors), node_of=node_of)
    for rank, share in enumerate(shares):
        assert all(held[rank][at] == stored for at, stored in share.writes.items())
        written = sorted(int(stored.name) for mate in node_of(rank) for stored in shares[mate].writes.values())
        assert written == [name for name, (_, holders) in enumerate(tensors) if holders.intersection(node_of(rank))]
        assert share.totals.total() == len(tensors)


@given(sizes_and_holders)
def test_all_holders_of_what_may_drift_compare_it_with_the_lowest_ranks_copy(tensors):
    held, shares = plan(pieces_by_rank(tensors), drifts=lambda piece: piece.nbytes % 2 == 1)
    for rank, share in enumerate(shares):
        replicas = {name for name, (size, ranks) in enumerate(tensors) if size % 2 and rank in ranks and len(ranks) > 1}
        assert {int(held[rank][at].name) for at in share.compares} == replicas
        for at, (stored, first, writer) in share.compares.items():
            assert stored == held[rank][at] == held[first.rank][first.position] == held[writer.rank][writer.position]
            assert first.rank == min(tensors[int(stored.name)][1])


@given(st.lists(st.integers(1, 100), min_size=1, max_size=40), st.integers(1, 5))
def test_replicas_are_balanced_to_within_one_tensor(sizes, ranks):
    _, shares = plan([[piece(name, size) for name, size in enumerate(sizes)]] * ranks)
    loads = [sum(stored.nbytes for stored in share.writes.values()) for share in shares]
    assert max(loads) - min(loads) <= max(sizes)


def test_an_expert_keeps_its_rank_only_where_its_name_is_not_enough():
    _, shares = plan([[piece("local", expert=rank % 2), piece(f"no{rank % 2}", expert=rank % 2)] for rank in range(4)])
    stored = [stored for share in shares for stored in share.writes.values()]
    assert sorted(str(each.key) for each in stored) == ["local@expert0", "local@expert1", "no0", "no1"]
    misfit = SavedTensors(stored).misfit([*stored, piece("local", expert=2)], "model")
    assert misfit.of_shards
    assert "expert-parallel degree" in misfit.lines()[-1]


@pytest.mark.parametrize("other", [piece("w", 5), piece("w", 4, span=(0, 2))])
def test_ranks_that_disagree_on_a_tensor_cannot_save(other):
    with pytest.raises(SaveError, match=r"\bw\b"):
        plan([[piece("w", 4)], [other]])


@given(st.data(), st.dictionaries(st.integers(0, 4), st.integers(0, 2), min_size=1))
def test_every_rank_can_get_its_own_value_back_and_the_common_one_is_written_once(data, values):
    first, writer = min(values.items()), data.draw(st.sampled_from(sorted(values.items())))
    written = [(own, value) for rank, value in values.items() for own in copies_to_write(rank, value, first, writer)]
    assert [value for own, value in written if own is None] == [first[1]]
    assert {rank: dict(written).get(rank, first[1]) for rank in values} == values
    assert len(written) == 1 + sum(value != first[1] for value in values.values())


@given(st.lists(st.integers(0, 100), min_size=1, max_size=40), st.integers(1, 6))
def test_each_reader_of_replicas_gets_one_even_run(sizes, count):
    chosen = assign_readers(sizes, count)
    assert chosen == sorted(chosen)
    assert set(chosen) <= set(range(count))
    assert np.bincount(chosen, sizes).max() <= sum(sizes) / count + max(sizes)


FULL, HALF, MASTER = piece("w", 4, "F32"), piece("w", 4, "BF16"), piece("w", 4, "F32", "master")


@pytest.mark.parametrize(
    ("saved", "needed", "source"),
    [
        ([HALF, MASTER], HALF, HALF),
        ([HALF, MASTER], MASTER, MASTER),
        ([HALF, MASTER], FULL, MASTER),
        ([HALF, MASTER], piece("w", 4, "F16"), MASTER),
        ([FULL], HALF, FULL),
        ([FULL], MASTER, FULL),
        ([HALF], FULL, HALF),
    ],
)
def test_a_change_of_precision_starts_from_the_most_precise_copy(saved, needed, source):
    assert SavedTensors(saved).source(needed) == source


def test_a_master_weight_is_surplus_only_if_its_precision_would_be_lost():
    saved = SavedTensors([HALF, MASTER])
    assert not saved.misfit([FULL], "optimizer")
    assert saved.misfit([HALF], "optimizer").surplus == [MASTER.key]
    assert saved.misfit([piece("w", 4, "I32")], "model").changed
