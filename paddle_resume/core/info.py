"""This module defines the one record that describes a checkpoint to stores, retention rules and the command."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

from paddle_resume.core import names
from paddle_resume.core.layout import Layout
from paddle_resume.core.manifest import Manifest, Metric, Node
from paddle_resume.core.user_input import Location
from paddle_resume.errors import CheckpointError

T = TypeVar("T")

NATIVE = "paddle_resume"  # the name of our own format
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
    sequence: int | None = None
    identity: str | None = None
    joined_from: str | None = None
    origins: tuple[str, ...] = ()
    after_stock: tuple[str, ...] = ()
    fingerprint: str = ""  # stands in for the identity in a format without a manifest
    node: Node | None = None

    fault: CheckpointError | None = None  # a file is missing or cut short, or this release cannot read it
    damage_noted: bool = False  # an earlier load found damage in the tensors
    is_link: bool = False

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
            sequence=manifest.sequence,
            identity=manifest.identity,
            joined_from=manifest.joined_from,
            origins=manifest.origins,
            after_stock=manifest.after_stock,
            node=manifest.node,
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
    def best(self) -> str | None:
        """The name of the run's best checkpoint at the time of this save."""
        name = lookup(self.metadata, str, "best", "name")
        return name if name and names.step_of(name) is not None else None


def lookup(value: object, kind: type[T], *keys: str) -> T | None:
    """Return a nested value if it is of the given kind. Metadata holds whatever a script put there."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, kind) else None
