"""The format of --save_sharded_model: the default one, with the weights dealt out over the sharding ranks.

Under bfloat16 the weights are left out in favour of their master weights. Only model_meta.json then names them.
"""

from pathlib import Path
from typing import Annotated, Any

import msgspec

from paddle_resume.core.pieces import MAX_DIMENSIONS, Shape
from paddle_resume.formats.stock.arrays import parsing
from paddle_resume.formats.stock.default_format import Table
from paddle_resume.formats.stock.files import Seat

MODEL_META = "model_meta.json"

_Shape = Annotated[tuple[Annotated[int, msgspec.Meta(ge=0, le=2**62)], ...], msgspec.Meta(max_length=MAX_DIMENSIONS)]


class _Part(msgspec.Struct):
    """Of the model, on one tensor and pipeline rank."""

    structure_name_mapping: dict[str, str] = {}
    param_meta: dict[str, tuple[_Shape, Any, Any]] = {}


class _Meta(msgspec.Struct):
    sharding_metas: dict[str, _Part] = {}


class ModelMeta:
    def __init__(self, folder: Path) -> None:
        with parsing(folder / MODEL_META):
            self._parts = msgspec.json.decode((folder / MODEL_META).read_bytes(), type=_Meta).sharding_metas

    def _part(self, seat: Seat) -> _Part:
        return self._parts.get(str(Seat(seat.tp or 0, seat.pp or 0)), _Part())

    def completed(self, seat: Seat, table: Table) -> Table:
        """`table`, with the weights that were left out. It comes first: other expert ranks hold other layers."""
        taken = set(table.values())
        named = self._part(seat).structure_name_mapping
        return {name: generated for name, generated in named.items() if generated not in taken} | table

    def shapes(self, seat: Seat) -> dict[str, Shape]:
        return {name: shape for name, (shape, _, _) in self._part(seat).param_meta.items()}
