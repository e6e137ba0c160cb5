"""The stock Trainer's default order, which a run keeps for good once it has gone on from a stock checkpoint."""

from collections.abc import Sized
from dataclasses import replace
from typing import Annotated

import msgspec

from paddle_resume.data.cursor import Batching
from paddle_resume.data.orders import DrawnOrder, Order, PaddleOrder
from paddle_resume.data.samplers import DefaultSampler

_Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 30)]


class Inherited(msgspec.Struct, frozen=True):
    """How the stock run read its data."""

    ranks: _Size  # that read different samples
    batch_size: _Size
    accumulation: _Size
    seed: Annotated[int, msgspec.Meta(ge=0, lt=2**32)] | None = None  # set if it was one process
    workers: bool = False

    def order(self, length: int, epoch: int) -> Order:
        if self.seed is not None:
            return DrawnOrder(length, self.seed, epoch, self.workers)
        return PaddleOrder(length, length, epoch).for_ranks(self.ranks, length)


class InheritedSampler(DefaultSampler):
    def __init__(self, dataset: Sized, batching: Batching, inherited: Inherited) -> None:
        super().__init__(dataset, batching, seed=0)
        self.inherited = inherited

    def order(self) -> Order:
        was, order = self.inherited, self.inherited.order(len(self.dataset), self.epoch)
        # The host accumulates over no more than an epoch.
        now = replace(self.batching, accumulation=min(self.batching.accumulation, order.count(0, self.batching) or 1))
        if (now.world_size, now.batch_size, now.accumulation) == (was.ranks, was.batch_size, was.accumulation):
            return order
        return order.refitted(0, now)
