"""The default sampler, and the samplers whose order we know."""

from collections.abc import Iterator, Sized
from dataclasses import replace
from typing import Any

import paddle

from paddle_resume import lineage
from paddle_resume.data.cursor import Batching
from paddle_resume.data.orders import DefaultOrder, Order, PaddleOrder, PretrainingOrder


class DefaultSampler(paddle.io.BatchSampler):
    """`DefaultOrder` as a batch sampler, for scripts that build their own loader on it."""

    def __init__(self, dataset: Sized, batching: Batching, seed: int) -> None:
        self.dataset = dataset
        self.batch_size = batching.batch_size
        self.drop_last = batching.drop_last
        self.nranks = batching.world_size
        self.local_rank = batching.rank
        self.shuffle = True
        self.batching = batching
        self.seed = seed
        self.epoch = 0

    def order(self) -> Order:
        return DefaultOrder(len(self.dataset), self.seed, self.epoch)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.order().count(0, self.batching)

    def __iter__(self) -> Iterator[list[int]]:
        order = self.order()
        self.epoch += 1
        for batch in range(len(self)):
            yield [order.index(position) for position in order.positions(batch * self.batching.width, self.batching)]


def in_order(dataset: Sized, batching: Batching) -> paddle.io.DistributedBatchSampler:
    return paddle.io.DistributedBatchSampler(
        dataset, batching.batch_size, batching.world_size, batching.rank, shuffle=False, drop_last=batching.drop_last
    )


def has_length(data: Any) -> bool:
    """Paddle's streams, and loaders over them, have a __len__ that raises."""
    try:
        len(data)
    except (TypeError, ValueError, RuntimeError):
        return False
    return True


def iterates_like(value: object, kind: type[Any] | str) -> bool:
    """Whether `value` is a `kind` that has not replaced the way it iterates. A host's class goes by its name."""
    base = lineage.ancestor(type(value), kind) if isinstance(kind, str) else kind
    return base is not None and isinstance(value, base) and type(value).__iter__ is base.__iter__


def known_order(sampler: Any) -> Order | None:
    """The order that `sampler` would give if it were iterated now."""
    if iterates_like(sampler, DefaultSampler):
        order: Order = sampler.order()
        return order
    if iterates_like(sampler, paddle.io.DistributedBatchSampler):
        return PaddleOrder(sampler.total_size, len(sampler.dataset), int(sampler.epoch) if sampler.shuffle else None)
    if iterates_like(sampler, "DistributedBatchSampler"):  # the host's, for pretraining
        return PretrainingOrder(max(sampler.total_size - sampler.consumed_samples, 0), sampler.consumed_samples)
    return None


def batching_of(sampler: Any, flags: Batching) -> Batching:
    """A known sampler's own settings win over the flags."""
    if known_order(sampler) is None:
        return flags
    return replace(
        flags,
        batch_size=sampler.batch_size,
        world_size=sampler.nranks,
        rank=sampler.local_rank,
        drop_last=sampler.drop_last,
    )


def forgets_epochs(sampler: Any) -> bool:
    """Whether an epoch of `sampler` depends on nothing but the global generators."""
    if not iterates_like(sampler, paddle.io.BatchSampler):
        return False
    inner = sampler.sampler
    shuffled = iterates_like(inner, paddle.io.RandomSampler) and inner.generator is None
    return shuffled or iterates_like(inner, paddle.io.SequenceSampler)


def set_epoch(loader: object, epoch: int) -> None:
    """The stock loop does this for Paddle's distributed sampler, or for PaddleFormers' own, and for no other."""
    sampler: Any = loader.batch_sampler if isinstance(loader, paddle.io.DataLoader) else None
    is_paddles = isinstance(sampler, paddle.io.DistributedBatchSampler | DefaultSampler)
    if is_paddles or lineage.is_a(sampler, "MappingBatchSampler"):
        sampler.set_epoch(epoch)
