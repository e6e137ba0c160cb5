"""This module fills a staging folder. Each rank writes its tensor files and a receipt, and one rank sums them up."""

import json
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import get_args

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from paddle_resume.core import names
from paddle_resume.core.checksums import PackedFile
from paddle_resume.core.manifest import Manifest
from paddle_resume.core.pieces import Section
from paddle_resume.core.table import Columns, PieceTable, Stored
from paddle_resume.formats.tensor_file import Payload, WriteFile, describe, write_tensors
from paddle_resume.storage.commit import fsync, write_durably

_MOST_NAMED = 4  # of the tensors that are not finite


class Receipt(Struct):
    """A rank writes this once its files are on disk."""

    files: dict[str, PackedFile]
    pieces: Columns
    non_finite: list[str]


def _receipt_name(rank: int) -> str:
    return f"receipt-{rank}.json"


def deliver(
    staging: Path, payloads: Sequence[Payload], rank: int, world_size: int, write_file: WriteFile = write_tensors
) -> None:
    """Write one rank's share, and then its receipt."""
    files = {}
    for section in get_args(Section):
        if chosen := [payload for payload in payloads if payload.piece.section == section]:
            name = names.tensor_file_name(section, rank, world_size)
            files[name] = write_file(staging / name, chosen)
    receipt = Receipt(
        {name: written.file.pack() for name, written in files.items()},
        PieceTable.of(stored for written in files.values() for stored in written.pieces).columns,
        [name for written in files.values() for name in written.non_finite],
    )
    draft = staging / f"{_receipt_name(rank)}.draft"
    draft.write_bytes(msgspec.json.encode(receipt))
    draft.rename(staging / _receipt_name(rank))


def collect(staging: Path, writers: Sequence[int], check: Callable[[list[int]], None]) -> list[Receipt]:
    """Wait for every receipt. `check` is told which ranks are late, and raises to end the wait."""
    pause = 0.001
    while True:
        # NFS remembers that a name was absent, but lists a changed folder anew.
        present = set(os.listdir(staging))
        if not (late := [rank for rank in writers if _receipt_name(rank) not in present]):
            break
        check(late)
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
    paths = [staging / _receipt_name(rank) for rank in writers]
    receipts = [msgspec.json.decode(path.read_bytes(), type=Receipt) for path in paths]
    for path in paths:
        path.unlink()
    return receipts


def seal(staging: Path, draft: Manifest, receipts: list[Receipt], index_name: str | None) -> Manifest:
    """Complete the manifest, and get the side files onto the disk."""
    files = {name: file.unpack() for receipt in receipts for name, file in receipt.files.items()}
    pieces = PieceTable.merged(receipt.pieces for receipt in receipts)
    # Without an index, from_pretrained fails. With one, it would quietly load a part of the model.
    if index_name and (weights := _whole_weights(pieces)) is not None:
        index = {
            "metadata": {"total_size": sum(stored.piece.nbytes for stored in weights)},
            "weight_map": {stored.piece.name: stored.file for stored in weights},
        }
        write_durably(staging / index_name, json.dumps(index, indent=2).encode())
    side_files = {}
    for path in sorted(staging.rglob("*")):
        name = path.relative_to(staging).as_posix()
        if name not in files:
            fsync(path)
            if path.is_file():
                side_files[name] = describe(path)
    non_finite = tuple(dict.fromkeys(name for receipt in receipts for name in receipt.non_finite))[:_MOST_NAMED]
    return replace(draft, files=files, side_files=side_files, pieces=pieces, non_finite=non_finite)


def _whole_weights(pieces: PieceTable) -> list[Stored] | None:
    """Return the common copy of each weight, or None unless each is one piece under its plain name."""
    weights = []
    for stored in pieces:
        piece = stored.piece
        if piece.section == "model" and piece.rank is None and not piece.key.is_tied_copy:
            if not piece.is_whole or str(piece.key) != piece.name:
                return None
            weights.append(stored)
    return weights
