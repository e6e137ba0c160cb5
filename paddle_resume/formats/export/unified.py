"""This module exports a unified checkpoint, which the stock Trainer resumes on any layout that it supports."""

from pathlib import Path

from paddle_resume.core.pieces import MASTER
from paddle_resume.formats.base import Meter
from paddle_resume.formats.checkpoint import CONFIG, Checkpoint
from paddle_resume.formats.export import pickling, resumable, tensors, weights
from paddle_resume.formats.export.side_files import SideFiles
from paddle_resume.formats.export.tensors import Tensor, TensorWriter
from paddle_resume.formats.stock import values
from paddle_resume.formats.stock.files import generators_name


def write(checkpoint: Checkpoint, folder: Path, meter: Meter, *, devices: int | None) -> list[str]:
    """Fill `folder`, and return notes for the user. `devices` is the number that a resuming process will see."""
    sides = SideFiles(checkpoint)
    stem = sides.weights_stem()
    wholes = resumable.list_tensors(checkpoint, sides, "unified")
    if not sides.has(CONFIG):
        raise resumable.refusal(
            checkpoint,
            "is not of a PretrainedModel or a LoRAModel, and a unified checkpoint can hold no other",
            "unified",
        )
    notes = sides.copy(folder)
    with resumable.needing_trainer_state(checkpoint):
        notes += resumable.write_values(checkpoint, sides, folder)
        # One file has the generators of all ranks.
        count = checkpoint.manifest.layout.world_size
        states = [resumable.convert_generators(checkpoint, rank, devices) for rank in range(count)]
        pickling.dump(states[0] if count == 1 else states, folder / generators_name(count))

    # The stock Trainer wants a tied weight under each of its names.
    aliases: dict[str, list[str]] = {}
    for alias, name in checkpoint.read_aliases().items():
        aliases.setdefault(name, []).append(alias)
    files: dict[str, list[Tensor]] = {stem: [], "optimizer": [], "master_weights": []}
    for piece in wholes:
        kind = stem if piece.section == "model" else "master_weights" if piece.slot == MASTER else "optimizer"
        # Paddle ends each accumulator's name with a counter.
        suffix = f"/{piece.slot}_0" if kind == "optimizer" else ""
        files[kind] += (
            Tensor(name + suffix, piece.dtype, piece) for name in (piece.name, *aliases.get(piece.name, ()))
        )
    # With skip_save_model_weight, the stock Trainer takes its master weights from the model's file.
    options = values.split_flag(checkpoint.arguments, "unified_checkpoint_config")
    if "skip_save_model_weight" in options or "enable_all_options" in options:
        files[stem] = list({tensor.name: tensor for tensor in files[stem] + files["master_weights"]}.values())
    with meter("Exporting", sum(map(tensors.size_of, files.values()))) as advance:
        # One file of each kind: in one process, the stock Trainer reads the first and silently ignores any other.
        writer = TensorWriter(checkpoint, folder, advance)
        writer.write_indexed(stem, [files[stem]], **({"type": "lora"} if stem == "peft_model" else {}))
        writer.write_indexed("optimizer", [files["optimizer"]], master_weights=bool(files["master_weights"]))
        if files["master_weights"]:
            writer.write_indexed("master_weights", [files["master_weights"]])
    return notes + weights.find_caveats(checkpoint, folder) + resumable.find_caveats(checkpoint, "unified")
