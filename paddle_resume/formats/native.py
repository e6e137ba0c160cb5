"""This module holds our own format: safetensors files, and a manifest that records every piece and checksum."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from math import prod
from pathlib import Path

import numpy as np

from paddle_resume.core import manifest, names
from paddle_resume.core.info import NATIVE as NAME
from paddle_resume.core.info import CheckpointInfo
from paddle_resume.core.manifest import Stored
from paddle_resume.core.pieces import Piece
from paddle_resume.errors import CheckpointError, DamagedCheckpointError
from paddle_resume.formats import base, nodes
from paddle_resume.formats.base import Advance, Contents, Fault, Findings, Format, Meter, TensorEntry, silent
from paddle_resume.formats.block_reader import BlockReader
from paddle_resume.formats.checkpoint import DTYPES, Checkpoint, file_size


class NativeFormat(Format):
    """The format in which this package saves."""

    def claims(self, folder: Path) -> bool:
        found = base.list_folder(folder)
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
            # People copy the folders of several nodes into one.
            for each in (content, *nodes.copied_beside(content, folder, pieces=False)):
                Checkpoint(folder, each).check_sizes()
        except CheckpointError as fault:
            return replace(info, fault=fault)
        return info

    def list_contents(self, folder: Path) -> Contents:
        checkpoint = Checkpoint(folder, nodes.held_in(folder))
        content, wholes, sizes = checkpoint.manifest, checkpoint.whole_tensors().values(), Counter[str]()
        for stored in content.pieces:
            sizes[stored.piece.section] += stored.piece.nbytes
        return Contents(
            [
                TensorEntry(str(each.key), each.section, DTYPES[each.dtype].name, each.shape, each.nbytes)
                for each in wholes
            ],
            {**sizes, "side_files": sum(file.size for file in content.side_files.values())},
            sum(prod(piece.shape) for piece in wholes if piece.section == "model"),
            content.optimizer,
            content.metadata,
        )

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
                _verify_file(checkpoint, name, by_file[name], findings, advance, finite)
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


def _verify_file(
    checkpoint: Checkpoint, name: str, pieces: list[Stored], findings: Findings, advance: Advance, finite: bool
) -> None:
    """Read one tensor file through. Record its first problem, with all the tensors that are lost."""
    path, expected = checkpoint.path / name, checkpoint.manifest.files[name]
    reader = BlockReader(path, expected, checkpoint.manifest.block_size)
    size, problem = -1 if (found := file_size(path)) is None else found, None
    if size != expected.size:
        problem = f"{path} is missing." if size < 0 else f"{path} has {size} bytes, and was saved with {expected.size}."
    lost: dict[str, None] = {}
    for start, stop, piece in _list_ranges(pieces, expected.size):
        is_lost = stop > size
        for at in range(start, stop, base.VERIFY_BYTES):
            data = np.empty(min(base.VERIFY_BYTES, stop - at), np.uint8)
            try:
                if not is_lost:
                    reader.read_into(at, data)
                    if finite and piece:
                        findings.count_non_finite(str(piece.key), piece.dtype, data)
            except DamagedCheckpointError as fault:
                is_lost, problem = True, problem or str(fault)
            advance(data.size)
        if is_lost and piece:
            lost[str(piece.key)] = None
    if problem:
        findings.faults.append(Fault(problem, name, list(lost)))


def _list_ranges(pieces: list[Stored], size: int) -> Iterator[tuple[int, int, Piece | None]]:
    """Yield ranges that cover a file: its pieces, and with None what lies between them, such as the header."""
    end = 0
    for stored in sorted(pieces, key=lambda stored: stored.offset):
        if end < stored.offset:
            yield end, stored.offset, None
        yield stored.offset, stored.offset + stored.piece.nbytes, stored.piece
        end = max(end, stored.offset + stored.piece.nbytes)
    if end < size:
        yield end, size, None
