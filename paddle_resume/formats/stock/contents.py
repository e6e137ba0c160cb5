"""What one tensor file of a stock folder holds, and what the formats make of that."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from paddle_resume.errors import DamagedCheckpointError, IncompatibleCheckpointError
from paddle_resume.formats.stock import pickles
from paddle_resume.formats.stock.arrays import Array, in_safetensors, parsing
from paddle_resume.formats.stock.files import Family, Seat

_MASTERS = "master_weights"
_SCHEDULER = "LR_Scheduler"  # scheduler.pdparams has it too


@dataclass
class Contents:
    arrays: dict[str, Array] = field(default_factory=dict)
    masters: dict[str, Array] = field(default_factory=dict)  # by the generated name of the weight
    generated: dict[str, str] = field(default_factory=dict)  # the name that Paddle had generated for each array
    others: list[str] = field(default_factory=list)  # the entries that are no arrays


class Held(NamedTuple):
    """An array under the structural name of its weight, as one rank held it."""

    name: str
    slot: str  # empty for the weight itself
    seat: Seat
    array: Array


def read(path: Path) -> Contents:
    if path.suffix == ".safetensors":
        return Contents(in_safetensors(path))
    with parsing(path):
        state, found = pickles.load(path), Contents()
        table, masters = state.pop(pickles.NAME_TABLE, {}), state.pop(_MASTERS, {})
        found.generated = {str(name): generated for name, generated in table.items() if isinstance(generated, str)}
        for entries, arrays in ((state, found.arrays), (masters, found.masters)):
            for name, value in entries.items():
                if (array := pickles.as_array(value, path.name)) is not None:
                    arrays[str(name)] = array
                elif name != _SCHEDULER:
                    found.others.append(str(name))
                if array is not None and entries is state and isinstance(value, tuple):
                    found.generated[str(name)] = value[0]
        return found


def named(folder: Path, family: Family, contents: Mapping[str, Contents], slot: str = "") -> Iterator[Held]:
    """The arrays of files that use structural names. Where several ranks wrote a tensor, the index has chosen one."""
    if family.index is None:
        for file, seat in family.seats.items():
            yield from (Held(name, slot, seat, array) for name, array in contents[file].arrays.items())
        return
    for name, file in family.index.items():
        if name not in contents[file].arrays:
            raise DamagedCheckpointError(f"{folder / file} lacks {name}, which the index says that it holds.")
        yield Held(name, slot, family.seats[file], contents[file].arrays[name])


def refusal(path: Path, reason: str, advice: str = "") -> IncompatibleCheckpointError:
    """For optimizer state that is sound, but cannot be taken over with certainty."""
    way_out = f"{advice}, or pass" if advice else "Pass"
    return IncompatibleCheckpointError(
        f"The optimizer state in {path} cannot be resumed: {reason}. "
        f"{way_out} --ignore_load_lr_and_optim true to start a new run from the weights."
    )
