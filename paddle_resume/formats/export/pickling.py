"""This module writes pickles that name Paddle's and the hosts' classes, without importing them."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

_SAVERS: dict[type, str] = {kind: kind.__name__ for kind in (bool, float, bytes, str, tuple, list, dict, type)}
_SAVERS |= {type(None): "none", int: "long"}


@dataclass(eq=False)
class Instance:
    """An instance is pickled as an object of the class with this full name, whose state is `state`."""

    name: str
    state: Any


class _Pickler(pickle._Pickler):
    """This pickler extends the one in Python, since the one in C imports each class that it names."""

    save: Callable[[object], None]
    write: Callable[[bytes], None]

    def _save_instance(self, value: Instance) -> None:
        module, _, name = value.name.rpartition(".")
        self.write(pickle.GLOBAL + f"{module}\n{name}\n".encode() + pickle.EMPTY_TUPLE + pickle.NEWOBJ)
        self.save(value.state)
        self.write(pickle.BUILD)

    # Importing dill, as the hosts do, puts its own functions into the base class's table.
    dispatch: ClassVar[dict[type, Any]] = {Instance: _save_instance} | {
        kind: getattr(pickle._Pickler, f"save_{name}") for kind, name in _SAVERS.items()
    }


def dump(value: object, path: Path) -> None:
    with path.open("wb") as file:
        _Pickler(file, protocol=4).dump(value)
