"""This module names the files and folders inside a run's folder and inside a checkpoint."""

import re
from pathlib import Path

from paddle_resume.core.pieces import Section

MANIFEST = "manifest.json"
PENDING_MANIFEST = "manifest.json.pending"  # marks a folder that a commit is moving files into
DAMAGE_NOTE = "DAMAGED.txt"  # in a checkpoint in which a load found damage
UNCONFIRMED = "UNCONFIRMED"  # in a node's folder, until it is known that every node has committed its own
NOT_FINITE = "NOT_FINITE.txt"  # in a node's folder, if only another node's part of the save holds NaN
LOCK = ".lock"
RESUME_NOTE = ".resumed-from.json"
SNAPSHOT_ID = "paddle_resume-snapshots.id"  # in a run's folder; not hidden, so that `rm -r out/*` takes it along
SLOT = "slot-"  # begins the names of the files in which a rank's snapshots lie
SAVE_REQUEST = "SAVE"  # files that a person puts into a run's folder
STOP_REQUEST = "STOP"

# None of these matches checkpoint-*, which other tools take for a finished checkpoint.
STAGING = ".staging-"
DELETING = ".deleting-"
_REPLACED = ".replaced-"
DAMAGED = "damaged-"
STOCK = "stock-"
OTHER = "other-"

_CHECKPOINT = re.compile(r"checkpoint-([0-9]{1,18})")
_OURS = re.compile(r"state-[0-9]{5,}-of-[0-9]{5,}\.safetensors")
_TENSORS = re.compile(r"(model|optimizer|state)-[0-9]{5,}-of-[0-9]{5,}\.safetensors")
_NODE_MANIFEST = re.compile(r"manifest-([0-9]{5})-of-[0-9]{5,}\.json")


def checkpoint_name(step: int) -> str:
    return f"checkpoint-{step}"


def step_of(name: str) -> int | None:
    match = _CHECKPOINT.fullmatch(name)
    return int(match[1]) if match else None


def replaced(path: Path) -> Path:
    """Return where the checkpoint `path` waits while a save of the same step takes its place."""
    return path.with_name(_REPLACED + path.name)


def original(path: Path) -> Path:
    """Reverse `replaced`. Any other path stays as it is."""
    name = path.name.removeprefix(_REPLACED)
    return path if step_of(name) is None else path.with_name(name)


def tensor_file_name(section: Section, rank: int, world_size: int) -> str:
    return f"{section}-{rank + 1:05}-of-{world_size:05}.safetensors"


def node_manifest_name(index: int, count: int) -> str:
    """Return the second name of a node's manifest, which survives when the nodes' folders are copied into one."""
    return f"manifest-{index + 1:05}-of-{count:05}.json"


def node_of(name: str) -> int | None:
    match = _NODE_MANIFEST.fullmatch(name)
    return int(match[1]) - 1 if match else None


def is_of_a_node(name: str) -> bool:
    """Return True if a save on several disks writes such a file. One node's manifest need not list it."""
    return name in (UNCONFIRMED, NOT_FINITE) or node_of(name) is not None or bool(_TENSORS.fullmatch(name))


def is_our_file(name: str) -> bool:
    """Return True if only this package writes a file of that name."""
    return bool(_OURS.fullmatch(name))


def natural_key(name: object) -> list[str]:
    """Return a sort key that puts layers.2 before layers.10."""
    return [word.zfill(20) if index % 2 else word for index, word in enumerate(re.split("([0-9]+)", str(name)))]
