"""This module works out whose each array in a stock tensor file is: which weight's, and which slot of its state.

A weight has a structural name, its key in the model's `state_dict`, and a name that Paddle generated from a counter.

- The default format is pickles, in which optimizer state goes by generated names. A weights file has a table of them.
- The sharding_io format (--save_sharded_model) is the default one, with the weights dealt out over the sharding ranks.
  Under bfloat16 it leaves the weights out in favour of their master weights, and only model_meta.json names them.
- The unified format is safetensors files with structural names. Tensors are whole unless a file's name has a rank.
- The flex format says itself where each array belongs, and goes through `flex` after its files are parsed.
"""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from paddle_resume.core.pieces import COUNTERS, ITEM_SIZES, MASTER, Shape
from paddle_resume.errors import DamagedCheckpointError, IncompatibleCheckpointError, listed
from paddle_resume.formats.stock import pickles
from paddle_resume.formats.stock.arrays import Array, parsing, read_safetensors_header
from paddle_resume.formats.stock.description import NeededFiles
from paddle_resume.formats.stock.files import Coordinates, FileGroup, PartMeta, name_in_checkpoint, read_model_meta
from paddle_resume.formats.stock.flex_metadata import Shard, read_shards

NameTable = dict[str, str]  # from structural names to generated ones

_SLICE = "slice@"  # stage 3 puts it before the name of a weight that it has sliced
_AFTER_OWNER = re.compile(r"(?:fp32_master_[0-9]+_)?([A-Za-z_]\w*)_[0-9]+")
_USUAL_SLOTS = frozenset(("moment1", "moment2", "moment2_max", "beta1_pow_acc", "beta2_pow_acc", "velocity", "moment"))
_FUSED_BUFFER = re.compile(r"generated_tensor_[0-9]+(?=_)")
_UNIFIED_KEY = re.compile(r"(.+)/(\w+)_[0-9]+")
_SCALES = re.compile(r"@(min_|max_)?scales$")


class Rule(NamedTuple):
    """How tensor parallel splits a weight: each block of one axis evenly. The sizes of the blocks are relative."""

    axis: int
    blocks: tuple[int, ...]


class Buffer(NamedTuple):
    """A flat tensor into which tensor fusion has put weights."""

    size: int
    members: tuple[tuple[str, int, Shape], ...]  # the name of each, the element at which it starts, and its shape


@dataclass
class Model:
    """What the files leave unsaid and only the live model can tell, by the names of its tensors.

    With an empty one, each tensor-parallel rank's part stays a tensor of its own.
    """

    shapes: dict[str, Shape | None] = field(default_factory=dict)  # without tensor parallel; None if that is unknown
    rules: dict[str, Rule] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)  # other names that the stock Trainer may have used
    experts: set[str] = field(default_factory=set)
    generated: NameTable = field(default_factory=dict)
    buffers: dict[tuple[int, int, int], list[Buffer]] = field(default_factory=dict)  # by tp, pp and sharding rank
    outputs: dict[str, tuple[int, ...]] = field(default_factory=dict)  # the blocks of the last axis, where known
    reshaped: dict[str, tuple[Shape, Shape]] = field(default_factory=dict)  # the shape in the flex format, and its own
    transposed: set[str] = field(default_factory=set)  # in the files of a run with --save_to_hf
    base: set[str] = field(default_factory=set)  # of an adapter

    def add(self, other: "Model") -> None:
        """Merge in what another rank knows."""
        for name, known in vars(self).items():
            known |= getattr(other, name)


@dataclass
class FileContents:
    """The arrays of one tensor file, under the names that the file has for them."""

    arrays: dict[str, Array] = field(default_factory=dict)
    masters: dict[str, Array] = field(default_factory=dict)  # by the generated name of the weight
    generated: NameTable = field(default_factory=dict)
    others: list[str] = field(default_factory=list)  # the entries that are no arrays
    shards: list[Shard] = field(default_factory=list)  # all that a metadata file of the flex format has


class RankArray(NamedTuple):
    """An array as one rank held it, under the structural name of its weight."""

    name: str
    slot: str  # empty for the weight itself
    coords: Coordinates
    array: Array


@dataclass
class Inventory:
    """All the arrays of a checkpoint, each with its owner."""

    arrays: list[RankArray]
    shapes: dict[tuple[str, int | None], Shape]  # of the weights, by name and tensor-parallel rank
    sliced: bool = False  # sharding may have cut the optimizer's tensors into flat slices


def parse_file(path: Path) -> FileContents:
    """List the arrays of a tensor file. Only its header, or a pickle's instructions, are read."""
    if path.suffix == ".safetensors":
        return FileContents(read_safetensors_header(path))
    if path.suffix == ".metadata":
        return FileContents(shards=read_shards(path))
    with parsing(path):
        state, found = pickles.load(path), FileContents()
        table, masters = state.pop(pickles.NAME_TABLE, {}), state.pop("master_weights", {})
        found.generated = {str(name): generated for name, generated in table.items() if isinstance(generated, str)}
        for entries, arrays in ((state, found.arrays), (masters, found.masters)):
            for name, value in entries.items():
                if (array := pickles.as_array(value, name_in_checkpoint(path))) is not None:
                    arrays[str(name)] = array
                elif name != "LR_Scheduler":  # scheduler.pdparams has it too
                    found.others.append(str(name))
                if array is not None and entries is state and isinstance(value, tuple):
                    found.generated[str(name)] = value[0]
        return found


def parse_files(paths: Iterable[Path]) -> dict[str, FileContents]:
    return {name_in_checkpoint(path): parse_file(path) for path in paths}


def list_arrays(path: Path, group: FileGroup) -> dict[str, Array]:
    """Return all arrays of one file of `group`, under the file's own names. Raise if its index promises more."""
    contents = parse_file(path)
    promised = (name for name, holder in (group.index or {}).items() if holder == path.name)
    if absent := [name for name in promised if name not in contents.arrays]:
        raise DamagedCheckpointError(f"{path} lacks {listed(absent)}, which its index promises.")
    return contents.arrays | {f"{name}/master": array for name, array in contents.masters.items()}


def take_inventory(needed: NeededFiles, parsed: Mapping[str, FileContents], model: Model) -> Inventory:
    """Find the owner of every array. `parsed` has the contents of each needed file, by its name."""
    folder = needed.description.path
    weights = list(_list_group(folder, needed.weights, parsed))
    if needed.description.has_transposed_weights:
        weights = [_transpose(each) if each.name in model.transposed else each for each in weights]
    found = Inventory(weights, {(each.name, each.coords.tp): each.array.shape for each in weights})
    masters, optimizer = needed.masters, needed.optimizer
    if optimizer and not optimizer.is_pickled and needed.description.has_unjoined_slices:
        found.sliced, masters, optimizer = True, masters and _as_slices(masters), _as_slices(optimizer)
    if masters:
        found.arrays += _list_group(folder, masters, parsed, MASTER)
    if optimizer and optimizer.is_pickled:
        _add_pickled_state(found, needed, optimizer, parsed, model)
    elif optimizer:
        found.arrays += _name_unified_state(folder, optimizer, parsed)
    return found


def _transpose(held: RankArray) -> RankArray:
    array = held.array
    return held._replace(array=array._replace(shape=array.shape[::-1], transposed=not array.transposed))


def _as_slices(group: FileGroup) -> FileGroup:
    """Take each file for a sharding rank's. The index names only one of the files that have a slice of a tensor."""
    return FileGroup(group.stem, {name: Coordinates(shard=rank) for rank, name in enumerate(sorted(group.files))})


def cannot_resume(path: Path, reason: str, advice: str = "") -> IncompatibleCheckpointError:
    """Return the error for optimizer state that is intact, but cannot be taken over with certainty."""
    way_out = f"{advice}, or pass" if advice else "Pass"
    return IncompatibleCheckpointError(
        f"The optimizer state in {path} cannot be resumed: {reason}. "
        f"{way_out} --ignore_load_lr_and_optim true to start a new run from the weights."
    )


def _list_group(
    folder: Path, group: FileGroup, parsed: Mapping[str, FileContents], slot: str = ""
) -> Iterator[RankArray]:
    """Yield the arrays of files that use structural names. If several ranks wrote a tensor, the index picks one."""
    if group.index is None:
        for file, coords in group.files.items():
            yield from (RankArray(name, slot, coords, array) for name, array in parsed[file].arrays.items())
        return
    for name, file in group.index.items():
        if name not in parsed[file].arrays:
            raise DamagedCheckpointError(f"{folder / file} lacks {name}, which the index says that it holds.")
        yield RankArray(name, slot, group.files[file], parsed[file].arrays[name])


def _name_unified_state(folder: Path, group: FileGroup, parsed: Mapping[str, FileContents]) -> Iterator[RankArray]:
    scales = (key for file in group.files for key in parsed[file].arrays if _SCALES.search(key))
    if quantized := sorted({_SCALES.sub("", key) for key in scales}):
        raise cannot_resume(
            folder,
            f"--ckpt_quant_stage has quantized {listed(quantized, most=4)}",
            "Resume with the stock Trainer and save once with --ckpt_quant_stage O0",
        )
    for each in _list_group(folder, group, parsed):
        if not (match := _UNIFIED_KEY.fullmatch(each.name)):
            raise cannot_resume(folder / each.array.file, f"{each.name} does not name a weight and a slot")
        yield each._replace(name=match[1], slot=match[2])


def _add_pickled_state(
    found: Inventory, needed: NeededFiles, optimizer: FileGroup, parsed: Mapping[str, FileContents], model: Model
) -> None:
    folder = needed.description.path
    found.sliced = needed.layout.split_param or needed.layout.sharding_stage == 3
    # The ranks of one sharding group hold the same weights, and so share a table.
    tables: dict[Coordinates, NameTable] = defaultdict(dict)
    for file, coords in needed.weights.files.items():
        tables[coords._replace(shard=None)] |= parsed[file].generated
    if not (needed.has_meta or any(tables.values())):
        weights = list(dict.fromkeys(each.name for each in found.arrays))
        found.arrays += _name_by_live_model(folder, optimizer, parsed, weights, model.generated)
        return
    metas = read_model_meta(folder) if needed.has_meta else {}
    for file, coords in optimizer.files.items():
        tp, pp, shard, _ = (rank or 0 for rank in coords)
        # Where the weights were merged, one table serves all tensor-parallel ranks.
        table = tables.get(coords._replace(shard=None)) or tables.get(coords._replace(shard=None, tp=None), {})
        # model_meta.json adds the weights that were left out. The table wins, as other expert ranks hold other layers.
        meta, taken = metas.get(str(Coordinates(tp, pp)), PartMeta()), set(table.values())
        table = {name: each for name, each in meta.structure_name_mapping.items() if each not in taken} | table
        found.shapes = {(name, coords.tp): each.shape for name, each in meta.param_meta.items()} | found.shapes
        state = FileContents(masters=parsed[file].masters) if needed.weights_only else parsed[file]
        if fused := _find_fused_buffers(state, table):
            buffers = model.buffers.get((tp, pp, shard), [])
            found.arrays += _name_fused_state(folder / file, coords, state, fused, buffers)
        else:
            found.arrays += _name_by_table(folder / file, coords, state, table)


def _name_by_table(path: Path, coords: Coordinates, contents: FileContents, table: NameTable) -> Iterator[RankArray]:
    """Yield the optimizer state of one pickle. A tied weight has several names, and its state is listed under each."""
    if contents.others:
        raise cannot_resume(path, f"it holds {listed(contents.others)}, which is no tensor of a parameter")
    names = defaultdict(list)
    for name, generated in table.items():
        names[generated].append(name)
    seen = set()
    for key, array in (*contents.arrays.items(), *contents.masters.items()):
        bare = key.removeprefix(_SLICE)
        splits = [(bare, MASTER)] * (bare in names) if contents.masters.get(key) is array else _split_key(bare, names)
        if not splits:
            reason = f"{key} belongs to no weight of the checkpoint, as with a parameter outside the model"
            raise cannot_resume(path, reason, "Finish the run with the stock Trainer")
        if len(splits) > 1:
            raise cannot_resume(path, f"{key} may belong to any of {listed(names[owner][0] for owner, _ in splits)}")
        ((owner, slot),) = splits
        if (owner, slot) in seen:
            raise cannot_resume(path, f"{key} is a second {slot} of {names[owner][0]}")
        seen.add((owner, slot))
        yield from (RankArray(name, slot, coords, array) for name in names[owner])


def _split_key(key: str, owners: Container[str]) -> list[tuple[str, str]]:
    """Return each way to split `key` into a weight's generated name and a slot. One name can begin another."""
    cuts = (at for at, letter in enumerate(key) if letter == "_" and key[:at] in owners)
    found = [(key[:at], match[1]) for at in cuts if (match := _AFTER_OWNER.fullmatch(key[at + 1 :]))]
    # A slot that this picks wrongly is one that the live optimizer does not have, so the load is then refused.
    return [split for split in found if split[1] in _USUAL_SLOTS] or found


def _name_by_live_model(
    folder: Path, group: FileGroup, parsed: Mapping[str, FileContents], weights: list[str], live: NameTable
) -> list[RankArray]:
    """Name optimizer state by the live model's table. Merging a LoRA adapter's tensor-parallel parts drops its own.

    The live names must cover all the state, give state to every weight, and agree with the order in which both were
    saved. The shapes are compared later.
    """

    def refuse(doubtful: list[str]) -> None:
        if doubtful:
            raise cannot_resume(
                folder,
                "the weights were saved without the names that Paddle had generated for them, and this model's names "
                f"do not account for {listed(doubtful)}",
                "Resume and save once with the script and the layout that saved it",
            )

    table = {name: live[name] for name in weights if name in live}
    owners = set(table.values())
    state: list[RankArray] = []
    for file, coords in group.files.items():
        refuse([key for key in parsed[file].arrays if not _split_key(key.removeprefix(_SLICE), owners)])
        own = list(_name_by_table(folder / file, coords, parsed[file], table))
        # Sharding deals the parameters out by size, so it keeps no order.
        if coords.shard is None:
            names = list(dict.fromkeys(each.name for each in own))
            refuse([name for at, name in enumerate(weights) if names[at : at + 1] != [name]])
        state += own
    refuse(sorted(set(weights) - {each.name for each in state}))
    return state


def _find_fused_buffers(contents: FileContents, table: NameTable) -> list[str]:
    """Return the generated names of the buffers of enable_stage1_tensor_fusion in an optimizer's file, in its order."""
    weights = set(table.values())
    found = dict.fromkeys(match[0] for key in contents.arrays if (match := _FUSED_BUFFER.match(key)))
    return [name for name in found if name not in weights]


def _name_fused_state(
    path: Path, coords: Coordinates, contents: FileContents, names: list[str], buffers: Sequence[Buffer]
) -> Iterator[RankArray]:
    """Cut the state of fused buffers into that of their weights. No file says what lies in such a buffer.

    A run on the same layout builds the same ones. So `buffers`, those of the live rank with the same coordinates,
    stand in if they agree with the file in number, order and size.
    """
    unproven = cannot_resume(
        path,
        f"no file says which weights lie in the fused {listed(names)}, and this run does not build the same buffers",
        "Resume and save once on the layout that saved it, with enable_stage1_tensor_fusion",
    )
    if len(names) != len(buffers):
        raise unproven
    live = dict(zip(names, buffers, strict=True))
    for fused, slot, _, array in _name_by_table(path, coords, contents, {name: name for name in names}):
        is_counter = slot.endswith(COUNTERS) and array.size == 1
        if not is_counter and (array.shape != (live[fused].size,) or array.inline is not None):
            raise unproven
        for name, offset, shape in live[fused].members:
            part = array._replace(shape=shape, offset=array.offset + offset * ITEM_SIZES[array.dtype], transposed=False)
            yield RankArray(name, slot, coords, array if is_counter else part)
