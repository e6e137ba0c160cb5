"""This module defines the one record that describes a checkpoint to stores, retention rules and the command."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec

from paddle_resume.core import names
from paddle_resume.core.history import STOCK, History
from paddle_resume.core.layout import Layout
from paddle_resume.core.manifest import Manifest, Metric, Node
from paddle_resume.core.rollbacks import Rollback
from paddle_resume.core.user_input import Location
from paddle_resume.errors import CheckpointError

T = TypeVar("T")

NATIVE = "paddle_resume"  # the name of our own format
# These are keys of the metadata.
IS_SNAPSHOT, INSIDE_STEP, ROLLBACKS = "is_snapshot", "inside_step", "rollbacks"
# These recorded flags differ between any two launches, so no comparison of flags mentions them.
LAUNCH_FLAGS = ("resume_from_checkpoint", "logging_dir", "run_name", "output_signal_dir", "local_rank")


@dataclass(frozen=True)
class CheckpointInfo:
    """What is known of a checkpoint without reading its tensors. If it has a `fault`, some fields may be unset."""

    path: Location
    name: str  # in an object store, the path of a step that was saved twice has a suffix that the name lacks
    format: str | None = None  # None if no format recognises the folder
    has_manifest: bool = False  # the format records every piece and its checksums, and commits atomically
    weights_only: bool = False  # another tool saved a model here, and nothing of a training run
    step: int | None = None  # as it was saved, or else as the folder's name has it
    saved_at: str | None = None
    layout: Layout | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    metric: Metric | None = None

    # These fields place the save in its run. `Manifest` explains them.
    history: History | None = None
    sequence: int | None = None
    identity: str | None = None
    joined_from: str | None = None
    origins: tuple[str, ...] = ()
    after_stock: tuple[str, ...] = ()
    fingerprint: str = ""  # stands in for the identity in a format without a manifest
    node: Node | None = None

    fault: CheckpointError | None = None  # a file is missing, cut short or unreadable, or the format is too new
    damage_noted: bool = False  # an earlier load found damage in the tensors
    non_finite: tuple[str, ...] = ()  # some of the trained tensors that hold NaN or infinity
    is_link: bool = False
    saved_here: bool = False  # it was saved into the folder in which it lies

    @classmethod
    def from_manifest(cls, path: Location, name: str, manifest: Manifest) -> "CheckpointInfo":
        return cls(
            path,
            name,
            NATIVE,
            has_manifest=True,
            step=manifest.global_step,
            saved_at=manifest.saved_at,
            layout=manifest.layout,
            metadata=manifest.metadata,
            metric=manifest.metric,
            history=manifest.history or History.from_sequence(manifest.sequence, manifest.origins),
            sequence=manifest.sequence,
            identity=manifest.identity,
            joined_from=manifest.joined_from,
            origins=manifest.origins,
            after_stock=manifest.after_stock,
            node=manifest.node,
            non_finite=manifest.non_finite,
        )

    @property
    def key(self) -> str:
        """A key that all folders and copies of one save share. If nothing describes the save, it is the name."""
        return self.joined_from or self.identity or self.fingerprint or self.name

    @property
    def lineage(self) -> History:
        """The history that a run takes over when it resumes from this checkpoint."""
        return self.history or History("", {}, {STOCK: self.step or 0})

    def has_seen(self, other: "CheckpointInfo") -> bool:
        """Return True if `other` is this save, or is known to be an earlier one."""
        if not self.has_manifest:
            return self.descends_from(other)
        if not other.has_manifest:
            if self.saved_here and not other.saved_here:
                return self.descends_from(other)
            # A lower step is earlier even if its folder is new, since that may be an old one from a backup.
            return other.fingerprint in self.after_stock or (other.step or 0) <= (self.step or 0)
        # A save in a copy of this folder has seen all that was copied, but must not displace what it left behind.
        if other.saved_here and not self.saved_here:
            return self.descends_from(other)
        return bool(self.history and other.history and self.history.has_seen(other.history))

    def descends_from(self, other: "CheckpointInfo") -> bool:
        """Return True if this state was trained from `other`. Stock checkpoints have only their steps to tell by."""
        if not self.has_manifest:
            return not other.has_manifest and (other.step or 0) <= (self.step or 0)
        return bool(
            self.history and (other.history or not other.has_manifest) and self.history.descends_from(other.lineage)
        )

    @property
    def is_intact(self) -> bool:
        """Whether no damage is known. Only reading the tensors proves that there is none."""
        return self.fault is None and not self.damage_noted

    @property
    def is_renamed(self) -> bool:
        """Whether the folder has another name than its save gave it, as a copy may."""
        return self.step is not None and self.name != names.checkpoint_name(self.step)

    @property
    def last_step_begun(self) -> int:
        """The last step of which this state has seen any batch."""
        return (self.step or 0) + (self.metadata.get(INSIDE_STEP) is True)

    @property
    def rollbacks(self) -> tuple[Rollback, ...]:
        """The rollbacks that the run had made at the time of this save."""
        try:
            return msgspec.convert(self.metadata.get(ROLLBACKS, ()), tuple[Rollback, ...])
        except msgspec.ValidationError:  # a loop of the user's own may use that key for something else
            return ()

    @property
    def best(self) -> str | None:
        """The name of the run's best checkpoint at the time of this save."""
        name = lookup(self.metadata, str, "best", "name")
        return name if name and names.step_of(name) is not None else None


def lookup(value: object, kind: type[T], *keys: str) -> T | None:
    """Return a nested value if it is of the given kind. Metadata holds whatever a script put there."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, kind) else None
