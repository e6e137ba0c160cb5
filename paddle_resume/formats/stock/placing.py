"""This module places the arrays that the stock Trainer's ranks held in whole tensors, and so makes pieces of them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from paddle_resume.core.geometry import first_coverage_fault
from paddle_resume.core.pieces import COUNTERS, MASTER, TIED, Piece, Place, Shape, cut_evenly, joined_shape
from paddle_resume.errors import DamagedCheckpointError, IncompatibleCheckpointError
from paddle_resume.formats.stock.arrays import Array
from paddle_resume.formats.stock.description import NeededFiles
from paddle_resume.formats.stock.tensors import Inventory, Model, RankArray, cannot_resume

_MAY_DRIFT = 1 << 16  # up to this many elements, replicas may be counters or statistics that differ between ranks
_MOST_PADDING = 4096  # elements for each sharding rank


class NotCoveredError(IncompatibleCheckpointError):
    """The optimizer's files do not hold each element once. Unlike other refusals, this one needs no live model."""


class LoadingRank(NamedTuple):
    """The rank that loads, with its tensor-parallel and expert ranks. It is given only if the layout kept those."""

    rank: int
    tp: int
    moe: int


class _Copy(NamedTuple):
    """One rank's copy of a weight, or that of one sharding group."""

    name: str
    tied: bool
    tp: int | None
    moe: int | None


class Placement:
    """Decides where in its whole tensor each array of an inventory belongs."""

    def __init__(self, needed: NeededFiles, inventory: Inventory, model: Model) -> None:
        self._folder, self._layout = needed.description.path, needed.layout
        self._sliced, self._model = inventory.sliced, model
        self._shapes = {(self._name(name), tp): shape for (name, tp), shape in inventory.shapes.items()}
        self._copies: dict[_Copy, dict[str, list[RankArray]]] = defaultdict(lambda: defaultdict(list))
        for held, tied in self._resolve_ties(inventory.arrays):
            self._copies[_Copy(self._name(held.name), tied, held.coords.tp, held.coords.moe)][held.slot].append(held)
        holders = defaultdict(set)
        for copy in self._copies:
            holders[copy.name].add(copy.moe)
        # Of the optimizer's state, later expert ranks save only that of their experts.
        experts = model.experts | {copy.name for copy, slots in self._copies.items() if copy.moe and any(slots)}
        self._ambiguous = {name for name in experts if len(holders[name] - {None}) > 1}

    def _name(self, name: str) -> str:
        return self._model.aliases.get(name, name)

    def _resolve_ties(self, everything: list[RankArray]) -> Iterator[tuple[RankArray, bool]]:
        """Yield each array that counts, and whether it belongs to a later pipeline stage's copy of a tied weight."""
        sources: dict[str, dict[tuple[bool, str, int], list[RankArray]]] = defaultdict(lambda: defaultdict(list))
        for held in everything:
            name = self._name(held.name)
            sources[name][held.name != name, held.name, held.coords.pp or 0].append(held)
        for found in sources.values():
            first, *others = (found[source] for source in sorted(found))
            yield from ((held, False) for held in first)
            slots = {held.slot for held in first}
            if copy := next((other for other in others if {held.slot for held in other} == slots), None):
                yield from ((held, True) for held in copy)
            # Some formats have a weight under one name or rank, and its state under another.
            for other in others:
                yield from ((held, False) for held in other if held.slot not in slots)
                slots |= {held.slot for held in other}

    def pieces(self, loader: LoadingRank | None = None) -> list[tuple[Piece, Array]]:
        """Return each piece with the array at whose start it lies. Raise unless they cover each tensor exactly once.

        Of replicas, the first rank's is taken. A small one may differ between ranks, so `loader` also gets its own.
        """
        common: dict[Piece, Array] = {}
        own: dict[Piece, Array] = {}
        try:
            for copy in sorted(self._copies, key=lambda copy: (copy.moe or 0, copy.tp or 0)):
                is_own = loader and copy.tp in (None, loader.tp) and copy.moe in (None, loader.moe)
                for piece, array in self._pieces_of(copy):
                    if common.setdefault(piece, array) != array and is_own and prod(piece.shape) <= _MAY_DRIFT:
                        own[structs.replace(piece, rank=loader and loader.rank)] = array
        except ValueError as error:
            raise DamagedCheckpointError(f"{self._folder} is not valid: {error}.") from error
        return [*complete(self._folder, common).items(), *own.items()]

    def _place(self, copy: _Copy, some: Array) -> Place:
        """Return the place of a copy in its whole weight. `some` gives the shape if the weight was not saved."""
        name, degree = copy.name, self._layout.tensor_parallel
        merged = self._shapes.get((name, None))
        local = self._shapes.get((name, copy.tp), merged if merged and self._sliced else some.shape)
        place = Place(name, local, expert=copy.moe if name in self._ambiguous else None, part=TIED * copy.tied)
        if copy.tp is None:
            return place
        # A tensor that a model does not have is reported as surplus, for which its first part will do.
        whole = self._model.shapes.get(name, local if self._model.shapes else None)
        if whole is not None and (rule := self._model.rules.get(name)):
            cut = cut_evenly(rule.axis, whole[rule.axis] // degree, copy.tp, degree, rule.blocks)
            cut_place = replace(place, shape=whole).cut(cut)
            if cut.size == whole[rule.axis] and (local == _local_shape(cut_place) or local == merged == whole):
                return cut_place
        if local == whole:
            return place
        return place.unplaced(copy.tp, degree)

    def _pieces_of(self, copy: _Copy) -> Iterator[tuple[Piece, Array]]:
        slots = self._copies[copy]
        place = self._place(copy, max((held[0].array for held in slots.values()), key=lambda array: array.size))
        local = _local_shape(place)
        for slot, shards in slots.items():
            arrays = [held.array for held in sorted(shards, key=lambda held: held.coords.shard or 0)]
            first = arrays[0]
            if not slot:
                yield place.piece("model", first.dtype), first
                if first.shape != local:
                    raise ValueError(f"the ranks disagree on the shape of {copy.name}")
            elif slot.endswith(COUNTERS) and first.size == 1:
                yield place.summary(first.dtype, first.shape, slot), first
            elif self._sliced and (self._layout.split_param or first.shape != local):
                yield from self._slices(place, slot, arrays)
            elif len(arrays) > 1 and not self._sliced:
                raise _not_covered(self._folder, f"both {first.file} and {arrays[1].file} hold {copy.name}/{slot}")
            elif first.shape == local:
                yield place.piece("optimizer", first.dtype, slot), first
            else:
                yield place.summary(first.dtype, first.shape, slot, place.shard(None)), first

    def _slices(self, place: Place, slot: str, arrays: list[Array]) -> Iterator[tuple[Piece, Array]]:
        """Yield the pieces of a flat, padded tensor, of which the sharding ranks hold a slice each in their order."""
        size, total, start = prod(_local_shape(place)), sum(array.size for array in arrays), 0
        is_flat = all(len(array.shape) == 1 for array in arrays)
        if not (is_flat and 0 <= total - size < _MOST_PADDING * self._layout.sharding):
            raise _not_covered(self._folder, f"the slices of {place.name}/{slot} do not add up to its {size} elements")
        for array in arrays:
            if (stop := min(start + array.size, size)) > start:
                yield place.piece("optimizer", array.dtype, slot, (start, stop)), array
            start = stop


def complete(folder: Path, found: dict[Piece, Array]) -> dict[Piece, Array]:
    """Add the weights that a format leaves out in favour of master weights, and raise unless all is covered once."""
    weights = {(piece.name, piece.expert, piece.part) for piece in found if piece.section == "model"}
    masters = (
        piece for piece in found if piece.slot == MASTER and (piece.name, piece.expert, piece.part) not in weights
    )
    found = found | {structs.replace(piece, section="model", slot=""): found[piece] for piece in masters}
    if fault := first_coverage_fault(piece for piece in found if piece.section == "model"):
        raise DamagedCheckpointError(f"In {folder}, {fault}.")
    if fault := first_coverage_fault(piece for piece in found if piece.section != "model"):
        raise _not_covered(folder, fault)
    return found


def _not_covered(folder: Path, reason: str) -> NotCoveredError:
    return NotCoveredError(*cannot_resume(folder, reason).args)


def _local_shape(place: Place) -> Shape:
    return joined_shape(place.boxes, place.axis) if place.boxes else place.shape
