"""The default order is a fair permutation, and a step's samples depend on no layout."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_resume.data.cursor import Batching
from paddle_resume.data.orders import DefaultOrder

pytestmark = pytest.mark.quick


@given(st.integers(1, 300), st.integers(), st.integers(0, 1000))
def test_an_epoch_is_a_permutation(size, seed, epoch):
    order = DefaultOrder(size, seed, epoch)
    assert sorted(map(order.index, range(size))) == list(range(size))


def test_it_needs_no_list_of_all_indices():
    order = DefaultOrder(10**15, 42, 0)
    indices = [order.index(position) for position in range(10**14, 10**14 + 1000)]
    assert len(set(indices)) == 1000
    assert {index // 10**14 for index in indices} == set(range(10))


def test_every_pair_of_samples_is_equally_likely_to_open_an_epoch():
    orders = (DefaultOrder(5, 42, epoch) for epoch in range(4000))
    counts = Counter((order.index(0), order.index(1)) for order in orders)
    # Chi-square with 19 degrees of freedom passes 44 once in a thousand times.
    assert len(counts) == 20
    assert sum((count - 200) ** 2 / 200 for count in counts.values()) < 44


def test_the_order_is_part_of_the_format():
    assert [DefaultOrder(1000, 42, 1).index(position) for position in range(6)] == [76, 237, 268, 793, 255, 948]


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
