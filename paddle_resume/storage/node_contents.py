"""This module finds out which rank can read which file of a save on several disks, and whether those are enough."""

import functools
import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from paddle_resume import formats
from paddle_resume.core import manifest, names
from paddle_resume.core.manifest import Manifest
from paddle_resume.distributed.coordinator import Coordinator
from paddle_resume.errors import DamagedCheckpointError
from paddle_resume.formats import nodes
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.log import logger
from paddle_resume.storage.folder import write_damage_note
from paddle_resume.storage.peers import SpreadCheckpoint


class _Summary(msgspec.Struct):
    """What a rank tells the others about its folder."""

    nodes: list[int]  # whose manifests it holds
    files: list[str]  # the intact ones
    fault: str


@dataclass
class _Contents:
    manifests: dict[int, Manifest] = field(default_factory=dict)  # by the node that wrote each
    files: list[str] = field(default_factory=list)
    fault: DamagedCheckpointError | None = None


def open_spread(path: Path, identity: str, ranks: Coordinator, *, thoroughly: bool) -> SpreadCheckpoint:
    """Open the save without its damaged files, since another node may have the same pieces. Call on all ranks."""
    with ranks.together():
        own = _read_contents(path, identity, thoroughly)
    sent = msgspec.json.encode(_Summary(list(own.manifests), own.files, str(own.fault or "")))
    decode = functools.cache(functools.partial(msgspec.json.decode, type=_Summary))
    summaries = [decode(summary) for (summary,) in ranks.gather_distinct([sent])]
    holders = defaultdict(list)
    faults: dict[str, str] = {}
    for rank, summary in enumerate(summaries):
        for name in summary.files:
            holders[name].append(rank)
        if summary.fault:
            faults.setdefault(summary.fault, f"On rank {rank}: {summary.fault}")
    problems = list(faults.values())

    manifests = _share_manifests(own, summaries, path, ranks)
    with ranks.together():
        if not manifests:
            raise DamagedCheckpointError(" ".join(problems) or f"{path} is on no node's disk.")
        content = nodes.joined(manifests, holders, near=set(own.files))
        if not nodes.is_whole(content, manifests):
            if missing := nodes.absent(manifests):
                problems.append(
                    f"{path.name} lacks what {missing} saved, which no disk of this job has. If that node is only "
                    "away, stop and bring it back."
                )
            raise DamagedCheckpointError(" ".join(problems) or f"The manifests of {path.name} do not add up.")
    if problems and ranks.rank() == 0:
        logger.warning(f"DAMAGED CHECKPOINT: {' '.join(problems)} Other nodes have all that is needed of {path.name}.")
    return SpreadCheckpoint(path, content, holders, ranks)


def check_own_part(path: Path, identity: str) -> None:
    """Read this disk's part of a save through, and leave a note in it if it is damaged."""
    _read_contents(path, identity, thoroughly=True)


def _read_contents(path: Path, identity: str, thoroughly: bool) -> _Contents:
    if not formats.NATIVE.is_committed(path):
        return _Contents()
    try:
        found = nodes.manifests_in(path)
    except DamagedCheckpointError as fault:
        return _Contents(fault=fault)
    if found[0].identity != identity:
        return _Contents()
    own = _Contents({each.node.index if each.node else 0: each for each in found})
    thoroughly = thoroughly or os.path.lexists(path / names.DAMAGE_NOTE)
    folder = Checkpoint(path, nodes.joined(found))
    for name in folder.manifest.files:
        try:
            folder.check_sizes([name])
            folder.check_bytes([name] if thoroughly else [])
            own.files.append(name)
        except DamagedCheckpointError as fault:
            own.fault = own.fault or fault
    if thoroughly or own.fault:
        write_damage_note(path, own.fault)
    return own


def _share_manifests(own: _Contents, summaries: list[_Summary], path: Path, ranks: Coordinator) -> list[Manifest]:
    """Return the manifests of all nodes. This rank's own come first, because they list the side files that it has."""
    senders = defaultdict(list)
    for rank, summary in enumerate(summaries):
        for index in summary.nodes:
            senders[index].append(rank)

    def encode(index: int) -> bytes:
        return manifest.encode(own.manifests[index])

    received = []
    for index, holders in sorted(senders.items()):
        if len(holders) < len(summaries):
            data = ranks.from_rank(holders[0], functools.partial(encode, index))
            received += [] if index in own.manifests else [data]
    with ranks.together():
        return [*own.manifests.values(), *(manifest.decode(data, path / names.MANIFEST) for data in received)]
