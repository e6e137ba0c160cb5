"""With enable_stage1_tensor_fusion, optimizer state is that of flat buffers, and no file says what lies in them.

A run on the same layout builds the same buffers. Those stand in if they agree with the file in number, order and size.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from paddle_resume.core.pieces import COUNTERS, ITEM_SIZES
from paddle_resume.errors import listed
from paddle_resume.formats.stock import default_format
from paddle_resume.formats.stock.contents import Contents, Held, refusal
from paddle_resume.formats.stock.files import Seat
from paddle_resume.formats.stock.model import Buffer

_BUFFER = re.compile(r"generated_tensor_[0-9]+(?=_)")


def buffer_names(contents: Contents, table: default_format.Table) -> list[str]:
    """The generated names of the fused buffers in an optimizer's file, in its order."""
    weights = set(table.values())
    found = dict.fromkeys(match[0] for key in contents.arrays if (match := _BUFFER.match(key)))
    return [name for name in found if name not in weights]


def optimizer_state(
    path: Path, seat: Seat, contents: Contents, names: list[str], buffers: Sequence[Buffer]
) -> Iterator[Held]:
    """`buffers` are those of the live rank in the same seat."""
    unproven = refusal(
        path,
        f"no file says which weights lie in the fused {listed(names)}, and this run does not build the same buffers",
        "Resume and save once on the layout that saved it, with enable_stage1_tensor_fusion",
    )
    if len(names) != len(buffers):
        raise unproven
    live = dict(zip(names, buffers, strict=True))
    for held in default_format.optimizer_state(path, seat, contents, {name: name for name in names}):
        array, buffer = held.array, live[held.name]
        is_counter = held.slot.endswith(COUNTERS) and array.size == 1
        if not is_counter and (array.shape != (buffer.size,) or array.inline is not None):
            raise unproven
        for name, offset, shape in buffer.members:
            part = array._replace(shape=shape, offset=array.offset + offset * ITEM_SIZES[array.dtype], transposed=False)
            yield Held(name, held.slot, seat, array if is_counter else part)
