"""This module reads what paddle.save wrote, so that an untrusted file runs no code and a large one takes no memory.

Nothing that a pickle names is imported or called. Arrays become records of where their bytes lie.
"""

import os
import pickle
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any, ClassVar

from paddle_resume.formats.stock.arrays import Array, parsing, validate

NAME_TABLE = "StructuredToParameterName@@"  # the key under which paddle.save adds the generated names

_DTYPES = {
    "b1": "BOOL",
    "u1": "U8",
    "i1": "I8",
    "i2": "I16",
    "i4": "I32",
    "i8": "I64",
    "f2": "F16",
    "f4": "F32",
    "f8": "F64",
    "c8": "C64",
    "u2": "BF16",  # as Paddle hands it to numpy
    "u4": "I32",  # only in the state of numpy's generator
}
_ALLOWED = frozenset(
    ("_codecs.encode", "builtins.tuple", "builtins.bytes", "collections.OrderedDict", "numpy.dtype", "numpy.ndarray")
) | {f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("_reconstruct", "scalar")}
GENERATOR = "paddle.base.libpaddle.GeneratorState"
_SMALL_NUMBERS = re.compile(rb"(?:K.){64,}e", re.DOTALL)
_ENDINGS = (b"s.", b"u.", b"e.", b"a.", b"b.", b"\x94.", b"q\x00.")
_STANDARD: dict[int, Any] = pickle._Unpickler.dispatch
# These call what the file names, fill as much memory as it says, or are not written by paddle.save.
_UNUSED = (
    *(pickle.INST, pickle.OBJ, pickle.EXT1, pickle.EXT2, pickle.EXT4, pickle.PERSID, pickle.BINPERSID, pickle.DICT),
    *(pickle.BYTEARRAY8, pickle.NEXT_BUFFER, pickle.READONLY_BUFFER),
)


@dataclass(frozen=True)
class Extent:
    """The place of a bytes object that was skipped, and not read."""

    offset: int
    length: int


class Placeholder:
    """A stand-in for a class or a function that a pickle names, and for whatever calling it would have made."""

    def __init__(self, name: str, arguments: tuple[Any, ...] = ()) -> None:
        self.name = name
        self.arguments = arguments
        self.state: Any = None

    def __repr__(self) -> str:
        return f"<{self.name.rpartition('.')[2]}>"

    def extend(self, items: object) -> None:
        """Ignore the items with which pickle fills a subclass of list."""

    append = extend


_KEYS = (str, int, Placeholder)  # the types of the dict keys that are kept


def _skips(length: str) -> Callable[["_Unpickler"], None]:
    """Return the handler of an opcode for bytes, whose length has the given `struct` format."""

    def skip(self: "_Unpickler") -> None:
        (count,) = struct.unpack(length, self.read_exactly(struct.calcsize(length)))
        if (start := self.file.tell()) + count > self.size:
            raise EOFError
        self.file.seek(start + count)
        self.stack.append(Extent(start, count))

    return skip


class _Unpickler(pickle._Unpickler):
    """An unpickler that calls nothing and skips the bytes of arrays.

    It extends the one in Python. The one in C has no hooks, and allocates whatever a damaged length asks for.
    """

    stack: list[Any]
    pop_mark: Callable[[], list[Any]]

    def __init__(self, file: BufferedReader, *, any_class: bool) -> None:
        super().__init__(file, encoding="latin1")
        self.file, self.size, self._any_class = file, os.fstat(file.fileno()).st_size, any_class
        self._file_read = self.read_exactly

    def read_exactly(self, count: int) -> bytes:
        if count > self.size or len(data := self.file.read(count)) < count:
            raise EOFError
        return data

    def find_class(self, module: str, name: str) -> Placeholder:
        full = f"{module}.{name}".replace("__builtin__.", "builtins.")
        if not (self._any_class or full in _ALLOWED or full == GENERATOR):
            raise pickle.UnpicklingError(f"it asks for {full}, which is not an array")
        return Placeholder(full)

    def _frame(self) -> None:
        # Frames only group instructions. Without their buffer, the file's position is that of the next one.
        self.read_exactly(8)

    def _mark(self) -> None:
        # A generator's state is a list of thousands of bytes, and a file holds several for each rank.
        if self.stack and type(self.stack[-1]) is list and (run := _SMALL_NUMBERS.match(self.file.peek(2048))):
            self.stack[-1].extend(self.read_exactly(run.end())[1::2])
        else:
            _STANDARD[pickle.MARK[0]](self)

    def _call(self) -> None:
        arguments, called = self.stack.pop(), self.stack.pop()
        match called.name, arguments:
            case "collections.OrderedDict", ():
                self.stack.append({})
            case "builtins.tuple", (tuple(items),):
                self.stack.append(items)
            case "builtins.bytes", ():
                self.stack.append(b"")
            case "_codecs.encode", (str(text), "latin1"):
                self.stack.append(text.encode("latin1"))
            case name, tuple():
                self.stack.append(Placeholder(name, arguments))
            case _:
                raise pickle.UnpicklingError("a call has no arguments")

    def _call_with_keywords(self) -> None:
        self.stack.pop()
        self._call()

    def _build(self) -> None:
        state = self.stack.pop()
        if isinstance(target := self.stack[-1], Placeholder):
            if target.name == GENERATOR:
                _, seed, offset, engine = state if len(state) != 3 else (*state, [])  # Paddle 2 saves no engine
                state = int(seed), int(offset), bytes(iter(engine))
                engine.clear()  # the memo would keep it, at eight times the size
            target.state = state

    def _set(self, items: list[Any]) -> None:
        # Hashing a deeply nested tuple would crash the interpreter.
        pairs = [pair for pair in zip(items[::2], items[1::2], strict=True) if isinstance(pair[0], _KEYS)]
        if not isinstance(self.stack[-1], Placeholder):
            dict.update(self.stack[-1], pairs)

    def _set_item(self) -> None:
        value, key = self.stack.pop(), self.stack.pop()
        self._set([key, value])

    def _set_items(self) -> None:
        self._set(self.pop_mark())

    def _list_for_set(self) -> None:
        items = self.pop_mark()
        self.stack.append(items)

    dispatch: ClassVar[dict[int, Any]] = {
        **{code: action for code, action in _STANDARD.items() if bytes([code]) not in _UNUSED},
        pickle.FRAME[0]: _frame,
        pickle.MARK[0]: _mark,
        pickle.SHORT_BINBYTES[0]: _skips("<B"),
        pickle.BINBYTES[0]: _skips("<I"),
        pickle.BINBYTES8[0]: _skips("<Q"),
        pickle.REDUCE[0]: _call,
        pickle.NEWOBJ[0]: _call,
        pickle.NEWOBJ_EX[0]: _call_with_keywords,
        pickle.BUILD[0]: _build,
        pickle.SETITEM[0]: _set_item,
        pickle.SETITEMS[0]: _set_items,
        pickle.EMPTY_SET[0]: _STANDARD[pickle.EMPTY_LIST[0]],
        pickle.ADDITEMS[0]: _STANDARD[pickle.APPENDS[0]],
        pickle.FROZENSET[0]: _list_for_set,
    }


def load(path: Path, *, any_class: bool = False) -> Any:
    """Parse a pickle. A class that is not on the allow-list is an error, or with `any_class` a `Placeholder`."""
    with parsing(path), path.open("rb") as file:
        return _Unpickler(file, any_class=any_class).load()


def check_ending(path: Path) -> None:
    """Raise if a pickle is cut short. It is parsed only if its last bytes are unusual, so a rare cut is missed."""
    with parsing(path), path.open("rb") as file:
        file.seek(max(path.stat().st_size - 3, 0))
        if not file.read().endswith(_ENDINGS):
            load(path, any_class=True)


def as_array(value: object, file: str) -> Array | None:
    """Return the array or numpy scalar that `value` stands for, or None if it is something else."""
    # paddle.save writes a tensor as an array, or as its generated name and an array.
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], str):
        value = value[1]
    if not isinstance(value, Placeholder):
        return None
    if value.name.endswith(".multiarray._reconstruct"):
        _, shape, dtype, transposed, data = value.state
    elif value.name.endswith(".multiarray.scalar"):
        (dtype, data), shape, transposed = value.arguments, (), False
    else:
        return None
    kind, byte_order = dtype.arguments[0], dtype.state[1]
    if not isinstance(kind, str) or kind not in _DTYPES or byte_order not in ("<", "|"):
        raise ValueError("an array is not of a type that tensors have")
    array = Array(_DTYPES[kind], tuple(shape), file, 0, bool(transposed))
    if isinstance(data, bytes):
        return validate(array._replace(inline=data), len(data))
    return validate(array._replace(offset=data.offset), data.length)


def copy_value(value: object, path: Path, other: Callable[[Any], Any], most: int = 100_000) -> Any:
    """Copy a value of at most `most` items, and replace each array and `Placeholder` by what `other` makes of it."""

    def copy(value: Any, depth: int) -> Any:
        nonlocal most
        most -= 1
        # A few bytes can make a list that holds itself, or the same list a billion times.
        if most < 0 or depth > 16:
            raise ValueError("it holds a value that is too large or too deeply nested")
        if array := as_array(value, path.name):
            return other(array)
        if isinstance(value, dict):
            return {key: copy(item, depth + 1) for key, item in value.items() if isinstance(key, str | int)}
        if isinstance(value, list | tuple):
            return type(value)(copy(item, depth + 1) for item in value)
        return other(value) if isinstance(value, Placeholder | Extent) else value

    with parsing(path):
        return copy(value, 0)
