"""This module exports the whole weights of a checkpoint, for from_pretrained."""

import contextlib
from pathlib import Path

from msgspec.structs import replace
from safetensors import SafetensorError, safe_open

from paddle_resume.core.pieces import FLOATS, Piece
from paddle_resume.core.reads import SavedTensors, are_far_apart
from paddle_resume.errors import listed
from paddle_resume.formats.base import Meter
from paddle_resume.formats.checkpoint import CONFIG, Checkpoint, split_into_chunks
from paddle_resume.formats.export import tensors
from paddle_resume.formats.export.side_files import SideFiles
from paddle_resume.formats.export.tensors import FLOAT_CODES, Tensor, TensorWriter
from paddle_resume.formats.stock.files import LORA_CONFIG, TRAINER_STATE, TRAINING_ARGS

FUSED_ADAPTERS = ("gate_up_fused_proj.lora_B", "up_gate_proj.lora_B")  # as PaddleNLP and PaddleFormers name them


def write(checkpoint: Checkpoint, folder: Path, meter: Meter, *, dtype: str | None, shard_size: int) -> list[str]:
    """Fill `folder`, and return notes for the user. `dtype` is a name like "float32", or None for the saved types."""
    sides = SideFiles(checkpoint)
    stem = sides.weights_stem()
    wholes = checkpoint.whole_tensors()
    weights = [piece for piece in wholes.values() if piece.section == "model"]
    tensors.refuse_parts((piece.key for piece in weights), checkpoint.path)
    code, saved = FLOAT_CODES.get(dtype or ""), SavedTensors(wholes.values())
    chosen = [_choose_source(piece, code, saved) for piece in weights]

    notes = sides.copy(folder, dtype=dtype, without=(TRAINER_STATE, TRAINING_ARGS))
    with meter("Exporting", tensors.size_of(chosen)) as advance:
        TensorWriter(checkpoint, folder, advance).write_weights(stem, chosen, shard_size)
    if not sides.has(CONFIG):
        notes.append("The model has no config.json, so from_pretrained cannot build it. Use set_state_dict.")
    return notes + find_caveats(checkpoint, folder)


def _choose_source(weight: Piece, dtype: str | None, saved: SavedTensors) -> Tensor:
    """Take a weight that changes its type from its master weight if it has one, as a load does."""
    if dtype is None or weight.dtype not in FLOATS:
        return Tensor(weight.name, weight.dtype, weight)
    return Tensor(weight.name, dtype, saved.source(replace(weight, dtype=dtype)) or weight)


def find_caveats(checkpoint: Checkpoint, folder: Path) -> list[str]:
    """Return notes on the weights in `folder`, which are in Paddle's layout, and on traps in loading them."""
    return find_shortfalls(checkpoint, folder) + _find_traps(checkpoint)


def find_shortfalls(checkpoint: Checkpoint, folder: Path) -> list[str]:
    """Return notes on what the weights in `folder` lack of the checkpoint's, and on files that cannot be opened."""
    notes = []
    # from_pretrained needs the safetensors library, which limits a header's size and may not know every type.
    for path in sorted(folder.glob("*.safetensors")):
        try:
            with contextlib.suppress(OSError):  # it maps the file, which not every file system can
                safe_open(path, "numpy")
        except SafetensorError as error:
            notes.append(f"The installed safetensors cannot open {path.name}: {error}.")
    return notes + find_unequal_copies(checkpoint)


def find_unequal_copies(checkpoint: Checkpoint) -> list[str]:
    """Return notes on the weights of which ranks or pipeline stages held different values."""
    notes = []
    pieces = checkpoint.pieces("model")
    if drifted := dict.fromkeys(piece.name for piece in pieces if piece.rank is not None):
        notes.append(f"The ranks held different values of {listed(drifted)}. The export has the lowest rank's.")
    copies = {piece.key: piece.whole() for piece in pieces if piece.key.is_tied_copy and piece.rank is None}
    if apart := [key.name for key, copy in copies.items() if _is_apart(checkpoint, copy)]:
        notes.append(
            f"The pipeline's stages held different values of the tied {listed(apart)}. The export has the first's."
        )
    return notes


def _find_traps(checkpoint: Checkpoint) -> list[str]:
    notes = []
    is_adapter = (checkpoint.path / LORA_CONFIG).is_file()  # which PaddleFormers keeps in Paddle's layout
    if isinstance(checkpoint.arguments.get("convert_from_hf"), bool) and not is_adapter:
        notes.append(
            "Open this with convert_from_hf=False and load_checkpoint_format=None. By default, PaddleFormers takes "
            "the weights for Hugging Face's, and loads wrong values with no error. For a model_name_or_path, export "
            "with --format hf."
        )
    if any(piece.name.endswith(FUSED_ADAPTERS) for piece in checkpoint.pieces("model")):
        notes.append(
            "Load this adapter without tensor parallel. With it, the host cuts the lora_B of gate and up evenly, "
            "and not as it cuts the fused weight, which silently gives another model."
        )
    return notes


def _is_apart(checkpoint: Checkpoint, copy: Piece) -> bool:
    """Return True if a stage's copy of a tied weight is far from the first, judged by its first chunk."""
    for start in split_into_chunks(copy):
        ours, first = (checkpoint.read_array(each).astype(float) for each in (start, replace(start, part="")))
        return are_far_apart(ours, first)
    return False
