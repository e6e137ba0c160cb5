"""This module keeps a run's checkpoints in a folder that all ranks share."""

import contextlib
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import msgspec

from paddle_resume import formats
from paddle_resume.core import names
from paddle_resume.core.info import CheckpointInfo
from paddle_resume.core.manifest import Manifest, Node
from paddle_resume.distributed.coordinator import ALONE, Coordinator
from paddle_resume.errors import CheckpointError, CheckpointNotFoundError, DamagedCheckpointError, SaveError, listed
from paddle_resume.formats import nodes
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.formats.tensor_file import Payload
from paddle_resume.log import logger, warn_damaged
from paddle_resume.storage import commit, lock, receipts
from paddle_resume.storage.base import Staging, Store
from paddle_resume.storage.inventory import Inventory, Part, newest_first

T = TypeVar("T")

READER_ADVICE = "Pass the folder of a checkpoint or of a run."


@dataclass(frozen=True)
class Disk:
    """The ranks that see the same folder as this rank. The first of them locks it, commits to it and rotates it."""

    members: tuple[int, ...]
    index: int = 0
    count: int = 1  # of disks in the job


class FolderStore(Store):
    """A run's folder on one file system. A job calls `claim` and `recover` before it saves."""

    location: Path
    shares_disk = True  # all ranks must see the same folder

    def __init__(self, path: Path, coordinator: Coordinator = ALONE, *, deletes_in_background: bool = False) -> None:
        super().__init__(path, coordinator)
        self.disk = Disk(tuple(range(coordinator.world_size())))
        self.sequence = 0  # the highest sequence number that is taken
        self.origins: tuple[str, ...] = ()
        self._deletes_in_background = deletes_in_background
        self._begun_by_stock: set[Path] = set()

    def at(self, path: Path) -> "FolderStore":
        """Return the same kind of store for another folder."""
        return type(self)(path, self.coordinator)

    def own_folder(self) -> "FolderStore":
        """Return this rank's folder as a store that talks to no other rank, and so may be used in any thread."""
        return FolderStore(self.location, deletes_in_background=True)

    @property
    def looks_here(self) -> bool:
        """Whether this rank must look at the folder itself, and cannot leave that to rank 0."""
        return not self.shares_disk or self.coordinator.rank() == 0

    @property
    def is_leader(self) -> bool:
        return self.coordinator.rank() == self.disk.members[0]

    # Listing.

    def list_checkpoints(self, *, report: bool = False) -> list[CheckpointInfo]:
        return self.coordinator.from_first(lambda: self._scan(report=report))

    def get(self, name: str) -> CheckpointInfo | None:
        """Return what the folder `name` holds, even if a run would not list it, such as plain weights."""
        info = self.coordinator.from_first(lambda: describe(self.location / name))
        return info if info.format or info.fault else None

    def list_unfinished(self) -> list[CheckpointInfo]:
        paths = (path for path in reversed(numbered_folders(self.location)) if path.is_dir())
        return [describe(path) for path in paths if not is_committed(path)]

    def _scan(self, *, report: bool = False) -> list[CheckpointInfo]:
        paths = list(filter(is_committed, numbered_folders(self.location)))
        for path in (self.location / name for name in formats.list_folder(self.location)):
            # After a kill in the middle of a replacement, the old checkpoint is still the committed one.
            if (original := names.original(path)) != path and not formats.NATIVE.is_committed(original):
                paths.append(path)
        found = newest_first(map(describe, paths))
        if report:
            self._report_unfinished_stock(max((info.step or 0 for info in found), default=-1))
        return found

    def _report_unfinished_stock(self, reached: int) -> None:
        for path, step in numbered_folders(self.location).items():
            if step > reached and formats.STOCK.was_begun(path) and not is_committed(path):
                formats.refuse_paddleformers(path)
                warn_damaged(path, f"{path} has no trainer_state.json: its save did not finish.")

    def exists(self) -> bool:
        return os.path.isdir(self.location)

    def explain_absence(self) -> str:
        """Return why no checkpoint is listed, as the rest of a sentence that starts with the folder."""
        if os.path.isfile(self.location):
            return "is a file"
        if names.PENDING_MANIFEST in formats.list_folder(self.location):
            return "is a save that was never committed"
        return "holds no checkpoint" if self.exists() else "does not exist"

    def not_found(self) -> CheckpointNotFoundError:
        path = self.location
        beside = [] if os.path.isfile(path) else [each.name for each in numbered_folders(path.parent) if each != path]
        advice = f"{path.parent} holds {listed(reversed(beside))}." if beside else READER_ADVICE
        return CheckpointNotFoundError(f"{path} {self.explain_absence()}. {advice}")

    # Reading.

    def open(self, info: CheckpointInfo, *, tensors: bool = True) -> Path:
        return self.location / info.path.name

    def is_whole(self, info: CheckpointInfo) -> bool:
        return not info.node or self.coordinator.from_first(lambda: nodes.stands_alone(self.open(info)))

    def check_visible(self, info: CheckpointInfo) -> None:
        """Raise unless every rank can read the checkpoint from its own folder. Call on all ranks."""
        seeing = self.coordinator.gather(os.path.isdir(path := self.open(info)))
        if seeing[0] and (blind := [rank for rank, sees in enumerate(seeing) if not sees]):
            raise CheckpointNotFoundError(
                f"Rank {listed(blind)} cannot see {path}. Put it on a disk that all ranks share, or pass "
                "--save_on_each_node true, with which ranks get it from each other."
            )

    def read(self, info: CheckpointInfo, use: Callable[[Checkpoint], T], *, check_first: bool) -> T:
        """Open a checkpoint that has a manifest on every rank, and return what `use` makes of it. Call on all ranks.

        Bytes are checked as they are read. With `check_first`, they are all checked before `use` is called, too.
        """
        self.check_visible(info)
        with self.coordinator.together():
            checkpoint = Checkpoint(self.open(info))
            if self.coordinator.rank() == 0:
                checkpoint.check_sizes()
                if check_first:
                    checkpoint.check_bytes()
        return use(checkpoint)

    def note_damage(self, info: CheckpointInfo, fault: DamagedCheckpointError | None) -> None:
        if self.coordinator.rank() == 0 and not info.weights_only:
            write_damage_note(self.open(info), fault)

    def note_passed_over(self, info: CheckpointInfo, fault: DamagedCheckpointError) -> None:
        """Record that a run has resumed from an older checkpoint than this one. Here, the damage note says it all."""

    # Saving.

    def locked(self, advice: str = "Stop it, or use another output_dir.") -> contextlib.AbstractContextManager[None]:
        return lock.locked(self.location, advice)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """If the block fails to write on any rank, raise `SaveError` on all. Call on all ranks."""
        with self.coordinator.together():
            try:
                yield
            except OSError as error:
                raise SaveError(f"Cannot write to {self.location}: {error}. Earlier checkpoints are intact.") from error

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Lock the folder on every disk, check that all ranks can write to it, and set `disk`. Call on all ranks."""
        groups: list[tuple[int, ...]] = []
        left = list(range(self.coordinator.world_size()))
        with contextlib.ExitStack() as locks:
            while left:
                groups.append(self._claim_next_disk(left, locks))
                left = sorted(set(left).difference(groups[-1]))
                if left and self.shares_disk:
                    raise SaveError(
                        f"Rank {listed(left)} cannot see what rank 0 writes to its output_dir. Put that on a disk "
                        "that all ranks share, or pass --save_on_each_node true."
                    )
            index = next(index for index, group in enumerate(groups) if self.coordinator.rank() in group)
            self.disk = Disk(groups[index], index, len(groups))
            yield

    def find_disk(self) -> None:
        """Set `disk` without keeping the lock. A job that may never save need not prove that it shares a folder."""
        if not self.shares_disk:
            with self.claim():
                pass

    def _claim_next_disk(self, left: list[int], locks: contextlib.ExitStack) -> tuple[int, ...]:
        """Return the ranks that see a folder which the first of `left` makes. Node names do not tell who shares."""
        rank, probe = self.coordinator.rank(), None
        try:
            with self.writing():
                if rank == left[0]:
                    locks.enter_context(self.locked())
                    probe = commit.new_staging(self.location)
            folder = self.location / str(self.coordinator.gather(probe and probe.name)[left[0]])
            with self.writing():
                if sees := rank in left and folder.is_dir():
                    (folder / str(rank)).touch()
            return tuple(each for each, saw in enumerate(self.coordinator.gather(sees)) if saw)
        finally:
            if probe:
                commit.discard(probe)

    def recover(self) -> None:
        """Finish or take back a save that a kill cut short, and clear away what it left. Call on all ranks."""
        ranks = self.coordinator
        with ranks.together():
            own = [Part.of(info) for info in self._scan() if info.has_manifest] if self.is_leader else []
        leaders = [rank for rank, leads in enumerate(ranks.gather(self.is_leader)) if leads]
        parts = [part for leader in leaders for part in ranks.broadcast(own if ranks.rank() == leader else [], leader)]
        # Saves that are taken back count too, because a disk that is away may still hold their numbers.
        self.sequence = max((part.info.sequence or 0 for part in parts), default=0)
        known = {origin for part in parts for origin in part.info.origins}
        self.origins = tuple(sorted(known)) or (ranks.gather(uuid.uuid4().hex[:16])[0],)
        inventory = Inventory(parts)
        with self.writing():
            for info in (part.info for part in own if part.is_unconfirmed):
                if inventory.is_committed(info):
                    commit.confirm(self.open(info))
                else:
                    logger.info(f"Removing {info.path}, which not every node committed.")
                    commit.take_back(self.open(info))
        with self.writing():
            if self.is_leader:
                commit.tidy(self.location)
                self._begun_by_stock.update(filter(formats.STOCK.was_begun, numbered_folders(self.location)))

    def tidy(self) -> None:
        """Clear away what a killed save or download left on rank 0's disk. Call on all ranks."""
        with self.writing():
            if self.coordinator.rank() == 0:
                commit.tidy(self.location)

    def begin(self, name: str) -> Staging:
        target = self.location / name
        if os.path.lexists(target) and not target.is_dir():
            raise SaveError(f"{target} is in the way, and is not a folder. Move it away.")
        return self.stage_in(commit.new_staging(self.location), name)

    def stage_in(self, folder: Path, name: str) -> Staging:
        """Return `folder` as the staging folder of the checkpoint `name`, with what is in that checkpoint's way."""
        target = self.location / name
        # An unfinished stock save counts only if it was there at the start. A later one is a script's save_model().
        is_stock = formats.STOCK.was_begun if target in self._begun_by_stock else formats.STOCK.is_committed
        over_stock = is_stock(target)
        stale = frozenset(formats.list_folder(target))
        return Staging(folder, name, stale, over_stock, replaces=over_stock or formats.NATIVE.is_committed(target))

    def place(self, draft: Manifest, save: str, pieces: int) -> Manifest:
        """Return the manifest with its place in the run. `save` names the save on all disks, and has `pieces`."""
        stock = filter(formats.STOCK.is_committed, numbered_folders(self.location))
        return msgspec.structs.replace(
            draft,
            sequence=self.sequence,
            origins=self.origins,
            after_stock=tuple(map(formats.STOCK.fingerprint, stock)),
            node=None if self.commit_is_final else Node(save, self.disk.index, self.disk.count, pieces),
        )

    def write(self, folder: Path, payloads: Sequence[Payload], rank: int, world_size: int) -> None:
        """Write one rank's pieces into a staging folder, and then a receipt for them."""
        receipts.deliver(folder, payloads, rank, world_size)

    def seal(
        self, staging: Staging, draft: Manifest, index_name: str | None, check_late: Callable[[list[int]], None]
    ) -> Manifest:
        """Wait for the receipts of this disk's ranks, and return the manifest of all that is staged."""
        delivered = receipts.collect(staging.folder, self.disk.members, check_late)
        return receipts.seal(staging.folder, draft, delivered, index_name)

    def commit(self, staging: Staging, manifest: Manifest) -> Path:
        target = self.location / staging.name
        is_damaged = formats.NATIVE.is_committed(target) and not describe(target).is_intact
        keep_as = names.STOCK if staging.over_stock else names.DAMAGED if is_damaged else None
        commit.commit(staging.folder, target, manifest, stale=staging.stale, keep_as=keep_as)
        return target

    @property
    def commit_is_final(self) -> bool:
        """Whether a commit on this disk completes the save. If not, nothing may be rotated before `confirm`."""
        return self.disk.count == 1

    def confirm(self, name: str) -> bool:
        """Record that all disks have committed `name`. Return True if this rank may rotate. Call on all ranks."""
        return self.is_leader

    def abort(self, staging: Staging) -> None:
        commit.discard(staging.folder)

    def delete(self, info: CheckpointInfo) -> None:
        (commit.delete_in_background if self._deletes_in_background else commit.delete)(self.open(info))


def numbered_folders(run: Path) -> dict[Path, int]:
    """Return every checkpoint-N in `run` with its step, whoever wrote it, lowest first."""
    steps = {run / name: step for name in formats.list_folder(run) if (step := names.step_of(name)) is not None}
    return dict(sorted(steps.items(), key=lambda item: item[1]))


def is_committed(folder: Path) -> bool:
    return any(each.is_committed(folder) for each in formats.FORMATS)


def describe(folder: Path) -> CheckpointInfo:
    """Return what the folder's format says of it, with what only the file system knows."""
    info = formats.describe(folder)
    if info.format is None and names.PENDING_MANIFEST in formats.list_folder(folder):
        info = replace(info, fault=DamagedCheckpointError(f"{folder} is a save that was never committed."))
    # The stock Trainer writes the weights first, so under a checkpoint's name they are the start of a save.
    if (weights_only := formats.WEIGHTS.claims(folder)) and info.step is not None:
        info = replace(info, fault=DamagedCheckpointError(f"{folder} is a save that has not finished."))
    return replace(
        info,
        weights_only=weights_only,
        damage_noted=os.path.lexists(folder / names.DAMAGE_NOTE),
        is_link=os.path.islink(folder),
    )


def write_damage_note(folder: Path, fault: CheckpointError | None) -> None:
    """Leave a note of the fault in a checkpoint's folder, or with None remove it. The folder may be read-only."""
    note = folder / names.DAMAGE_NOTE
    with contextlib.suppress(OSError):
        note.unlink(missing_ok=True)
        if fault is not None:
            note.write_text(f"{fault}\n", errors="replace")
