"""Whether a run reads in the stock Trainer's order. That must be known before the host counts an epoch's steps."""

import contextlib
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from paddle_resume.core import manifest, names
from paddle_resume.data.inherited import Inherited
from paddle_resume.data.orders import DrawnOrder
from paddle_resume.distributed import ranks
from paddle_resume.errors import CheckpointError
from paddle_resume.formats.stock import description, values
from paddle_resume.formats.stock.description import Description
from paddle_resume.manager.locate import Located
from paddle_resume.sharding_io import Restored
from paddle_resume.trainer import choice

KEY = "stock_order"  # in the metadata of our checkpoints


class _Metadata(msgspec.Struct):
    stock_order: Inherited | None = None


class OtherOrder(CheckpointError):
    """The load fell back to a checkpoint with another order than the one that the host has counted its steps in."""

    def __init__(self, order: Inherited | None) -> None:
        super().__init__("Two loads in a row fell back to different checkpoints. Pass the one to resume from.")
        self.order = order


def confirm(args: Any, expected: Inherited | None, restored: Restored) -> None:
    """Raise `OtherOrder` unless the checkpoint that was loaded has the expected order."""
    with contextlib.suppress(msgspec.ValidationError):
        saved = msgspec.convert(restored.metadata, _Metadata).stock_order
        if (order := of_stock(args, restored.stock) if restored.stock else saved) != expected:
            raise OtherOrder(order)


def inherited(args: Any, located: Located) -> Inherited | None:
    """Return the stock data order of the newest readable checkpoint. Call on all ranks."""
    if args.ignore_load_lr_and_optim or not located.paths:
        return None
    found = ranks.gathered(lambda: _first(args, located) if choice.looks_at_disk(args) else None)
    return min(filter(None, found), key=lambda first: first[0], default=(0, None))[1]


def _first(args: Any, located: Located) -> tuple[int, Inherited | None] | None:
    for index, path in enumerate(located.paths):
        # The load comes next, and reports what is wrong.
        with contextlib.suppress(CheckpointError, OSError, ValueError, RecursionError):
            if path not in located.stock:
                metadata = manifest.read(path / names.MANIFEST, pieces=False).metadata
                return index, msgspec.convert(metadata, _Metadata).stock_order
            if (found := description.describe(path)).fault is None:
                return index, of_stock(args, found)
    return None


def recorded(order: Inherited | None) -> dict[str, Any]:
    return {KEY: msgspec.to_builtins(order)} if order else {}


def of_stock(args: Any, found: Description) -> Inherited:
    """Where the checkpoint does not record a flag, it is taken to be as it is now."""
    assert found.layout is not None
    flags = vars(args) | found.arguments
    return Inherited(
        ranks=found.layout.data_parallel * found.layout.sharding,
        batch_size=flags["per_device_train_batch_size"],
        accumulation=flags["gradient_accumulation_steps"],
        seed=flags["seed"] % 2**32 if found.layout.world_size == 1 else None,
        workers=flags["dataloader_num_workers"] > 0,
    )


def is_proven(order: DrawnOrder, folder: Path) -> bool:
    """One stock process shuffles with numpy's global generator, from which anything else may have drawn too.

    Nothing has, if the shuffles alone lead from the seed to the saved state.
    """
    saved = values.generators(folder, 1, "cpu")
    _, key, position, *_ = order.shuffled()[1].get_state()
    return bool(saved) and np.array_equal(saved[0]["numpy"][1], key) and saved[0]["numpy"][2] == position
