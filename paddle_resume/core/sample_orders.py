"""This module computes sample orders that can be entered at any position, without iterating a sampler.

Checkpoints hold an order as its `kind` and its fields, so those names are keys on disk.
"""

import struct
import sys
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from paddle_resume.core.batching import Batching

_ROUNDS = 8
_TABLE_BITS = 14  # enough for 2**28 samples; larger tables would delay an epoch's first batch


@dataclass(frozen=True)
class Order:
    """One epoch as `size` positions, each of which holds a sample.

    Rank r takes the r-th slice of each run of `Batching.width` positions.
    """

    kind: ClassVar[str]
    size: int
    # If set, the last global batch is filled from the epoch's start, or dropped, whatever the sampler would do.
    whole_steps: bool = field(default=False, kw_only=True)

    def indices(self, positions: range) -> list[int]:
        """Return the index of the sample at each position. Positions past the end wrap around."""
        raise NotImplementedError

    def count(self, start: int, batching: Batching) -> int:
        """Return how many batches each rank gets from `start` on."""
        unit = batching.accumulation if self.whole_steps else 1
        whole, rest = divmod(max(self.size - start, 0), batching.width * unit)
        return (whole + bool(rest and not batching.drop_last)) * unit

    def positions(self, start: int, batching: Batching) -> range:
        """Return this rank's positions in the batch that begins at `start`."""
        if start + batching.width > self.size and not self.whole_steps:
            return self._deal_short_batch(start, batching)
        first = start + batching.rank * batching.batch_size
        return range(first, first + batching.batch_size)

    def _deal_short_batch(self, start: int, batching: Batching) -> range:
        each = -(-(self.size - start) // batching.world_size)
        return range(start + batching.rank * each, start + (batching.rank + 1) * each)

    def refit(self, start: int, batching: Batching) -> "Order":
        """Return the order in which to finish the epoch from `start` with another global batch."""
        own = replace(self, whole_steps=False)
        batches = own.count(start, batching)
        if batches % batching.accumulation:
            return replace(self, whole_steps=True)
        last = start + (batches - 1) * batching.width
        is_short = batches > 0 and last + batching.width > self.size
        # PaddleNLP's sampler would give each rank all of a short batch, which may not even fit into memory.
        is_shared = len(own.positions(last, batching)) * batching.world_size >= self.size - last + batching.world_size
        return replace(self, whole_steps=is_short and (is_shared or batching.full_only))

    def for_ranks(self, world_size: int, length: int) -> "Order":
        """Return the order that the same sampler gives `world_size` ranks, from a dataset of `length` samples."""
        return self

    def describe(self) -> dict[str, Any]:
        """Return the plain values from which `rebuild_order` makes this order again."""
        return {"kind": self.kind, **asdict(self)}


@dataclass(frozen=True)
class DefaultOrder(Order):
    """A permutation keyed by seed and epoch, in whole global batches, so that no step depends on the layout."""

    kind = "default"
    seed: int
    epoch: int
    whole_steps: bool = field(default=True, kw_only=True)

    @cached_property
    def _key(self) -> int:
        return xxhash.xxh3_64_intdigest(f"{self.seed} {self.epoch}".encode())

    @property
    def _half(self) -> int:
        """The number of bits in each half of a value."""
        return max(((self.size - 1).bit_length() + 1) // 2, 3)

    def _compute_noise(self, turn: int, halves: Iterable[int]) -> NDArray[np.uint64]:
        key, mask = self._key, (1 << self._half) - 1
        hashes = (xxhash.xxh3_64_intdigest(struct.pack("<QQ", turn, each), key) for each in halves)
        return np.array([each >> 32 & mask for each in hashes], np.uint64)

    @cached_property
    def _tables(self) -> list[NDArray[np.uint64]]:
        """Each round's noise for every value of a half, or nothing if a half has too many values."""
        if self._half > _TABLE_BITS:
            return []
        return [self._compute_noise(turn, range(1 << self._half)) for turn in range(_ROUNDS)]

    def indices(self, positions: range) -> list[int]:
        # A Feistel network permutes a power of four. Applying it until the value is in range permutes the range.
        size, base, tables = np.uint64(self.size), np.uint64(1 << self._half), self._tables
        values = np.arange(positions.start, positions.stop, dtype=np.uint64) % size
        pending = np.arange(len(values))
        while len(pending):
            left, right = np.divmod(values[pending], base)
            for turn in range(_ROUNDS):
                left, right = right, left ^ (tables[turn][right] if tables else self._compute_noise(turn, right))
            values[pending] = permuted = left * base + right
            pending = pending[permuted >= size]
        indices: list[int] = values.tolist()
        return indices

    def refit(self, start: int, batching: Batching) -> Order:
        return self


@dataclass(frozen=True)
class PaddleOrder(Order):
    """The order of paddle.io.DistributedBatchSampler, which pads to a multiple of its ranks and then shuffles."""

    kind = "paddle"
    length: int
    shuffle_seed: int | None

    @cached_property
    def _indices(self) -> NDArray[np.int64]:
        indices = np.arange(self.size) % self.length
        if self.shuffle_seed is not None:
            np.random.RandomState(self.shuffle_seed).shuffle(indices)
        return indices

    def indices(self, positions: range) -> list[int]:
        return [int(self._indices[position % self.size]) for position in positions]

    def for_ranks(self, world_size: int, length: int) -> Order:
        return replace(self, size=-(-length // world_size) * world_size)


@dataclass(frozen=True)
class DrawnOrder(Order):
    """The order of the stock Trainer in one process, if nothing else draws from numpy's seeded generator."""

    kind = "drawn"
    seed: int
    epoch: int
    workers: bool  # starting a loader's workers draws their seed

    def shuffled(self) -> tuple[NDArray[np.int64], np.random.RandomState]:
        """Return the epoch's indices, and the generator as shuffling them leaves it."""
        generator, indices = np.random.RandomState(self.seed), np.arange(self.size)
        for _ in range(self.epoch + 1):
            if self.workers:
                generator.randint(0, sys.maxsize)
            indices = generator.permutation(self.size)
        return indices, generator

    @cached_property
    def _indices(self) -> NDArray[np.int64]:
        return self.shuffled()[0]

    def indices(self, positions: range) -> list[int]:
        return [int(self._indices[position % self.size]) for position in positions]


@dataclass(frozen=True)
class PretrainingOrder(Order):
    """The order of PaddleNLP's DistributedBatchSampler, which never shuffles."""

    kind = "pretraining"
    first: int

    def indices(self, positions: range) -> list[int]:
        return [self.first + position % self.size for position in positions]

    def _deal_short_batch(self, start: int, batching: Batching) -> range:
        # That sampler gives every rank the whole of a short batch.
        return range(start, self.size)

    def for_ranks(self, world_size: int, length: int) -> Order:
        return replace(self, size=max(length // world_size * world_size - self.first, 0))


ORDERS = {order.kind: order for order in (DefaultOrder, PaddleOrder, DrawnOrder, PretrainingOrder)}


def rebuild_order(description: dict[str, Any]) -> Order:
    """Return the order that `Order.describe` described."""
    fields = dict(description)
    return ORDERS[fields.pop("kind")](**fields)
