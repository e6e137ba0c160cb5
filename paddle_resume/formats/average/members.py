"""This module finds, in each checkpoint of an average, the most precise copy of every weight."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace
from numpy.typing import NDArray

from paddle_resume.core.pieces import FLOATS, Piece
from paddle_resume.core.reads import SavedTensors
from paddle_resume.errors import UnsupportedError, listed
from paddle_resume.formats import comparison
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.formats.export import tensors
from paddle_resume.formats.stock import StockCheckpoint


class Member:
    """One checkpoint of an average, and its share. `first_names` maps the further names of tied weights."""

    def __init__(self, checkpoint: Checkpoint, share: float, first_names: dict[str, str]) -> None:
        self.checkpoint, self.share = checkpoint, share
        found = comparison.list_tensors(checkpoint, first_names, weights_only=True)
        if isinstance(checkpoint, StockCheckpoint):
            _refuse_unplaced(checkpoint, list(found.values()))
        tensors.refuse_parts(found, checkpoint.path)
        self.weights = {key.name: piece for key, piece in found.items()}
        saved = SavedTensors(checkpoint.whole_tensors().values())
        self.sources = {name: _most_precise(piece, saved) for name, piece in self.weights.items()}

    @property
    def masters(self) -> int:
        """The number of weights that are read from their master weights."""
        return sum(source.section != "model" for source in self.sources.values())

    def read(self, part: Piece) -> NDArray[Any]:
        """Return the elements that `part` names of a weight, in the type of its most precise copy."""
        source = self.sources[part.name]
        return self.checkpoint.read_array(replace(source, boxes=part.boxes, axis=part.axis, span=part.span))


def list_members(checkpoints: Sequence[Checkpoint], shares: Sequence[float]) -> list[Member]:
    first_names = {alias: name for each in checkpoints for alias, name in each.read_aliases().items()}
    return [Member(each, share, first_names) for each, share in zip(checkpoints, shares, strict=True)]


def _most_precise(weight: Piece, saved: SavedTensors) -> Piece:
    return (weight.dtype in FLOATS and saved.source(replace(weight, dtype="F64"))) or weight


def _refuse_unplaced(checkpoint: StockCheckpoint, weights: Sequence[Piece]) -> None:
    """Raise for a stock checkpoint whose weights only a live model can put in their places."""
    found = checkpoint.description
    if parts := dict.fromkeys(each.name for each in weights if each.part or each.expert is not None):
        reason = f"does not say how the ranks' parts of {listed(parts)} join"
    elif found.has_transposed_weights:
        reason = "does not say which weights --save_to_hf has transposed"
    elif found.format == "flex" and any(".lora_" in each.name for each in weights):
        reason = "does not keep the adapter apart from its base model"
    else:
        return
    raise UnsupportedError(
        f"{checkpoint.path} {reason}. Resume from it with paddle_resume, save once, and average that."
    )
