"""The sample order and the data's random draws are part of the format: an old checkpoint must go on with them.

The numbers in this file are those of format 1. Never compute them again to make a test pass.
"""

import hashlib
import random
from contextlib import nullcontext
from itertools import islice

import numpy as np
import paddle
import pytest

from paddle_resume.core.batching import Batching
from paddle_resume.data.loader import ResumableLoader, inspect_loader
from paddle_resume.data.samplers import DefaultSampler

pytestmark = pytest.mark.quick

# A normal draw leaves a second one cached in the generator, which the next sample must not get.
DRAWS = {
    "python": lambda: random.getrandbits(30) + int(1e6 * random.gauss(0, 1)),
    "numpy": lambda: np.random.randint(2**30) + int(1e6 * np.random.randn()),
    "paddle": lambda: int(2**24 * float(paddle.rand([1]))),  # randint rounds in another way in Paddle 2
}
HABITS = {
    "always": lambda index, reads: True,
    "rarely": lambda index, reads: index % 97 == 5,
    "late": lambda index, reads: reads > 250,
}


class Drawing(paddle.io.Dataset):
    def __init__(self, length=300, habit="always"):
        self.length, self.draws, self.reads = length, HABITS[habit], []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.reads.append(index)
        return [index, *(draw() if self.draws(index, len(self.reads)) else 0 for draw in DRAWS.values())]


def collate(samples):
    return np.array([*samples, [-1, *(draw() for draw in DRAWS.values())]], "int64")


def digest(value):
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def open_loader(dataset, batching, sampler=None, workers=0):
    sampler = sampler or DefaultSampler(dataset, batching, 42)
    loader = paddle.io.DataLoader(dataset, batch_sampler=sampler, collate_fn=collate, num_workers=workers)
    return ResumableLoader(loader, *inspect_loader(loader, batching, 42))


def read_epochs(loader, epochs=2):
    batches = []
    for epoch in range(epochs):
        loader.begin_epoch(epoch)
        batches += [np.array(batch[0] if isinstance(batch, list) else batch).tolist() for batch in loader]
        loader.end_epoch()
    return batches


@pytest.mark.parametrize(
    ("length", "batch_size", "expected"),
    [
        (1, 3, "2aa64e00959e"),
        (5, 256, "aa115039e947"),
        (65, 1, "582043d823e9"),
        (1000, 7, "69c0a35a1410"),
        (4096, 256, "902c99f42832"),
        (4097, 5000, "568293aefa13"),
        (200_000, 256, "df6d75854759"),
        (2**32 + 1, 64, "bdd8272d7964"),
        (10**15, 300, "a384d5c16fe0"),
        (2**63 - 1, 2, "7be2eb65ff9d"),
    ],
)
def test_the_default_order_is_that_of_old_checkpoints(length, batch_size, expected):
    sampler = DefaultSampler(range(length), Batching(batch_size, world_size=3, rank=1), 42)
    assert digest([list(islice(sampler, 40)) for _ in range(2)]) == expected


@pytest.mark.parametrize(
    ("habit", "batch_size", "workers", "expected"),
    [
        ("always", 3, 0, "9b81a0b2c499"),
        ("always", 128, 0, "1737bfddb674"),
        ("always", 128, 2, "1737bfddb674"),
        ("rarely", 16, 0, "3b993883202f"),
        ("late", 16, 0, "5ffbcee9970a"),
    ],
)
def test_samples_and_collators_draw_what_they_drew_in_old_checkpoints(habit, batch_size, workers, expected):
    loader = open_loader(Drawing(habit=habit), Batching(batch_size), workers=workers)
    assert digest(read_epochs(loader)) == expected


@pytest.mark.parametrize(("kind", "expected"), [("paddle", "1b8e509391fd"), ("unknown", "a582b9a3cc2b")])
def test_data_under_a_scripts_sampler_draws_what_it_drew_in_old_checkpoints(kind, expected):
    dataset = Drawing(101)
    sampler = {
        "paddle": paddle.io.DistributedBatchSampler(dataset, 8, num_replicas=2, rank=1, shuffle=True),
        "unknown": paddle.io.BatchSampler(dataset, shuffle=True, batch_size=8),
    }[kind]
    np.random.seed(0)
    assert digest(read_epochs(open_loader(dataset, Batching(8, 2, 1), sampler))) == expected


@pytest.mark.parametrize(("workers", "expected"), [(0, "019ef921d0f7"), (2, "607892b0244d")])
def test_the_cursor_holds_the_jobs_and_fingerprints_of_old_checkpoints(workers, expected):
    loader = open_loader(Drawing(), Batching(16), workers=workers)
    read_epochs(loader, 1)
    records = [sorted(record.items()) for record in loader.place().readers["records"]]
    assert digest(records) == expected


@pytest.mark.parametrize("habit", HABITS)
def test_each_sample_is_read_once(habit):
    dataset = Drawing(habit=habit)
    batches = read_epochs(open_loader(dataset, Batching(20)))
    assert dataset.reads == [row[0] for batch in batches for row in batch[:-1]]


@pytest.mark.parametrize("fails", [False, True])
def test_reading_leaves_the_generators_of_training_as_they_were(fails):
    def read():
        dataset = Drawing(20)
        if fails:
            dataset.draws = lambda index, reads: 1 / (7 - reads)
        with pytest.raises(ZeroDivisionError) if fails else nullcontext():
            read_epochs(open_loader(dataset, Batching(4)))

    def draw_around(read):
        random.seed(1), np.random.seed(1), paddle.seed(1)
        before = [draw() for draw in DRAWS.values()]
        read()
        return before + [draw() for draw in DRAWS.values()]

    assert draw_around(read) == draw_around(lambda: None)
