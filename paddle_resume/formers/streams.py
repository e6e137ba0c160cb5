"""This module gives the host's endless streams a state, so that a resume does not tokenise them from the start."""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

import msgspec
import paddle
from paddleformers.datasets.data_utils import get_worker_sliced_iterator
from paddleformers.datasets.DPODataset import IteratorDPODataset
from paddleformers.datasets.SFTDataset import IteratorSFTDataset

from paddle_resume.errors import DamagedCheckpointError, IncompatibleCheckpointError
from paddle_resume.formers.passes import CuttingPass, DPOPass, Pass, Place, SFTPass
from paddle_resume.state import rng

_CREATE = "_paddle_resume_create"


def create_repeatably(create: Callable[..., Any], **config: Any) -> Any:
    """Return `create(**config)`. If that is one of the host's streams, note on it how to create another."""
    dataset = create(**config)
    if type(dataset) in (IteratorSFTDataset, IteratorDPODataset) and not dataset.is_valid:
        setattr(dataset, _CREATE, functools.partial(create, **config))
    return dataset


def make_seekable(dataset: Any) -> Any:
    """Return a stream with a state if `create_repeatably` has noted the dataset, and otherwise the dataset."""
    return SeekableStream(dataset, getattr(dataset, _CREATE)) if hasattr(dataset, _CREATE) else dataset


class SeekableStream(paddle.io.IterableDataset):
    """This stream gives the samples of one of the host's streams, from a place that can be saved."""

    def __init__(self, dataset: Any, create: Callable[[], Any]) -> None:
        self._place = Place()
        self._length = len(dataset)
        # The host's mix cannot go back, so each further iteration needs a new dataset.
        self._datasets = chain([dataset], iter(create, None))

    def __len__(self) -> int:
        return self._length

    def state_dict(self) -> dict[str, Any]:
        return msgspec.structs.asdict(self._place)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        try:
            self._place = msgspec.convert(state, Place)
        except msgspec.ValidationError as error:
            raise DamagedCheckpointError(f"The stream's state is not valid: {error}.") from error

    def __iter__(self) -> Iterator[Any]:
        dataset, start = next(self._datasets), self._place
        # Each pass shuffles the order that the one before has left. Drawing the examples tokenises none.
        for _ in range(start.passes):
            deque(islice(get_worker_sliced_iterator(dataset.mix_datasets), len(dataset.mix_datasets)), maxlen=0)
        while True:
            samples = iter(current := _begin_pass(dataset, start))
            _drop(samples, start.samples)
            for sample in samples:
                self._place = current.place
                yield sample
            start = Place(start.passes + 1)


def _begin_pass(dataset: Any, start: Place) -> Pass:
    if isinstance(dataset, IteratorDPODataset):
        return DPOPass(dataset, start)
    is_cut = dataset.is_pretraining and dataset.packing and dataset.truncate_packing
    return (CuttingPass if is_cut else SFTPass)(dataset, start)


def _drop(samples: Iterator[Any], count: int) -> None:
    """Read the samples that lie before the place. Raise if that draws random numbers, which were other ones then."""
    before = rng.GlobalState()
    deque(islice(samples, count), maxlen=0)
    if count and before.differing_from(rng.GlobalState()):
        raise IncompatibleCheckpointError(
            "Tokenising draws random numbers, so only a replay finds the saved place. Set data_resume to replay."
        )
