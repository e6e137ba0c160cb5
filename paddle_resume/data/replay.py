"""This module finds a place again in what can only be iterated: an unknown sampler, or an unknown loader."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import islice
from typing import Any

import xxhash
from tqdm.auto import tqdm

from paddle_resume.core import values
from paddle_resume.core.batching import Batching
from paddle_resume.data import samplers
from paddle_resume.data.cursor import SKIP_ADVICE, Batches, Cursor, Source
from paddle_resume.data.fingerprints import warn_unrepeatable
from paddle_resume.errors import IncompatibleCheckpointError
from paddle_resume.log import logger
from paddle_resume.state import rng

# Checkpoints hold these keys in `Cursor.order`:
#   past    for each earlier epoch: its number, the batches read (None means all), and its `rng` if it drew
#   rng     the global generators when the epoch began, encoded
#   drew    whether iterating has drawn from those generators
#   world   the number of ranks, or 0 before the first batch
#   digest  a hash of the indices that a sampler has given in this epoch

_END = object()


def show_progress(total: int | None, what: str, *, shown: bool) -> "tqdm[Any]":
    """Return a progress bar that appears only if a replay takes more than a moment."""
    return tqdm(total=total, desc=f"Replaying {what}", unit="sample", delay=2, disable=not shown, leave=False)


def make_too_short_error(what: str, found: int, needed: int) -> IncompatibleCheckpointError:
    return IncompatibleCheckpointError(
        f"The {what} ended after {found} samples, and the checkpoint had consumed {needed}. "
        f"Use the data that saved it, or {SKIP_ADVICE}."
    )


class ReplaySource(Source):
    """A source that iterates again, from the state that the global generators had when the epoch began.

    With `of_indices` it iterates the loader's sampler, and yields batches of indices. Otherwise it iterates the loader.
    """

    def __init__(self, loader: Any, batching: Batching, *, of_indices: bool) -> None:
        self.kind = "sampler" if of_indices else "loader"
        self.skipped: list[Any] = []  # the batches of indices that the last resume passed over
        self._loader = loader
        self._iterable = loader.batch_sampler if of_indices else loader
        self._batching = batching
        self._of_indices = of_indices
        self._forgets_epochs = of_indices and samplers.forgets_epochs(self._iterable)
        self._fork: tuple[rng.GlobalState, rng.PrivateGenerators] | None = (
            None  # a sampler's generators, at the fork and now
        )

    def start(self, epoch: int, previous: Cursor) -> Cursor:
        past = self._list_epochs(previous) if previous.kind == self.kind else ()
        return Cursor(epoch, order={"kind": self.kind, "past": past, "rng": None, "drew": False, "world": 0})

    def _list_epochs(self, ended: Cursor) -> tuple[Any, ...]:
        """Return the "past" of the epoch after `ended`."""
        if self._forgets_epochs:
            return ()
        order = ended.order
        entry = (ended.epoch, None if ended.exhausted else ended.batches, order["rng"] if order["drew"] else None)
        return (*order["past"], entry)

    def catch_up(self, cursor: Cursor, *, epoch_over: bool) -> bool:
        if cursor.kind != self.kind:
            return True
        with show_progress(None, f"earlier epochs of the {self.kind}", shown=self._batching.rank == 0) as bar:
            for epoch, batches, state in self._list_epochs(cursor) if epoch_over else cursor.order["past"]:
                samplers.set_epoch(self._loader, epoch)
                for item in islice(self._iterate(_decode_generators(state)), batches):
                    bar.update(self._count_samples(item))
        self._fork = None
        return True

    def _count_samples(self, item: Any) -> int:
        return len(item) if self._of_indices else self._batching.batch_size

    def _iterate(self, state: rng.GlobalState) -> Iterator[Any]:
        """Yield one epoch's items, starting with the global generators in `state`.

        The first item draws from the global generators, as in the stock loop. A sampler's later items draw from a fork
        of them, so that the model's draws in between cannot shift the order.
        """
        state.apply()
        iterator = iter(self._iterable)
        item = next(iterator, _END)
        private = rng.PrivateGenerators()
        self._fork = (private.state, private) if self._of_indices else None
        while item is not _END:
            yield item
            with private if self._of_indices else nullcontext():
                item = next(iterator, _END)

    def end_epoch(self) -> None:
        # If only the sampler draws from a generator, the next epoch must not repeat this one's numbers.
        if self._fork is not None:
            forked_at, private = self._fork
            ended, drawn_from = private.state.plain(), forked_at.differing_from(rng.GlobalState())
            rng.GlobalState({name: ended[name] for name in ended.keys() - drawn_from}).apply()
            self._fork = None

    def batches(self, cursor: Cursor) -> Batches:
        world = self._batching.world_size
        state = _decode_generators(cursor.order["rng"])
        order = cursor.order | {"rng": values.encode(state.plain(), "a generator's state"), "world": world}
        same_ranks = cursor.order["world"] in (0, world)
        if not same_ranks:
            logger.warning(
                f"The {self.kind} is not one whose order paddle_resume knows. Each rank skips its share of "
                f"{cursor.samples} samples, which is exact only if all ranks slice one order that ignores their number."
            )
        wanted = cursor.samples // world
        digest = xxhash.xxh3_64()
        count, batches, self.skipped = 0, cursor.batches, []
        with show_progress(wanted, f"the {self.kind}", shown=self._batching.rank == 0 and wanted > 0) as bar:
            for item in self._iterate(state):
                skipped = min(max(wanted - count, 0), self._count_samples(item))
                if self._of_indices:
                    digest.update(_spell(item[:skipped]))
                    # A stock checkpoint has no digest.
                    differs = cursor.order.get("digest") not in (None, digest.hexdigest())
                    if skipped and count + skipped == wanted and same_ranks and differs:
                        warn_unrepeatable(self.kind)
                    digest.update(_spell(item[skipped:]))
                count += self._count_samples(item)
                bar.update(skipped)
                if skipped and count <= wanted:
                    self.skipped += [list(item)] if self._of_indices else []
                    continue
                bar.close()
                batches += 1
                order = order | {"digest": digest.hexdigest(), "drew": order["drew"] or self._has_drawn(state)}
                rest = item[skipped:] if self._of_indices else item
                yield rest, Cursor(cursor.epoch, count * world, batches, order=order)
        if count < wanted and same_ranks:
            raise make_too_short_error(self.kind, count * world, cursor.samples)

    def _has_drawn(self, since: rng.GlobalState) -> bool:
        """Return True if iterating may have drawn from the generators since they were in that state."""
        return self._fork is None or bool(since.differing_from(self._fork[1].state))


def _decode_generators(encoded: bytes | None) -> rng.GlobalState:
    """Return the saved state of the global generators, or their present state if none was saved."""
    return rng.GlobalState(values.decode(encoded, "A sampler's generator") if encoded else None)


def _spell(indices: Iterable[Any]) -> bytes:
    return "".join(f"{index}," for index in indices).encode()
