"""This module has what the exports for the stock Trainer share: the state beside the tensors, and the checks."""

import contextlib
import json
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paddle_resume.core.info import lookup
from paddle_resume.core.pieces import Piece, is_of_extra_model
from paddle_resume.errors import DamagedCheckpointError, UnsupportedError, listed
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.formats.export import tensors
from paddle_resume.formats.export.pickling import Instance
from paddle_resume.formats.export.side_files import SideFiles
from paddle_resume.formats.stock import pickles, values
from paddle_resume.formats.stock.files import EXPORTED, SCALER, SCHEDULER, TRAINER_STATE, TRAINING_ARGS
from paddle_resume.redaction import redact


def list_tensors(checkpoint: Checkpoint, sides: SideFiles, kind: str) -> list[Piece]:
    """Return the whole tensors. Raise if the format `kind` needs more, or has no place for some of the state."""
    pieces = [piece for piece in checkpoint.whole_tensors().values() if not is_of_extra_model(piece)]
    tensors.refuse_parts((piece.key for piece in pieces), checkpoint.path)
    state = [piece for piece in pieces if piece.section == "optimizer"]
    names = {piece.name for piece in pieces if piece.section == "model"}
    foreign = [str(piece.key) for piece in state if "." in piece.slot or piece.name not in names]
    if checkpoint.manifest.optimizer is None or not state:
        raise refusal(checkpoint, "holds no optimizer state", kind)
    if not sides.has(TRAINER_STATE):
        raise refusal(checkpoint, "was not saved by a Trainer", kind)
    if foreign or checkpoint.read_value("optimizer"):
        what = listed(foreign) or f"the global state of {checkpoint.manifest.optimizer}"
        raise refusal(checkpoint, f"holds {what}, for which a {kind} checkpoint has no place", kind)
    return pieces


def refusal(checkpoint: Checkpoint, problem: str, kind: str) -> UnsupportedError:
    return UnsupportedError(f"{checkpoint.path} {problem}. Export its weights, without --format {kind}.")


@contextlib.contextmanager
def needing_trainer_state(checkpoint: Checkpoint) -> Iterator[None]:
    """Report a saved value that the block finds missing or malformed as damage."""
    try:
        yield
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise DamagedCheckpointError(f"{checkpoint.path} lacks a part of the Trainer's state: {error!r}.") from error


def write_values(checkpoint: Checkpoint, sides: SideFiles, folder: Path) -> list[str]:
    """Write the state of the scheduler, the scaler and the Trainer. Return notes on how the run will differ."""
    files = {SCHEDULER: checkpoint.read_value("schedulers")[0]["state"], SCALER: checkpoint.read_value("scaler")}
    for name, state in files.items():
        if state:
            (folder / name).write_bytes(pickle.dumps(state, protocol=4))
    state = sides.read_json(TRAINER_STATE)
    # The stock Trainer would fail to rotate or load a best checkpoint that is not its own.
    (folder / TRAINER_STATE).write_text(json.dumps(state | {"best_model_checkpoint": None}, indent=2))
    notes, loop = [], checkpoint.read_value("extra/trainer/loop", {})
    order = lookup(checkpoint.manifest.metadata, str, "cursor", "order")
    (folder / EXPORTED).write_text(f"{order}\n")
    if order == "default":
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


def _generator(device: int, saved: tuple[int, int, bytes]) -> Instance:
    seed, offset, engine = saved
    return Instance(pickles.GENERATOR, (device, seed, offset, list(engine)))


def convert_generators(checkpoint: Checkpoint, rank: int, devices: int | None) -> dict[str, Any]:
    """Return a rank's generators as the stock Trainer saves them. `devices` is the number that a process will see."""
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

    def on_each_device(name: str) -> list[Instance]:
        # A rank draws only from its own device's generator, and may come back on another device.
        return [_generator(device, saved[name]) for device in (range(devices) if own and devices else [-1])]

    streams = {name.split("/", 2)[2]: on_each_device(name) for name in saved if name.startswith("tracker/")}
    return {
        "python": saved["python"],
        "numpy": saved["numpy"],
        "cpu": _generator(-1, saved["paddle/cpu"]),
        "cuda": on_each_device(own or "paddle/cpu"),
        values.TRACKER: streams,
    }


def find_caveats(checkpoint: Checkpoint, kind: str) -> list[str]:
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
        notes.append(f"Left out, as a {kind} checkpoint has no place for it: {listed(left_out)}.")
    return notes
