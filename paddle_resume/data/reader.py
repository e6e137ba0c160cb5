"""Reading batches from one copy of a map-style dataset, in this process or in a worker."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import paddle

from paddle_resume.core import values
from paddle_resume.data import fetch
from paddle_resume.data.cursor import DataResume
from paddle_resume.data.data_state import DataState
from paddle_resume.data.fingerprints import fingerprint
from paddle_resume.data.replay import progress
from paddle_resume.log import logger
from paddle_resume.state import objects, rng
from paddle_resume.state.tensors import encoded, from_raw

# What a checkpoint records of a reader's last batch. The keys:
#   job            the batch's `Job`, encoded, or None if its indices cannot be
#   fingerprint    of the collated batch
#   before, after  the `DataState` around that read
#   first          the fingerprint of the reader's first batch in the epoch
Record = dict[str, Any]


class Job(NamedTuple):
    """One batch to read. Each sample has a seed, so that what it draws depends on no layout or worker."""

    indices: Sequence[Any]
    seeds: Sequence[int]


class Reader:
    def __init__(self, loader: paddle.io.DataLoader, rank: int) -> None:
        self._loader = loader
        self._rank = rank
        self.state = DataState(rank, dataset=loader.dataset, collator=loader.collate_fn)

    def _samples(self, job: Job) -> list[Any]:
        samples = []
        for index, seed in zip(*job, strict=True):
            rng.seed_host(seed)
            samples.append(self._loader.dataset[index])
        return samples

    def _collated(self, job: Job) -> Any:
        return fetch.collate(self._loader, self._samples(job), sum(job.seeds))

    def read(self, job: Job) -> tuple[Any, Record]:
        batch, before, after = self.state.track(functools.partial(self._collated, job))
        return batch, {"job": encoded(job), "fingerprint": fingerprint(batch), "before": before, "after": after}

    def restore(self, record: Record, mode: DataResume, history: Iterable[Job] | None) -> bool:
        """Bring the dataset and the collator to where `record` left them. Return False if they give other batches.

        The last batch is read again. If it differs, the two may remember more than their `DataState` holds, so the
        jobs of `history`, which this reader has done in the epoch, are replayed.
        """
        repeats = True
        # A large state was not taken before the last batch, so only a replay can lead up to that.
        can_check = record["job"] is not None and (history is not None or not self.state.is_large)
        if can_check and mode is not DataResume.STATE:
            undo = objects.snapshot(self._loader.dataset, self._loader.collate_fn)
            repeats = self._repeats(record, mode, history, undo)
            # After a change of layout, the record may be another rank's, whose generators this one must not keep.
            if not repeats or record["after"].get("rank", self._rank) != self._rank:
                undo()
        self.state.search()
        self.state.load(record["after"])
        return repeats

    def _repeats(
        self, record: Record, mode: DataResume, history: Iterable[Job] | None, undo: Callable[[], None]
    ) -> bool:
        if mode is DataResume.REPLAY and history is not None:
            return self._replay(history, record["first"], record["fingerprint"])
        self.state.load(record["before"], any_rank=True)
        found, marks_dataset = self._probe(Job(*values.decode(record["job"], "A batch's indices", from_raw)))
        if marks_dataset and found == record["fingerprint"] and history is not None:
            # The next epoch will find the earlier batches' samples changed too.
            self._replay(list(history)[:-1], record["first"], record["fingerprint"])
        if found == record["fingerprint"] or history is None:
            return bool(found == record["fingerprint"])
        if found == record["first"]:
            # The dataset ignores the index and reads from an iterator, which cannot be put back.
            return self._replay(islice(history, 1, None), None, record["fingerprint"])
        undo()
        return self._replay(history, record["first"], record["fingerprint"])

    def _probe(self, job: Job) -> tuple[int | None, bool]:
        """Return the batch's fingerprint, and whether the collator has changed the samples that the dataset keeps."""
        with contextlib.suppress(Exception):
            before = fingerprint(samples := self._samples(job))
            found = fingerprint(fetch.collate(self._loader, samples, sum(job.seeds)))
            return found, before != (after := fingerprint(samples)) and fingerprint(self._samples(job)) == after
        return None, False

    def _try(self, job: Job) -> int | None:
        # Other data may not have this index at all. If the run itself meets an error, it is raised then.
        with contextlib.suppress(Exception):
            return fingerprint(self._collated(job))
        return None

    def _replay(self, jobs: Iterable[Job], first: int | None, last: int) -> bool:
        found = None
        with progress(None, "the dataset", shown=self._rank == 0) as bar:
            for count, job in enumerate(jobs):
                found = self._try(job)
                if count == 0 and first not in (None, found):
                    return False
                bar.update(len(job.indices))
        if found == last:
            logger.info("The epoch's batches were read again. A complete state_dict on the dataset would spare that.")
        return found == last
