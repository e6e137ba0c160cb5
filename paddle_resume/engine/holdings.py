"""Opening a save that lies on several disks: which rank can read which file, and whether those are enough."""

import functools
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from paddle_resume.core import manifest, names
from paddle_resume.core.manifest import Manifest
from paddle_resume.distributed import ranks
from paddle_resume.engine.peers import SpreadCheckpoint
from paddle_resume.errors import DamagedCheckpointError, IncompatibleCheckpointError
from paddle_resume.formats import nodes
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.log import logger
from paddle_resume.manager import catalog


@dataclass
class _Held:
    """What one rank's folder has of the save."""

    manifests: dict[int, Manifest] = field(default_factory=dict)  # by the node that wrote each
    files: list[str] = field(default_factory=list)  # the sound ones
    fault: DamagedCheckpointError | None = None


class _View(msgspec.Struct):
    nodes: list[int]
    files: list[str]
    fault: str


def opened(path: Path, identity: str, *, thoroughly: bool) -> SpreadCheckpoint:
    """Collective. Damaged files are left out, since another node may have the same pieces."""
    with ranks.together():
        held = _look(path, identity, thoroughly)
    sent = msgspec.json.encode(_View(list(held.manifests), held.files, str(held.fault or "")))
    decode = functools.cache(functools.partial(msgspec.json.decode, type=_View))
    views = [decode(view) for (view,) in ranks.gather_distinct([sent])]
    holders = defaultdict(list)
    for rank, view in enumerate(views):
        for name in view.files:
            holders[name].append(rank)
    faults = {view.fault: f"On rank {rank}: {view.fault}" for rank, view in reversed(list(enumerate(views)))}
    said = [text for fault, text in faults.items() if fault]

    manifests = _all_manifests(held, views, path)
    with ranks.together():
        if not manifests:
            raise DamagedCheckpointError(" ".join(said) or f"{path} is on no node's disk.")
        content = nodes.joined(manifests, holders, near=set(held.files))
        if not nodes.is_whole(content, manifests):
            if missing := nodes.absent(manifests):
                said.append(
                    f"{path.name} lacks what {missing} saved, which no disk of this job has. If that node is only "
                    "away, stop and bring it back."
                )
            raise DamagedCheckpointError(" ".join(said) or f"The manifests of {path.name} do not add up.")
    if said and ranks.rank() == 0:
        logger.warning(f"DAMAGED CHECKPOINT: {' '.join(said)} Other nodes have all that is needed of {path.name}.")
    return SpreadCheckpoint(path, content, holders)


def _look(path: Path, identity: str, thoroughly: bool) -> _Held:
    held = _Held()
    if not catalog.is_ours(path):
        return held
    try:
        found = nodes.manifests_in(path)
    except DamagedCheckpointError as fault:
        return _Held(fault=fault)
    if found[0].identity != identity:
        return held
    held.manifests = {each.node.index if each.node else 0: each for each in found}
    thoroughly = thoroughly or catalog.has_damage_note(path)
    folder = Checkpoint(path, nodes.joined(found))
    for name in folder.manifest.files:
        try:
            folder.check_sizes([name])
            folder.check_bytes([name] if thoroughly else [])
            held.files.append(name)
        except DamagedCheckpointError as fault:
            held.fault = held.fault or fault
    if thoroughly or held.fault:
        catalog.note_damage(path, held.fault)
    return held


def read_through(path: Path, identity: str) -> None:
    """Leaves a note if this disk's part is damaged, which makes `opened` look closely."""
    _look(path, identity, thoroughly=True)


def _all_manifests(held: _Held, views: list[_View], path: Path) -> list[Manifest]:
    """Collective. The rank's own come first, since they list the side files that it has."""
    senders = defaultdict(list)
    for rank, view in enumerate(views):
        for index in view.nodes:
            senders[index].append(rank)
    others = []
    for index, holders in sorted(senders.items()):
        if len(holders) < len(views):
            data = ranks.from_rank(holders[0], functools.partial(_encoded, held, index))
            others += [] if index in held.manifests else [data]
    with ranks.together():
        return [*held.manifests.values(), *(manifest.decode(data, path / names.MANIFEST) for data in others)]


def _encoded(held: _Held, index: int) -> bytes:
    return manifest.encode(held.manifests[index])


def keep(path: Path, identity: str, fault: DamagedCheckpointError) -> None:
    """A save that was passed over may be mended on another node. The note keeps this one's part from rotation."""
    entry = catalog.examine(path, 0)
    if entry.identity == identity and not entry.damage_noted:
        catalog.note_damage(path, fault)


def check_stock_is_everywhere(path: Path) -> None:
    """Collective. Stock files have no manifest to say which are missing, so none is fetched from a peer."""
    folders = ranks.gather_distinct([repr((path.absolute(), sorted(catalog.contents(path)))).encode()])
    if other := next((rank for rank, folder in enumerate(folders) if folder != folders[0]), None):
        raise IncompatibleCheckpointError(
            f"{path.name} is in a format of PaddleNLP, and rank {other} does not see the same files in it as rank 0. "
            "Put the files of all nodes into one folder, at the same path on each node, and pass that."
        )
