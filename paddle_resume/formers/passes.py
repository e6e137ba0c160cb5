"""This module enters one pass of the host's SFT or DPO stream at a saved place, and follows the packer from there.

A pass reads each example once, tokenises it into a sequence, and packs the sequences into samples. A packer that has
given out all that it can remembers only the sequences that it holds back. So a place names those, and a packer that is
fed them first goes on as the saved one did. The host does all the tokenising and packing.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, count, islice
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from paddle_resume.trainer.hosts.tricks import wrapped

_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 48)]


class Place(msgspec.Struct, frozen=True):
    """This is a place in a stream. Examples are numbered within their pass. The field names are keys in checkpoints."""

    passes: _Count = 0  # those that are complete
    example: _Count = 0  # the one at which the packer last began to read again
    held: tuple[_Count, ...] = ()  # the earlier examples that it held back then
    tokens: _Count = 0  # how many tokens it held of the last of those, if it cuts documents
    samples: _Count = 0  # how many it has given out since


class Pass:
    """This is one pass over a stream, from `start` on. `place` lies after the last sample that it has given out.

    It gives the last `start.samples` samples again, and the caller drops them.
    """

    def __init__(self, dataset: Any, start: Place) -> None:
        self.place = replace(start, samples=0)
        self._dataset = dataset
        self._start = start
        self._held: dict[int, tuple[int, Any]] = {}  # each sequence with its example, by the sequence's id

    def __iter__(self) -> Iterator[Any]:
        with ExitStack() as stack:
            for name, hook in self._hooks().items():
                stack.enter_context(wrapped(self._dataset, name, hook))
            for sample in self._dataset._generate_sequences():
                self._note_sample(sample)
                self.place = replace(self.place, samples=self.place.samples + 1)
                yield sample

    def _hooks(self) -> dict[str, Callable[..., Any]]:
        """Return by name the wrappers of the dataset's methods. They call `_feed` with each sequence."""
        raise NotImplementedError

    def _feed(self, example: int, sequence: Any) -> Any:
        """Return `sequence` for the packer. If it has given out samples since the last one, this is the new place."""
        if self.place.samples:
            self.place = Place(self.place.passes, example, tuple(number for number, _ in self._held.values()))
        self._held[id(sequence)] = example, sequence
        return sequence

    def _note_sample(self, sample: list[Any]) -> None:
        for sequence in sample:
            self._held.pop(id(sequence), None)


class DPOPass(Pass):
    """This is a pass over preference pairs. The host drops an example that gives no sequence."""

    def _hooks(self) -> dict[str, Callable[..., Any]]:
        numbers = count()

        def tokenise(original: Callable[[Any], Any], example: Any) -> Any:
            number = next(numbers)
            if number < self._start.example and number not in self._start.held:
                return None
            sequence = original(example)
            return None if sequence is None else self._feed(number, sequence)

        return {"_postprocess_sequence": tokenise}


class SFTPass(Pass):
    """This is a pass over conversations or documents, which the host may tokenise in several processes."""

    def _hooks(self) -> dict[str, Callable[..., Any]]:
        carried = iter([len(self._start.held)])

        def fill_window(original: Callable[..., Any], sequences: Iterator[Any], size: int) -> tuple[Any, int]:
            # Bin packing adds a whole window to the sequences that it has carried over.
            extra = next(carried, 0)
            window, taken = original(sequences, size + extra)
            return window, taken - extra

        return {"_get_processed_data_iterator": self._tokenise, "_binpacking_process_batch": fill_window}

    def _tokenise(self, original: Any, examples: Iterator[Any], *args: Any) -> Iterable[Any]:
        start, size, wanted = self._start, len(self._dataset.mix_datasets), set(self._start.held)
        consumed = enumerate(islice(examples, min(start.example, size)))
        held = {number: example for number, example in consumed if number in wanted}
        # The host reads as many examples as its mix is long.
        rest = copy.copy(self._dataset)
        rest.mix_datasets = range(len(held) + size - start.example)
        numbers = list(held)
        for at, sequence in original.__func__(rest, chain(held.values(), examples), *args, yield_with_index=True):
            yield self._feed(numbers[at] if at < len(held) else start.example + at - len(held), sequence)


class CuttingPass(SFTPass):
    """This is a pass that joins documents and cuts them into samples, so it holds back the end of one document."""

    _last = _tokens = 0  # the last document, and the tokens that no sample has taken yet

    def _feed(self, example: int, sequence: Any) -> Any:
        if self.place.samples:
            self.place = Place(self.place.passes, example, (self._last,), self._tokens)
        if example < self._start.example:
            sequence = sequence[len(sequence) - self._start.tokens :]
        self._last, self._tokens = example, self._tokens + len(sequence)
        return sequence

    def _note_sample(self, sample: list[Any]) -> None:
        self._tokens -= len(sample[0].token_ids) + 1  # the last token is only a label
