"""This module defines the manifest, which says what a checkpoint holds and where. It is untrusted input."""

import codecs
import contextlib
import re
from datetime import datetime, timezone
from pathlib import Path
from typing import Annotated, Any

import msgspec
import xxhash
from msgspec import Meta, Struct

from paddle_resume.core import names
from paddle_resume.core.checksums import File as File
from paddle_resume.core.checksums import PackedFile
from paddle_resume.core.history import History
from paddle_resume.core.layout import Layout
from paddle_resume.core.table import MAX_PIECES, Columns, PieceTable
from paddle_resume.core.table import Count as Count
from paddle_resume.core.table import Stored as Stored
from paddle_resume.errors import DamagedCheckpointError, IncompatibleCheckpointError, SaveError, read_failure

FORMAT_VERSION = 2  # of new saves; a copy of a checkpoint keeps its version
MAX_MANIFEST_BYTES = 1 << 30
MAX_NODES = 1 << 16
BLOCK_SIZE = 4 << 20

_CHECKSUM_LINE = re.compile(rb'\{"checksum":"([0-9a-f]{16})",\n')
_VERSION_LINE = re.compile(rb'"format_version":([0-9]{1,9}),')


class Metric(Struct, frozen=True):
    """A checkpoint's score, by which the best one is chosen."""

    name: str
    value: float
    greater_is_better: bool = False

    def rank_of(self, value: float) -> float:
        """Return a number by which the values of this metric sort with the best first."""
        return -value if self.greater_is_better else value


class Node(Struct, frozen=True):
    """This record says which part of a save on several disks a folder holds."""

    save: str  # an id that the folders of all nodes share
    index: Count
    count: Annotated[int, Meta(ge=1, le=MAX_NODES)]
    pieces: Count  # the number of distinct pieces in the whole save

    @property
    def manifest_name(self) -> str:
        return names.node_manifest_name(self.index, self.count)


class Manifest(Struct, frozen=True, kw_only=True):
    """The content of manifest.json. Its field names are the keys on disk."""

    format_version: int = FORMAT_VERSION
    sequence: Count  # the order of saves in one folder; `history` holds across folders
    global_step: Count
    saved_at: str
    layout: Layout
    optimizer: str | None  # the optimizer's class; None if only weights were saved
    metadata: dict[str, Any]
    block_size: Annotated[int, Meta(ge=1, le=64 << 20)] = BLOCK_SIZE
    files: dict[str, File]
    side_files: dict[str, File]  # for other tools; a resume reads none of them
    pieces: tuple[Stored, ...] | PieceTable
    after_stock: tuple[str, ...] = ()  # fingerprints of the stock checkpoints that the run's folder held at the save
    metric: Metric | None = None
    origins: tuple[str, ...] = ()  # an id for each start in an empty folder that this save knows of
    node: Node | None = None  # if set, the files and the pieces are only this node's
    joined_from: str | None = None  # the identity of the save on several disks that an upload made this one of
    history: History | None = None
    non_finite: tuple[str, ...] = ()  # some of the trained tensors that hold NaN or infinity

    @property
    def identity(self) -> str:
        """An id that all folders and copies of one save share, even if a copy has another sequence number."""
        if self.node:
            return self.node.save
        return checksum(msgspec.json.encode([self.global_step, self.saved_at, _files_on_disk(self.files, self)]))


# The same keys, with the types that they have on disk. A head leaves the pieces unparsed.


class _Whole1(Manifest, frozen=True, kw_only=True):
    pieces: tuple[Stored, ...]


class _Head1(Manifest, frozen=True, kw_only=True):
    pieces: msgspec.Raw  # type: ignore[assignment]


class _Head2(_Head1, frozen=True, kw_only=True):
    files: dict[str, PackedFile]  # type: ignore[assignment]
    side_files: dict[str, PackedFile]  # type: ignore[assignment]


class _Whole2(_Head2, frozen=True, kw_only=True):
    pieces: Columns  # type: ignore[assignment]


_ON_DISK: dict[int, tuple[type[Manifest], type[Manifest]]] = {1: (_Head1, _Whole1), 2: (_Head2, _Whole2)}


class _Version(Struct):
    format_version: int


def now() -> str:
    """Return the time as manifests record it, which sorts as text."""
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def _files_on_disk(files: dict[str, File], manifest: Manifest) -> dict[str, object]:
    if manifest.format_version == 1:
        return {name: {"size": file.size, "xxh3": list(file.xxh3)} for name, file in files.items()}
    return {name: file.pack() for name, file in files.items()}


def encode(manifest: Manifest) -> bytes:
    """Return JSON with one key on each line. The first line holds the checksum of the rest."""
    if len(manifest.pieces) > MAX_PIECES:
        raise SaveError(f"The manifest would list {len(manifest.pieces)} pieces, and the limit is {MAX_PIECES}.")
    fields = msgspec.structs.asdict(manifest) | {
        "files": _files_on_disk(manifest.files, manifest),
        "side_files": _files_on_disk(manifest.side_files, manifest),
        "pieces": list(manifest.pieces) if manifest.format_version == 1 else PieceTable.of(manifest.pieces).columns,
    }
    body = b",\n".join(b'"%s":%s' % (key.encode(), msgspec.json.encode(value)) for key, value in fields.items()) + b"}"
    if len(body) > MAX_MANIFEST_BYTES:
        raise SaveError(f"The manifest would take {len(body)} bytes, and the limit is {MAX_MANIFEST_BYTES}.")
    return b'{"checksum":"%s",\n%s' % (checksum(body).encode(), body)


def looks_like_one(path: Path) -> bool:
    """Return True if the file starts like a manifest of ours. Other tools write a manifest.json too."""
    with contextlib.suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return b'{"checksum":"' in file.read(32)
    return False


def read(path: Path, *, pieces: bool = True) -> Manifest:
    """Read and check a manifest. Leave out the `pieces` if you need none, since a large job has millions."""
    try:
        # Opening a pipe would block.
        if not path.is_file():
            raise DamagedCheckpointError(f"{path} is missing.")
        if path.stat().st_size > MAX_MANIFEST_BYTES:
            raise DamagedCheckpointError(f"{path} is over the limit of {MAX_MANIFEST_BYTES} bytes.")
        return decode(path.read_bytes(), path, pieces=pieces)
    except OSError as error:
        raise read_failure(path, error) from error


def decode(data: bytes, path: object, *, pieces: bool = True) -> Manifest:
    # Editors and version control add these without changing the content.
    data = data.removeprefix(codecs.BOM_UTF8).rstrip()
    data = data.replace(b"\r\n", b"\n") if b"\r" in data else data  # a search for one byte is much faster
    head = _CHECKSUM_LINE.match(data)
    if not head or head[1].decode() != checksum(memoryview(data)[head.end() :]):
        raise DamagedCheckpointError(f"{path} does not match its checksum.")
    try:
        # The version is the next key, unless another program wrote the file. Finding it otherwise takes a whole pass.
        line = _VERSION_LINE.match(data, head.end())
        version = int(line[1]) if line else msgspec.json.decode(data, type=_Version).format_version
        if version not in _ON_DISK:
            raise IncompatibleCheckpointError(
                f"{path} has format version {version}, and this release reads versions 1 to {FORMAT_VERSION}. "
                "Upgrade paddle_resume."
            )
        manifest = _parse(data, version, pieces=pieces)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise DamagedCheckpointError(f"{path} is not valid: {error}.") from error
    if fault := _fault(manifest):
        raise DamagedCheckpointError(f"{path} is not valid: {fault}.")
    return manifest


def _parse(data: bytes, version: int, *, pieces: bool) -> Manifest:
    fields = msgspec.structs.asdict(msgspec.json.decode(data, type=_ON_DISK[version][pieces]))
    if fields["format_version"] != version:
        raise ValueError("it has two format versions")
    if version > 1:
        for key in ("files", "side_files"):
            fields[key] = {name: file.unpack() for name, file in fields[key].items()}
    as_table = PieceTable.of if version == 1 else PieceTable
    fields["pieces"] = as_table(fields["pieces"]) if pieces else ()
    return Manifest(**fields)


def _fault(manifest: Manifest) -> str | None:
    for name, file in (*manifest.files.items(), *manifest.side_files.items()):
        if any(part in ("", ".", "..") for part in name.split("/")) or "\\" in name or "\0" in name:
            return f"{name!r} is not a file inside the checkpoint"
        if len(file.xxh3) != -(-file.size // manifest.block_size):
            return f"{name!r} has {len(file.xxh3)} checksums for {file.size} bytes"
    if len(table := PieceTable.of(manifest.pieces)) > MAX_PIECES:
        return f"it lists over {MAX_PIECES} pieces"
    if stored := table.first_outside({name: file.size for name, file in manifest.files.items()}):
        return f"{stored.piece.key} lies outside {stored.file!r}"
    if node := manifest.node:
        return None if node.index < node.count else f"it is of node {node.index + 1} of {node.count}"
    return table.coverage_fault()
