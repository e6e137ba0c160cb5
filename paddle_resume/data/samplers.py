"""This module provides our own batch samplers, and recognises those of others whose order can be computed."""

from collections.abc import Iterator, Sized
from dataclasses import replace
from typing import Annotated, Any

import msgspec
import paddle

from paddle_resume import lineage
from paddle_resume.core.batching import Batching
from paddle_resume.core.sample_orders import DefaultOrder, DrawnOrder, Order, PaddleOrder, PretrainingOrder

_Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 30)]


class DefaultSampler(paddle.io.BatchSampler):
    """A batch sampler that gives the `DefaultOrder`. A script may build its own loader on it."""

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
        """Return the order of the present epoch."""
        return DefaultOrder(len(self.dataset), self.seed, self.epoch)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.order().count(0, self.batching)

    def __iter__(self) -> Iterator[list[int]]:
        order = self.order()
        self.epoch += 1
        for batch in range(len(self)):
            yield order.indices(order.positions(batch * self.batching.width, self.batching))


class StockSettings(msgspec.Struct, frozen=True):
    """The settings with which a stock run read its data. The field names are keys in checkpoints."""

    ranks: _Size  # those that read different samples
    batch_size: _Size
    accumulation: _Size
    seed: Annotated[int, msgspec.Meta(ge=0, lt=2**32)] | None = None  # set if the run was one process
    workers: bool = False
    by_host: bool = False  # PaddleFormers' samplers shuffle with Paddle's generator, so only they can give their order

    def order(self, length: int, epoch: int) -> Order:
        """Return the stock Trainer's default order for one epoch of a dataset of `length` samples."""
        if self.seed is not None:
            return DrawnOrder(length, self.seed, epoch, self.workers)
        return PaddleOrder(length, length, epoch).for_ranks(self.ranks, length)


class StockOrderSampler(DefaultSampler):
    """A batch sampler in the stock Trainer's default order, which a run keeps once it resumes a stock checkpoint."""

    def __init__(self, dataset: Sized, batching: Batching, stock: StockSettings) -> None:
        super().__init__(dataset, batching, seed=0)
        self.stock = stock

    def order(self) -> Order:
        was, order = self.stock, self.stock.order(len(self.dataset), self.epoch)
        # The host accumulates over no more than an epoch.
        now = replace(self.batching, accumulation=min(self.batching.accumulation, order.count(0, self.batching) or 1))
        if (now.world_size, now.batch_size, now.accumulation) == (was.ranks, was.batch_size, was.accumulation):
            return order
        return order.refit(0, now)


def make_sequential_sampler(dataset: Sized, batching: Batching) -> paddle.io.DistributedBatchSampler:
    """Return a batch sampler that does not shuffle."""
    return paddle.io.DistributedBatchSampler(
        dataset, batching.batch_size, batching.world_size, batching.rank, shuffle=False, drop_last=batching.drop_last
    )


def has_length(data: Any) -> bool:
    """Return True if `len` works. Paddle's streams, and loaders over them, have a `__len__` that raises."""
    try:
        len(data)
    except (TypeError, ValueError, RuntimeError):
        return False
    return True


def iterates_like(value: object, kind: type[Any] | str) -> bool:
    """Return True if `value` is a `kind` that does not override `__iter__`. Give a host's class by its name."""
    base = lineage.ancestor(type(value), kind) if isinstance(kind, str) else kind
    return base is not None and isinstance(value, base) and type(value).__iter__ is base.__iter__


def find_order(sampler: Any) -> Order | None:
    """Return the order that `sampler` would give if it were iterated now, or None if it cannot be computed."""
    if iterates_like(sampler, DefaultSampler):
        order: Order = sampler.order()
        return order
    if iterates_like(sampler, paddle.io.DistributedBatchSampler):
        return PaddleOrder(sampler.total_size, len(sampler.dataset), int(sampler.epoch) if sampler.shuffle else None)
    if iterates_like(sampler, "DistributedBatchSampler"):  # the host's, for pretraining
        return PretrainingOrder(max(sampler.total_size - sampler.consumed_samples, 0), sampler.consumed_samples)
    return None


def find_batching(sampler: Any, flags: Batching) -> Batching:
    """Return the batching that `sampler` uses. A known sampler's own settings win over the flags."""
    if find_order(sampler) is None:
        return flags
    return replace(
        flags,
        batch_size=sampler.batch_size,
        world_size=sampler.nranks,
        rank=sampler.local_rank,
        drop_last=sampler.drop_last,
    )


def forgets_epochs(sampler: Any) -> bool:
    """Return True if an epoch of `sampler` depends on nothing but the global generators."""
    if not iterates_like(sampler, paddle.io.BatchSampler):
        return False
    inner = sampler.sampler
    shuffled = iterates_like(inner, paddle.io.RandomSampler) and inner.generator is None
    return shuffled or iterates_like(inner, paddle.io.SequenceSampler)


def set_epoch(loader: object, epoch: int) -> None:
    """Tell the loader's sampler the epoch, but only if it is of a kind that the stock loop tells."""
    sampler: Any = loader.batch_sampler if isinstance(loader, paddle.io.DataLoader) else None
    is_paddles = isinstance(sampler, paddle.io.DistributedBatchSampler | DefaultSampler)
    if is_paddles or lineage.is_a(sampler, "MappingBatchSampler"):
        sampler.set_epoch(epoch)
