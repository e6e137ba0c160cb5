"""The default order is a fair permutation, and a step's samples depend on no layout."""

import struct
from collections import Counter

import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from paddle_resume.core.batching import Batching
from paddle_resume.core.sample_orders import DefaultOrder

pytestmark = pytest.mark.quick


@given(st.integers(1, 300), st.integers(), st.integers(0, 1000))
def test_an_epoch_is_a_permutation(size, seed, epoch):
    order = DefaultOrder(size, seed, epoch)
    assert sorted(order.indices(range(size))) == list(range(size))


def test_it_needs_no_list_of_all_indices():
    order = DefaultOrder(10**15, 42, 0)
    indices = order.indices(range(10**14, 10**14 + 1000))
    assert len(set(indices)) == 1000
    assert {index // 10**14 for index in indices} == set(range(10))


def test_every_pair_of_samples_is_equally_likely_to_open_an_epoch():
    orders = (DefaultOrder(5, 42, epoch) for epoch in range(4000))
    counts = Counter(tuple(order.indices(range(2))) for order in orders)
    # Chi-square with 19 degrees of freedom passes 44 once in a thousand times.
    assert len(counts) == 20
    assert sum((count - 200) ** 2 / 200 for count in counts.values()) < 44


def test_the_order_is_part_of_the_format():
    assert DefaultOrder(1000, 42, 1).indices(range(6)) == [76, 237, 268, 793, 255, 948]


def permute(position, size, seed, epoch):
    """The default order's definition, for one position and in Python's integers."""
    key, half = xxhash.xxh3_64_intdigest(f"{seed} {epoch}".encode()), max(((size - 1).bit_length() + 1) // 2, 3)
    value = position % size
    while True:
        left, right = divmod(value, 2**half)
        for turn in range(8):
            noise = xxhash.xxh3_64_intdigest(struct.pack("<QQ", turn, right), key) >> 32
            left, right = right, left ^ noise % 2**half
        if (value := left * 2**half + right) < size:
            return value


@pytest.mark.parametrize("size", [1, 64, 65, 2**28, 2**28 + 1, 2**53 + 1, 2**63 - 1])
def test_a_batch_has_the_samples_of_its_positions_at_any_size(size):
    order = DefaultOrder(size, 7, 2)
    for positions in (range(0), range(size // 2, size // 2 + 1), range(max(size - 50, 0), size + 50)):
        assert order.indices(positions) == [permute(position, size, 7, 2) for position in positions]


@given(st.integers(1, 100), st.integers(0, 100), st.booleans(), st.tuples(*[st.integers(1, 3)] * 3))
def test_steps_are_consecutive_whole_global_batches_from_any_start(size, start, drop_last, factors):
    order, (batch_size, ranks, accumulation) = DefaultOrder(size, 0, 0), factors
    batchings = [Batching(batch_size, ranks, rank, accumulation, drop_last) for rank in range(ranks)]
    dealt = [
        position
        for batch in range(order.count(start, batchings[0]))
        for batching in batchings
        for position in order.positions(start + batch * batch_size * ranks, batching)
    ]
    step, left = batch_size * ranks * accumulation, max(size - start, 0)
    assert dealt == list(range(start, start + len(dealt)))
    assert len(dealt) % step == 0
    assert 0 <= (left - len(dealt) if drop_last else len(dealt) - left) < step
