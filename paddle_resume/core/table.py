"""This module holds the saved pieces of a checkpoint, without an object for each.

The pieces that share a name are a run of rows. Their forms make a pattern, which a model's layers repeat. So a row
takes only a file's number and an offset, and whatever is worked out about a pattern serves all names that have it.
"""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace

from paddle_resume.core.geometry import first_coverage_fault
from paddle_resume.core.pieces import Key, Numbering, Piece, Section, form_of

Count = Annotated[int, Meta(ge=0, le=2**62)]
MAX_PIECES = 1 << 24
_CHECKED_ROWS = 1 << 16  # at a time, which bounds the memory


class Stored(Struct, frozen=True):
    """A piece, and the byte at which it starts in a file."""

    piece: Piece
    file: str
    offset: Count


class Columns(Struct, frozen=True):
    """The content of a table. The rows of each name follow those of the name before.

    The field names are keys in the manifest, and must not change.
    """

    forms: tuple[Piece, ...]
    patterns: tuple[tuple[Count, ...], ...]  # each lists indices in `forms`
    names: tuple[tuple[str, Count], ...]  # each with its index in `patterns`
    file_names: tuple[str, ...]
    files: bytes  # for each row, its index in `file_names`, in 4 bytes
    offsets: bytes  # for each row, the byte at which it starts in that file, in 8 bytes

    def __post_init__(self) -> None:
        if any(form.name for form in self.forms):
            raise ValueError("a form has a name")
        if any(max(numbers, default=len(self.forms)) >= len(self.forms) for numbers in self.patterns):
            raise ValueError("a pattern is empty, or has a form that is not listed")
        if any(number >= len(self.patterns) for _, number in self.names):
            raise ValueError("a name has a pattern that is not listed")
        if len({name for name, _ in self.names}) < len(self.names):
            raise ValueError("a name is listed twice")
        rows = sum(len(self.patterns[number]) for _, number in self.names)
        if (len(self.files), len(self.offsets)) != (4 * rows, 8 * rows):
            raise ValueError(f"the files and the offsets are not those of {rows} pieces")
        if rows and np.frombuffer(self.files, "<u4").max() >= len(self.file_names):
            raise ValueError("a piece lies in a file that is not listed")


class Pattern:
    """A pattern is the forms of the pieces that share a name."""

    def __init__(self, forms: Sequence[Piece]) -> None:
        self.forms = forms

    @cached_property
    def tensors(self) -> dict[Key, list[int]]:
        """For the key of each tensor, with an empty name, the indices of its pieces in `forms`."""
        found = defaultdict(list)
        for index, form in enumerate(self.forms):
            found[form.section, "", form.slot, form.expert, form.rank, form.part].append(index)
        return {Key(*fields): indices for fields, indices in found.items()}

    @cached_property
    def sections(self) -> set[Section]:
        return {key.section for key in self.tensors}

    @cached_property
    def own_copies(self) -> dict[Piece, list[int]]:
        """For each form of which ranks saved copies of their own, those ranks."""
        found = defaultdict(list)
        for form in self.forms:
            if form.rank is not None:
                found[replace(form, rank=None)].append(form.rank)
        return dict(found)


_ABSENT = Pattern(()), 0


class PieceTable:
    """A table is a collection of `Stored` pieces that makes each one only when it is asked for."""

    def __init__(self, columns: Columns) -> None:
        self.columns = columns
        self.files = np.frombuffer(columns.files, "<u4")
        self.offsets = np.frombuffer(columns.offsets, "<u8")
        patterns = [Pattern([columns.forms[number] for number in numbers]) for numbers in columns.patterns]
        self.runs: dict[str, tuple[Pattern, int]] = {}  # each name's pattern, and its first row
        row = 0
        for name, number in columns.names:
            self.runs[name] = patterns[number], row
            row += len(columns.patterns[number])

    @classmethod
    def of(cls, pieces: Iterable[Stored]) -> "PieceTable":
        if isinstance(pieces, PieceTable):
            return pieces
        rows = _Rows()
        for each in pieces:
            rows.add(each.piece.name, [rows.forms[form_of(each.piece)]], [rows.files[each.file]], [each.offset])
        return cls(rows.columns())

    @classmethod
    def merged(cls, parts: Iterable[Columns]) -> "PieceTable":
        """Return one table of the pieces of several."""
        rows = _Rows()
        for part in parts:
            forms, file_numbers = [rows.forms[form] for form in part.forms], [rows.files[at] for at in part.file_names]
            patterns = [[forms[number] for number in numbers] for numbers in part.patterns]
            files = [file_numbers[number] for number in np.frombuffer(part.files, "<u4").tolist()]
            offsets, end = np.frombuffer(part.offsets, "<u8").tolist(), 0
            for name, number in part.names:
                start, end = end, end + len(patterns[number])
                rows.add(name, patterns[number], files[start:end], offsets[start:end])
        return cls(rows.columns())

    def __len__(self) -> int:
        return len(self.offsets)

    def __iter__(self) -> Iterator[Stored]:
        for name, (pattern, first) in self.runs.items():
            for row, form in enumerate(pattern.forms, first):
                yield self.stored(name, form, row)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PieceTable) and self.columns == other.columns

    def run_of(self, name: str) -> tuple[Pattern, int]:
        """Return a name's pattern and its first row. The pattern is empty if no piece has the name."""
        return self.runs.get(name, _ABSENT)

    def stored(self, name: str, form: Piece, row: int) -> Stored:
        return Stored(replace(form, name=name), self.columns.file_names[self.files.item(row)], self.offsets.item(row))

    def names(self, section: Section) -> list[str]:
        return [name for name, (pattern, _) in self.runs.items() if section in pattern.sections]

    def keys(self, section: Section) -> Iterator[Key]:
        for name in self.names(section):
            yield from (Key(section, name, *key[2:]) for key in self.runs[name][0].tensors if key.section == section)

    def pieces(self, section: Section) -> list[Piece]:
        named = ((name, form) for name in self.names(section) for form in self.runs[name][0].forms)
        return [replace(form, name=name) for name, form in named if form.section == section]

    def pieces_of(self, key: Key) -> list[Piece]:
        pattern, _ = self.run_of(key.name)
        return [replace(pattern.forms[at], name=key.name) for at in pattern.tensors.get(key._replace(name=""), ())]

    def samples(self, name: str) -> list[Piece]:
        """Return one piece of each weight and each optimizer state of this name, which tells its type and shape."""
        pattern, _ = self.run_of(name)
        last = (pattern.forms[indices[-1]] for key, indices in pattern.tensors.items() if key.section != "state")
        return [replace(form, name=name) for form in last]

    def first_outside(self, sizes: Mapping[str, int]) -> Stored | None:
        """Return a piece that does not lie within one of the files, which have these sizes, or None if all do."""
        columns = self.columns
        limits = np.array([sizes.get(name, -1) for name in columns.file_names], np.int64)
        lengths = np.array([min(form.nbytes, 2**62 + 1) for form in columns.forms], np.int64)
        patterns = [np.array(numbers, np.int32) for numbers in columns.patterns]
        forms = np.concatenate([np.empty(0, np.int32), *(patterns[number] for _, number in columns.names)])
        for start in range(0, len(self), _CHECKED_ROWS):
            rows = slice(start, start + _CHECKED_ROWS)
            room = limits[self.files[rows]] - lengths[forms[rows]]
            if (outside := (room < 0) | (self.offsets[rows] > room.astype(np.uint64))).any():
                row = start + int(outside.argmax())
                name = next(name for name, (pattern, first) in self.runs.items() if row < first + len(pattern.forms))
                return self.stored(name, columns.forms[forms[row]], row)
        return None

    def coverage_fault(self) -> str | None:
        """Return why the common pieces of some tensor do not hold each element once. Each pattern is checked once."""
        for pattern, name in {pattern: name for name, (pattern, _) in reversed(self.runs.items())}.items():
            counts = Counter(form for form in pattern.forms if form.rank is None)
            # A form takes few bytes to repeat, and may take long to check. Two of it show the fault.
            common = [form for form, count in counts.items() for _ in range(min(count, 2))]
            if first_coverage_fault(common):
                return first_coverage_fault(replace(form, name=name) for form in common)
        return None


class _Rows:
    """This class gathers rows that come in any order."""

    def __init__(self) -> None:
        self.forms, self.files = Numbering[Piece](), Numbering[str]()
        self._runs: dict[str, tuple[array[int], ...]] = defaultdict(lambda: (array("I"), array("I"), array("Q")))

    def add(self, name: str, forms: list[int], files: list[int], offsets: list[int]) -> None:
        run = self._runs[name]
        run[0].fromlist(forms)
        run[1].fromlist(files)
        run[2].fromlist(offsets)

    def columns(self) -> Columns:
        patterns = Numbering[tuple[int, ...]]()
        names = tuple((name, patterns[tuple(run[0])]) for name, run in self._runs.items())
        files, offsets = (
            np.frombuffer(b"".join(run[column] for run in self._runs.values()), code).astype(kind).tobytes()
            for column, code, kind in ((1, "I", "<u4"), (2, "Q", "<u8"))
        )
        return Columns(tuple(self.forms), tuple(patterns), names, tuple(self.files), files, offsets)
