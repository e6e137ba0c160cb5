"""The orders that we compute for known samplers equal what those samplers give."""

import paddle
from hypothesis import given
from hypothesis import strategies as st
from paddlenlp.utils.batch_sampler import DistributedBatchSampler as PretrainingSampler

from paddle_resume.core.batching import Batching
from paddle_resume.core.sample_orders import rebuild_order
from paddle_resume.data.samplers import DefaultSampler, find_batching, find_order


@given(st.data(), st.integers(1, 60), st.integers(1, 5), st.integers(1, 4), st.booleans(), st.booleans())
def test_a_known_order_gives_the_samplers_batches(data, length, size, ranks, shuffle, drop_last):
    rank = data.draw(st.integers(0, ranks - 1))
    options = {"num_replicas": ranks, "rank": rank, "shuffle": shuffle, "drop_last": drop_last}
    samplers = [
        paddle.io.DistributedBatchSampler(range(length), size, **options),
        PretrainingSampler(range(length), size, **options),
        DefaultSampler(range(length), Batching(size, ranks, rank, drop_last=drop_last), seed=3),
    ]
    for sampler in samplers:
        sampler.set_epoch(data.draw(st.integers(0, 5)))
    samplers[1].consumed_samples = ranks * data.draw(st.integers(0, 4))
    for sampler in samplers:
        order, batching = rebuild_order(find_order(sampler).describe()), find_batching(sampler, Batching(1))
        starts = [batch * size * ranks for batch in range(order.count(0, batching))]
        assert [order.indices(order.positions(start, batching)) for start in starts] == list(sampler)


def test_a_subclass_that_iterates_in_its_own_way_is_not_known():
    class Reversed(paddle.io.DistributedBatchSampler):
        def __iter__(self):
            return reversed(list(super().__iter__()))

    assert find_order(Reversed(range(8), 2)) is None
