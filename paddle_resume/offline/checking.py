"""Reading a checkpoint through, to name all that is wrong with it."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from paddle_resume.core import names
from paddle_resume.core.arrays import Bytes
from paddle_resume.core.manifest import Stored
from paddle_resume.core.pieces import Piece
from paddle_resume.errors import DamagedCheckpointError, IncompatibleCheckpointError
from paddle_resume.formats import nodes
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.formats.stock import values
from paddle_resume.formats.stock.arrays import Array, parsing
from paddle_resume.formats.stock.file_names import SCALER, SCHEDULER
from paddle_resume.formats.stock.placing import NotCoveredError
from paddle_resume.formats.stock.sharding_io_format import MODEL_META, ModelMeta
from paddle_resume.formats.stock_checkpoint import open_stock
from paddle_resume.formats.tensor_file import BlockReader
from paddle_resume.manager import catalog
from paddle_resume.offline import contents, stock_files, summaries
from paddle_resume.offline.meter import Advance, Meter, silent

_STEP = 8 << 20  # bytes; a multiple of every element's size


@dataclass
class Fault:
    problem: str
    file: str | None = None
    tensors: list[str] = field(default_factory=list)  # those that cannot be read because of it
    stops_resume: bool = True


@dataclass
class Findings:
    faults: list[Fault] = field(default_factory=list)
    non_finite: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    bytes: int = 0
    has_checksums: bool = True

    def count_non_finite(self, name: str, dtype: str, data: Bytes) -> None:
        if contents.DTYPES[dtype].kind not in "biu":
            numbers = data.view(contents.DTYPES[dtype])
            if bad := numbers.size - int(np.count_nonzero(np.isfinite(numbers))):
                nan = int(np.count_nonzero(np.isnan(numbers)))
                self.non_finite[name].update(nan=nan, infinite=bad - nan)

    @property
    def obstacle(self) -> str | None:
        """Why a resume would pass the checkpoint over."""
        return next((fault.problem for fault in self.faults if fault.stops_resume), None)


def check(path: Path, meter: Meter = silent, *, finite: bool = False) -> Findings:
    """Opening the manifest proves that each tensor is covered once. With `finite`, count NaN and infinity too."""
    if not catalog.is_ours(path):
        return _check_stock(path, meter, finite)
    try:
        checkpoint = Checkpoint(path, nodes.held_in(path))
    except DamagedCheckpointError as fault:
        return Findings([Fault(str(fault), names.MANIFEST)])
    manifest = checkpoint.manifest
    held = defaultdict(list)
    for stored in manifest.pieces:
        held[stored.file].append(stored)
    findings = Findings(bytes=sum(file.size for file in (*manifest.files.values(), *manifest.side_files.values())))
    with meter(f"Checking {path.name}", sum(file.size for file in manifest.files.values())) as advance:
        for name in manifest.files:
            _FileCheck(checkpoint, name, findings, advance, finite).run(held[name])
    for piece in () if findings.faults else checkpoint.pieces("state"):
        try:
            contents.decoded(checkpoint, piece)
        except DamagedCheckpointError as fault:
            findings.faults.append(Fault(str(fault), tensors=[str(piece.key)]))
    for name in checkpoint.changed_side_files():
        what = "has changed since the save" if (path / name).exists() else "is missing"
        findings.faults.append(Fault(f"{path / name} {what}. A resume does not read it.", name, stops_resume=False))
    return findings


class _FileCheck:
    def __init__(self, checkpoint: Checkpoint, name: str, findings: Findings, advance: Advance, finite: bool) -> None:
        self._path, self._name = checkpoint.path / name, name
        self._expected = checkpoint.manifest.files[name]
        self._reader = BlockReader(self._path, self._expected, checkpoint.manifest.block_size)
        self._findings, self._advance, self._finite = findings, advance, finite

    def run(self, held: list[Stored]) -> None:
        size, problem = self._size()
        lost: dict[str, None] = {}
        for start, stop, piece in _ranges(held, self._expected.size):
            if size is None or stop > size:
                self._advance(stop - start)
            elif (found := self._read(start, stop, piece)) is None:
                continue
            else:
                problem = problem or found
            if piece:
                lost[str(piece.key)] = None
        if problem:
            self._findings.faults.append(Fault(problem, self._name, list(lost)))

    def _size(self) -> tuple[int | None, str | None]:
        with contextlib.suppress(OSError):
            # Opening a pipe would block.
            if self._path.is_file():
                size, saved = self._path.stat().st_size, self._expected.size
                return size, None if size == saved else f"{self._path} has {size} bytes, and was saved with {saved}."
        return None, f"{self._path} is missing."

    def _read(self, start: int, stop: int, piece: Piece | None) -> str | None:
        for at in range(start, stop, _STEP):
            data = np.empty(min(_STEP, stop - at), np.uint8)
            try:
                self._reader.read_into(at, data)
            except DamagedCheckpointError as fault:
                self._advance(stop - at)
                return str(fault)
            if self._finite and piece:
                self._findings.count_non_finite(str(piece.key), piece.dtype, data)
            self._advance(data.size)
        return None


def _ranges(held: list[Stored], size: int) -> Iterator[tuple[int, int, Piece | None]]:
    """All of a file: its pieces, and what lies between them, such as the header."""
    end = 0
    for stored in sorted(held, key=lambda stored: stored.offset):
        if end < stored.offset:
            yield end, stored.offset, None
        yield stored.offset, stored.offset + stored.piece.nbytes, stored.piece
        end = max(end, stored.offset + stored.piece.nbytes)
    if end < size:
        yield end, size, None


def _check_stock(path: Path, meter: Meter, finite: bool) -> Findings:
    """Such files have no checksums. They must be all there, well formed and readable."""
    summary = summaries.summarise(path)
    findings = Findings([Fault(summary.problem)] if summary.problem else [], has_checksums=False)

    @contextlib.contextmanager
    def reading(name: str | None) -> Iterator[None]:
        try:
            yield
        except DamagedCheckpointError as fault:
            findings.faults = [each for each in findings.faults if each.problem != str(fault)]
            findings.faults.append(Fault(str(fault), name))

    with reading(None), meter(f"Checking {path.name}", summary.bytes) as advance:
        for name in (SCHEDULER, SCALER):
            with reading(name):
                values.state_dict(path / name)
        with reading(None):
            values.generators(path, summary.layout["world_size"] if summary.layout else 1, "cpu")
        if (path / MODEL_META).exists():
            with reading(MODEL_META):
                ModelMeta(path)
        for file in stock_files.tensor_files(path):
            with reading(file.path.name):
                for name, array in stock_files.arrays_in(file).items():
                    for data in _stock_bytes(file.path, array):
                        if finite:
                            findings.count_non_finite(f"{name} in {file.path.name}", array.dtype, data)
                        findings.bytes += data.size
                        advance(data.size)
    if not findings.faults and catalog.is_stock(path):
        with reading(None), contextlib.suppress(IncompatibleCheckpointError):
            try:
                open_stock(path)
            except NotCoveredError as fault:
                findings.faults.append(Fault(str(fault), stops_resume=False))  # a resume stops at it
    return findings


def _stock_bytes(path: Path, array: Array) -> Iterator[Bytes]:
    if array.inline is not None:
        yield np.frombuffer(array.inline, np.uint8)
        return
    with parsing(path), path.open("rb") as file:
        file.seek(array.offset)
        for done in range(0, array.nbytes, _STEP):
            yield np.frombuffer(file.read(min(_STEP, array.nbytes - done)), np.uint8)
