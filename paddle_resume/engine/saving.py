"""This module saves one checkpoint. `Saver.save` lists the steps."""

import contextlib
import gc
import math
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from paddle_resume import watchdog
from paddle_resume.core import names, values
from paddle_resume.core.history import History
from paddle_resume.core.info import CheckpointInfo
from paddle_resume.core.manifest import Manifest, Metric, now
from paddle_resume.distributed.fleet import ranks
from paddle_resume.engine.buffers import Buffers, Staged
from paddle_resume.engine.planner import Plan, Planner
from paddle_resume.engine.writer import GRACE_SECONDS, Writer
from paddle_resume.errors import SaveError
from paddle_resume.manager.manager import Rotation
from paddle_resume.manager.retention import Retention
from paddle_resume.state.tensors import LiveTensor, as_raw, in_cpu_memory
from paddle_resume.state.training import TrainingState
from paddle_resume.storage import open_job_store
from paddle_resume.storage.base import Staging
from paddle_resume.storage.commit import wait_for_deletions
from paddle_resume.storage.disks import Disk
from paddle_resume.storage.folder import FolderStore

DEFAULT_TIMEOUT = 1800.0
EXTRA = "extra/"  # the prefix of the caller's own values


@dataclass(frozen=True)
class Request:
    """The arguments of `ShardingIO.save`."""

    run: Path
    step: int
    extra: Mapping[str, Any]
    metadata: Mapping[str, Any]
    background: bool
    defer_optimizer_copy: bool
    weights_only: bool = False
    retention: Retention = field(default_factory=Retention)
    write_files: Callable[[Path], None] | None = None
    metric: tuple[str, float] | None = None
    greater_is_better: bool = False

    @property
    def target(self) -> Path:
        return self.run / names.checkpoint_name(self.step)


@dataclass(frozen=True)
class Saved:
    """A committed save."""

    path: Path
    step: int
    bytes: int
    pause_seconds: float  # for which the slowest rank's training stood still
    commit_seconds: float  # from the start of the save


class _Captured(NamedTuple):
    tensors: list[LiveTensor]
    values: dict[str, bytes]
    optimizer: str | None  # the name of its class


class _Begun(NamedTuple):
    folder: Path  # the staging folder on this rank's disk
    staging: Staging | None  # set on the rank that commits to this disk
    save_id: str
    replaces: bool  # some disk holds a checkpoint of this step already


@dataclass
class _PendingSave:
    """A save whose commit the ranks have not agreed on yet."""

    request: Request
    store: FolderStore
    staging: Staging | None
    staged: Staged
    writer: Writer
    rotate: Callable[[], None]
    pause_seconds: float


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Put off garbage collection. A save makes a few objects for each tensor, and would set off many collections."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class Saver:
    """The saver runs the saves of one `ShardingIO`, at most one at a time."""

    def __init__(self, state: TrainingState, timeout: float, *, each_node: bool) -> None:
        self.least_sequence = 0  # numbers up to this one are taken elsewhere
        self.last: Saved | None = None
        self._state = state
        self.timeout = timeout
        self._each_node = each_node
        self._stores: dict[Path, FolderStore] = {}
        self._rotations: dict[Path, Rotation] = {}
        self._lineage: History | None = None  # of the live state
        self._loaded: tuple[CheckpointInfo, Path | None] | None = None  # if nothing was saved since
        self._planner = Planner(state.layout)
        self._buffers = Buffers()
        self._pending: _PendingSave | None = None
        self._claims = contextlib.ExitStack()
        weakref.finalize(self, self._claims.close)

    @_without_collections()
    def save(self, request: Request) -> Path:
        """Capture, plan, stage, write, commit and rotate. The last three may outlast this call. Call on all ranks."""
        called = time.monotonic()
        self.wait()
        writer = Writer(request.target, self.timeout)
        store = self.store_at(request.run)

        # Capture: name this rank's tensors as pieces, and encode its small values.
        captured = self._capture(request)

        # Plan: agree on which rank writes which piece.
        plan = self._planner.plan(captured.tensors, captured.values, store.disk)

        # Stage: make a staging folder on each disk, and copy the tensors so that training can go on.
        folder, staging, save_id, replaces = self._begin(request, store)
        # A script may write to the folder as soon as we return, and that must not be the old checkpoint's.
        background = request.background and not replaces
        with _aborting(store, staging), watchdog.allowing(self.timeout):
            if background:
                self._buffers.allocate(plan.tensors)
            with store.writing():
                if staging:
                    draft = store.add_history(self._draft(request, captured), save_id, plan.piece_count)
                    self._write_side_files(request, folder)
                staged = self._stage(plan, request, background=background)
        index_name = self._state.model.index_name if plan.has_all_weights else None
        rank, world_size = ranks.rank(), ranks.world_size()

        # Write: each rank puts its pieces and a receipt into the staging folder.
        def write() -> None:
            store.write(folder, staged.complete() + plan.values, rank, world_size, staged.write_file)

        # Commit: one rank of each disk waits for the receipts, adds the manifest and renames the folder.
        def commit(staging: Staging) -> int:
            manifest = store.seal(staging, draft, index_name, writer.check_late)
            store.commit(staging, manifest)
            return sum(file.size for file in manifest.files.values())

        # Rotate: delete what the retention no longer keeps. On several disks, `poll` does this once all have committed.
        def rotate() -> None:
            self._rotations[request.run].rotate(request.retention, request.step)
            store.update_resume_note()

        # Only the main thread reads from a device. Any other write goes to a thread, where it can time out.
        in_thread = background or all(in_cpu_memory(live.tensor) for live in plan.tensors)
        with watchdog.allowing(0 if in_thread else self.timeout):
            writer.start(
                write,
                (lambda: commit(staging)) if staging else None,
                rotate if staging and store.commit_is_final else None,
                write_in_thread=in_thread,
            )
            self._pending = _PendingSave(request, store, staging, staged, writer, rotate, time.monotonic() - called)
            if not background:
                self.wait()
                self.last = self.last and replace(self.last, pause_seconds=max(ranks.gather(time.monotonic() - called)))
        return request.target

    def _capture(self, request: Request) -> _Captured:
        state = self._state
        state.settle()
        with ranks.together():
            if not isinstance(request.step, Integral) or names.step_of(request.target.name) is None:
                raise SaveError(f"The step of a checkpoint must be a whole number from 0 on, not {request.step!r}.")
            optimizer = state.optimizer_state()
            state.model.exclude_from_base(optimizer.trained() if optimizer else ())
            named = state.values(optimizer) | {EXTRA + name: value for name, value in request.extra.items()}
            blobs = {name: values.encode(value, name.removeprefix(EXTRA), as_raw) for name, value in named.items()}
            optimizer = None if request.weights_only else optimizer
            tensors = state.tensors(optimizer, weights_only=request.weights_only)
        return _Captured(tensors, blobs, optimizer.kind if optimizer else None)

    def _begin(self, request: Request, store: FolderStore) -> _Begun:
        """Make the staging folders, and take the next sequence number."""
        staging = None
        with contextlib.ExitStack() as on_failure:
            with store.writing():
                if store.is_leader:
                    staging = store.begin(request.target.name)
                    on_failure.callback(store.abort, staging)
            own = staging and (staging.folder.name, staging.replaces)
            steps, begun, taken = zip(*ranks.gather((request.step, own, self.least_sequence)), strict=True)
            if len(set(steps)) > 1:
                raise SaveError(f"All ranks must save the same step, and they gave {list(steps)}.")
            on_failure.pop_all()
        store.count_save(max(taken))
        folder, save_id = request.run / begun[store.disk.members[0]][0], begun[0][0].removeprefix(names.STAGING)
        return _Begun(folder, staging, save_id, any(replaces for _, replaces in filter(None, begun)))

    def _draft(self, request: Request, captured: _Captured) -> Manifest:
        """Return the manifest as far as it is known before the store adds the history and the files are written."""
        try:
            metadata = msgspec.json.decode(msgspec.json.encode(dict(request.metadata)))
        except (TypeError, ValueError, RecursionError) as error:
            raise SaveError(f"The metadata of a checkpoint must be JSON: {error}.") from error
        return Manifest(
            sequence=0,
            global_step=int(request.step),
            saved_at=now(),
            layout=self._state.layout,
            optimizer=captured.optimizer,
            metadata=metadata,
            files={},
            side_files={},
            pieces=(),
            metric=_parse_metric(request),
        )

    def _write_side_files(self, request: Request, folder: Path) -> None:
        self._state.model.write_description(folder)
        if request.write_files:
            request.write_files(folder)

    def _stage(self, plan: Plan, request: Request, *, background: bool) -> Staged:
        if background:
            return self._buffers.stage(plan.tensors, defer_optimizer=request.defer_optimizer_copy)
        return Staged.in_place(plan.tensors)

    # Before the first save.

    def prepare(self, run: Path) -> FolderStore:
        """Claim a run's folder until `close`, and clear away what a killed save left there."""
        self.wait()
        store = open_job_store(run, ranks, each_node=self._each_node)
        self._claims.enter_context(store.claim())
        store.recover()
        self._stores[run], self._rotations[run] = store, Rotation(store)
        store.start_from(self._lineage)
        return store

    def store_at(self, run: Path) -> FolderStore:
        return self._stores.get(run) or self.prepare(run)

    def descend_from(self, source: CheckpointInfo, newest_of: Path | None) -> None:
        """Make later saves descend from a loaded checkpoint. `newest_of` is its run, unless the user named it."""
        self._lineage, self._loaded = source.lineage, (source, newest_of)
        for store in self._stores.values():
            store.start_from(self._lineage)

    def record_resume(self, run: Path) -> None:
        """Leave a note in the run's folder if the last load took another checkpoint than "auto" would."""
        store = self.store_at(run)
        if self._loaded:
            source, newest_of = self._loaded
            if any(ranks.gather(newest_of is None or newest_of.resolve() != run.resolve())):
                store.note_resume(source)

    def reserve(self, *, weights_only: bool) -> None:
        """Make the plan, and allocate the buffers for it."""
        self.wait()
        with ranks.together():
            tensors = self._state.tensors(self._state.optimizer_state(), weights_only=weights_only)
        disk = next((store.disk for store in self._stores.values()), Disk(tuple(range(ranks.world_size()))))
        self._buffers.reserve(self._planner.plan(tensors, {}, disk).tensors)

    # While a save is pending.

    @property
    def saving(self) -> bool:
        return self._pending is not None

    def wait_for_copy(self) -> None:
        if self._pending:
            self._pending.pause_seconds += self._pending.staged.wait_for_copy()

    def poll(self) -> bool:
        """Return True if no save is pending any more, and raise on all ranks if it has failed on any."""
        if (save := self._pending) is None:
            return True
        writer = save.writer
        # A failure is set before the writer finishes, so it must be read after.
        status = writer.is_done(), writer.failure() is not None, writer.committed, save.pause_seconds
        finished, failed, committed, pauses = zip(*ranks.gather(status), strict=True)
        if any(failed):
            self._fail(save)
        if not all(finished):
            return False
        self._pending, self._lineage, self._loaded = None, save.store.history, None
        sizes, seconds = zip(*filter(None, committed), strict=True)
        self.last = Saved(save.request.target, int(save.request.step), sum(sizes), max(pauses), max(seconds))
        if not save.store.commit_is_final:
            may_rotate = save.store.confirm(save.request.target.name)
            with ranks.together():
                if may_rotate:
                    save.rotate()
        return True

    def _fail(self, save: _PendingSave) -> None:
        self._pending = None
        # A writer that hangs may still be reading the old buffers.
        self._buffers = Buffers()
        with _aborting(save.store, save.staging):
            try:
                with ranks.together():
                    if failure := save.writer.failure():
                        raise failure
            finally:
                save.writer.cancel()

    def wait(self) -> None:
        # Short collectives in turn, since one long one would run into the backend's own time limit.
        while self._pending:
            self._pending.writer.join(0.2)
            self.poll()

    def close(self) -> None:
        if save := self._pending:
            save.writer.join(GRACE_SECONDS)
            save.writer.cancel()
            self._pending = None
        wait_for_deletions(min(self.timeout, GRACE_SECONDS))
        self._claims.close()
        self._stores.clear()


def _parse_metric(request: Request) -> Metric | None:
    if request.metric is None:
        return None
    try:
        name, value = request.metric
        # JSON has no NaN, and a run that has diverged must still be saved.
        return Metric(str(name), float(value), bool(request.greater_is_better)) if math.isfinite(value) else None
    except (TypeError, ValueError) as error:
        raise SaveError(f'metric must be a name and a number, like ("loss", 0.5), not {request.metric!r}.') from error


@contextlib.contextmanager
def _aborting(store: FolderStore, staging: Staging | None) -> Iterator[None]:
    """Drop the save if the block fails."""
    try:
        yield
    except Exception:
        if staging:
            store.abort(staging)
        raise
