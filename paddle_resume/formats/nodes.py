"""This module joins the manifests of a save on several disks, where each node's folder lists only its own files."""

from collections.abc import Container, Sequence
from pathlib import Path

from msgspec.structs import replace

from paddle_resume.core import manifest, names
from paddle_resume.core.geometry import first_coverage_fault
from paddle_resume.core.manifest import Manifest, Stored
from paddle_resume.core.pieces import Piece
from paddle_resume.errors import CheckpointError, DamagedCheckpointError, IncompatibleCheckpointError, listed


def manifests_in(path: Path, *, pieces: bool = True) -> list[Manifest]:
    """Return the folder's own manifest, and those of other nodes whose folders were copied into it."""
    own = manifest.read(path / names.MANIFEST, pieces=pieces)
    return [own, *copied_beside(own, path, pieces=pieces)]


def copied_beside(own: Manifest, path: Path, *, pieces: bool) -> list[Manifest]:
    """Return the manifests of other nodes' parts of the same save in a folder, given the folder's own."""
    if own.node is None:
        return []
    beside = (each for each in sorted(path.glob("*.json")) if names.node_of(each.name) is not None)
    found = (manifest.read(each, pieces=pieces) for each in beside if each.name != own.node.manifest_name)
    return [each for each in found if each.identity == own.identity]


def joined(manifests: Sequence[Manifest], usable: Container[str] | None = None, near: Container[str] = ()) -> Manifest:
    """Return one manifest for all `usable` files. If several files hold a piece, prefer one that is `near`."""
    files = {name: file for each in manifests for name, file in each.files.items() if usable is None or name in usable}
    pieces: dict[Piece, Stored] = {}
    for stored in (stored for each in manifests for stored in each.pieces):
        if stored.file in files and (stored.piece not in pieces or stored.file in near):
            pieces[stored.piece] = stored
    non_finite = next(filter(None, (each.non_finite for each in manifests)), ())
    return replace(manifests[0], files=files, pieces=tuple(pieces.values()), non_finite=non_finite)


def is_whole(content: Manifest, manifests: Sequence[Manifest]) -> bool:
    """Return True if `content`, which was joined from `manifests`, has every piece of the save."""
    if content.node is None:
        return content.files.keys() == manifests[0].files.keys()
    common = (stored.piece for stored in content.pieces if stored.piece.rank is None)
    return len(content.pieces) == content.node.pieces and first_coverage_fault(common) is None


def absent(manifests: Sequence[Manifest]) -> str | None:
    """Name the nodes whose manifests are not among these, for a message. Return None if all are there."""
    present = {each.node.index for each in manifests if each.node}
    count = node.count if (node := manifests[0].node) else 0
    missing = [index + 1 for index in range(count) if index not in present]
    return f"node {listed(missing)} of {count}" if missing else None


def held_in(path: Path) -> Manifest:
    """Return the manifest of what one folder holds of a save, whether or not that is all of it."""
    found = manifests_in(path)
    return joined(found) if found[0].node else found[0]


def stands_alone(path: Path) -> bool:
    """Return True if a node's folder is a whole checkpoint by itself, as under data parallel."""
    try:
        whole_in(path)
    except CheckpointError:
        return False
    return True


def whole_in(path: Path) -> Manifest:
    """Return the manifest of the whole save, or raise if the folder holds only a part of it."""
    found = manifests_in(path)
    if found[0].node is None:
        return found[0]
    if is_whole(content := joined(found), found):
        return replace(content, node=None)
    if (missing := absent(found)) is None:
        raise DamagedCheckpointError(f"The manifests in {path} do not add up to one checkpoint.")
    raise IncompatibleCheckpointError(
        f"{path} lacks what {missing} saved on its own disk. Resume on those nodes with --save_on_each_node true, "
        "or copy the files of each node's folder into one."
    )
