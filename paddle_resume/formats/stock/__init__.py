"""This package reads what the hosts write: the stock Trainer's checkpoints, and folders of weights.

This module holds their `Format`s and their `Checkpoint`. A load goes through the others in this order: `description`
picks the files, `tensors` finds the owner of each array, and `placing` makes pieces of the arrays. For the
flex format, `flex` does both.
"""

import contextlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import numpy as np

from paddle_resume.core import names
from paddle_resume.core.info import CheckpointInfo
from paddle_resume.core.manifest import Manifest, Stored
from paddle_resume.core.names import natural_key
from paddle_resume.core.pieces import Bytes
from paddle_resume.errors import DamagedCheckpointError, IncompatibleCheckpointError, listed
from paddle_resume.formats import base
from paddle_resume.formats.base import Contents, Fault, Findings, Format, Meter, TensorEntry, list_folder, silent
from paddle_resume.formats.checkpoint import DTYPES, Checkpoint
from paddle_resume.formats.native import NATIVE
from paddle_resume.formats.stock import arrays, description, files, flex, tensors, values
from paddle_resume.formats.stock.arrays import Array
from paddle_resume.formats.stock.description import NeededFiles
from paddle_resume.formats.stock.files import MODEL_META, SCALER, SCHEDULER, TRAINER_STATES, TRAINING_ARGS
from paddle_resume.formats.stock.placing import LoadingRank, NotCoveredError, Placement
from paddle_resume.formats.stock.tensors import FileContents, Model
from paddle_resume.formats.tensor_file import Reader


@dataclass
class _UncheckedReader:
    """Reads a file that has no checksums. With `array`, offsets count within that, as if it were stored plainly."""

    folder: Path
    file: str
    array: Array | None

    def read_into(self, offset: int, out: Bytes) -> None:
        if self.array:
            out[:] = arrays.read_array(self.folder, self.array)[offset : offset + out.size]
        else:
            arrays.read_into(self.folder / self.file, offset, out)


class StockCheckpoint(Checkpoint):
    """A host's files, read like a checkpoint of ours.

    The manifest is made up from the files. It names no optimizer, and has neither checksums nor encoded values.
    """

    has_manifest = False

    def __init__(
        self, needed: NeededFiles, parsed: Mapping[str, FileContents], model: Model, loader: LoadingRank | None = None
    ) -> None:
        self.description = needed.description
        self._rearranged: dict[str, Array] = {}
        pieces: list[Stored] = []
        if needed.weights.metadata:
            placed = flex.pieces(needed, parsed, model)
        else:
            placed = Placement(needed, tensors.take_inventory(needed, parsed, model), model).pieces(loader)
        for piece, array in placed:
            if array.transposed or array.inline is not None:
                # Such an array is no plain range of its file, so it gets a made-up file of its own.
                self._rearranged[name := f"{array.file}/{len(pieces)}"] = array
                pieces.append(Stored(piece, name, 0))
            else:
                pieces.append(Stored(piece, array.file, array.offset))
        content = Manifest(
            sequence=0,
            global_step=self.step or 0,
            saved_at="",
            layout=needed.layout,
            optimizer=None,
            metadata=self.description.metadata,
            files={},
            side_files={},
            pieces=tuple(pieces),
        )
        super().__init__(self.description.path, content)

    @property
    def step(self) -> int | None:
        return self.description.global_step

    def progress(self) -> dict[str, Any]:
        known = {"global_step": self.step, "consumed_samples": self.description.consumed_samples}
        return {name: value for name, value in known.items() if value is not None}

    def read_state(self) -> dict[str, Any]:
        scheduler, scaler = self.read_scheduler(), self.read_scaler()
        return {"scheduler": [scheduler], "scaler": scaler} if scheduler else {}

    def read_scheduler(self) -> dict[str, Any]:
        """Return the scheduler's state, or an empty dict if none was saved."""
        return values.read_state_dict(self.path / SCHEDULER)

    def read_scaler(self, keys: Collection[str] = ()) -> dict[str, Any]:
        """Return the loss scaler's state, which must have all of `keys`, or an empty dict if none was saved."""
        scaler = values.read_state_dict(self.path / SCALER)
        if scaler and (lacking := set(keys) - scaler.keys()):
            raise DamagedCheckpointError(f"{self.path / SCALER} lacks {listed(sorted(lacking))}.")
        return scaler

    def _reader(self, name: str) -> Reader:
        return _UncheckedReader(self.path, name, self._rearranged.get(name))


class WeightsFormat(Format):
    """A folder of weights, as save_pretrained, save_model or an export leaves it. No run lists it."""

    def claims(self, folder: Path) -> bool:
        return files.has_weights(folder) and not _is_native_save(folder) and not STOCK.claims(folder)

    def is_committed(self, folder: Path) -> bool:
        return False

    def describe(self, folder: Path) -> CheckpointInfo:
        info = CheckpointInfo(folder, folder.name, "weights", step=names.step_of(folder.name))
        try:
            for path, _, _ in () if self._is_unfinished(folder) else files.list_tensor_files(folder):
                description.check_ending(path)
        except DamagedCheckpointError as fault:
            return replace(info, fault=fault)
        return info

    def list_contents(self, folder: Path) -> Contents:
        # The arrays are each rank's own, and are not put together.
        entries, sizes = [], Counter[str]()
        for path, section, group in files.list_tensor_files(folder):
            for name, array in sorted(tensors.list_arrays(path, group).items(), key=lambda item: natural_key(item[0])):
                entries.append(
                    TensorEntry(name, section, DTYPES[array.dtype].name, array.shape, array.nbytes, array.file)
                )
                sizes[section] += array.nbytes
        return Contents(entries, dict(sizes))

    def open(self, folder: Path, *, weights_only: bool = False) -> Checkpoint:
        # There is no live model, so each tensor-parallel rank's part of the default format is a tensor of its own.
        found = description.describe(folder)
        needed = description.select_files(found, weights_only=weights_only or not found.has_optimizer)
        return StockCheckpoint(needed, tensors.parse_files(needed.paths), Model())

    def verify(self, folder: Path, meter: Meter = silent, *, finite: bool = False) -> Findings:
        # The files have no checksums. They must be all there, well formed and readable.
        info = self.describe(folder)
        problem = f"{folder} is a save that has not finished." if self._is_unfinished(folder) else info.fault
        findings = Findings([Fault(str(problem))] if problem else [], has_checksums=False)
        with _noting(findings), meter(f"Checking {folder.name}", base.folder_size(folder)) as advance:
            _verify_values(folder, info.layout.world_size if info.layout else 1, findings)
            for path, _, group in files.list_tensor_files(folder):
                with _noting(findings, file := files.name_in_checkpoint(path)):
                    for name, array in tensors.list_arrays(path, group).items():
                        for data in _read_in_steps(path, array):
                            if finite:
                                findings.count_non_finite(f"{name} in {file}", array.dtype, data)
                            findings.bytes += data.size
                            advance(data.size)
        if not findings.faults and STOCK.is_committed(folder):
            with _noting(findings), contextlib.suppress(IncompatibleCheckpointError):
                try:
                    self.open(folder)
                except NotCoveredError as fault:
                    # A resume raises this, and does not pass the checkpoint over.
                    findings.faults.append(Fault(str(fault), stops_resume=False))
        return findings

    def _is_unfinished(self, folder: Path) -> bool:
        # The stock Trainer writes the weights first, so under a checkpoint's name they are the start of a save.
        return names.step_of(folder.name) is not None or names.PENDING_MANIFEST in list_folder(folder)


class StockFormat(WeightsFormat):
    """A checkpoint of a stock Trainer, which adds its state to the weights: default, sharding_io, unified or flex."""

    def claims(self, folder: Path) -> bool:
        # save_model() and save_state() leave weights and a trainer_state.json too, but not in a checkpoint-N.
        if files.has_more_than_weights(folder):
            return not _is_native_save(folder)
        return names.step_of(folder.name) is not None and self.is_committed(folder)

    def is_committed(self, folder: Path) -> bool:
        # Weights alone may be a script's, beside a save that never committed.
        if set(TRAINER_STATES).isdisjoint(list_folder(folder)) or _is_native_save(folder):
            return False
        return files.has_weights(folder) or files.has_more_than_weights(folder)

    def is_export(self, folder: Path) -> bool:
        return description.exported_order(folder) is not None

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
            modified = files.trainer_state_in(folder).stat().st_mtime
            saved_at = datetime.fromtimestamp(modified, timezone.utc).isoformat(timespec="seconds")
        return CheckpointInfo(
            folder,
            folder.name,
            f"stock {found.format}",
            step=names.step_of(folder.name) if found.global_step is None else found.global_step,
            saved_at=saved_at,
            layout=found.layout,
            metadata=found.metadata,
            fingerprint=found.fingerprint,
            fault=found.fault,
        )

    def _is_unfinished(self, folder: Path) -> bool:
        return False  # the description's fault says which file is missing


STOCK, WEIGHTS = StockFormat(), WeightsFormat()


def _is_native_save(folder: Path) -> bool:
    return names.PENDING_MANIFEST in list_folder(folder) or NATIVE.claims(folder)


@contextlib.contextmanager
def _noting(findings: Findings, file: str | None = None) -> Iterator[None]:
    """Record damage that the block raises as a fault of `file`, in place of an earlier record of the same."""
    try:
        yield
    except DamagedCheckpointError as fault:
        findings.faults = [each for each in findings.faults if each.problem != str(fault)]
        findings.faults.append(Fault(str(fault), file))


def _verify_values(folder: Path, world_size: int, findings: Findings) -> None:
    for name in (SCHEDULER, SCALER):
        with _noting(findings, name):
            values.read_state_dict(folder / name)
    with _noting(findings):
        values.read_generators(folder, world_size, "cpu")
    if (folder / MODEL_META).exists():
        with _noting(findings, MODEL_META):
            files.read_model_meta(folder)


def _read_in_steps(path: Path, array: Array) -> Iterator[Bytes]:
    if array.inline is not None:
        yield np.frombuffer(array.inline, np.uint8)
        return
    for done in range(0, array.nbytes, base.VERIFY_BYTES):
        data = np.empty(min(base.VERIFY_BYTES, array.nbytes - done), np.uint8)
        arrays.read_into(path, array.offset + done, data)
        yield data
