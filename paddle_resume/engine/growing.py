"""This module fills tensors that have grown since the save: old rows from the checkpoint, new ones as they began."""

from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paddle_resume.core.geometry import Transfer, move
from paddle_resume.core.growth import Growth, plan_kept_rows, plan_new_rows
from paddle_resume.core.pieces import ITEM_SIZES, Bytes, Key, Piece
from paddle_resume.core.reads import convert_floats, is_weight
from paddle_resume.distributed.fleet import ranks
from paddle_resume.errors import IncompatibleCheckpointError, listed
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.log import logger
from paddle_resume.state import devices
from paddle_resume.state.tensors import LiveTensor, assign, cpu_bytes, writable_bytes

_Rows = list[tuple[Transfer, Bytes]]


class GrownSource(NamedTuple):
    """A live tensor that has grown, with the piece that would fill it if the saved tensor were as large."""

    piece: Piece
    live: LiveTensor
    growth: Growth


def read_kept_rows(checkpoint: Checkpoint, sources: Sequence[GrownSource]) -> None:
    """Read the saved rows into the live tensors, and leave their other rows alone. Call on all ranks."""
    # One tensor at a time, which bounds the memory.
    for turn in range(max(ranks.gather(len(sources)))):
        source = sources[turn] if turn < len(sources) else None
        plan = list(plan_kept_rows(source.piece, source.growth)) if source else []
        checkpoint.fetch(piece for piece, _ in plan)
        with ranks.together():
            if source:
                dtype = source.live.piece.dtype
                rows = [(each, convert_floats(checkpoint.read(piece), piece.dtype, dtype)) for piece, each in plan]
                _write(source.live, rows)


def _write(live: LiveTensor, rows: _Rows) -> None:
    devices.synchronize()  # new state may still be filling with its first values
    memory = writable_bytes(live.tensor)
    data = cpu_bytes(live.tensor) if memory is None else memory
    for transfer, values in rows:
        move(transfer, values, data, live.piece.dtype)
    if memory is None:
        assign(live, data)


def _copy_new_rows(live: LiveTensor, growth: Growth) -> _Rows:
    data, dtype = cpu_bytes(live.tensor), live.piece.dtype
    rows = []
    for transfer in plan_new_rows(live.piece, growth):
        values = np.empty(prod(transfer.shape) * ITEM_SIZES[dtype], np.uint8)
        move(Transfer(transfer.shape, transfer.target, transfer.source), data, values, dtype)
        rows.append((transfer, values))
    return rows


class InitialRows:
    """This class keeps the initial values of the weights' new rows, for a later load of a checkpoint without them.

    Such a load takes the best model, or rolls a run back. Training or another checkpoint has changed the rows by then.
    """

    def __init__(self) -> None:
        self.has_loaded = False
        self._grown: dict[Key, Growth] = {}
        self._rows: dict[Piece, _Rows] = {}

    def check(self, path: Path, grown: Mapping[Key, Growth], *, after_damage: bool) -> None:
        """Raise if a damaged checkpoint has overwritten new rows, and their initial values are not known."""
        if grown and after_damage and grown != self._grown:
            raise IncompatibleCheckpointError(
                f"{path} lacks the new rows of {listed(grown)}, which a damaged, newer checkpoint has overwritten. "
                "Start again: the damage is known now. If this recurs, pass that folder by name."
            )

    def restore(self, path: Path, grown: Mapping[Key, Growth], sources: Sequence[GrownSource]) -> None:
        """Put the initial values back, or at the first load keep them. `grown` has the weights of all ranks."""
        weights = [source for source in sources if is_weight(source.live.piece)]
        is_known = grown == self._grown
        if is_known:
            for _, live, _ in weights:
                _write(live, self._rows[live.piece])
        elif not self.has_loaded:
            self._grown = dict(grown)
            self._rows = {live.piece: _copy_new_rows(live, growth) for _, live, growth in weights}
        if ranks.rank() != 0:
            return
        what = f"{listed((f'{key} ({growth})' for key, growth in grown.items()), most=20)} grew since {path} was saved."
        if not self.has_loaded:
            logger.info(f"{what} The saved rows are loaded, and the new ones keep their initial values.")
        elif is_known:
            logger.warning(f"{what} The new rows go back to their initial values, so they are untrained.")
        else:
            logger.warning(
                f"{what} An earlier load has replaced the initial values of the new rows, so these keep their present "
                "values, which were trained with other weights. To avoid that, load it into a new model."
            )
