"""Whole weights, for from_pretrained."""

from pathlib import Path

from msgspec.structs import replace

from paddle_resume.core.pieces import FLOATS, Piece
from paddle_resume.core.reads import SavedTensors
from paddle_resume.export import cautions, side_files, tensors
from paddle_resume.export.tensors import Tensor, TensorWriter
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.formats.stock.file_names import CONFIG, TRAINER_STATE, TRAINING_ARGS
from paddle_resume.offline import contents
from paddle_resume.offline.meter import Meter


def write(checkpoint: Checkpoint, folder: Path, meter: Meter, *, dtype: str | None, shard_size: int) -> list[str]:
    """`dtype` is a name such as "float32", or None for the saved types. Returns notes for the user."""
    sides = side_files.SideFiles(checkpoint)
    stem = sides.weights_stem()
    wholes = contents.whole_tensors(checkpoint)
    weights = [piece for piece in wholes.values() if piece.section == "model"]
    tensors.refuse_parts((piece.key for piece in weights), checkpoint.path)
    code = next((code for code in FLOATS if contents.DTYPES[code].name == dtype), None)
    saved = SavedTensors(wholes.values())
    chosen = [_in_type(piece, code, saved) for piece in weights]

    notes = sides.copy(folder, dtype=dtype, without=(TRAINER_STATE, TRAINING_ARGS))
    shards = tensors.sharded(chosen, shard_size)
    with meter("Exporting", tensors.size_of(chosen)) as advance:
        writer = TensorWriter(checkpoint, folder, advance)
        # An adapter is found only through its index.
        if len(shards) == 1 and stem == "model":
            writer.write("model.safetensors", chosen)
        else:
            writer.write_indexed(stem, shards)
    if not sides.has(CONFIG):
        notes.append("The model has no config.json, so from_pretrained cannot build it. Use set_state_dict.")
    return notes + cautions.on_weights(checkpoint)


def _in_type(weight: Piece, dtype: str | None, saved: SavedTensors) -> Tensor:
    """As in a load, a weight that changes its type comes from its master weight, if it has one."""
    if dtype is None or weight.dtype not in FLOATS:
        return Tensor(weight.name, weight.dtype, weight)
    return Tensor(weight.name, dtype, saved.source(replace(weight, dtype=dtype)) or weight)
