# ruff: noqa  # TEMP: formats.list_contents replaces this module
from pathlib import Path
from types import SimpleNamespace

from paddle_resume.formats.stock import arrays, files, tensors


def tensor_files(folder: Path) -> list[SimpleNamespace]:
    return [SimpleNamespace(path=a, section=b, group=c) for a, b, c in files.list_tensor_files(folder)]


def arrays_in(file: SimpleNamespace) -> dict[str, arrays.Array]:
    return tensors.list_arrays(file.path, file.group)
