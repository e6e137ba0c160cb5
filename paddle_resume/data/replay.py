"""Getting back to a place in something that can only be iterated: an unknown sampler, or an unknown loader."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from itertools import islice
from typing import Any

import xxhash
from tqdm.auto import tqdm

from paddle_resume.core import values
from paddle_resume.data.cursor import SKIP_ADVICE, Batches, Batching, Cursor, Source
from paddle_resume.data.fingerprints import warn_unrepeatable
from paddle_resume.errors import IncompatibleCheckpointError
from paddle_resume.log import logger
from paddle_resume.state import rng

_END = object()


def progress(total: int | None, what: str, *, shown: bool) -> "tqdm[Any]":
    return tqdm(total=total, desc=f"Replaying {what}", unit="sample", delay=2, disable=not shown, leave=False)


def too_short(what: str, found: int, needed: int) -> IncompatibleCheckpointError:
    return IncompatibleCheckpointError(
        f"The {what} ended after {found} samples, and the checkpoint had consumed {needed}. "
        f"Use the data that saved it, or {SKIP_ADVICE}."
    )


class Replay(Source):
    """Iterates again, from the state that the global generators had when the epoch began.

    With `of_indices`, the items are a sampler's batches of indices. Otherwise they are a loader's batches.
    """

    def __init__(
        self,
        iterable: Iterable[Any],
        batching: Batching,
        set_epoch: Callable[[int], None],
        *,
        of_indices: bool,
        forgets_epochs: bool = False,
    ) -> None:
        self.kind = "sampler" if of_indices else "loader"
        self._iterable = iterable
        self._batching = batching
        self._set_epoch = set_epoch
        self._of_indices = of_indices
        self._forgets_epochs = forgets_epochs
        self._fork: tuple[rng.HostState, rng.Private] | None = None
        self.skipped: list[Any] = []  # the batches of indices that the last resume passed over

    def start(self, epoch: int, previous: Cursor) -> Cursor:
        past = self._history(previous) if previous.kind == self.kind else ()
        return Cursor(epoch, order={"kind": self.kind, "past": past, "rng": None, "drew": False, "world": 0})

    def _history(self, ended: Cursor) -> tuple[Any, ...]:
        if self._forgets_epochs:
            return ()
        order = ended.order
        entry = (ended.epoch, None if ended.exhausted else ended.batches, order["rng"] if order["drew"] else None)
        return (*order["past"], entry)

    def catch_up(self, cursor: Cursor, *, epoch_over: bool) -> bool:
        if cursor.kind != self.kind:
            return True
        with progress(None, f"earlier epochs of the {self.kind}", shown=self._batching.rank == 0) as bar:
            for epoch, batches, state in self._history(cursor) if epoch_over else cursor.order["past"]:
                self._set_epoch(epoch)
                for item in islice(self._draw(self._state(state)), batches):
                    bar.update(self._size(item))
        self._fork = None
        return True

    @staticmethod
    def _state(encoded: bytes | None) -> rng.HostState:
        return rng.HostState(values.decode(encoded, "A sampler's generator") if encoded else None)

    def _size(self, item: Any) -> int:
        return len(item) if self._of_indices else self._batching.batch_size

    def _draw(self, state: rng.HostState) -> Iterator[Any]:
        """The first item draws from the global generators, as in the stock loop.

        A sampler's later ones draw from a fork, so that the model's draws in between cannot shift them.
        """
        state.apply()
        iterator = iter(self._iterable)
        item = next(iterator, _END)
        private = rng.Private()
        self._fork = (private.state, private) if self._of_indices else None
        while item is not _END:
            yield item
            with private if self._of_indices else nullcontext():
                item = next(iterator, _END)

    def end_epoch(self) -> None:
        # If only the sampler draws from a generator, the next epoch must not repeat this one's numbers.
        if self._fork is not None:
            forked_at, private = self._fork
            ended = private.state.plain()
            rng.HostState({name: ended[name] for name in forked_at.equal_to(rng.HostState())}).apply()
            self._fork = None

    def batches(self, cursor: Cursor) -> Batches:
        world = self._batching.world_size
        state = self._state(cursor.order["rng"])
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
        with progress(wanted, f"the {self.kind}", shown=self._batching.rank == 0 and wanted > 0) as bar:
            for item in self._draw(state):
                skipped = min(max(wanted - count, 0), self._size(item))
                if self._of_indices:
                    digest.update(_as_text(item[:skipped]))
                    # A stock checkpoint has no digest.
                    differs = cursor.order.get("digest") not in (None, digest.hexdigest())
                    if skipped and count + skipped == wanted and same_ranks and differs:
                        warn_unrepeatable(self.kind)
                    digest.update(_as_text(item[skipped:]))
                count += self._size(item)
                bar.update(skipped)
                if skipped and count <= wanted:
                    self.skipped += [list(item)] if self._of_indices else []
                    continue
                bar.close()
                batches += 1
                order = order | {"digest": digest.hexdigest(), "drew": order["drew"] or self._drew(state)}
                rest = item[skipped:] if self._of_indices else item
                yield rest, Cursor(cursor.epoch, count * world, batches, order=order)
        if count < wanted and same_ranks:
            raise too_short(self.kind, count * world, cursor.samples)

    def _drew(self, since: rng.HostState) -> bool:
        return self._fork is None or len(since.equal_to(self._fork[1].state)) < len(rng.HOST)


def _as_text(indices: Iterable[Any]) -> bytes:
    return "".join(f"{index}," for index in indices).encode()
