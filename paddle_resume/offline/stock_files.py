"""The arrays in a stock folder, as each rank wrote them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from paddle_resume.errors import DamagedCheckpointError, listed
from paddle_resume.stock import description, files, pickles
from paddle_resume.stock.arrays import Array, in_safetensors, parsing
from paddle_resume.stock.files import Family


class TensorFile(NamedTuple):
    path: Path
    section: str
    family: Family


def tensor_files(folder: Path) -> list[TensorFile]:
    names = description.listing(folder)
    families = [("model", files.weights(folder, names))]
    families += [("optimizer", files.find(folder, names, stem)) for stem in ("optimizer", "master_weights")]
    return [TensorFile(folder / name, section, each) for section, each in families if each for name in each.seats]


def small_files(folder: Path) -> list[Path]:
    names = sorted(description.listing(folder))
    known = (description.SCHEDULER, description.SCALER)
    return [folder / name for name in names if name in known or description.RNG_FILE.fullmatch(name)]


def arrays_in(file: TensorFile) -> dict[str, Array]:
    """By the names that the file has for them. Only headers and a pickle's instructions are read."""
    path = file.path
    with parsing(path):
        found = in_safetensors(path) if path.suffix == ".safetensors" else dict(_pickled(pickles.load(path), path))
    promised = (name for name, holder in (file.family.index or {}).items() if holder == path.name)
    if absent := [name for name in promised if name not in found]:
        raise DamagedCheckpointError(f"{path} lacks {listed(absent)}, which its index promises.")
    return found


def _pickled(state: dict[Any, Any], path: Path) -> Iterator[tuple[str, Array]]:
    masters = {f"{name}/master": value for name, value in state.get("master_weights", {}).items()}
    for name, value in (state | masters).items():
        if array := pickles.as_array(value, path.name):
            yield str(name), array
