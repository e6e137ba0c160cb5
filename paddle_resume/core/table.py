"""This module holds the saved pieces of a checkpoint, without an object for each.

The pieces that share a name are a run of rows. Their forms make a pattern, which a model's layers repeat. So a row
takes only a file's number and an offset, and whatever is worked out about a pattern serves all names that have it.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace

from paddle_resume.core.pieces import Key, Numbering, Piece, Section, form_of

Count = Annotated[int, Meta(ge=0, le=2**62)]


class Stored(Struct, frozen=True):
    """A piece, and the byte at which it starts in a file."""

    piece: Piece
    file: str
    offset: Count


class Columns(Struct, frozen=True):
    """The content of a table. The rows of each name follow those of the name before."""

    forms: tuple[Piece, ...]
    patterns: tuple[tuple[Count, ...], ...]  # each lists indices in `forms`
    names: tuple[tuple[str, Count], ...]  # each with its index in `patterns`
    file_names: tuple[str, ...]
    files: bytes  # for each row, its index in `file_names`, in 4 bytes
    offsets: bytes  # for each row, the byte at which it starts in that file, in 8 bytes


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
