"""Map-style data. A resume reads no sample that was consumed."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import paddle

from paddle_resume.data import fetch, samplers
from paddle_resume.data.cursor import Batches, Batching, Cursor, Source
from paddle_resume.data.orders import ORDERS, described
from paddle_resume.data.replay import Replay
from paddle_resume.state import rng


class Job(NamedTuple):
    """One batch to read. Each sample has a seed, so that what it draws depends on no layout or worker."""

    indices: Sequence[Any]
    seeds: Sequence[int]


class _Reader(paddle.io.Dataset):
    def __init__(self, loader: paddle.io.DataLoader) -> None:
        self._loader = loader

    def __getitem__(self, job: Job) -> Any:
        samples = []
        for index, seed in zip(*job, strict=True):
            rng.seed_host(seed)
            samples.append(self._loader.dataset[index])
        return fetch.collate(self._loader, samples, sum(job.seeds))


class IndexedSource(Source):
    kind = "sampler"

    def __init__(self, loader: paddle.io.DataLoader, batching: Batching, seed: int) -> None:
        self._loader = loader
        self._batching = batching
        self._seed = seed
        self._unknown = Replay(
            loader.batch_sampler,
            batching,
            partial(samplers.set_epoch, loader),
            of_indices=True,
            forgets_epochs=samplers.forgets_epochs(loader.batch_sampler),
        )

    def _is_known(self) -> bool:
        return samplers.known_order(self._loader.batch_sampler) is not None

    def start(self, epoch: int, previous: Cursor) -> Cursor:
        if order := samplers.known_order(self._loader.batch_sampler):
            return Cursor(epoch, order=order.describe())
        return self._unknown.start(epoch, previous)

    def check(self, cursor: Cursor) -> None:
        # A known order is finished as it was saved, whatever the sampler, the seed or the ranks are now.
        if cursor.kind not in ORDERS:
            order = samplers.known_order(self._loader.batch_sampler)
            cursor.require(order.kind if order else self.kind)

    def catch_up(self, cursor: Cursor, *, epoch_over: bool) -> None:
        if not self._is_known():
            self._unknown.catch_up(cursor, epoch_over=epoch_over)

    def end_epoch(self) -> None:
        self._unknown.end_epoch()

    def _jobs(self, cursor: Cursor) -> Iterator[tuple[Job, Cursor]]:
        seed = partial(rng.mix, self._seed, cursor.epoch)
        if cursor.kind in ORDERS:
            order, width = described(cursor.order), self._batching.width
            for batch in range(order.count(cursor.samples, self._batching)):
                start = cursor.samples + batch * width
                positions = order.positions(start, self._batching)
                after = replace(cursor, samples=min(start + width, order.size), batches=cursor.batches + batch + 1)
                yield Job([order.index(position) for position in positions], list(map(seed, positions))), after
        else:
            for indices, after in self._unknown.batches(cursor):
                stop = after.samples // self._batching.world_size
                yield Job(indices, [seed(self._batching.rank, n) for n in range(stop - len(indices), stop)]), after

    def batches(self, cursor: Cursor) -> Batches:
        reader = _Reader(self._loader)
        if not self._loader.num_workers:
            for job, after in self._jobs(cursor):
                with rng.Private():
                    batch = reader[job]
                yield fetch.to_tensors(batch, self._loader), after
            return

        ahead: deque[Cursor] = deque()

        def hand_out() -> Iterator[list[Job]]:
            for job, after in self._jobs(cursor):
                ahead.append(after)
                yield [job]

        with fetch.in_workers(self._loader, reader, hand_out()) as batches:
            for batch in batches:
                yield batch, ahead.popleft()
