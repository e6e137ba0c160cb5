"""Saving: capture, plan, write."""

import contextlib
import functools
import math
import os
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from numbers import Integral
from pathlib import Path
from typing import Any

import msgspec

from paddle_resume.errors import SaveError
from paddle_resume.sharding_io.buffers import Buffers, Snapshot
from paddle_resume.sharding_io.planner import Planner
from paddle_resume.state import ranks
from paddle_resume.state.optimizer import OptimizerState
from paddle_resume.state.pinned import Transfer
from paddle_resume.state.tensors import Live, as_raw, host_bytes, on_host
from paddle_resume.state.training import TrainingState
from paddle_resume.store import catalog, commit, lock, names, sweeper, values
from paddle_resume.store.manifest import Manifest, Metric
from paddle_resume.store.retention import Retention
from paddle_resume.store.tensor_file import Payload
from paddle_resume.store.writer import GRACE_SECONDS, Commit, Writer

DEFAULT_TIMEOUT = 1800.0
EXTRA = "extra/"


@dataclass(frozen=True)
class Request:
    """The arguments of `ShardingIO.save`."""

    run: Path
    step: int
    extra: Mapping[str, Any]
    metadata: Mapping[str, Any]
    weights_only: bool
    background: bool
    defer_optimizer_copy: bool
    retention: Retention
    write_files: Callable[[Path], None] | None
    metric: tuple[str, float] | None = None
    greater_is_better: bool = False

    @property
    def target(self) -> Path:
        return self.run / names.checkpoint_name(self.step)

    def score(self) -> Metric | None:
        """A run that has diverged must still be saved, though JSON has no NaN."""
        if self.metric is None:
            return None
        try:
            name, value = self.metric
            return Metric(str(name), float(value), bool(self.greater_is_better)) if math.isfinite(value) else None
        except (TypeError, ValueError) as error:
            raise SaveError(f'metric must be a name and a number, like ("loss", 0.5), not {self.metric!r}.') from error


@dataclass(frozen=True)
class Saved:
    """A committed save."""

    path: Path
    step: int
    bytes: int
    pause_seconds: float  # for which the slowest rank's training stood still
    commit_seconds: float  # from the start of the save


@contextlib.contextmanager
def claimed(run: Path) -> Iterator[None]:
    """Collective. Keep other jobs out of a run's folder."""
    with contextlib.ExitStack() as held:
        with _writing(run):
            if ranks.rank() == 0:
                held.enter_context(lock.locked(run))
        yield


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    with ranks.together():
        try:
            yield
        except OSError as error:
            raise SaveError(f"Cannot write to {folder}: {error}. Earlier checkpoints are intact.") from error


class Saver:
    """Has at most one save in flight."""

    def __init__(self, state: TrainingState, timeout: float) -> None:
        self._state = state
        self._timeout = timeout
        self._sequences: dict[Path, int] = {}  # the last number given out in each run's folder
        self.least_sequence = 0  # numbers up to this one are taken elsewhere
        self._begun_by_stock: set[Path] = set()
        self._planner = Planner(state.layout)
        self._buffers = Buffers()
        self._writer: Writer | None = None
        self._transfer: Transfer | None = None
        self._step, self._pause = 0, 0.0  # of the save in flight
        self.last: Saved | None = None
        self._claims = contextlib.ExitStack()
        weakref.finalize(self, self._claims.close)

    def prepare(self, run: Path) -> None:
        self.wait()
        self._claims.enter_context(claimed(run))
        probe, sequence = None, 0
        with _writing(run):
            if ranks.rank() == 0:
                commit.tidy(run)
                sequence = max((entry.sequence or 0 for entry in catalog.scan(run)), default=0)
                self._begun_by_stock.update(filter(catalog.was_begun_by_stock, catalog.numbered_folders(run)))
                probe = commit.new_staging(run).name
        folder = run / str(ranks.gather(probe)[0])
        with self._removed_on_failure(folder), _writing(run):
            if not folder.is_dir():
                raise SaveError(f"{run} is not the folder that rank 0 sees. All ranks must share one output_dir.")
            (folder / str(ranks.rank())).touch()
        self._remove(folder)
        self._sequences[run] = sequence

    def _is_stock(self, target: Path) -> bool:
        """An unfinished save counts only if it was there from the start. A later one is a script's save_model()."""
        return (catalog.was_begun_by_stock if target in self._begun_by_stock else catalog.is_stock)(target)

    def reserve(self, *, weights_only: bool) -> None:
        self.wait()
        with ranks.together():
            lives = self._tensors(None if weights_only else self._state.optimizer_state())
        self._buffers.reserve(self._planner.share(lives, {})[0])

    def _tensors(self, optimizer: OptimizerState | None) -> list[Live]:
        return self._state.weights() + (optimizer.listing() if optimizer else [])

    def save(self, request: Request) -> Path:
        called = time.monotonic()
        self.wait()
        started = time.monotonic()
        if request.run not in self._sequences:
            self.prepare(request.run)
        self._state.sharding.settle()

        with ranks.together():
            if not isinstance(request.step, Integral) or names.step_of(request.target.name) is None:
                raise SaveError(f"The step of a checkpoint must be a whole number from 0 on, not {request.step!r}.")
            optimizer = self._state.optimizer_state()
            self._state.model.exclude_from_base(optimizer.trained() if optimizer else ())
            named = self._state.values(optimizer) | {EXTRA + name: value for name, value in request.extra.items()}
            blobs = {name: values.encode(value, name.removeprefix(EXTRA), as_raw) for name, value in named.items()}
            optimizer = None if request.weights_only else optimizer
            lives = self._tensors(optimizer)
        lives, small = self._planner.share(lives, blobs)

        opened = None
        with _writing(request.run):
            if ranks.rank() == 0:
                # A script may write to the folder as soon as we return, and that must not be the old one.
                taken = catalog.is_ours(request.target) or self._is_stock(request.target)
                opened = commit.new_staging(request.run).name, taken
        steps, openings = zip(*ranks.gather((request.step, opened)), strict=True)
        folder, replacing = request.run / openings[0][0], openings[0][1]
        background = request.background and not replacing

        with self._removed_on_failure(folder), _writing(request.run):
            if len(set(steps)) > 1:
                raise SaveError(f"All ranks must save the same step, and they gave {list(steps)}.")
            plan = self._commit_plan(request, folder, optimizer and optimizer.kind) if ranks.rank() == 0 else None
            if background:
                snapshot = self._buffers.snapshot(lives, defer_optimizer=request.defer_optimizer_copy)
            else:
                snapshot = Snapshot([Payload(live.piece, functools.partial(host_bytes, live.tensor)) for live in lives])

        self._writer = Writer(folder, request.target, ranks.rank(), ranks.world_size(), self._timeout, plan, started)
        # Only the main thread reads from a card. Any other write goes to a thread, where it can time out.
        in_thread = background or all(on_host(live.tensor) for live in lives)
        self._writer.start(snapshot.payloads + small, snapshot.copies, snapshot.waits, in_thread=in_thread)
        self._transfer, self._step, self._pause = snapshot.transfer, int(request.step), time.monotonic() - called
        if not background:
            self.wait()
            self.last = self.last and replace(self.last, pause_seconds=max(ranks.gather(time.monotonic() - called)))
        return request.target

    def _commit_plan(self, request: Request, folder: Path, optimizer: str | None) -> Commit:
        try:
            metadata = msgspec.json.decode(msgspec.json.encode(dict(request.metadata)))
        except (TypeError, ValueError, RecursionError) as error:
            raise SaveError(f"The metadata of a checkpoint must be JSON: {error}.") from error
        self._state.model.write_description(folder)
        if request.write_files:
            request.write_files(folder)
        self._sequences[request.run] = max(self._sequences[request.run], self.least_sequence) + 1
        draft = Manifest(
            sequence=self._sequences[request.run],
            global_step=int(request.step),
            saved_at=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            layout=self._state.layout,
            optimizer=optimizer,
            metadata=metadata,
            files={},
            side_files={},
            pieces=(),
            after_stock=catalog.stock_fingerprints(request.run),
            metric=request.score(),
        )
        if os.path.lexists(request.target) and not request.target.is_dir():
            raise SaveError(f"{request.target} is in the way, and is not a folder. Move it away.")
        stale = frozenset(catalog.contents(request.target))
        return Commit(
            draft,
            self._state.model.index_name,
            request.retention,
            stale,
            self._is_stock(request.target),
        )

    @property
    def saving(self) -> bool:
        return self._writer is not None

    def wait_for_copy(self) -> None:
        if self._transfer is not None:
            self._transfer.hold_back_compute()
            self._transfer = None
        if self._writer is not None:
            started = time.monotonic()
            self._writer.copied.wait()
            self._pause += time.monotonic() - started

    def poll(self) -> bool:
        if (writer := self._writer) is None:
            return True
        # A failure is set before the writer finishes, so it must be read after.
        status = writer.is_done(), writer.failure() is not None, writer.committed, self._pause
        finished, failed, committed, pauses = zip(*ranks.gather(status), strict=True)
        if any(failed):
            self._writer = None
            # A writer that hangs may still be reading the old buffers.
            self._buffers = Buffers()
            with self._removed_on_failure(writer.folder):
                try:
                    with ranks.together():
                        if failure := writer.failure():
                            raise failure
                finally:
                    writer.cancel()
        elif all(finished):
            self._writer = None
            size, seconds = committed[0]
            self.last = Saved(writer.target, self._step, size, max(pauses), seconds)
        return self._writer is None

    def wait(self) -> None:
        # Short collectives in turn, since one long one would run into the backend's own time limit.
        while self._writer is not None:
            self._writer.finished.wait(0.2)
            self.poll()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.join(GRACE_SECONDS)
            self._writer.cancel()
            self._writer = None
        sweeper.wait(min(self._timeout, GRACE_SECONDS))
        self._claims.close()
        self._sequences.clear()

    @contextlib.contextmanager
    def _removed_on_failure(self, folder: Path) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._remove(folder)
            raise

    @staticmethod
    def _remove(folder: Path) -> None:
        if ranks.rank() == 0:
            # This renames it first, so that an overdue writer cannot commit it half deleted.
            with contextlib.suppress(OSError):
                commit.delete(folder)
