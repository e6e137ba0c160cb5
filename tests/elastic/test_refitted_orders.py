"""However often the batches change inside an epoch, each position of its order reaches a step once."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_resume.core.batching import Batching
from paddle_resume.core.sample_orders import DefaultOrder, PaddleOrder, PretrainingOrder, rebuild_order
from paddle_resume.data.loader import ResumableLoader, inspect_loader, refit_epoch_end

pytestmark = pytest.mark.quick

SMALL = st.integers(1, 4)
BATCHINGS = st.builds(Batching, SMALL, SMALL, st.just(0), SMALL, st.booleans(), st.booleans())
ORDERS = st.integers(1, 150).flatmap(
    lambda size: st.sampled_from([DefaultOrder(size, 1, 0), PaddleOrder(size, size, 1), PretrainingOrder(size, 0)])
)


def batches_of(order, start, batching):
    """For each batch, the samples of each rank."""
    ranks = [replace(batching, rank=rank) for rank in range(batching.world_size)]
    starts = [start + batch * batching.width for batch in range(order.count(start, batching))]
    return [[order.indices(order.positions(at, rank)) for rank in ranks] for at in starts]


@given(ORDERS, st.lists(st.tuples(BATCHINGS, st.integers(0, 2)), max_size=3), BATCHINGS)
def test_each_sample_reaches_a_step_once(order, hops, last):
    everything, seen, start = order.indices(range(order.size)), [], 0
    for batching, steps in hops:
        order = rebuild_order(order.refit(start, batching).describe())
        steps = min(steps, (order.size - start) // batching.global_batch)
        taken = batches_of(order, start, batching)[: steps * batching.accumulation]
        seen += [index for batch in taken for part in batch for index in part]
        start += steps * batching.global_batch
    rest = batches_of(order.refit(start, last), start, last)
    seen += [index for batch in rest for part in batch for index in part]

    assert len(rest) % last.accumulation == 0
    assert seen[: order.size] == everything[: len(seen)]
    assert 0 <= (order.size - len(seen) if last.drop_last else len(seen) - order.size) < last.global_batch
    assert set(seen) <= set(everything)
    for batch in rest:
        (size,) = {len(part) for part in batch}
        assert size == last.batch_size if last.full_only else 0 < size <= last.batch_size


@given(st.integers(1, 60), SMALL)
def test_an_end_that_makes_a_step_as_it_is_gets_no_padding(size, batch_size):
    batching = Batching(batch_size)
    for order in (PaddleOrder(size, size, 1), PretrainingOrder(size, 0)):
        assert sum(len(batch[0]) for batch in batches_of(order.refit(0, batching), 0, batching)) == size


@given(st.integers(0, 12), SMALL)
def test_data_without_an_index_repeats_only_the_batches_of_its_last_step(count, accumulation):
    batching = Batching(1, accumulation=accumulation)
    batches = ({"n": n} for n in range(count))
    loader = ResumableLoader(batches, *inspect_loader(batches, batching, 0))
    loader.cursor = refit_epoch_end(loader.epoch_start(0), batching)
    loader.reopen()
    given_out = [batch.pop("n") for batch in loader]
    assert given_out[:count] == list(range(count))
    assert len(given_out) == -(-count // accumulation) * accumulation
    assert all(n // accumulation == count // accumulation for n in given_out[count:])
