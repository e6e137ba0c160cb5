"""Which files of a stock folder hold tensors, and which rank wrote each."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import NamedTuple

from paddle_resume.errors import DamagedCheckpointError, listed
from paddle_resume.formats.stock.arrays import parsing
from paddle_resume.formats.stock.file_names import LORA_CONFIG

ADAPTERS = ("peft_model", *(f"{kind}_model_state" for kind in ("lora", "vera", "lokr", "prefix")))
MODELS = ("model", "model_state")
_SUFFIX = r"(?:\.(?=[a-z])(?:tp([0-9]{2,4})_?)?(?:pp([0-9]{2,4})_?)?(?:shard([0-9]{2,4})_?)?(?:moe([0-9]{2,4}))?)?"


class Seat(NamedTuple):
    """What a file's name says of its rank. On an axis that it does not name, the file speaks for all ranks."""

    tp: int | None = None
    pp: int | None = None
    shard: int | None = None
    moe: int | None = None

    def __str__(self) -> str:
        return "_".join(f"{axis}{rank:02}" for axis, rank in self._asdict().items() if rank is not None)


@dataclass(frozen=True)
class Family:
    """The files that hold one kind of state between them."""

    stem: str
    seats: dict[str, Seat]  # by the name of the file
    index: Mapping[str, str] | None = None  # which file holds which tensor, if an index says so
    promises_masters: bool = False  # the index says that master weights were saved too

    @property
    def is_pickled(self) -> bool:
        return not any(name.endswith(".safetensors") for name in self.seats)

    def degree(self, axis: str) -> int:
        return 1 + max((getattr(seat, axis) or 0 for seat in self.seats.values()), default=0)

    def absent(self, degrees: Mapping[str, int]) -> list[str]:
        """The files of other ranks that belong with these."""
        first, first_seat = next(iter(self.seats.items()))
        axes = [
            [None] if rank is None else range(max(degrees.get(axis, 1), self.degree(axis)))
            for axis, rank in first_seat._asdict().items()
        ]
        present, absent = set(self.seats.values()), []
        for seat in map(Seat._make, product(*axes)):
            if seat not in present:
                absent.append(f"{self.stem}.{seat}{Path(first).suffix}")
            if len(absent) > 1000:  # the degrees come from the checkpoint
                break
        return absent


def find(folder: Path, names: Collection[str], *stems: str) -> Family | None:
    """The first family that the folder holds. `names` are the folder's contents."""
    for stem, extension in product(stems, ("safetensors", "pdparams", "pdopt")):
        if (index := f"{stem}.{extension}.index.json") in names and (family := _indexed(folder / index, stem)):
            return family
        pattern = re.compile(rf"{stem}{_SUFFIX}\.{extension}")
        matches = filter(None, map(pattern.fullmatch, sorted(names)))
        if seats := {match[0]: Seat(*(int(rank) if rank else None for rank in match.groups())) for match in matches}:
            if len({tuple(rank is None for rank in seat) for seat in seats.values()}) > 1:
                raise DamagedCheckpointError(f"{folder} mixes the files of two layouts: {listed(seats)}.")
            return Family(stem, seats)
        if any(re.fullmatch(rf"{stem}-[0-9]+-of-[0-9]+\.{extension}", name) for name in names):
            raise DamagedCheckpointError(f"{folder / index} is missing.")
    return None


def _indexed(path: Path, stem: str) -> Family | None:
    with parsing(path):
        index = json.loads(path.read_bytes())
        # With ignore_merge_optimizer, an index may say no more than how the state is quantized.
        if (holders := index.get("weight_map")) is None:
            return None
        names = sorted(set(holders.values()))
        if outside := [name for name in names if Path(name).name != name or name in ("", "..")]:
            raise DamagedCheckpointError(f"{path} names files outside its folder: {listed(outside)}.")
        return Family(stem, dict.fromkeys(names, Seat()), holders, bool(index.get("master_weights")))


def weights(folder: Path, names: Collection[str], *, adapter: bool | None = None) -> Family | None:
    """The model's files or its adapter's. By default, the adapter's if there are any."""
    # With skip_save_model_weight, an adapter's master weights go by the name of a model's weights.
    is_adapters = adapter is None or LORA_CONFIG in names
    return find(folder, names, *(MODELS if adapter is False else ADAPTERS + MODELS * is_adapters))
