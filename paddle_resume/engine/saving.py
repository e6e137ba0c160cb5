"""Saving: capture, plan, write."""

import contextlib
import functools
import os
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import datetime, timezone
from numbers import Integral
from pathlib import Path
from typing import NamedTuple

import msgspec

from paddle_resume.core import names, values
from paddle_resume.core.manifest import Manifest, Node
from paddle_resume.distributed import ranks
from paddle_resume.engine import disks
from paddle_resume.engine.buffers import Buffers, Snapshot
from paddle_resume.engine.disks import Disk
from paddle_resume.engine.planner import Planner
from paddle_resume.engine.request import Request, Saved
from paddle_resume.engine.run_folder import RunFolder
from paddle_resume.engine.writer import GRACE_SECONDS, Commit, Writer
from paddle_resume.errors import SaveError
from paddle_resume.formats.tensor_file import Payload
from paddle_resume.manager import catalog
from paddle_resume.manager.retention import Retention
from paddle_resume.state.optimizer import OptimizerState
from paddle_resume.state.pinned import Transfer
from paddle_resume.state.tensors import as_raw, host_bytes, on_host
from paddle_resume.state.training import TrainingState
from paddle_resume.storage import commit, sweeper

DEFAULT_TIMEOUT = 1800.0
EXTRA = "extra/"


class _InFlight(NamedTuple):
    run: RunFolder
    step: int
    retention: Retention
    node: Node | None


class Saver:
    """Has at most one save in flight."""

    def __init__(self, state: TrainingState, timeout: float, *, each_node: bool) -> None:
        self._state = state
        self._timeout = timeout
        self._each_node = each_node
        self._folders: dict[Path, RunFolder] = {}
        self.least_sequence = 0  # numbers up to this one are taken elsewhere
        self._planner = Planner(state.layout)
        self._buffers = Buffers()
        self._writer: Writer | None = None
        self._transfer: Transfer | None = None
        self._in_flight: _InFlight | None = None
        self._pause = 0.0  # of the save in flight
        self.last: Saved | None = None
        self._claims = contextlib.ExitStack()
        weakref.finalize(self, self._claims.close)

    def prepare(self, run: Path) -> RunFolder:
        self.wait()
        disk = self._claims.enter_context(disks.claimed(run, each_node=self._each_node))
        self._folders[run] = RunFolder(run, disk)
        return self._folders[run]

    def reserve(self, *, weights_only: bool) -> None:
        self.wait()
        with ranks.together():
            lives = self._state.tensors(self._state.optimizer_state(), weights_only=weights_only)
        shared = Disk(tuple(range(ranks.world_size())), 0, 1)
        disk = next((run.disk for run in self._folders.values()), shared)
        self._buffers.reserve(self._planner.share(lives, {}, disk).tensors)

    def save(self, request: Request) -> Path:
        called = time.monotonic()
        self.wait()
        started = time.monotonic()
        run = self._folders.get(request.run) or self.prepare(request.run)
        self._state.sharding.settle()

        with ranks.together():
            if not isinstance(request.step, Integral) or names.step_of(request.target.name) is None:
                raise SaveError(f"The step of a checkpoint must be a whole number from 0 on, not {request.step!r}.")
            optimizer = self._state.optimizer_state()
            self._state.model.exclude_from_base(optimizer.trained() if optimizer else ())
            named = self._state.values(optimizer) | {EXTRA + name: value for name, value in request.extra.items()}
            blobs = {name: values.encode(value, name.removeprefix(EXTRA), as_raw) for name, value in named.items()}
            optimizer = None if request.weights_only else optimizer
            lives = self._state.tensors(optimizer, weights_only=request.weights_only)
        assigned = self._planner.share(lives, blobs, run.disk)

        opened = None
        with disks.writing(request.run):
            if run.disk.is_led_here:
                # A script may write to the folder as soon as we return, and that must not be the old one.
                taken = catalog.is_ours(request.target) or run.is_stock(request.target)
                opened = commit.new_staging(request.run).name, taken
        steps, openings, floors = zip(*ranks.gather((request.step, opened, self.least_sequence)), strict=True)
        folder = request.run / openings[run.disk.members[0]][0]
        background = request.background and not any(each[1] for each in openings if each)
        run.sequence = max(run.sequence, *floors) + 1
        node = run.node(openings[0][0].removeprefix(names.STAGING), assigned.total)

        lives, plan = assigned.tensors, None
        with _on_failure(functools.partial(run.give_up, folder)), disks.writing(request.run):
            if len(set(steps)) > 1:
                raise SaveError(f"All ranks must save the same step, and they gave {list(steps)}.")
            if run.disk.is_led_here:
                draft = self._draft(request, run, optimizer, node)
                plan = self._commit_plan(request, run, folder, draft, indexed=assigned.has_all_weights)
            if background:
                snapshot = self._buffers.snapshot(lives, defer_optimizer=request.defer_optimizer_copy)
            else:
                snapshot = Snapshot([Payload(live.piece, functools.partial(host_bytes, live.tensor)) for live in lives])

        self._writer = Writer(folder, request.target, ranks.rank(), ranks.world_size(), self._timeout, plan, started)
        # Only the main thread reads from a card. Any other write goes to a thread, where it can time out.
        in_thread = background or all(on_host(live.tensor) for live in lives)
        self._writer.start(snapshot.payloads + assigned.values, snapshot.copies, snapshot.waits, in_thread=in_thread)
        self._transfer, self._pause = snapshot.transfer, time.monotonic() - called
        self._in_flight = _InFlight(run, int(request.step), request.retention, node)
        if not background:
            self.wait()
            self.last = self.last and replace(self.last, pause_seconds=max(ranks.gather(time.monotonic() - called)))
        return request.target

    def _draft(self, request: Request, run: RunFolder, optimizer: OptimizerState | None, node: Node | None) -> Manifest:
        try:
            metadata = msgspec.json.decode(msgspec.json.encode(dict(request.metadata)))
        except (TypeError, ValueError, RecursionError) as error:
            raise SaveError(f"The metadata of a checkpoint must be JSON: {error}.") from error
        return Manifest(
            sequence=run.sequence,
            global_step=int(request.step),
            saved_at=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            layout=self._state.layout,
            optimizer=optimizer.kind if optimizer else None,
            metadata=metadata,
            files={},
            side_files={},
            pieces=(),
            after_stock=catalog.stock_fingerprints(request.run),
            metric=request.score(),
            origins=run.origins,
            node=node,
        )

    def _commit_plan(self, request: Request, run: RunFolder, folder: Path, draft: Manifest, *, indexed: bool) -> Commit:
        self._state.model.write_description(folder)
        if request.write_files:
            request.write_files(folder)
        if os.path.lexists(request.target) and not request.target.is_dir():
            raise SaveError(f"{request.target} is in the way, and is not a folder. Move it away.")
        return Commit(
            draft,
            index_name=self._state.model.index_name if indexed else None,
            retention=request.retention,
            stale=frozenset(catalog.contents(request.target)),
            over_stock=run.is_stock(request.target),
            writers=run.disk.members,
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
        if (writer := self._writer) is None or (flight := self._in_flight) is None:
            return True
        # A failure is set before the writer finishes, so it must be read after.
        status = writer.is_done(), writer.failure() is not None, writer.committed, self._pause
        finished, failed, committed, pauses = zip(*ranks.gather(status), strict=True)
        if any(failed):
            self._writer = None
            # A writer that hangs may still be reading the old buffers.
            self._buffers = Buffers()
            with _on_failure(functools.partial(flight.run.give_up, writer.folder, writer.target, flight.node)):
                try:
                    with ranks.together():
                        if failure := writer.failure():
                            raise failure
                finally:
                    writer.cancel()
        elif all(finished):
            self._writer = None
            sizes, seconds = zip(*filter(None, committed), strict=True)
            self.last = Saved(writer.target, flight.step, sum(sizes), max(pauses), max(seconds))
            if flight.node:
                flight.run.confirm(writer.target, flight.retention)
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
        self._folders.clear()


@contextlib.contextmanager
def _on_failure(undo: Callable[[], None]) -> Iterator[None]:
    try:
        yield
    except Exception:
        undo()
        raise
