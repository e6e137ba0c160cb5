"""Notes for the user, where an export cannot say all that the checkpoint does."""

from typing import Any

from msgspec.structs import replace

from paddle_resume.core.arrays import far_apart
from paddle_resume.core.pieces import Piece, is_of_extra_model
from paddle_resume.errors import listed
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.formats.stock.file_names import TRAINING_ARGS
from paddle_resume.offline import contents
from paddle_resume.offline.summaries import lookup
from paddle_resume.redaction import redact


def on_weights(checkpoint: Checkpoint) -> list[str]:
    notes = []
    pieces = checkpoint.pieces("model")
    if drifted := dict.fromkeys(piece.name for piece in pieces if piece.rank is not None):
        notes.append(f"The ranks held different values of {listed(drifted)}. The export has the lowest rank's.")
    copies = {piece.key: piece.whole() for piece in pieces if piece.key.is_tied_copy and piece.rank is None}
    if apart := [key.name for key, copy in copies.items() if _is_apart(checkpoint, copy)]:
        notes.append(
            f"The pipeline's stages held different values of the tied {listed(apart)}. The export has the first's."
        )
    if lookup(checkpoint.manifest.metadata, bool, "arguments", "convert_from_hf") is not None:
        notes.append(
            "Open this with convert_from_hf=False and load_checkpoint_format=None. By default, PaddleFormers takes "
            "the weights for Hugging Face's, and loads wrong values with no error."
        )
    if any(piece.name.endswith("gate_up_fused_proj.lora_B") for piece in pieces):
        notes.append(
            "Load this adapter without tensor parallel. With it, PaddleNLP cuts gate_up_fused_proj.lora_B evenly, "
            "and not as it cuts the fused weight, which silently gives another model."
        )
    return notes


def _is_apart(checkpoint: Checkpoint, copy: Piece) -> bool:
    for start in contents.chunks(copy):
        ours, first = (contents.elements(checkpoint, each).astype(float) for each in (start, replace(start, part="")))
        return far_apart(ours, first)
    return False


def on_arguments(checkpoint: Checkpoint) -> list[str]:
    """A checkpoint of an earlier release may hold credentials, and its pickle is copied as it is."""
    arguments = lookup(checkpoint.manifest.metadata, dict, "arguments") or {}
    clean = redact(arguments)
    names = [name for name, value in arguments.items() if value and clean.get(name) != value]
    return [f"{TRAINING_ARGS} holds credentials in {listed(names)}. Delete it before you share this."] if names else []


def on_extras(checkpoint: Checkpoint) -> list[str]:
    left_out = sorted(
        {piece.name.rpartition("/")[0] for piece in filter(is_of_extra_model, checkpoint.pieces("optimizer"))}
    )
    if contents.value(checkpoint, "optimizer_extras"):
        left_out.append(f"the entries that {checkpoint.manifest.optimizer} adds to its state_dict")
    return [f"Left out, as a unified checkpoint has no place for it: {listed(left_out)}."] if left_out else []


def on_progress(checkpoint: Checkpoint, loop: dict[str, Any]) -> list[str]:
    notes = []
    if checkpoint.manifest.metadata.get("cursor", {}).get("order") == "default":
        notes.append(
            "The stock Trainer shuffles in another order, so the epoch that it takes up may repeat some samples "
            "and miss others."
        )
    if loop.get("step_offset") or loop.get("stretch"):
        notes.append(
            "The global batch changed during this run. The stock Trainer works out its place in the data and its "
            "learning rate from the step alone, so both will jump."
        )
    return notes
