"""Which saved tensor fills which needed one, and who reads it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from msgspec.structs import replace

from paddle_resume.core.pieces import FLOATS, MASTER, OWN_VALUE, TIED, Key, Piece
from paddle_resume.errors import listed


@dataclass(frozen=True)
class Misfit:
    """How the saved tensors and the needed ones differ."""

    missing: list[Key]
    surplus: list[Key]
    changed: dict[Key, str]

    def __bool__(self) -> bool:
        return bool(self.missing or self.surplus or self.changed)

    @property
    def of_shards(self) -> bool:
        """Whether some of it comes from the layout, and not from the model."""
        return any(key.expert is not None or key.part not in ("", TIED) for key in self.missing + self.surplus)

    def lines(self) -> list[str]:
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
    return key.section == "model" or key.slot == OWN_VALUE


def is_master(key: Key | Piece) -> bool:
    return key.slot.rpartition(".")[2] == MASTER


class SavedTensors:
    """The whole tensors of a checkpoint."""

    def __init__(self, pieces: Iterable[Piece]) -> None:
        self.tensors = {piece.key: piece for piece in pieces if piece.rank is None}
        self._weights = {_owner(key): piece for key, piece in self.tensors.items() if is_weight(key)}
        self._masters = {_owner(key): piece for key, piece in self.tensors.items() if is_master(key)}
        self._accumulators: dict[tuple[str, int | None, str], list[Piece]] = {}
        for key, piece in self.tensors.items():
            if not is_weight(key) and not is_master(key):
                self._accumulators.setdefault(_owner(key), []).append(piece)

    def accumulators(self, weight: Piece) -> list[Piece]:
        return self._accumulators.get(_owner(weight), [])

    def has_state(self, weight: Piece) -> bool:
        """Whether the optimizer had accumulators for this weight."""
        return _owner(weight) in self._accumulators

    def is_precise(self, weight: Piece) -> bool:
        """Whether more of the weight was saved than half precision holds."""
        saved = self._masters.get(_owner(weight)) or self._weights.get(_owner(weight))
        return saved is not None and saved.dtype in ("F32", "F64")

    def source(self, needed: Piece) -> Piece | None:
        """The elements of `needed`, in the saved tensor that fills it.

        Where the precision changes, a weight and its master weight both come from the more precise one saved.
        """
        saved = self.tensors.get(needed.key)
        if saved and saved.dtype == needed.dtype:
            return needed
        if saved and is_weight(needed):
            saved = self._masters.get(_owner(needed), saved)
        elif not saved and is_master(needed):
            saved = self._weights.get(_owner(needed))
        return saved and replace(needed, section=saved.section, slot=saved.slot, dtype=saved.dtype)

    def misfit(self, needed: Iterable[Piece], section: str) -> Misfit:
        """Compare one section with what all ranks need. For the optimizer, `needed` includes the weights."""
        wanted = {piece.key: piece for piece in needed}
        precise = {_owner(key) for key, piece in wanted.items() if is_weight(key) and piece.dtype in ("F32", "F64")}
        missing, changed = [], {}
        for key, piece in wanted.items():
            if key.section != section:
                continue
            if (source := self.source(piece)) is None:
                missing.append(key)
            elif not _fills(saved := self.tensors[source.key], piece):
                changed[key] = f"saved {_form(saved)}, now {_form(piece)}"
        surplus = [
            key
            for key in self.tensors
            if key.section == section
            and key not in wanted
            and not key.is_tied_copy
            and not (is_master(key) and _owner(key) in precise)
        ]
        return Misfit(missing, surplus, changed)


def _owner(key: Key | Piece) -> tuple[str, int | None, str]:
    return key.name, key.expert, key.part


def _fills(saved: Piece, needed: Piece) -> bool:
    return saved.shape == needed.shape and (saved.dtype == needed.dtype or {saved.dtype, needed.dtype} <= FLOATS)


def _form(piece: Piece) -> str:
    return f"{piece.dtype}{list(piece.shape)}"


def readers(sizes: Sequence[int], count: int) -> list[int]:
    """For replicas in their order on disk, which of `count` holders reads each. Each gets one even run of them."""
    total = sum(sizes) or 1
    return [
        min((2 * end - size) * count // (2 * total), count - 1)
        for size, end in zip(sizes, accumulate(sizes), strict=True)
    ]
