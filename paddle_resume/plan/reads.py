"""Whether what was saved is what the ranks need."""

from collections.abc import Iterable, Sequence

from paddle_resume.errors import listed
from paddle_resume.plan.pieces import Piece


def misfits(saved: Iterable[Piece], needed: Iterable[Piece]) -> list[str]:
    """One line for each way in which the saved tensors and the needed ones differ."""
    have = {piece.key: piece for piece in saved if piece.rank is None}
    want = {piece.key: piece for piece in needed}
    missing = [key for key in want if key not in have]
    surplus = [key for key in have if key not in want]
    changed = [
        f"{key} (saved {_form(have[key])}, now {_form(piece)})"
        for key, piece in want.items()
        if key in have and _form(have[key]) != _form(piece)
    ]
    kinds: dict[str, Sequence[object]] = {
        "not in the checkpoint": missing,
        "only in the checkpoint": surplus,
        "of another shape or type": changed,
    }
    lines = [f"{kind}: {listed(names)}" for kind, names in kinds.items() if names]
    if any(key.expert is not None for key in missing + surplus):
        lines.append("experts that are numbered per rank load only at the expert-parallel degree that saved them")
    return lines


def _form(piece: Piece) -> str:
    return f"{piece.dtype}{list(piece.shape)}"
