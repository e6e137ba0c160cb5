"""The tensors of a stock folder, whatever its format."""

from dataclasses import dataclass, field
from pathlib import Path

from paddle_resume.core.layout import Layout
from paddle_resume.core.pieces import MASTER, Shape
from paddle_resume.errors import CheckpointError, IncompatibleCheckpointError
from paddle_resume.formats.stock import contents, default_format, description, files, flags, fusion, unified_format
from paddle_resume.formats.stock.contents import Contents, Held
from paddle_resume.formats.stock.description import Description
from paddle_resume.formats.stock.files import Family
from paddle_resume.formats.stock.model import Model
from paddle_resume.formats.stock.sharding_io_format import MODEL_META, ModelMeta


def read_each(paths: list[Path]) -> list[Contents]:
    return [contents.read(path) for path in paths]


@dataclass(frozen=True)
class Files:
    """The tensor files that a load needs. All are there."""

    folder: Path
    layout: Layout
    weights: Family
    optimizer: Family | None
    masters: Family | None
    has_meta: bool
    weights_only: bool

    @property
    def families(self) -> list[Family]:
        return [family for family in (self.weights, self.optimizer, self.masters) if family]

    @property
    def paths(self) -> list[Path]:
        return [self.folder / name for family in self.families for name in family.seats]


@dataclass
class Inventory:
    held: list[Held]
    shapes: dict[tuple[str, int | None], Shape] = field(default_factory=dict)  # of weights, by name and tensor rank
    sliced: bool = False  # sharding may have cut the optimizer's tensors into flat slices


def needed_files(found: Description, *, weights_only: bool, adapter: bool | None) -> Files:
    """For weights alone, any other file may be missing."""
    folder, names = found.path, description.listing(found.path)
    if found.fault and not weights_only:
        raise found.fault
    if (weights := files.weights(folder, names, adapter=adapter)) is None:
        raise _no_weights(found, files.weights(folder, names), adapter=adapter)
    has_meta = MODEL_META in names
    optimizer = files.find(folder, names, "optimizer") if not weights_only or has_meta else None
    masters = None if weights_only else files.find(folder, names, "master_weights")
    layout = found.layout or flags.layout(folder, found.arguments, [weights], None)
    needed = Files(folder, layout, weights, optimizer, masters, has_meta, weights_only)
    for family in needed.families if weights_only else ():
        description.check_files(folder, family, layout)
    return needed


def _no_weights(found: Description, other: Family | None, *, adapter: bool | None) -> CheckpointError:
    if other is None and found.fault and found.trainer_state:
        return found.fault
    if other is None:
        problem = "holds no weights under a name that the stock Trainer uses. Open them with from_pretrained"
    elif adapter:
        problem = "holds a whole model, and this run trains an adapter. Open it as the base with from_pretrained"
    else:
        problem = (
            "holds only an adapter. Wrap the model as the run that saved it did. PiSSA and LoRA-GA also rewrite the "
            "base model, so finish such a run with the stock Trainer"
        )
    return IncompatibleCheckpointError(f"{found.path} {problem}.")


def inventory(needed: Files, model: Model, read: list[Contents]) -> Inventory:
    """`read` is what each of the files holds."""
    folder, parsed = needed.folder, {path.name: held for path, held in zip(needed.paths, read, strict=True)}
    found = Inventory(list(contents.named(folder, needed.weights, parsed)))
    found.shapes = {(held.name, held.seat.tp): held.array.shape for held in found.held}
    if needed.masters:
        found.held += contents.named(folder, needed.masters, parsed, MASTER)
    if needed.optimizer and needed.optimizer.is_pickled:
        _add_pickled_state(found, needed, needed.optimizer, parsed, model)
    elif needed.optimizer:
        found.held += unified_format.optimizer_state(folder, needed.optimizer, parsed)
    return found


def _add_pickled_state(
    found: Inventory, needed: Files, optimizer: Family, parsed: dict[str, Contents], model: Model
) -> None:
    folder, tables = needed.folder, default_format.tables(needed.weights, parsed)
    found.sliced = needed.layout.split_param or needed.layout.sharding_stage == 3
    meta = ModelMeta(folder) if needed.has_meta else None
    if not (meta or any(tables.values())):
        weights = list(dict.fromkeys(held.name for held in found.held))
        found.held += default_format.by_live_names(folder, optimizer, parsed, weights, model.generated)
        return
    for file, seat in optimizer.seats.items():
        part = default_format.model_of(seat)
        # Where the weights were merged, one table speaks for all tensor ranks.
        table, state = tables.get(part) or tables.get(part._replace(tp=None), {}), parsed[file]
        if meta:
            table = meta.completed(seat, table)
            found.shapes = {(name, seat.tp): shape for name, shape in meta.shapes(seat).items()} | found.shapes
        state = Contents(masters=state.masters) if needed.weights_only else state
        if fused := fusion.buffer_names(state, table):
            buffers = model.buffers.get((seat.tp or 0, seat.pp or 0, seat.shard or 0), [])
            found.held += fusion.optimizer_state(folder / file, seat, state, fused, buffers)
        else:
            found.held += default_format.optimizer_state(folder / file, seat, state, table)
