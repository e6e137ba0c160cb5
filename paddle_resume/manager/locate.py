"""From the path that a user gave to the checkpoints to try."""

import os
from pathlib import Path
from typing import NamedTuple

from paddle_resume.core import names
from paddle_resume.errors import CheckpointNotFoundError, listed
from paddle_resume.formats.stock import folders
from paddle_resume.manager import catalog


class Located(NamedTuple):
    paths: list[Path]
    run: Path | None = None  # set if the paths are a run's, so that a damaged one may be passed over
    foreign: bool = False  # a folder of weights that another tool wrote
    stock: frozenset[Path] = frozenset()  # the paths that have no manifest, and are in a format of PaddleNLP
    identities: tuple[str | None, ...] = ()  # if each rank looked on its own disk: which save of ours each path means


def locate(path: Path, *, weights_only: bool = False, missing_ok: bool = False, hint: Path | None = None) -> Located:
    """Resolve a checkpoint's or a run's folder. `hint` is another folder to list if `path` is wrong."""
    is_checkpoint = catalog.is_ours(path)
    if (missing_ok or not is_checkpoint) and (paths := catalog.candidates(path)):
        return Located(paths, run=path, stock=frozenset(each for each in paths if not catalog.is_ours(each)))
    if is_checkpoint:
        return Located([path])
    if not missing_ok:
        folders.refuse_paddleformers(path)
    if names.PENDING_MANIFEST in catalog.contents(path):
        problem = "is a save that was never committed"
    elif os.path.isfile(path):
        raise CheckpointNotFoundError(f"{path} is a file. Pass the folder of a checkpoint or of a run.")
    elif missing_ok:
        return Located([])
    elif folders.has_more_than_weights(path):
        return Located([path], stock=frozenset([path]))
    elif folders.has_weights(path):
        if weights_only:
            return Located([path], foreign=True, stock=frozenset([path]))
        raise folders.only_weights(path)
    else:
        problem = "holds no checkpoint" if os.path.isdir(path) else "does not exist"
    raise CheckpointNotFoundError(f"{path} {problem}. {_way_out(path, hint)}")


def _way_out(path: Path, hint: Path | None) -> str:
    for run in filter(None, [path.parent, hint]):
        numbered = catalog.numbered_folders(run)
        if found := [folder.name for folder in numbered if catalog.is_ours(folder) or catalog.is_stock(folder)]:
            shown = listed(found) if len(found) <= 8 else listed(reversed(found))
            return f'{run} holds {shown}; pass one of them, or "auto".'
    return 'Check the path, or pass "auto", which starts fresh when output_dir holds no checkpoint.'
