"""This package keeps checkpoints in a shared folder, in node-local folders or in an object store. It needs no Paddle.

Each kind of place is a `Store`. The functions here are the only code that picks one.
"""

from pathlib import Path

from paddle_resume.core.user_input import Location, Url
from paddle_resume.distributed.coordinator import Coordinator
from paddle_resume.errors import CheckpointError
from paddle_resume.storage.base import Store
from paddle_resume.storage.folder import FolderStore
from paddle_resume.storage.node_folders import NodeStore
from paddle_resume.storage.object_store import ObjectStore

__all__ = ["FolderStore", "NodeStore", "ObjectStore", "Store", "open_job_store", "open_store"]

_READER_PATIENCE_SECONDS = 3.0


def open_store(location: Location) -> Store:
    """Return the store at a path or a URL, for one process."""
    if isinstance(location, Url):
        return ObjectStore(location, patience=_READER_PATIENCE_SECONDS)
    return FolderStore(location)


def open_job_store(path: Path, coordinator: Coordinator, *, each_node: bool) -> FolderStore:
    """Return the store in which the ranks of a job see the folder `path`. Call on all ranks."""
    # Ranks that differ in this would wait for each other in different collectives.
    if len(set(coordinator.gather(bool(each_node)))) > 1:
        raise CheckpointError("The ranks disagree on --save_on_each_node. Give all of them the same.")
    return (NodeStore if each_node else FolderStore)(path, coordinator)
