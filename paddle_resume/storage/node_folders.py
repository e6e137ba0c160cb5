"""This module keeps a run's checkpoints in one folder on each node's own disk.

Each node commits its folder by itself. Only when all have done so does any node delete an older checkpoint.
"""

import contextlib
import functools
import pickle
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from msgspec.structs import replace as replace_fields

from paddle_resume import formats
from paddle_resume.core import names
from paddle_resume.core.info import CheckpointInfo
from paddle_resume.core.manifest import Manifest
from paddle_resume.errors import CheckpointError, DamagedCheckpointError, IncompatibleCheckpointError, listed
from paddle_resume.formats.base import Meter, silent
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.log import logger
from paddle_resume.storage import commit, node_contents
from paddle_resume.storage.base import Staging
from paddle_resume.storage.describing import describe, write_damage_note
from paddle_resume.storage.folder import FolderStore
from paddle_resume.storage.inventory import Inventory, Part, find_unrelated_runs, key_of


class NodeStore(FolderStore):
    """The folders of all nodes, seen as one store. The `path` of a checkpoint is where this rank holds its part."""

    shares_disk = False
    has_replicas = True
    _last_commit: tuple[Staging, Manifest] | None = None

    def list_checkpoints(self, *, report: bool = False) -> list[CheckpointInfo]:
        return self._merge(lambda: self._scan(report=report), report=report)

    def get(self, name: str, *, report: bool = False) -> CheckpointInfo | None:
        def look() -> list[CheckpointInfo]:
            return [info for info in [describe(self.location / name)] if info.format or info.is_link]

        return next(iter(self._merge(look, report=report)), None)

    def _merge(self, look: Callable[[], Iterable[CheckpointInfo]], *, report: bool) -> list[CheckpointInfo]:
        """Return the committed saves among the folders that `look` finds on each rank."""
        own: list[Part] = []
        with self.coordinator.together():
            for part in map(Part.of, look()):
                own.append(part)
                # If this save is taken back, the checkpoint that it replaced counts again.
                if part.is_unconfirmed and formats.NATIVE.is_committed(old := names.replaced(self.open(part.info))):
                    own.append(Part.of(describe(old)))
        views = dict.fromkeys(view for (view,) in self.coordinator.gather_distinct([pickle.dumps(own)]))
        inventory = Inventory(part for view in views for part in pickle.loads(view))
        saves = inventory.list_saves()
        committed = list(filter(inventory.is_committed, saves))
        if report:
            self._report(committed, [info for info in saves if not inventory.is_committed(info)])
        # On this disk, a save may be waiting under another name.
        held = {key_of(part.info): part.info.name for part in reversed(own)}
        return [replace(info, path=self.location / held.get(key_of(info), info.name)) for info in committed]

    def _report(self, committed: list[CheckpointInfo], cut_short: list[CheckpointInfo]) -> None:
        for info in cut_short if self.coordinator.rank() == 0 else ():
            name = names.original(self.open(info)).name
            logger.warning(f"A save of {name} was cut short before every node had committed it. It is passed over.")
        if pair := find_unrelated_runs(committed):
            both = listed(f"{info.path} of {info.saved_at}" for info in pair)
            raise CheckpointError(
                f"The nodes hold checkpoints of two runs that never met, {both}, so neither is the newest. "
                "Delete the other run's from the nodes, or pass the folder of the checkpoint to go on from."
            )

    def explain_absence(self) -> str:
        if formats.NATIVE.is_committed(self.location) or self._scan():
            return "holds only a save that not every node committed"
        return super().explain_absence()

    def is_whole(self, info: CheckpointInfo) -> bool:
        try:
            if info.has_manifest:
                self.open_on_all_ranks(info)
        except CheckpointError:
            return False
        return True

    def check_bytes(self, info: CheckpointInfo, meter: Meter = silent) -> None:
        if not info.has_manifest:
            return super().check_bytes(info, meter)
        # Each disk is read once. Damage leaves a note there, which makes every rank of that disk look closely.
        path, key = self.open(info), key_of(info)
        self.coordinator.run_long(lambda: node_contents.check_own_part(path, key), here=self.is_leader)
        self.open_on_all_ranks(info)
        return None

    def check_visible(self, info: CheckpointInfo) -> None:
        # Stock files have no manifest to say which are missing, so none is fetched from a peer.
        path = self.open(info)
        views = self.coordinator.gather_distinct([repr((path.absolute(), sorted(formats.list_folder(path)))).encode()])
        if other := next((rank for rank, view in enumerate(views) if view != views[0]), None):
            raise IncompatibleCheckpointError(
                f"{path.name} is in a format of PaddleNLP, and rank {other} does not see the same files in it as rank "
                "0. Put the files of all nodes into one folder, at the same path on each node, and pass that."
            )

    def open_on_all_ranks(self, info: CheckpointInfo, *, check_bytes: bool = False) -> Checkpoint:
        return node_contents.open_spread(self.open(info), key_of(info), self.coordinator, thoroughly=check_bytes)

    def note_damage(self, info: CheckpointInfo, fault: DamagedCheckpointError | None) -> None:
        # With a manifest, each node has noted the damage in its own part. A part that is only away is not damaged.
        if not info.has_manifest:
            super().note_damage(info, fault)

    def note_passed_over(self, info: CheckpointInfo, fault: DamagedCheckpointError) -> None:
        # The save may yet be mended on another node, and the note keeps this node's part from rotation.
        own = describe(self.open(info))
        if own.identity == key_of(info) and not own.damage_noted:
            write_damage_note(self.open(info), fault)

    def commit(self, staging: Staging, manifest: Manifest) -> Path:
        self._last_commit = staging, replace_fields(manifest, pieces=())
        return super().commit(staging, manifest)

    def confirm(self, name: str) -> bool:
        # A later job may take back a folder that is unconfirmed, so no node deletes anything while one is.
        target = self.location / name
        own = self._last_commit[1].non_finite if self._last_commit else ()
        # Each node rotates by its own folders, so all must know of a NaN or of damage that only one of them holds.
        non_finite, noted = zip(*self.coordinator.gather((own, self._list_noted())), strict=True)
        anywhere = next(filter(None, non_finite), ())
        self.noted_elsewhere.clear()
        self.noted_elsewhere.update(*noted)
        confirm = functools.partial(commit.confirm, non_finite=() if own else anywhere)
        is_confirmed = all(self.coordinator.gather(self._succeeds(confirm, target)))
        return is_confirmed and self.is_leader and self._succeeds(commit.retire_replaced, target)

    def _list_noted(self) -> list[str]:
        with contextlib.suppress(OSError):
            if self.is_leader:
                return [note.parent.name for note in self.location.glob(f"*/{names.DAMAGE_NOTE}")]
        return []

    def _succeeds(self, step: Callable[[Path], None], target: Path) -> bool:
        try:
            if self.is_leader:
                step(target)
        except (OSError, CheckpointError) as error:
            logger.warning(f"{target} is saved, but older checkpoints are not deleted this time: {error}.")
            return False
        return True

    def abort(self, staging: Staging) -> None:
        super().abort(staging)
        # The save may have failed on another node after this one had committed its part.
        target, (committed, content) = self.location / staging.name, self._last_commit or (None, None)
        if committed is staging and content and content.node and describe(target).identity == content.identity:
            with contextlib.suppress(OSError, CheckpointError):
                commit.take_back(target)
