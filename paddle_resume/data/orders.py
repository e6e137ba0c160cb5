"""Orders of an epoch that can be entered at any position. Pure arithmetic."""

import struct
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from paddle_resume.data.cursor import Batching

_ROUNDS = 8


@dataclass(frozen=True)
class Order:
    """`size` positions, each with a sample. Rank r takes the r-th slice of each run of `width` positions."""

    kind: ClassVar[str]
    size: int

    def index(self, position: int) -> int:
        """The sample at a position. Positions past the end wrap around."""
        raise NotImplementedError

    def count(self, start: int, batching: Batching) -> int:
        """How many batches each rank gets from `start` on."""
        whole, rest = divmod(max(self.size - start, 0), batching.width)
        return whole + bool(rest and not batching.drop_last)

    def positions(self, start: int, batching: Batching) -> range:
        """This rank's positions in the batch that begins at `start`."""
        first = start + batching.rank * batching.batch_size
        return range(first, first + batching.batch_size)

    def describe(self) -> dict[str, Any]:
        return {"kind": self.kind, **asdict(self)}


@dataclass(frozen=True)
class DefaultOrder(Order):
    """A permutation keyed by seed and epoch, in whole global batches, so that no step depends on the layout."""

    kind = "default"
    seed: int
    epoch: int

    @cached_property
    def _key(self) -> int:
        return xxhash.xxh3_64_intdigest(f"{self.seed} {self.epoch}".encode())

    def index(self, position: int) -> int:
        # A Feistel network permutes a power of four. Applying it until the value is in range permutes the range.
        half = max(((self.size - 1).bit_length() + 1) // 2, 3)
        mask = (1 << half) - 1
        value = position % self.size
        while True:
            left, right = value >> half, value & mask
            for turn in range(_ROUNDS):
                noise = xxhash.xxh3_64_intdigest(struct.pack("<QQ", turn, right), self._key)
                left, right = right, left ^ (noise >> 32 & mask)
            value = left << half | right
            if value < self.size:
                return value

    def count(self, start: int, batching: Batching) -> int:
        steps, rest = divmod(max(self.size - start, 0), batching.global_batch)
        return (steps + bool(rest and not batching.drop_last)) * batching.accumulation


@dataclass(frozen=True)
class PaddleOrder(Order):
    """That of paddle.io.DistributedBatchSampler, which pads to a multiple of its ranks and then shuffles."""

    kind = "paddle"
    length: int
    shuffle_seed: int | None

    @cached_property
    def _indices(self) -> NDArray[np.int64]:
        indices = np.arange(self.size) % self.length
        if self.shuffle_seed is not None:
            np.random.RandomState(self.shuffle_seed).shuffle(indices)
        return indices

    def index(self, position: int) -> int:
        return int(self._indices[position % self.size])

    def positions(self, start: int, batching: Batching) -> range:
        each = min(-(-(self.size - start) // batching.world_size), batching.batch_size)
        return range(start + batching.rank * each, start + (batching.rank + 1) * each)


@dataclass(frozen=True)
class PretrainingOrder(Order):
    """That of PaddleNLP's DistributedBatchSampler, which never shuffles."""

    kind = "pretraining"
    first: int

    def index(self, position: int) -> int:
        return self.first + position

    def positions(self, start: int, batching: Batching) -> range:
        # That sampler gives every rank all of a short last batch.
        return range(start, self.size) if start + batching.width > self.size else super().positions(start, batching)


ORDERS = {order.kind: order for order in (DefaultOrder, PaddleOrder, PretrainingOrder)}


def described(description: dict[str, Any]) -> Order:
    fields = dict(description)
    return ORDERS[fields.pop("kind")](**fields)
