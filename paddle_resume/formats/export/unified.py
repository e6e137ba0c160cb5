"""This module exports a unified checkpoint, which the stock Trainer resumes on any layout that it supports."""

import json
import pickle
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paddle_resume.core.info import lookup
from paddle_resume.core.pieces import MASTER, Piece, is_of_extra_model
from paddle_resume.errors import DamagedCheckpointError, UnsupportedError, listed
from paddle_resume.formats.base import Meter
from paddle_resume.formats.checkpoint import CONFIG, Checkpoint
from paddle_resume.formats.export import tensors, weights
from paddle_resume.formats.export.side_files import SideFiles
from paddle_resume.formats.export.tensors import Tensor, TensorWriter
from paddle_resume.formats.stock import values
from paddle_resume.formats.stock.files import EXPORTED, SCALER, SCHEDULER, TRAINER_STATE, TRAINING_ARGS, generators_name
from paddle_resume.redaction import redact


def write(checkpoint: Checkpoint, folder: Path, meter: Meter, *, devices: int | None) -> list[str]:
    """Fill `folder`, and return notes for the user. `devices` is the number that a resuming process will see."""
    sides = SideFiles(checkpoint)
    stem = sides.weights_stem()
    wholes = {key: piece for key, piece in checkpoint.whole_tensors().items() if not is_of_extra_model(piece)}
    tensors.refuse_parts(wholes, checkpoint.path)
    _refuse_unfit(checkpoint, sides, wholes.values())

    notes = sides.copy(folder)
    try:
        notes += _write_values(checkpoint, sides, folder)
        _write_generators(checkpoint, folder, devices)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise DamagedCheckpointError(f"{checkpoint.path} lacks a part of the Trainer's state: {error!r}.") from error

    # The stock Trainer wants a tied weight under each of its names.
    aliases: dict[str, list[str]] = {}
    for alias, name in checkpoint.read_aliases().items():
        aliases.setdefault(name, []).append(alias)
    files: dict[str, list[Tensor]] = {stem: [], "optimizer": [], "master_weights": []}
    for piece in wholes.values():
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
    order = lookup(checkpoint.manifest.metadata, str, "cursor", "order")
    (folder / EXPORTED).write_text(f"{order}\n")
    return notes + weights.find_caveats(checkpoint, folder) + _find_caveats(checkpoint)


def _refuse_unfit(checkpoint: Checkpoint, sides: SideFiles, pieces: Collection[Piece]) -> None:
    """Raise if the checkpoint lacks what a unified one needs, or holds what it has no place for."""
    state = [piece for piece in pieces if piece.section == "optimizer"]
    names = {piece.name for piece in pieces if piece.section == "model"}
    foreign = [str(piece.key) for piece in state if "." in piece.slot or piece.name not in names]
    if checkpoint.manifest.optimizer is None or not state:
        problem = "holds no optimizer state"
    elif not sides.has(TRAINER_STATE):
        problem = "was not saved by a Trainer"
    elif not sides.has(CONFIG):
        problem = "is not of a PretrainedModel or a LoRAModel, and a unified checkpoint can hold no other"
    elif foreign or checkpoint.read_value("optimizer"):
        what = listed(foreign) or f"the global state of {checkpoint.manifest.optimizer}"
        problem = f"holds {what}, for which a unified checkpoint has no place"
    else:
        return
    raise UnsupportedError(f"{checkpoint.path} {problem}. Export its weights, without --format unified.")


def _write_values(checkpoint: Checkpoint, sides: SideFiles, folder: Path) -> list[str]:
    """Write the state of the scheduler, the scaler and the Trainer. Return notes on how the run will differ."""
    files = {SCHEDULER: checkpoint.read_value("schedulers")[0]["state"], SCALER: checkpoint.read_value("scaler")}
    for name, state in files.items():
        if state:
            (folder / name).write_bytes(pickle.dumps(state, protocol=4))
    state = sides.read_json(TRAINER_STATE)
    # The stock Trainer would fail to rotate or load a best checkpoint that is not its own.
    (folder / TRAINER_STATE).write_text(json.dumps(state | {"best_model_checkpoint": None}, indent=2))
    notes, loop = [], checkpoint.read_value("extra/trainer/loop", {})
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
    if state.get("best_model_checkpoint"):
        notes.append("The best checkpoint is not carried over. The next one that is evaluated takes its place.")
    return notes


@dataclass(frozen=True)
class _Generator:
    """A stand-in for Paddle's GeneratorState, which is pickled under that name."""

    device: int
    saved: tuple[int, int, bytes]  # the seed, the offset and the engine

    def __getstate__(self) -> object:
        seed, offset, engine = self.saved
        return self.device, seed, offset, list(engine)


def _write_generators(checkpoint: Checkpoint, folder: Path, devices: int | None) -> None:
    """Write the one file in which the stock Trainer keeps the generators of all ranks."""
    count = checkpoint.manifest.layout.world_size
    states = [_convert_generators(checkpoint, rank, devices) for rank in range(count)]
    # pickle names a class only after importing it. Protocol 3 has the name once, as two lines with no length.
    data = pickle.dumps(states[0] if count == 1 else states, protocol=3)
    data = data.replace(f"{__name__}\n{_Generator.__name__}\n".encode(), b"paddle.base.libpaddle\nGeneratorState\n", 1)
    (folder / generators_name(count)).write_bytes(data)


def _convert_generators(checkpoint: Checkpoint, rank: int, devices: int | None) -> dict[str, Any]:
    saved = {
        name.removeprefix("rng/"): checkpoint.decode(piece)
        for name, piece in checkpoint.value_pieces(rank).items()
        if name.startswith("rng/")
    }
    own = next((name for name in saved if name.startswith("paddle/") and name != "paddle/cpu"), None)
    if own and devices is None:
        raise UnsupportedError(
            f"{checkpoint.path} was saved on {own.removeprefix('paddle/')} devices. The stock Trainer wants a "
            "generator for each device that a process can see, so pass that number with --visible-cards."
        )

    def on_each_device(name: str) -> list[_Generator]:
        # A rank draws only from its own device's generator, and may come back on another device.
        return [_Generator(device, saved[name]) for device in (range(devices) if own and devices else [-1])]

    streams = {name.split("/", 2)[2]: on_each_device(name) for name in saved if name.startswith("tracker/")}
    return {
        "python": saved["python"],
        "numpy": saved["numpy"],
        "cpu": _Generator(-1, saved["paddle/cpu"]),
        "cuda": on_each_device(own or "paddle/cpu"),
        values.TRACKER: streams,
    }


def _find_caveats(checkpoint: Checkpoint) -> list[str]:
    """Return notes on credentials that the export holds, and on state that it lacks."""
    notes = []
    # A checkpoint of an earlier release may hold credentials, and its pickle is copied as it is.
    clean = redact(checkpoint.arguments)
    if secrets := [name for name, value in checkpoint.arguments.items() if value and clean.get(name) != value]:
        notes.append(f"{TRAINING_ARGS} holds credentials in {listed(secrets)}. Delete it before you share this.")
    extra_tensors = filter(is_of_extra_model, checkpoint.pieces("optimizer"))
    left_out = sorted({piece.name.rpartition("/")[0] for piece in extra_tensors})
    if checkpoint.read_value("optimizer_extras"):
        left_out.append(f"the entries that {checkpoint.manifest.optimizer} adds to its state_dict")
    if left_out:
        notes.append(f"Left out, as a unified checkpoint has no place for it: {listed(left_out)}.")
    return notes
