"""This module plans a load: which saved tensor fills which needed one, in what type, and which rank reads it."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import ml_dtypes
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from paddle_resume.core.growth import Growth, find_growth
from paddle_resume.core.names import natural_key
from paddle_resume.core.pieces import FLOATS, MASTER, OWN_VALUE, TIED, Bytes, Key, Piece
from paddle_resume.errors import listed

_NUMPY_FLOATS: dict[str, Any] = {"F16": np.float16, "BF16": ml_dtypes.bfloat16, "F32": np.float32, "F64": np.float64}


@dataclass(frozen=True)
class Misfit:
    """A misfit lists how the saved tensors differ from the needed ones. It is false if they do not."""

    missing: list[Key]
    surplus: list[Key]
    changed: dict[Key, str]
    grown: dict[Key, Growth] = field(default_factory=dict)  # those of `changed` that only have more rows

    @classmethod
    def joined(cls, parts: Sequence["Misfit"]) -> "Misfit":
        """Return the differences that several ranks found, in an order that does not depend on who found which."""
        missing = sorted((key for part in parts for key in part.missing), key=natural_key)
        surplus = sorted((key for part in parts for key in part.surplus), key=natural_key)
        changed = {key: change for part in parts for key, change in part.changed.items()}
        changed = {key: changed[key] for key in sorted(changed, key=natural_key)}
        grown = {key: growth for part in parts for key, growth in part.grown.items()}
        return cls(missing, surplus, changed, {key: grown[key] for key in changed if key in grown})

    def without(self, accepted: Container[Key]) -> "Misfit":
        """Return the differences that are left if the `accepted` tensors may be surplus, or may have grown."""
        return Misfit(
            self.missing,
            [key for key in self.surplus if key not in accepted],
            {key: change for key, change in self.changed.items() if key not in accepted},
            {key: growth for key, growth in self.grown.items() if key not in accepted},
        )

    def __bool__(self) -> bool:
        return bool(self.missing or self.surplus or self.changed)

    @property
    def of_shards(self) -> bool:
        """True if some of the difference comes from the layout, and not from the model."""
        return any(key.expert is not None or key.part not in ("", TIED) for key in self.missing + self.surplus)

    def lines(self) -> list[str]:
        """Return the differences, and advice on them, as lines for an error or a warning."""
        kinds: dict[str, Sequence[object]] = {
            "not in the checkpoint": self.missing,
            "only in the checkpoint": self.surplus,
            "of another shape or type": [f"{key} ({change})" for key, change in self.changed.items()],
        }
        lines = [f"{kind}: {listed(names, most=20)}" for kind, names in kinds.items() if names]
        keys = [*self.missing, *self.surplus, *self.changed]
        if any(key.expert is not None for key in keys):
            lines.append(
                "experts that are numbered per rank load only at the expert-parallel degree that saved them; to move "
                "them, call paddle_resume.declare_experts, and resume and save once at that degree"
            )
        if any(key.has_unknown_split for key in keys):
            lines.append(
                "a weight whose tensor-parallel split is not known loads only at the degree that saved it; call "
                "paddle_resume.declare_split, and if the checkpoint has such parts, resume and save once at that degree"
            )
        if any(key.sums_up_shard for key in keys):
            lines.append("optimizer state that sums up a shard loads only into the same shard")
        return lines


def is_weight(key: Key | Piece) -> bool:
    """Return True for a weight, also for one outside the model that is saved with the optimizer."""
    return key.section == "model" or key.slot == OWN_VALUE


def is_master(key: Key | Piece) -> bool:
    """Return True for the float32 master copy of a weight."""
    return key.slot.rpartition(".")[2] == MASTER


class SavedTensors:
    """This class indexes the whole tensors of a checkpoint, and matches needed pieces with them."""

    def __init__(self, pieces: Iterable[Piece]) -> None:
        self.tensors = {piece.key: piece for piece in pieces if piece.rank is None}
        self._weights = {_owner(key): piece for key, piece in self.tensors.items() if is_weight(key)}
        self._masters = {_owner(key): piece for key, piece in self.tensors.items() if is_master(key)}
        self._accumulators: dict[tuple[str, int | None, str], list[Piece]] = {}
        for key, piece in self.tensors.items():
            if not is_weight(key) and not is_master(key):
                self._accumulators.setdefault(_owner(key), []).append(piece)

    def accumulators(self, weight: Piece) -> list[Piece]:
        """Return the saved optimizer state of a weight, without its master weight, in the weight's present shape."""
        saved, slots = self._weights.get(_owner(weight)), self._accumulators.get(_owner(weight), [])
        if saved is None or saved.shape == weight.shape:
            return slots
        return [replace(each.whole(), shape=weight.shape) if each.shape == saved.shape else each for each in slots]

    def has_state(self, weight: Piece) -> bool:
        """Return True if the saved optimizer had accumulators for this weight."""
        return _owner(weight) in self._accumulators

    def is_precise(self, weight: Piece) -> bool:
        """Return True if the weight, or its master weight, was saved in more than half precision."""
        saved = self._masters.get(_owner(weight)) or self._weights.get(_owner(weight))
        return saved is not None and saved.dtype in ("F32", "F64")

    def source(self, needed: Piece) -> Piece | None:
        """Return the piece to read in order to fill `needed`, or None if the checkpoint has none.

        Where the precision changes, a weight and its master weight both come from the more precise copy that was saved.
        """
        saved = self.tensors.get(needed.key)
        if saved and saved.dtype == needed.dtype:
            return needed
        if saved and is_weight(needed):
            saved = self._masters.get(_owner(needed), saved)
        elif not saved and is_master(needed):
            saved = self._weights.get(_owner(needed))
        return saved and replace(needed, section=saved.section, slot=saved.slot, dtype=saved.dtype)

    def growth(self, needed: Piece) -> Growth | None:
        """Return how a weight, or state of its shape, has grown since the save, or None if rows were not appended."""
        source, weight = self.source(needed), self._weights.get(_owner(needed))
        if source is None or weight is None or (saved := self.tensors[source.key]).shape != weight.shape:
            return None
        # Where a rank's shard has no place in a whole, its rows may have been another rank's.
        if needed.expert is not None or needed.part not in ("", TIED) or not _converts(saved.dtype, needed.dtype):
            return None
        return find_growth(saved.shape, needed.shape)

    def misfit(self, needed: Iterable[Piece], section: str) -> Misfit:
        """Compare one section with what all ranks need. For the optimizer, `needed` includes the weights."""
        wanted = {piece.key: piece for piece in needed}
        precise = {_owner(key) for key, piece in wanted.items() if is_weight(key) and piece.dtype in ("F32", "F64")}
        missing, changed, grown = [], {}, {}
        for key, piece in wanted.items():
            if key.section != section:
                continue
            if (source := self.source(piece)) is None:
                missing.append(key)
            elif not _fills(saved := self.tensors[source.key], piece):
                changed[key] = f"saved {_form(saved)}, now {_form(piece)}"
                if growth := self.growth(piece):
                    grown[key] = growth
        surplus = [
            key
            for key in self.tensors
            if key.section == section
            and key not in wanted
            and not key.is_tied_copy
            and not (is_master(key) and _owner(key) in precise)
        ]
        return Misfit(missing, surplus, changed, grown)


def _owner(key: Key | Piece) -> tuple[str, int | None, str]:
    """Return what identifies the parameter that a weight or its optimizer state belongs to."""
    return key.name, key.expert, key.part


def _fills(saved: Piece, needed: Piece) -> bool:
    """Return True if the shapes are equal, and the types are equal or both floats."""
    return saved.shape == needed.shape and _converts(saved.dtype, needed.dtype)


def _converts(saved: str, needed: str) -> bool:
    return saved == needed or {saved, needed} <= FLOATS


def _form(piece: Piece) -> str:
    return f"{piece.dtype}{list(piece.shape)}"


def assign_readers(sizes: Sequence[int], count: int) -> list[int]:
    """Return which of `count` ranks reads each replica, given the replicas' sizes in their order on disk.

    Each rank gets one contiguous run, and the runs have about the same size.
    """
    total = sum(sizes) or 1
    return [
        min((2 * end - size) * count // (2 * total), count - 1)
        for size, end in zip(sizes, accumulate(sizes), strict=True)
    ]


def convert_floats(data: Bytes, dtype: str, wanted: str) -> Bytes:
    """Return floats of the type `dtype` as the type `wanted`, rounded to the nearest."""
    if dtype == wanted:
        return data
    result: Bytes = data.view(_NUMPY_FLOATS[dtype]).astype(_NUMPY_FLOATS[wanted]).view(np.uint8)
    return result


def are_far_apart(copy: NDArray[Any], first: NDArray[Any]) -> bool:
    """Return True if two pipeline stages' copies of a tied weight differ by more than rounding explains."""
    return bool(np.abs(copy - first).max(initial=0) > 0.1 * np.abs(first).max(initial=0))
