"""Loading whole weights from a folder that another tool wrote."""

import functools
from collections import defaultdict
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from paddle_resume.errors import IncompatibleCheckpointError
from paddle_resume.plan import listings
from paddle_resume.plan.pieces import TIED, Piece
from paddle_resume.plan.reads import SavedTensors
from paddle_resume.sharding_io.fitting import judge, needed_by_all
from paddle_resume.state import ranks
from paddle_resume.state.tensors import assign, code_of_array
from paddle_resume.state.training import TrainingState
from paddle_resume.stock.weights import read_weights
from paddle_resume.store.arrays import converted, extract


def load_weights(state: TrainingState, path: Path, *, strict: bool) -> None:
    """Collective."""
    model = state.model
    read = functools.partial(read_weights, path, adapter=model.adapter_only)
    with ranks.together():
        # Such a folder has one copy of a tied weight, perhaps under each of its names.
        lives = [
            live._replace(piece=replace(live.piece, part="")) if live.piece.part == TIED else live
            for live in state.weights()
        ]
        unlisted = model.state_dict().keys() - {live.piece.name for live in lives}
        # Of an adapter, it holds only what is trained.
        frozen = {name for name, is_frozen in model.frozen().items() if is_frozen and model.adapter_only}
        try:
            saved = [Piece("model", str(name), code_of_array(array), array.shape) for name, array in read()]
        except ValueError as error:
            raise IncompatibleCheckpointError(f"{path} cannot be loaded: {error}.") from error
    needed = needed_by_all(lives)
    ambiguous, names = listings.ambiguous_experts(needed), {piece.name for piece in needed}
    optional = set().union(*ranks.gather(unlisted | frozen))
    present = {piece.name for piece in saved}
    misfit = SavedTensors(piece for piece in saved if piece.name in names or piece.name not in optional).misfit(
        (
            listings.identified(piece, ambiguous)
            for piece in needed
            if piece.name in present or piece.name not in optional
        ),
        "model",
    )
    judge(misfit, path, "model", "Build the model that saved it, or open it with from_pretrained.", strict=strict)

    holders = defaultdict(list)
    for live in lives:
        holders[live.piece.name].append(live)
    with ranks.together():
        for name, array in read():
            for live in holders[name]:
                dtype = code_of_array(array)
                data = extract(np.ascontiguousarray(array).reshape(-1).view(np.uint8), replace(live.piece, dtype=dtype))
                assign(live, converted(data, dtype, live.piece.dtype))
        if optimizer := state.optimizer_state():
            optimizer.follow_weights()
