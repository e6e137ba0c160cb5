"""A unified checkpoint, which the stock Trainer resumes on any layout that it supports."""

import json
import pickle
from collections.abc import Collection, Iterable
from pathlib import Path

from paddle_resume.core.pieces import MASTER, Piece, is_of_extra_model
from paddle_resume.errors import DamagedCheckpointError, UnsupportedError, listed
from paddle_resume.export import cautions, generators, tensors
from paddle_resume.export.side_files import SideFiles
from paddle_resume.export.tensors import Tensor, TensorWriter
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.formats.stock import description, flags
from paddle_resume.formats.stock.file_names import CONFIG, SCALER, SCHEDULER, TRAINER_STATE
from paddle_resume.offline import contents, ties
from paddle_resume.offline.meter import Meter
from paddle_resume.offline.summaries import lookup

_WEIGHTS_INSTEAD = "Export its weights, without --format unified."


def write(checkpoint: Checkpoint, folder: Path, meter: Meter, *, cards: int | None) -> list[str]:
    """Returns notes for the user."""
    sides = SideFiles(checkpoint)
    stem = sides.weights_stem()
    wholes = {key: piece for key, piece in contents.whole_tensors(checkpoint).items() if not is_of_extra_model(piece)}
    tensors.refuse_parts(wholes, checkpoint.path)
    _refuse_unfit(checkpoint, sides, wholes.values())

    notes = sides.copy(folder)
    try:
        notes += _write_values(checkpoint, sides, folder)
        generators.write(checkpoint, folder, cards)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise DamagedCheckpointError(f"{checkpoint.path} lacks a part of the Trainer's state: {error!r}.") from error

    # The stock Trainer wants a tied weight under each of its names.
    aliases: dict[str, list[str]] = {}
    for alias, name in ties.aliases(checkpoint).items():
        aliases.setdefault(name, []).append(alias)
    files: dict[str, list[Tensor]] = {stem: [], "optimizer": [], "master_weights": []}
    for piece in wholes.values():
        kind = stem if piece.section == "model" else "master_weights" if piece.slot == MASTER else "optimizer"
        # Paddle ends each accumulator's name with a counter.
        suffix = f"/{piece.slot}_0" if kind == "optimizer" else ""
        files[kind] += (
            Tensor(name + suffix, piece.dtype, piece) for name in (piece.name, *aliases.get(piece.name, ()))
        )
    files[stem] = _with_masters_for_weights(checkpoint, files[stem], files["master_weights"])
    with meter("Exporting", sum(map(tensors.size_of, files.values()))) as advance:
        # One file of each kind: in one process, the stock Trainer reads the first and silently ignores any other.
        writer = TensorWriter(checkpoint, folder, advance)
        writer.write_indexed(stem, [files[stem]], **({"type": "lora"} if stem == "peft_model" else {}))
        writer.write_indexed("optimizer", [files["optimizer"]], master_weights=bool(files["master_weights"]))
        if files["master_weights"]:
            writer.write_indexed("master_weights", [files["master_weights"]])
    order = lookup(checkpoint.manifest.metadata, str, "cursor", "order")
    (folder / description.EXPORTED).write_text(f"{order}\n")
    return notes + cautions.on_weights(checkpoint) + cautions.on_arguments(checkpoint) + cautions.on_extras(checkpoint)


def _with_masters_for_weights(checkpoint: Checkpoint, weights: list[Tensor], masters: list[Tensor]) -> list[Tensor]:
    """With skip_save_model_weight, the stock Trainer takes its master weights from the model's file."""
    arguments = lookup(checkpoint.manifest.metadata, dict, "arguments") or {}
    if {"skip_save_model_weight", "enable_all_options"}.isdisjoint(flags.words(arguments, "unified_checkpoint_config")):
        return weights
    return list({tensor.name: tensor for tensor in weights + masters}.values())


def _refuse_unfit(checkpoint: Checkpoint, sides: SideFiles, pieces: Collection[Piece]) -> None:
    state = [piece for piece in pieces if piece.section == "optimizer"]
    weights = {piece.name for piece in pieces if piece.section == "model"}
    strange = [str(piece.key) for piece in state if "." in piece.slot or piece.name not in weights]
    if checkpoint.manifest.optimizer is None or not state:
        problem = "holds no optimizer state"
    elif not sides.has(TRAINER_STATE):
        problem = "was not saved by a Trainer"
    elif not sides.has(CONFIG):
        problem = "is not of a PretrainedModel or a LoRAModel, and a unified checkpoint can hold no other"
    elif strange or contents.value(checkpoint, "optimizer"):
        what = listed(strange) or f"the global state of {checkpoint.manifest.optimizer}"
        problem = f"holds {what}, for which a unified checkpoint has no place"
    else:
        return
    raise UnsupportedError(f"{checkpoint.path} {problem}. {_WEIGHTS_INSTEAD}")


def _write_values(checkpoint: Checkpoint, sides: SideFiles, folder: Path) -> Iterable[str]:
    files = {
        SCHEDULER: contents.value(checkpoint, "schedulers")[0]["state"],
        SCALER: contents.value(checkpoint, "scaler"),
    }
    for name, state in files.items():
        if state:
            (folder / name).write_bytes(pickle.dumps(state, protocol=4))
    state = sides.read_json(TRAINER_STATE)
    # The stock Trainer would fail to rotate or load a best checkpoint that is not its own.
    (folder / TRAINER_STATE).write_text(json.dumps(state | {"best_model_checkpoint": None}, indent=2))
    notes = cautions.on_progress(checkpoint, contents.value(checkpoint, "extra/trainer/loop", {}))
    if state.get("best_model_checkpoint"):
        notes.append("The best checkpoint is not carried over. The next one that is evaluated takes its place.")
    return notes
