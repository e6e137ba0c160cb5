"""This module saves the Trainer's log history, which gains an entry at every log and is saved whole at every save.

Walking 100,000 entries in Python takes seconds, so msgspec does that wherever they hold only plain values.
"""

import contextlib
import copy
import json
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from paddle_resume import lineage
from paddle_resume.errors import DamagedCheckpointError

if TYPE_CHECKING:
    from paddle_resume.trainer.hosts.protocols import State

_PLAIN = {type(None), bool, int, float, str}
_EMPTY = b'\n  "log_history": []'  # as the host writes it


def pack(history: object) -> bytes | None:
    """Return the history as MessagePack, or None if that would not give back all its values as they are."""
    is_plain = (
        type(history) is list
        and set(map(type, history)) <= {dict}
        and set(map(type, chain.from_iterable(map(dict.values, history)))) <= _PLAIN
        and set(map(type, set().union(*history))) <= {str}
    )
    with contextlib.suppress(OverflowError, UnicodeEncodeError):
        return msgspec.msgpack.encode(history) if is_plain else None
    return None


def unpack(data: bytes) -> list[dict[str, Any]]:
    try:
        return msgspec.msgpack.decode(data, type=list[dict[str, bool | int | float | str | None]])
    except (msgspec.DecodeError, UnicodeDecodeError, TypeError) as error:
        raise DamagedCheckpointError(f"The checkpoint's log history is not valid: {error}.") from error


def copy_state(state: "State") -> "State":
    """Return a copy of the Trainer's state that later steps leave alone. It shares the history's entries."""
    return copy.deepcopy(state, {id(state.log_history): copy.copy(state.log_history)})


def write_state(state: "State", path: Path) -> None:
    """Write the state as the host's JSON, with the history on one line."""
    if lineage.is_scripts(state.save_to_json) or not state.log_history:
        state.save_to_json(path)
        return
    rest = copy.copy(state)
    rest.log_history = []
    rest.save_to_json(path)
    head, _, tail = path.read_bytes().partition(_EMPTY)
    with path.open("wb") as file:
        file.writelines((head, _EMPTY.removesuffix(b"[]"), _as_json(state.log_history), tail))


def _as_json(history: list[dict[str, Any]]) -> bytes:
    with contextlib.suppress(TypeError, OverflowError, UnicodeEncodeError):
        # msgspec writes NaN as null, where the host writes NaN.
        if b"null" not in (text := msgspec.json.encode(history)):
            return text
    return json.dumps(history).encode()
