"""A folder that the stock Trainer or save_pretrained wrote, read like a checkpoint of ours."""

from pathlib import Path

from paddle_resume.core.arrays import Bytes
from paddle_resume.core.manifest import Manifest, Stored
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.formats.stock import contents, description, tensors, values
from paddle_resume.formats.stock.arrays import Array, parsing
from paddle_resume.formats.stock.description import Description
from paddle_resume.formats.stock.file_names import SCALER, SCHEDULER
from paddle_resume.formats.stock.model import Model
from paddle_resume.formats.stock.placing import Placing, Reader
from paddle_resume.formats.stock.tensors import Files, Inventory
from paddle_resume.formats.tensor_file import BlockReader

_CHUNK = 8 << 20


class _Unchecked(BlockReader):
    """Stock files have no checksums. With `array`, offsets count within it, as if it were stored plainly."""

    def __init__(self, path: Path, array: Array | None) -> None:
        self.path = path
        self._array = array

    def read_into(self, offset: int, out: Bytes) -> None:
        if self._array:
            out[:] = values.array_bytes(self.path.parent, self._array)[offset : offset + out.size]
            return
        with parsing(self.path), self.path.open("rb") as file:
            file.seek(offset)
            if file.readinto(out.data) != out.size:
                raise EOFError


class StockCheckpoint(Checkpoint):
    """Its manifest is made up from the files. That names no optimizer, and has neither checksums nor state pieces."""

    has_manifest = False

    def __init__(
        self, found: Description, files: Files, inventory: Inventory, model: Model, reader: Reader | None = None
    ) -> None:
        self.description = found
        self._rearranged: dict[str, Array] = {}
        pieces: list[Stored] = []
        for piece, array in Placing(files, inventory, model).pieces(reader):
            if array.transposed or array.inline is not None:
                self._rearranged[name := f"{array.file}/{len(pieces)}"] = array
                pieces.append(Stored(piece, name, 0))
            else:
                pieces.append(Stored(piece, array.file, array.offset))
        content = Manifest(
            sequence=0,
            global_step=found.global_step or 0,
            saved_at="",
            layout=files.layout,
            optimizer=None,
            metadata={"consumed_samples": found.consumed_samples, "best": found.best, "arguments": found.arguments},
            files={},
            side_files={},
            pieces=tuple(pieces),
        )
        super().__init__(found.path, content)

    @property
    def step(self) -> int | None:
        return self.description.global_step

    def _reader(self, name: str) -> BlockReader:
        array = self._rearranged.get(name)
        return _Unchecked(self.path / (array.file if array else name), array)


def open_stock(path: Path, *, weights_only: bool = False) -> StockCheckpoint:
    """Without a model. Each tensor-parallel rank's part of the default format is then a tensor of its own.

    Optimizer state that a resume would refuse raises `IncompatibleCheckpointError`, unless `weights_only`.
    """
    found = description.describe(path)
    files = tensors.needed_files(found, weights_only=weights_only or not found.has_optimizer, adapter=None)
    return StockCheckpoint(found, files, tensors.inventory(files, Model(), tensors.read_each(files.paths)), Model())


def check_stock(path: Path, *, thoroughly: bool = True) -> None:
    """Raise `DamagedCheckpointError` if the save did not finish, or, `thoroughly`, if any file does not parse or read.

    A changed value goes unnoticed, since there are no checksums.
    """
    found = description.describe(path)
    if found.fault:
        raise found.fault
    if not thoroughly:
        return
    files = tensors.needed_files(found, weights_only=False, adapter=None)
    for family in files.families:
        parsed = {name: contents.read(path / name) for name in family.seats}
        list(contents.named(path, family, parsed))
        for name in family.seats:
            with parsing(path / name), (path / name).open("rb") as file:
                while file.read(_CHUNK):
                    pass
    for name in (SCHEDULER, SCALER):
        values.state_dict(path / name)
    values.generators(path, files.layout.world_size, "cpu")
