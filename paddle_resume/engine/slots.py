"""This module saves snapshots: checkpoints whose tensor files are also the buffers into which a save copies.

Each rank has two slots of mapped files. A snapshot links to one slot, while the next is copied into the other.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from paddle_resume.core import names
from paddle_resume.core.history import History
from paddle_resume.core.pieces import Piece
from paddle_resume.distributed.fleet import ranks
from paddle_resume.engine.buffers import Buffers, Staged
from paddle_resume.engine.saving import Request, Saver
from paddle_resume.errors import SaveError
from paddle_resume.formats.mapped_file import MappedFile
from paddle_resume.formats.tensor_file import Payload, Written, write_tensors
from paddle_resume.state.tensors import LiveTensor
from paddle_resume.state.training import TrainingState
from paddle_resume.storage import FolderStore, commit
from paddle_resume.storage.describing import numbered_folders
from paddle_resume.storage.disks import Disk

_SLOTS = 2
_MOMENTS = 2  # Adam's, each at least as large as its weight
_ADVICE = "Give it more room, as with --shm-size for a container, or put --snapshot_dir on a local disk."


class Slots(Buffers):
    """These buffers lie in files in `folder`. Each call of `allocate` turns to the other slot."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._turn = 0
        self._slots: list[tuple[list[Piece], dict[str, MappedFile]]] = [([], {})] * _SLOTS

    def _allocate_plain(self, pieces: list[Piece]) -> list[Any]:
        self._turn = turn = (self._turn + 1) % _SLOTS
        if self._slots[turn][0] != pieces:
            self._slots[turn] = [], {}  # the old files must not take room beside the new ones
            self._slots[turn] = pieces, self._map(pieces)
        self._plain = {piece: view for file in self._slots[turn][1].values() for piece, view in file.views.items()}
        return []

    def _map(self, pieces: list[Piece]) -> dict[str, MappedFile]:
        try:
            return {
                section: MappedFile(
                    self._folder / f"{names.SLOT}{ranks.rank()}-{self._turn}-{section}",
                    [piece for piece in pieces if piece.section == section],
                )
                for section in {piece.section for piece in pieces}
            }
        except OSError as error:
            size = sum(piece.nbytes for piece in pieces) / 1e6
            raise SaveError(f"{self._folder} cannot take a snapshot of {size:,.0f} MB: {error}. {_ADVICE}") from error

    def stage(self, lives: Sequence[LiveTensor], *, defer_optimizer: bool) -> Staged:
        staged, files = super().stage(lives, defer_optimizer=defer_optimizer), self._slots[self._turn][1]

        def write_file(path: Path, payloads: Sequence[Payload]) -> Written:
            file = files.get(payloads[0].piece.section)
            return file.publish(path, payloads) if file else write_tensors(path, payloads)

        staged.write_file = write_file
        return staged


class SnapshotSaver(Saver):
    """This saver keeps the last snapshot in `folder` while it writes the next. Call every method on all ranks."""

    def __init__(self, state: TrainingState, timeout: float, folder: Path, loaded: Path | None) -> None:
        """Keep only `loaded` of the folder's snapshots, and raise if the folder is too small."""
        super().__init__(state, timeout, each_node=True)
        self._buffers = Slots(folder)
        self._newest = loaded.name if loaded else None
        try:
            self._store = store = self.prepare(folder)
            self._clear_all_but_newest(slots_too=True)
            self._check_room(store)
        except BaseException:
            self.close()
            raise

    def take(self, request: Request, after: History) -> None:
        """Begin a snapshot of a state that the saves in `after` have led to."""
        self.wait()
        self._clear_all_but_newest(slots_too=False)
        self._store.history = self._store.history.including(after)
        self.save(request)
        self._newest = request.target.name

    def _clear_all_but_newest(self, *, slots_too: bool) -> None:
        """Unlist the snapshot whose slot is about to be overwritten."""
        with self._store.writing():
            if self._store.is_leader:
                for folder in numbered_folders(self._store.location, but=[self._newest]):
                    commit.delete(folder)
                for file in self._store.location.glob(f"{names.SLOT}*") if slots_too else ():
                    file.unlink()

    def _check_room(self, store: FolderStore) -> None:
        """Raise unless two snapshots fit. A new optimizer has no state yet, so this takes the least that it needs."""
        with ranks.together():
            optimizer = self._state.optimizer_state()
            lives = self._state.tensors(optimizer, weights_only=False)
        planned = self._planner.plan(lives, {}, store.disk).tensors
        size = sum(live.piece.nbytes for live in planned)
        has_state = any(ranks.gather(any(live.piece.section == "optimizer" for live in lives)))
        if optimizer and not has_state and "Adam" in optimizer.kind:
            size += _MOMENTS * sum(live.piece.nbytes for live in planned if live.is_trained) // self._shares(store.disk)
        sizes = ranks.gather(size)
        needed = _SLOTS * sum(sizes[rank] for rank in store.disk.members)
        with store.writing():
            held = sum(file.stat().st_size for file in store.location.rglob("*.safetensors"))
            if (room := shutil.disk_usage(store.location).free + held) < needed:
                raise SaveError(
                    f"Snapshots need at least {needed / 1e6:,.0f} MB in {store.location.parent}, which has "
                    f"{room / 1e6:,.0f} MB free. {_ADVICE}"
                )

    def _shares(self, disk: Disk) -> int:
        """Return over how many disks the optimizer's state for one disk's weights may be spread."""
        return min(disk.count, self._state.layout.sharding) if self._state.layout.sharding_stage in (1, 2) else 1

    def _write_side_files(self, request: Request, folder: Path) -> None:
        """Write none, since a resume reads none."""
