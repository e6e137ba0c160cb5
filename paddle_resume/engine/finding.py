"""The ranks' one decision on which checkpoints to try."""

import functools
import pickle
from pathlib import Path
from typing import TypeVar

from paddle_resume.core import names
from paddle_resume.distributed import ranks
from paddle_resume.engine import disks, holdings
from paddle_resume.errors import CheckpointError, CheckpointNotFoundError, listed
from paddle_resume.log import logger
from paddle_resume.manager import catalog
from paddle_resume.manager.catalog import Entry
from paddle_resume.manager.locate import Located, locate
from paddle_resume.storage.inventory import Sightings, key_of, sighted, strangers

T = TypeVar("T")


def find(path: Path, *, weights_only: bool, missing_ok: bool, each_node: bool, hint: Path | None = None) -> Located:
    """Collective. Rank 0 looks, or with `each_node` every rank does, on its own disk."""
    disks.check_flag(each_node)
    look = functools.partial(locate, path, weights_only=weights_only, missing_ok=missing_ok, hint=hint)
    if not each_node:
        return ranks.from_first(look)

    here, own, absence = Located([]), [], None
    with ranks.together():
        try:
            here = look()
            own = sighted(here.paths)
        except CheckpointNotFoundError as error:
            absence = error
    is_run, is_foreign, entries = zip(*_distinct((here.run is not None, here.foreign, own)), strict=True)
    everywhere = Sightings(entry for found in entries for entry in found)
    saves = _committed(everywhere)
    with ranks.together():
        if not saves and not missing_ok:
            raise absence or CheckpointNotFoundError(
                f'{path} holds only a save that not every node committed. Pass another checkpoint, or "auto".'
            )
    if not saves:
        return Located([])

    run = path if any(is_run) else None
    if pair := strangers(saves):
        raise CheckpointError(
            f"The nodes hold checkpoints of two runs that never met, {listed(map(_described, pair))}, so neither is "
            "the newest. Delete the other run's from the nodes, or pass the folder of the checkpoint to go on from."
        )
    held = {key_of(entry): entry.path for entry in reversed(own)}
    saves = saves if run else saves[:1]
    paths = [held.get(key_of(save), run / save.path.name if run else path) for save in saves]
    stock = frozenset(at for at, save in zip(paths, saves, strict=True) if save.stock)
    return Located(paths, run, any(is_foreign), stock, tuple(None if save.stock else key_of(save) for save in saves))


def on_any_disk(run: Path) -> list[tuple[Path, Entry]]:
    """Collective. The committed saves, newest first, each with the path at which this rank would hold its part."""
    with ranks.together():
        own = sighted(entry.path for entry in catalog.scan(run))
    everywhere = Sightings(entry for found in _distinct(own) for entry in found)
    held = {key_of(entry): entry.path for entry in reversed(own)}
    saves = filter(everywhere.is_committed, everywhere.newest_first())
    return [(held.get(key_of(save), run / save.path.name), save) for save in saves]


def is_whole_on_nodes(path: Path) -> bool:
    """Collective. Whether the disks have all of one checkpoint between them, by its manifests and file sizes."""
    try:
        located = find(path, weights_only=True, missing_ok=False, each_node=True)
        if identity := located.identities[0]:
            holdings.opened(located.paths[0], identity, thoroughly=False)
    except CheckpointError:
        return False
    return True


def _distinct(view: T) -> list[T]:
    """Collective. Ranks that share a disk see the same."""
    views = ranks.gather_distinct([pickle.dumps(view)])
    return list(map(pickle.loads, dict.fromkeys(each for (each,) in views)))


def _described(entry: Entry) -> str:
    return f"{entry.path} of {entry.saved_at}"


def _committed(everywhere: Sightings) -> list[Entry]:
    saves = []
    for entry in everywhere.newest_first():
        if everywhere.is_committed(entry):
            saves.append(entry)
        elif ranks.rank() == 0:
            name = names.original(entry.path).name
            logger.warning(f"A save of {name} was cut short before every node had committed it. It is passed over.")
    return saves
