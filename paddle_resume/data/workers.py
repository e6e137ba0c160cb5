"""This module runs the script's dataset and collator, either in this process or in the loader's workers.

Importing it registers one process-wide hook: every forked child calls `gc.freeze`.
"""

import contextlib
import gc
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import paddle
from paddle.io.dataloader.collate import default_collate_fn

from paddle_resume.data.fingerprints import warn_unrepeatable
from paddle_resume.errors import CheckpointError
from paddle_resume.state import rng

# A worker that collects its parent's garbage can hang: Paddle's destructors wait for threads that a fork does not copy.
os.register_at_fork(after_in_child=gc.freeze)


class Result(NamedTuple):
    """One answer from a reader. An answer without a record has no batch, and only reports or gives up a turn."""

    batch: Any = None
    record: Any = None  # plain values from which the source updates its cursor
    repeats: bool = True  # False if a resume found other data than the saved run had read
    error: str | None = None


def collate(loader: paddle.io.DataLoader, samples: list[Any], seed: int) -> Any:
    """Call the loader's collator with the global generators seeded from `seed`."""
    rng.seed_all(rng.mix(seed, "collate"))
    return (loader.collate_fn or default_collate_fn)(samples)


@contextlib.contextmanager
def run_reader(
    loader: paddle.io.DataLoader, reader: Any, what: str, jobs: Iterable[Any] | None = None
) -> Iterator[Iterator[Result]]:
    """Run `reader` with the worker settings of `loader`, and provide those of its results that have a batch.

    `reader` is a dataset of `Result`s. It is indexed with each of `jobs`, or iterated if there are none. `what` names
    the data in a warning.
    """
    if not loader.num_workers:
        # Paddle's prefetching thread would draw from the model's generators, in an order that no two runs share.
        results = reader if jobs is None else (reader[job] for job in jobs)
        yield (each._replace(batch=_to_tensors(each.batch, loader)) for each in _select_batches(results, what))
        return

    def start_worker(worker: int) -> None:
        # Scripts reach their dataset through this read-only record, to split it between workers.
        object.__setattr__(paddle.io.get_worker_info(), "dataset", loader.dataset)
        if loader.worker_init_fn:
            loader.worker_init_fn(worker)

    messages = iter(
        paddle.io.DataLoader(
            reader,
            batch_sampler=None if jobs is None else ([job] for job in jobs),
            collate_fn=_pack,
            worker_init_fn=start_worker,
            places=loader.places,
            num_workers=loader.num_workers,
            use_buffer_reader=loader.use_buffer_reader,
            prefetch_factor=loader.prefetch_factor,
            use_shared_memory=loader.use_shared_memory,
            timeout=loader.timeout,
        )
    )
    try:
        yield _select_batches((Result(batch, *msgspec.msgpack.decode(rest)) for batch, rest, _ in messages), what)
    finally:
        # Paddle's thread keeps the iterator alive, so one that is left early would never stop its workers.
        messages.__del__()


def _pack(results: list[Result]) -> list[Any]:
    """Turn a result into a worker's message. Paddle would take a message without any array for the end of the data."""
    batch, *rest = results[0]
    return [batch, msgspec.msgpack.encode(rest), np.zeros(1, np.int64)]


def _select_batches(results: Iterable[Result], what: str) -> Iterator[Result]:
    """Yield the results that have a batch. Raise a worker's error, and warn once if the data has changed."""
    has_warned = False
    for result in results:
        if result.error is not None:
            raise CheckpointError(result.error)
        if not (result.repeats or has_warned):
            has_warned = True
            warn_unrepeatable(what)
        if result.record:
            yield result


def _to_tensors(batch: Any, loader: paddle.io.DataLoader) -> Any:
    """Convert a collated batch as Paddle's own loader would."""
    if isinstance(batch, np.ndarray | paddle.Tensor):
        return paddle.to_tensor(batch, place=loader.places[0])
    if isinstance(batch, Mapping):
        return {key: _to_tensors(value, loader) for key, value in batch.items()}
    if isinstance(batch, Sequence) and not isinstance(batch, str | bytes):
        return [_to_tensors(value, loader) for value in batch]
    return batch
