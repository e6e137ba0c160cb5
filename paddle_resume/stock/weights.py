"""Reading whole weights from a folder that save_pretrained or the stock Trainer wrote."""

import json
import pickle
import re
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import ml_dtypes  # noqa: F401  It teaches numpy the type bfloat16, which safetensors asks for by name.
import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from paddle_resume.errors import CheckpointError, DamagedCheckpointError, IncompatibleCheckpointError, listed

_WEIGHT_FILES = ("model.safetensors", "model_state.pdparams")
_ADAPTER_FILES = (
    "peft_model.safetensors",
    *(f"{kind}_model_state.pdparams" for kind in ("lora", "vera", "lokr", "prefix")),
)


class _Inert:
    """Stands in for numpy's array and dtype, whose own unpickling can crash the process on a damaged file."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def array(self) -> NDArray[Any]:
        _, shape, dtype, is_fortran, data = self.state
        kind = dtype.arguments[0]
        if not re.fullmatch("[biufc][0-9]{1,2}", kind) or dtype.state[1] not in "<|":
            raise ValueError(f"it holds an array of type {kind!r}")
        return np.frombuffer(data, kind).reshape(shape, order="F" if is_fortran else "C")


class _ArrayUnpickler(pickle._Unpickler):
    """Builds arrays and nothing else, so that a stranger's file runs no code.

    The unpickler in C would allocate whatever a damaged length or index asks for.
    """

    # This instruction, which paddle.save never writes, fills as much memory as the file says.
    dispatch: ClassVar[dict[int, Any]] = {
        code: action for code, action in pickle._Unpickler.dispatch.items() if code != pickle.BYTEARRAY8[0]
    }
    _ALLOWED: ClassVar[dict[tuple[str, str], Any]] = {
        ("_codecs", "encode"): lambda text, encoding: text.encode("latin1"),
        ("builtins", "tuple"): tuple,
        ("collections", "OrderedDict"): OrderedDict,
        ("numpy", "dtype"): _Inert,
        ("numpy", "ndarray"): _Inert,
        ("numpy.core.multiarray", "_reconstruct"): _Inert,
        ("numpy._core.multiarray", "_reconstruct"): _Inert,
    }

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in self._ALLOWED:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not an array")
        allowed = self._ALLOWED[module, name]
        # A pickle can set attributes on what it is given, so it never gets our class itself.
        return lambda *arguments: allowed(*arguments)


def read_weights(folder: Path, *, adapter: bool) -> Iterator[tuple[str, NDArray[Any]]]:
    """Each tensor of the model, or of its adapter, with its name."""
    path = folder
    try:
        for path in _files(folder, _ADAPTER_FILES if adapter else _WEIGHT_FILES):
            yield from _safetensors(path) if path.suffix == ".safetensors" else _pickled(path)
    except CheckpointError:
        raise
    except Exception as error:  # neither pickle nor safetensors has one exception for a bad file
        raise DamagedCheckpointError(f"{path} cannot be read: {error!r}.") from error


def _files(folder: Path, choices: tuple[str, ...]) -> list[Path]:
    for name in choices:
        if (index := folder / f"{name}.index.json").is_file():
            shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            if outside := [shard for shard in shards if Path(shard).name != shard]:
                raise DamagedCheckpointError(f"{index} names files outside its folder: {listed(outside)}.")
            return [folder / shard for shard in shards]
        if (folder / name).is_file():
            return [folder / name]
    raise IncompatibleCheckpointError(
        f"{folder} holds none of {listed(choices)}. Open weights of another form with from_pretrained."
    )


def _safetensors(path: Path) -> Iterator[tuple[str, NDArray[Any]]]:
    with safe_open(path, "np") as file:
        for name in file.keys():  # noqa: SIM118  It is no dict.
            yield name, file.get_tensor(name)


def _pickled(path: Path) -> Iterator[tuple[str, NDArray[Any]]]:
    with path.open("rb") as file:
        state = _ArrayUnpickler(file, encoding="latin1").load()
    for name, value in state.items():
        # paddle.save writes a tensor as an array, or as its generated name and an array.
        array = value[-1] if isinstance(value, tuple) else value
        if isinstance(array, _Inert):
            yield name, array.array()
