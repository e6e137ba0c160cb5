"""This module holds our own format: safetensors files, and a manifest that records every piece and checksum."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from paddle_resume.core import manifest, names
from paddle_resume.core.info import NATIVE as NAME
from paddle_resume.core.info import CheckpointInfo
from paddle_resume.core.manifest import Stored
from paddle_resume.core.pieces import Piece
from paddle_resume.errors import CheckpointError, DamagedCheckpointError
from paddle_resume.formats import nodes
from paddle_resume.formats.base import VERIFY_BYTES, Advance, Fault, Findings, Format, Meter, list_folder, silent
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.formats.tensor_file import BlockReader


class NativeFormat(Format):
    """The format in which this package saves."""

    def claims(self, folder: Path) -> bool:
        found = list_folder(folder)
        if names.PENDING_MANIFEST in found:
            return False
        return any(map(names.is_our_file, found)) or manifest.looks_like_one(folder / names.MANIFEST)

    def is_committed(self, folder: Path) -> bool:
        return self.claims(folder)

    def describe(self, folder: Path) -> CheckpointInfo:
        name = names.original(folder).name
        info = CheckpointInfo(folder, folder.name, NAME, has_manifest=True, step=names.step_of(name))
        try:
            content = manifest.read(folder / names.MANIFEST, pieces=False)
            info = CheckpointInfo.from_manifest(folder, folder.name, content)
            Checkpoint(folder, content).check_sizes()
        except CheckpointError as fault:
            return replace(info, fault=fault)
        return info

    def open(self, folder: Path, *, weights_only: bool = False) -> Checkpoint:
        checkpoint = Checkpoint(folder)
        checkpoint.check_sizes()
        return checkpoint

    def verify(self, folder: Path, meter: Meter = silent, *, finite: bool = False) -> Findings:
        try:
            # Reading the manifest proves that its pieces cover each tensor once.
            checkpoint = Checkpoint(folder, nodes.held_in(folder))
        except DamagedCheckpointError as fault:
            return Findings([Fault(str(fault), names.MANIFEST)])
        files, side_files = checkpoint.manifest.files, checkpoint.manifest.side_files
        by_file = defaultdict(list)
        for stored in checkpoint.manifest.pieces:
            by_file[stored.file].append(stored)
        findings = Findings(bytes=sum(file.size for file in (*files.values(), *side_files.values())))
        with meter(f"Checking {folder.name}", sum(file.size for file in files.values())) as advance:
            for name in files:
                _FileCheck(checkpoint, name, findings, advance, finite).run(by_file[name])
        for piece in () if findings.faults else checkpoint.pieces("state"):
            try:
                checkpoint.decode(piece)
            except DamagedCheckpointError as fault:
                findings.faults.append(Fault(str(fault), tensors=[str(piece.key)]))
        for name in checkpoint.changed_side_files():
            what = "has changed since the save" if (folder / name).exists() else "is missing"
            problem = f"{folder / name} {what}. A resume does not read it."
            findings.faults.append(Fault(problem, name, stops_resume=False))
        return findings


NATIVE = NativeFormat()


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
        for at in range(start, stop, VERIFY_BYTES):
            data = np.empty(min(VERIFY_BYTES, stop - at), np.uint8)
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
