"""The default format: pickles, in which optimizer state goes by the names that Paddle generated.

A weights file comes with a table of those names, and so tells whose state each array is.
"""

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from pathlib import Path

from paddle_resume.core.pieces import MASTER
from paddle_resume.errors import IncompatibleCheckpointError, listed
from paddle_resume.formats.stock.contents import Contents, Held, refusal
from paddle_resume.formats.stock.files import Family, Seat

Table = dict[str, str]  # from structural names to generated ones

_SLICE = "slice@"  # stage 3 puts it before the name of a weight that it has sliced
_AFTER_OWNER = re.compile(r"(?:fp32_master_[0-9]+_)?([A-Za-z_]\w*)_[0-9]+")
_USUAL_SLOTS = frozenset(("moment1", "moment2", "moment2_max", "beta1_pow_acc", "beta2_pow_acc", "velocity", "moment"))


def model_of(seat: Seat) -> Seat:
    """The ranks of one sharding group hold the same weights."""
    return seat._replace(shard=None)


def tables(family: Family, contents: Mapping[str, Contents]) -> dict[Seat, Table]:
    found: dict[Seat, Table] = defaultdict(dict)
    for file, seat in family.seats.items():
        found[model_of(seat)] |= contents[file].generated
    return dict(found)


def optimizer_state(path: Path, seat: Seat, contents: Contents, table: Table) -> Iterator[Held]:
    """What the file `path` holds. A tied weight has several names, and its state is listed under each."""
    if contents.others:
        raise refusal(path, f"it holds {listed(contents.others)}, which is no tensor of a parameter")
    names = defaultdict(list)
    for name, generated in table.items():
        names[generated].append(name)
    seen = set()
    for key, array in (*contents.arrays.items(), *contents.masters.items()):
        bare = key.removeprefix(_SLICE)
        readings = [(bare, MASTER)] * (bare in names) if contents.masters.get(key) is array else _readings(bare, names)
        if not readings:
            reason = f"{key} belongs to no weight of the checkpoint, as with a parameter outside the model"
            raise refusal(path, reason, "Finish the run with the stock Trainer")
        if len(readings) > 1:
            raise refusal(path, f"{key} may belong to any of {listed(names[owner][0] for owner, _ in readings)}")
        ((owner, slot),) = readings
        if (owner, slot) in seen:
            raise refusal(path, f"{key} is a second {slot} of {names[owner][0]}")
        seen.add((owner, slot))
        yield from (Held(name, slot, seat, array) for name in names[owner])


def _readings(key: str, owners: Container[str]) -> list[tuple[str, str]]:
    """Each way to take `key` for a weight's generated name and a slot. One name can be the start of another."""
    cuts = (at for at, letter in enumerate(key) if letter == "_" and key[:at] in owners)
    found = [(key[:at], match[1]) for at in cuts if (match := _AFTER_OWNER.fullmatch(key[at + 1 :]))]
    # A slot that this picks wrongly is one that the live optimizer does not have, so the load is then refused.
    return [reading for reading in found if reading[1] in _USUAL_SLOTS] or found


def by_live_names(
    folder: Path, family: Family, contents: Mapping[str, Contents], weights: list[str], live: Table
) -> list[Held]:
    """Merging a LoRA adapter's tensor-parallel parts drops the table. The live model's names may stand in for it.

    They must name all the state, give state to every weight, and agree with the order in which both were saved.
    The shapes are compared later.
    """
    table = {name: live[name] for name in weights if name in live}
    owners = set(table.values())
    state: list[Held] = []
    for file, seat in family.seats.items():
        if doubtful := [key for key in contents[file].arrays if not _readings(key.removeprefix(_SLICE), owners)]:
            raise _unproven(folder, doubtful)
        own = list(optimizer_state(folder / file, seat, contents[file], table))
        names = list(dict.fromkeys(held.name for held in own))
        # Sharding deals the parameters out by size, so it keeps no order.
        if seat.shard is None and names != weights:
            raise _unproven(folder, [name for at, name in enumerate(weights) if names[at : at + 1] != [name]])
        state += own
    if doubtful := sorted(set(weights) - {held.name for held in state}):
        raise _unproven(folder, doubtful)
    return state


def _unproven(folder: Path, doubtful: list[str]) -> IncompatibleCheckpointError:
    return refusal(
        folder,
        "the weights were saved without the names that Paddle had generated for them, and this model's names do not "
        f"account for {listed(doubtful)}",
        "Resume and save once with the script and the layout that saved it",
    )
