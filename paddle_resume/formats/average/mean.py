"""This module computes any part of the mean of several checkpoints' weights, at the moment when it is read."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from paddle_resume.core.pieces import FLOATS, MASTER, Bytes, Key, Piece, Section
from paddle_resume.errors import UnsupportedError, listed
from paddle_resume.formats.average.members import Member
from paddle_resume.formats.average.reading import MemberReader
from paddle_resume.formats.checkpoint import DTYPES, Checkpoint
from paddle_resume.formats.export import tensors, weights

_BLOCK = 1 << 16  # elements, which stay in the CPU's cache through several passes


class Mean(Checkpoint):
    """The weighted mean of some members, read like one checkpoint.

    The member of the highest step gives the types, the side files, the saved values and the tensors that are not
    floating-point. Each weight in half precision has a master weight here, which is its mean before rounding.
    """

    def __init__(self, members: Sequence[Member]) -> None:
        self.newest = max(reversed(members), key=lambda member: member.checkpoint.step or 0)
        self._others = [member for member in members if member is not self.newest]
        self._unequal: dict[str, None] = {}  # the tensors that are not averaged, and were found to differ
        self._members = MemberReader((self.newest, *self._others))
        self.has_manifest = self.newest.checkpoint.has_manifest
        super().__init__(self.newest.checkpoint.path, self.newest.checkpoint.manifest)

    def pieces(self, section: Section) -> list[Piece]:
        if section == "state":
            return self.newest.checkpoint.pieces(section)
        found = [replace(piece, name=name) for name, piece in self.newest.weights.items()]
        halves = (piece for piece in found if piece.dtype in ("F16", "BF16"))
        masters = [replace(piece, section="optimizer", slot=MASTER, dtype="F32") for piece in halves]
        return found if section == "model" else masters

    def whole_tensors(self) -> dict[Key, Piece]:
        return {piece.key: piece for piece in (*self.pieces("model"), *self.pieces("optimizer"))}

    def position(self, piece: Piece) -> tuple[str, int]:
        return self.newest.checkpoint.position(self.newest.sources[piece.name])

    def expect(self, pieces: Iterable[Piece]) -> None:
        self._members.expect(piece for piece in pieces if piece.dtype in FLOATS)

    def read(self, piece: Piece, into: Bytes | None = None) -> Bytes:
        if piece.section == "state":
            return self.newest.checkpoint.read(piece, into)
        data = np.empty(piece.nbytes, np.uint8) if into is None else into
        result = data.view(DTYPES[piece.dtype])
        if piece.dtype in FLOATS:
            result[:] = tensors.convert(self._average(piece), result.dtype, piece.name)
        else:
            result[:] = self.newest.read(piece)
            if any(not np.array_equal(each.read(piece).view(np.uint8), data) for each in self._others):
                self._unequal[piece.name] = None
        return data

    def list_notes(self) -> list[str]:
        """Return notes for the user on what was read so far."""
        members = (*self._others, self.newest)
        notes = dict.fromkeys(note for each in members for note in weights.find_unequal_copies(each.checkpoint))
        unequal = (
            f"The checkpoints hold different values of {listed(self._unequal)}, which cannot be averaged in that type. "
            f"The export has those of {self.path}."
        )
        return [*notes, unequal] if self._unequal else [*notes]

    def _average(self, piece: Piece) -> NDArray[Any]:
        """Add each member's share of its difference from the newest, so that a frozen weight keeps its value."""
        wide, arrays = DTYPES["F64" if piece.dtype == "F64" else "F32"], self._members.read(piece)
        with np.errstate(all="ignore"):
            newest = next(arrays).astype(wide, copy=False)
            total = np.zeros_like(newest)
            for member, values in zip(self._others, arrays, strict=True):
                for at in range(0, total.size, _BLOCK):
                    block = slice(at, at + _BLOCK)
                    gap = values[block].astype(wide, copy=False) - newest[block]
                    gap *= member.share
                    total[block] += gap
            total += newest
            return total if np.isfinite(total).all() else self._average_extremes(piece, total)

    def _average_extremes(self, piece: Piece, total: NDArray[Any]) -> NDArray[Any]:
        """Fill in the elements of `total` that are not finite, or raise if a member's NaN or infinity is the cause.

        An infinity that all members share is a mask's, and stays. A difference of finite values may have overflowed.
        """
        where = ~np.isfinite(total)
        newest = self.newest.read(piece)[where].astype(np.float64)
        exact = np.zeros_like(newest)
        for member in (self.newest, *self._others):
            values = member.read(piece)[where].astype(np.float64)
            for each, own in ((member, values), (self.newest, newest)):
                if (~np.isfinite(own) & (values != newest)).any():
                    raise UnsupportedError(
                        f"In {each.checkpoint.path}, {piece.name} holds NaN or infinity. Leave that checkpoint out."
                    )
            exact += member.share * values
        total[where] = exact
        return total
