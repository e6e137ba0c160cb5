"""The arrays in a stock folder, as each rank wrote them."""

from pathlib import Path
from typing import NamedTuple

from paddle_resume.errors import DamagedCheckpointError, listed
from paddle_resume.formats.stock import contents, description, files
from paddle_resume.formats.stock.arrays import Array
from paddle_resume.formats.stock.files import Family


class TensorFile(NamedTuple):
    path: Path
    section: str
    family: Family


def tensor_files(folder: Path) -> list[TensorFile]:
    names = description.listing(folder)
    families = [("model", files.weights(folder, names))]
    families += [("optimizer", files.find(folder, names, stem)) for stem in ("optimizer", "master_weights")]
    return [TensorFile(folder / name, section, each) for section, each in families if each for name in each.seats]


def arrays_in(file: TensorFile) -> dict[str, Array]:
    """By the names that the file has for them. Only headers and a pickle's instructions are read."""
    held = contents.read(file.path)
    promised = (name for name, holder in (file.family.index or {}).items() if holder == file.path.name)
    if absent := [name for name in promised if name not in held.arrays]:
        raise DamagedCheckpointError(f"{file.path} lacks {listed(absent)}, which its index promises.")
    return held.arrays | {f"{name}/master": array for name, array in held.masters.items()}
