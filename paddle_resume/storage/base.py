"""This module defines what every place that keeps checkpoints must offer."""

import contextlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from paddle_resume import formats
from paddle_resume.core.history import ResumeNote
from paddle_resume.core.info import CheckpointInfo
from paddle_resume.core.manifest import Manifest
from paddle_resume.core.user_input import Location
from paddle_resume.distributed.coordinator import ALONE, Coordinator
from paddle_resume.errors import CheckpointNotFoundError, DamagedCheckpointError
from paddle_resume.formats.base import Meter, silent


@dataclass(frozen=True)
class Staging:
    """A local folder in which the files of a new checkpoint are gathered before its commit."""

    folder: Path
    name: str  # of the checkpoint
    stale: frozenset[str] = frozenset()  # the files that were under that name when the save began
    over_stock: bool = False  # those files are a checkpoint of the stock Trainer
    replaces: bool = False  # those files are a checkpoint of any format


class Store(ABC):
    """The checkpoints of one run in one place.

    To save, call `begin`, put the files into the staging folder, and call `commit`, or else `abort`. To read, call
    `list_checkpoints` or `get`, and then `open`. A store decides nothing: `CheckpointManager` chooses and rotates.

    All ranks of the coordinator must call the methods that list, get or check a checkpoint. The others talk to no rank.
    """

    # If set, rotation spares steps above the newest save's. A job that could not reach the store may be behind it.
    keeps_later_steps = False
    # Set if the store keeps a checkpoint in several parts, one of which may make up for damage in another.
    has_replicas = False
    # Set if `open` copies every byte to the local disk.
    downloads = False

    def __init__(self, location: Location, coordinator: Coordinator = ALONE) -> None:
        self.location = location
        self.coordinator = coordinator

    @abstractmethod
    def list_checkpoints(self, *, report: bool = False) -> list[CheckpointInfo]:
        """Return the committed checkpoints, damaged ones included, in the order of `core.order.newest_first`.

        Each `path` is directly under `location`, and each `name` is checkpoint-N. The store sets `damage_noted`.
        With `report`, also warn of saves that did not finish, and raise if a resume must not go on from this list.
        """

    @abstractmethod
    def open(self, info: CheckpointInfo, *, tensors: bool = True) -> Path:
        """Return a local folder with the checkpoint's files, which lasts until `close`. Damage is no reason to raise.

        Without `tensors`, only the manifest and trainer_state.json must be real. Other files need only their sizes.
        """

    @abstractmethod
    def begin(self, name: str) -> Staging:
        """Make an empty staging folder for the checkpoint `name`."""

    @abstractmethod
    def commit(self, staging: Staging, manifest: Manifest) -> Location:
        """Add the manifest to the staged files, make them a checkpoint, and return its path.

        A kill must leave either the new checkpoint or the earlier one of that name whole. A damage note of the
        earlier one does not pass to the new one.
        """

    @abstractmethod
    def abort(self, staging: Staging) -> None:
        """Drop a save that will not be committed."""

    @abstractmethod
    def delete(self, info: CheckpointInfo) -> None:
        """Delete a checkpoint. A kill must leave it either whole or unlisted."""

    @abstractmethod
    def note_damage(self, info: CheckpointInfo, fault: DamagedCheckpointError | None) -> None:
        """Make later listings set `damage_noted`, or with None clear it. Never raise, as the store may be read-only."""

    def get(self, name: str) -> CheckpointInfo | None:
        """Return the newest checkpoint of that name, if there is one."""
        return next((info for info in self.list_checkpoints() if info.name == name), None)

    def check_bytes(self, info: CheckpointInfo, meter: Meter = silent) -> None:
        """Read every byte, and raise `DamagedCheckpointError` if a resume would."""

        def find_obstacle() -> str | None:
            return formats.verify(self.open(info), meter).obstacle

        if problem := self.coordinator.run_long_on_first(find_obstacle):
            raise DamagedCheckpointError(problem)

    def is_whole(self, info: CheckpointInfo) -> bool:
        """Return False if the checkpoint needs files that were saved on a node which this store cannot reach."""
        return True

    def read_resume_note(self) -> ResumeNote | None:
        """Return the note that a job left when it went back, if the store keeps one. Call this after a listing."""
        return None

    def list_unfinished(self) -> list[CheckpointInfo]:
        """Return the folders that have a checkpoint's name but no commit, as far as the store shows them."""
        return []

    def exists(self) -> bool:
        return bool(self.list_checkpoints())

    def not_found(self) -> CheckpointNotFoundError:
        """Return the error for a reader who finds no checkpoint here."""
        return CheckpointNotFoundError(f"{self.location} holds no checkpoint.")

    def locked(self, advice: str) -> contextlib.AbstractContextManager[object]:
        """Keep other jobs out, if the store has locks. `advice` ends the error if another job holds the lock."""
        return contextlib.nullcontext()

    def show(self, text: str) -> str:
        """Return `text` with the store's location in place of any temporary folder that `open` has returned."""
        return text

    def close(self) -> None:  # noqa: B027
        """Remove the temporary folders that `open` has returned."""
