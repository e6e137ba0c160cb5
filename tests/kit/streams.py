"""Streams as scripts write them. The state_dict of most leaves something out."""

import os
import random

import datasets
import paddle
import pyarrow

from tests.kit.data import sample

READS = []  # kept outside the streams, since a resume undoes what its trials do to them


def table(length=60, shards=2, first=0):
    rows = datasets.Dataset(pyarrow.table({"index": range(first, first + length)}))
    return rows.to_iterable_dataset(num_shards=shards)


class Rows(paddle.io.IterableDataset):
    """The wrapper that the Trainer needs around a stream of `datasets`."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        for row in self.rows:
            READS.append(row["index"])
            yield sample(row["index"])

    def state_dict(self):
        return self.rows.state_dict()

    def load_state_dict(self, state):
        self.rows.load_state_dict(state)


class Looped(Rows):
    def __iter__(self):
        while True:
            yield from super().__iter__()


class LoopedByEpoch(Rows):
    def __iter__(self):
        while True:
            yield from super().__iter__()
            self.rows.set_epoch(self.rows.epoch + 1)


class Counted(paddle.io.IterableDataset):
    """Its state is complete. Each worker reads other samples."""

    def __init__(self, length=60, first=0):
        self.length, self.first, self.position = length, first, 0

    def indices(self):
        worker = paddle.io.get_worker_info()
        while self.position < self.length:
            self.position += 1
            READS.append(self.position)
            yield self.first + self.position - 1 + (1000 * worker.id if worker else 0)
        self.position = 0

    def __iter__(self):
        return map(sample, self.indices())

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Packer(Counted):
    """The document that did not fit waits in an attribute, even into the next epoch."""

    def __init__(self, length=120):
        super().__init__(length)
        self.pack = []

    def __iter__(self):
        for index in self.indices():
            if sum(2 + each % 5 for each in [*self.pack, index]) > 10:
                full, self.pack = self.pack, [index]
                yield sample(sum(full))
            else:
                self.pack.append(index)


class Buffered(Counted):
    """Neither its shuffle buffer nor its generator is in its state."""

    def __init__(self, length=60):
        super().__init__(length)
        self.rng = random.Random(5)

    def __iter__(self):
        buffer = []
        for index in self.indices():
            buffer.append(index)
            if len(buffer) > 6:
                yield sample(buffer.pop(self.rng.randrange(len(buffer))))
        yield from map(sample, buffer)


class Unseeded(Counted):
    """It draws its own seed, so that nothing but its state leads back."""

    def __init__(self, seed=None):
        super().__init__(first=int.from_bytes(os.urandom(3), "big") if seed is None else seed)

    def state_dict(self):
        return super().state_dict() | {"first": self.first}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.first = state["first"]


def shifted(batch):
    return {"index": [index + 1 for index in batch["index"]]}


HUGGING_FACE = {
    "plain": lambda: Rows(table()),
    "shuffle": lambda: Rows(table().shuffle(seed=1, buffer_size=9)),
    "map": lambda: Rows(table().map(shifted, batched=True, batch_size=7)),
    "filter": lambda: Rows(table(90).filter(lambda row: row["index"] % 3)),
    "interleave": lambda: Rows(datasets.interleave_datasets([table(), table(first=100)], [0.7, 0.3], seed=2)),
    "loop": lambda: Looped(table(50)),
    "loop with set_epoch": lambda: LoopedByEpoch(table(22).shuffle(seed=1, buffer_size=4)),
}
