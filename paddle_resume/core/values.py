"""This module turns nested Python values into bytes and back, without pickle.

The encoding is MessagePack with a tag on every container, so that a tuple or a set comes back as what it was. msgspec's
tagged structs cannot describe it, since a union of theirs may not hold both `str` and `bytes`.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import numpy as np

from paddle_resume.errors import DamagedCheckpointError, SaveError

MAX_DEPTH = 32
MAX_BYTES = 2**32 - 1  # MessagePack's longest string of bytes

_PLAIN = (type(None), bool, float, str, bytes)
_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, type] = {"counter": Counter, "ordered": OrderedDict, "dict": dict}
_ARRAY_KINDS = "biufcSU"


class RawTensor(NamedTuple):
    """A raw tensor is the bytes of a framework's tensor, with its type named as in safetensors."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes


def _are_plain(items: list[Any]) -> bool:
    """Return True if MessagePack takes all of these as they are, which spares a call for each."""
    kinds = set(map(type, items))
    return kinds.issubset(_PLAIN) or (kinds == {int} and -(2**63) <= min(items) <= max(items) < 2**64)


def check_size(size: int, what: str) -> None:
    """Refuse an array of `size` bytes that is too large to encode. Call it before the array is copied."""
    if size > MAX_BYTES:
        raise SaveError(
            f"Cannot save {what}: it holds an array of {size:,} bytes, and one array must be smaller than 4 GiB. "
            "Split the array, or make it a buffer of the model."
        )


def encode(value: object, what: str, as_raw: Callable[[object, str], RawTensor | None] = lambda *_: None) -> bytes:
    """Return `value` as bytes. `what` names it in errors, and `as_raw` recognises a framework's tensors."""

    def pack(value: Any, depth: int) -> object:
        if depth > MAX_DEPTH:
            raise SaveError(f"Cannot save {what}: it nests over {MAX_DEPTH} levels deep, or contains itself.")
        if type(value) in _PLAIN:
            return value
        if type(value) is int:
            return value if -(2**63) <= value < 2**64 else ["int", hex(value)]
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in _ARRAY_KINDS:
            check_size(value.nbytes, what)
            tag = "array" if isinstance(value, np.ndarray) else "scalar"
            return [tag, value.dtype.str, value.shape, value.tobytes()]
        if isinstance(value, deque):
            return ["deque", [pack(item, depth + 1) for item in value], value.maxlen]
        for tag, kind in _SEQUENCES.items():
            if isinstance(value, kind):
                items = list(value)  # type: ignore[call-overload]
                is_flat = depth < MAX_DEPTH and _are_plain(items)
                return [tag, items if is_flat else [pack(each, depth + 1) for each in items]]
        for tag, kind in _MAPPINGS.items():
            if isinstance(value, kind):
                pairs = value.items()  # type: ignore[attr-defined]
                return [tag, [[pack(key, depth + 1), pack(item, depth + 1)] for key, item in pairs]]
        if raw := as_raw(value, what):
            return ["tensor", *raw]
        raise SaveError(
            f"Cannot save {what}: it holds a value of type {type(value).__name__}. "
            "Use numbers, strings, bytes, lists, tuples, sets, dicts, numpy arrays and tensors."
        )

    try:
        return msgspec.msgpack.encode(pack(value, 0))
    except (msgspec.EncodeError, UnicodeEncodeError) as error:
        raise SaveError(f"Cannot save {what}: {error}.") from error


def decode(data: bytes | memoryview, what: str, from_raw: Callable[[RawTensor], object] = lambda raw: raw) -> Any:
    """Return the value in `data`, or raise DamagedCheckpointError. `from_raw` makes a framework's tensors."""

    def unpack(value: Any, depth: int) -> object:
        if depth > MAX_DEPTH:
            raise ValueError(f"it nests over {MAX_DEPTH} levels deep")
        if type(value) is int or type(value) in _PLAIN:
            return value
        match value:
            case ["int", str(digits)]:
                return int(digits, 16)
            case ["array" | "scalar" as tag, str(dtype), list(shape), bytes(raw)]:
                if np.dtype(dtype).kind not in _ARRAY_KINDS:
                    raise ValueError(f"it holds an array of type {dtype!r}")
                array = np.frombuffer(raw, dtype).reshape(shape).copy()
                return array if tag == "array" else array[()]
            case ["tensor", str(dtype), list(shape), bytes(raw)]:
                return from_raw(RawTensor(dtype, tuple(shape), raw))
            case ["deque", list(items), most]:
                return deque((unpack(item, depth + 1) for item in items), most)
            case [str(tag), list(items)] if tag in _SEQUENCES:
                return _SEQUENCES[tag](unpack(item, depth + 1) for item in items)
            case [str(tag), list(pairs)] if tag in _MAPPINGS:
                return _MAPPINGS[tag]({unpack(key, depth + 1): unpack(item, depth + 1) for key, item in pairs})
        raise ValueError("it holds a value of an unknown kind")

    try:
        return unpack(msgspec.msgpack.decode(data), 0)
    except (msgspec.DecodeError, ValueError, TypeError, KeyError, OverflowError, SyntaxError, RecursionError) as error:
        raise DamagedCheckpointError(f"{what} is not valid: {error}.") from error
