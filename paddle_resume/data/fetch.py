"""Running the script's dataset and collator, in this process or in the loader's workers."""

import contextlib
import gc
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import paddle
from paddle.io.dataloader.collate import default_collate_fn

from paddle_resume.state import rng

# A worker that collects its parent's garbage can hang: Paddle's destructors wait for threads that a fork does not copy.
os.register_at_fork(after_in_child=gc.freeze)


def collate(loader: paddle.io.DataLoader, samples: list[Any], seed: int) -> Any:
    rng.seed_host(rng.mix(seed, "collate"))
    return (loader.collate_fn or default_collate_fn)(samples)


def to_tensors(batch: Any, loader: paddle.io.DataLoader) -> Any:
    """What Paddle's loader makes of a collated batch.

    Without workers we read on the main thread. Paddle's prefetching thread would draw from the
    same generators as the model, in an order that no two runs share.
    """
    if isinstance(batch, np.ndarray | paddle.Tensor):
        return paddle.to_tensor(batch, place=loader.places[0])
    if isinstance(batch, Mapping):
        return {key: to_tensors(value, loader) for key, value in batch.items()}
    if isinstance(batch, Sequence) and not isinstance(batch, str | bytes):
        return [to_tensors(value, loader) for value in batch]
    return batch


def parcel(batch: Any, **note: Any) -> list[Any]:
    """Pack what a worker sends: a batch or None, and a note of plain values."""
    # Paddle takes a batch without any array for the end of the data.
    return [batch, msgspec.msgpack.encode(note), np.zeros(1, np.int64)]


def unpacked(packed: list[Any]) -> tuple[Any, dict[str, Any]]:
    return packed[0], msgspec.msgpack.decode(packed[1])


def _only(items: list[Any]) -> Any:
    return items[0]


@contextlib.contextmanager
def in_workers(loader: paddle.io.DataLoader, dataset: Any, jobs: Any = None) -> Iterator[Iterator[Any]]:
    """The items of `dataset`, which are whole batches, from workers that are set up as `loader`'s."""
    initialise: Callable[[int], None] | None = loader.worker_init_fn

    def start_worker(worker: int) -> None:
        # Scripts reach their dataset through this read-only record, to split it between workers.
        object.__setattr__(paddle.io.get_worker_info(), "dataset", loader.dataset)
        if initialise:
            initialise(worker)

    iterator = iter(
        paddle.io.DataLoader(
            dataset,
            batch_sampler=jobs,
            collate_fn=_only,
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
        yield iterator
    finally:
        # Its own thread keeps it alive, so an iterator that is left early never stops its workers.
        iterator.__del__()
