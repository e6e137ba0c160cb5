"""Reading one copy of a stream from a position, in this process or in a worker."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import xxhash

from paddle_resume.data.cursor import Batching
from paddle_resume.data.replay import progress, too_short, warn_unrepeatable
from paddle_resume.data.stateful import Stateful
from paddle_resume.errors import SaveError
from paddle_resume.state import rng
from paddle_resume.state.tensors import as_raw, from_raw
from paddle_resume.store import values

# A lane's position. The keys that are set:
#   read   how many items were consumed
#   state  the stream's state_dict after the last full batch; `rng`, its generators then; `at`, the items until then
#   head   the first batch, from which the last one is filled, where a resume would not read it again
#   about  `read` was worked out from a number of batches, the last of which may have been short
#   first  a hash of the first item, to notice a stream that does not repeat itself
Position = dict[str, Any]


def _encoded(value: object) -> bytes | None:
    with contextlib.suppress(SaveError):
        return values.encode(value, "a sample", as_raw)
    return None


def _hash(item: object) -> str:
    return xxhash.xxh3_64_hexdigest(_encoded(item) or b"")


@dataclass(frozen=True)
class Stream:
    """A stream, and how its items become this rank's batches."""

    dataset: Any  # wrapped in `Stateful` if it has a state
    batching: Batching  # with one rank, unless all ranks read the same items and take a slice each
    fills_last: bool
    shows_progress: bool

    @property
    def is_stateful(self) -> bool:
        return isinstance(self.dataset, Stateful)

    def seek(self, position: Position, seed: int) -> tuple[Iterator[Any], rng.Private, list[Any]]:
        """The items after `position`, the generators to read them under, and the first batch."""
        private = rng.Private()
        head: list[Any] = []
        left = position.get("read", 0)
        with private:
            rng.seed_host(seed)
            if "state" in position and self.is_stateful:
                self.dataset.load(position["state"])
                rng.HostState(values.decode(position["rng"], "The stream's generators")).apply()
                head = values.decode(position["head"], "A sample", from_raw) if position.get("head") else []
                left -= position["at"]
                items = iter(self.dataset)
            else:
                items = iter(self.dataset)
                head = list(islice(items, min(left, self.batching.width)))
                left -= len(head)
                if head and position.get("first", _hash(head[0])) != _hash(head[0]):
                    warn_unrepeatable("stream")
            with progress(left, "the stream", shown=self.shows_progress and left > 0) as bar:
                for _ in islice(items, left):
                    left -= 1
                    bar.update()
        if left >= (self.batching.width if position.get("about") else 1):
            raise too_short("stream", position["read"] - left, position["read"])
        return items, private, head

    def pass_over(self, position: Position, seed: int, count: int | None) -> None:
        """Read `count` items after `position`, or all, for the mark that this leaves on the stream."""
        items, private, _ = self.seek(position, seed)
        with private, progress(count, "an earlier epoch of the stream", shown=self.shows_progress) as bar:
            for _ in islice(items, count):
                bar.update()

    def lane(self, position: Position, seed: int) -> Iterator[tuple[list[Any], int, Position]]:
        """This rank's samples for each batch, a seed for the collator, and what changed in the position."""
        items, private, head = self.seek(position, seed)
        read, width, size = position.get("read", 0), self.batching.width, self.batching.batch_size
        while True:
            with private:
                batch = list(islice(items, width))
            is_full = len(batch) == width
            if not batch or (not is_full and self.batching.drop_last):
                return
            changed: Position = {"read": read + len(batch)}
            if not read:
                changed["first"] = _hash(batch[0])
            if not head and self.is_stateful and self.fills_last:
                changed["head"] = _encoded(batch)
            # Once a stream has run out, its state may stand for either this epoch's end or the next one's start.
            if is_full and self.is_stateful:
                generators = values.encode(private.state.plain(), "a generator's state")
                changed |= {"state": self.dataset.state(), "rng": generators, "at": read + width}
            # After a change to a wider batch, the head grows to what the next replay will find.
            if not (head and self.is_stateful):
                head += batch[: width - len(head)]
            read = changed["read"]
            if self.fills_last:
                batch += islice(cycle(head), width - len(batch))
            rank = self.batching.rank
            yield batch[rank * size : (rank + 1) * size], rng.mix(seed, read, rank), changed
            if not is_full:
                return
