"""This module holds the formats that PaddleNLP writes: the stock Trainer's checkpoints, and folders of weights."""

import contextlib
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path

import numpy as np

from paddle_resume.core import names
from paddle_resume.core.arrays import Bytes
from paddle_resume.core.info import CheckpointInfo
from paddle_resume.errors import DamagedCheckpointError, IncompatibleCheckpointError
from paddle_resume.formats.base import VERIFY_BYTES, Fault, Findings, Format, Meter, list_folder, silent
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.formats.native import NATIVE
from paddle_resume.formats.stock import description, folders, stock_files, values
from paddle_resume.formats.stock.arrays import Array, parsing
from paddle_resume.formats.stock.file_names import SCALER, SCHEDULER, TRAINER_STATE, TRAINING_ARGS
from paddle_resume.formats.stock.placing import NotCoveredError
from paddle_resume.formats.stock.sharding_io_format import MODEL_META, ModelMeta
from paddle_resume.formats.stock_checkpoint import open_stock


class WeightsFormat(Format):
    """A folder of weights, as save_pretrained, save_model or an export leaves it. No run lists it."""

    def claims(self, folder: Path) -> bool:
        return folders.has_weights(folder) and not _is_native_save(folder) and not STOCK.claims(folder)

    def is_committed(self, folder: Path) -> bool:
        return False

    def describe(self, folder: Path) -> CheckpointInfo:
        return CheckpointInfo(folder, folder.name, "weights", step=names.step_of(folder.name))

    def open(self, folder: Path, *, weights_only: bool = False) -> Checkpoint:
        return open_stock(folder, weights_only=weights_only)

    def verify(self, folder: Path, meter: Meter = silent, *, finite: bool = False) -> Findings:
        # The stock Trainer writes the weights first, so under a checkpoint's name they are the start of a save.
        unfinished = names.step_of(folder.name) is not None or names.PENDING_MANIFEST in list_folder(folder)
        return _verify(folder, f"{folder} is a save that has not finished." if unfinished else None, 1, meter, finite)


class StockFormat(Format):
    """A checkpoint of PaddleNLP's Trainer, in its default, sharding_io or unified format."""

    def claims(self, folder: Path) -> bool:
        # save_model() and save_state() leave weights and a trainer_state.json too, but not in a checkpoint-N.
        if folders.has_more_than_weights(folder):
            return not _is_native_save(folder)
        return names.step_of(folder.name) is not None and self.is_committed(folder)

    def is_committed(self, folder: Path) -> bool:
        # Weights alone may be a script's, beside a save that never committed.
        if TRAINER_STATE not in list_folder(folder) or _is_native_save(folder):
            return False
        return folders.has_weights(folder) or folders.has_more_than_weights(folder)

    def was_begun(self, folder: Path) -> bool:
        """Return True if the stock Trainer began a save here. It writes its flags before any tensor."""
        return self.is_committed(folder) or (TRAINING_ARGS in list_folder(folder) and not _is_native_save(folder))

    def fingerprint(self, folder: Path) -> str:
        """Return a hash that tells this save from another of the same step."""
        return description.fingerprint(folder)

    def describe(self, folder: Path) -> CheckpointInfo:
        found = description.describe(folder)
        saved_at = None
        # Only the file system knows when the save was made.
        with contextlib.suppress(OSError, ValueError, OverflowError):
            modified = (folder / TRAINER_STATE).stat().st_mtime
            saved_at = datetime.fromtimestamp(modified, timezone.utc).isoformat(timespec="seconds")
        return CheckpointInfo(
            folder,
            folder.name,
            f"stock {found.format}",
            step=names.step_of(folder.name) if found.global_step is None else found.global_step,
            saved_at=saved_at,
            layout=found.layout,
            metadata={"consumed_samples": found.consumed_samples, "best": found.best, "arguments": found.arguments},
            fingerprint=found.fingerprint,
            fault=found.fault,
        )

    def open(self, folder: Path, *, weights_only: bool = False) -> Checkpoint:
        return open_stock(folder, weights_only=weights_only)

    def verify(self, folder: Path, meter: Meter = silent, *, finite: bool = False) -> Findings:
        found = description.describe(folder)
        problem = str(found.fault) if found.fault else None
        return _verify(folder, problem, found.layout.world_size if found.layout else 1, meter, finite)


STOCK, WEIGHTS = StockFormat(), WeightsFormat()


def _is_native_save(folder: Path) -> bool:
    return names.PENDING_MANIFEST in list_folder(folder) or NATIVE.claims(folder)


def _size(folder: Path) -> int:
    size = 0
    with contextlib.suppress(OSError):
        for file in folder.rglob("*"):
            with contextlib.suppress(OSError):
                size += file.stat().st_size if file.is_file() else 0
    return size


def _verify(path: Path, problem: str | None, world_size: int, meter: Meter, finite: bool) -> Findings:
    """Check that the files are all there, well formed and readable. They have no checksums."""
    findings = Findings([Fault(problem)] if problem else [], has_checksums=False)

    @contextlib.contextmanager
    def reading(name: str | None) -> Iterator[None]:
        try:
            yield
        except DamagedCheckpointError as fault:
            findings.faults = [each for each in findings.faults if each.problem != str(fault)]
            findings.faults.append(Fault(str(fault), name))

    with reading(None), meter(f"Checking {path.name}", _size(path)) as advance:
        for name in (SCHEDULER, SCALER):
            with reading(name):
                values.state_dict(path / name)
        with reading(None):
            values.generators(path, world_size, "cpu")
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
    if not findings.faults and STOCK.is_committed(path):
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
        for done in range(0, array.nbytes, VERIFY_BYTES):
            yield np.frombuffer(file.read(min(VERIFY_BYTES, array.nbytes - done)), np.uint8)
