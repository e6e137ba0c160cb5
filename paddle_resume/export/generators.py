"""The file in which the stock Trainer keeps every rank's random number generators."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paddle_resume.errors import UnsupportedError
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.formats.stock import file_names, values
from paddle_resume.offline import contents

_PREFIX = "rng/"


@dataclass(frozen=True)
class _Generator:
    """Stands in for Paddle's GeneratorState."""

    device: int
    saved: tuple[int, int, bytes]  # the seed, the offset and the engine

    def __getstate__(self) -> object:
        seed, offset, engine = self.saved
        return self.device, seed, offset, list(engine)


def write(checkpoint: Checkpoint, folder: Path, cards: int | None) -> None:
    count = checkpoint.manifest.layout.world_size
    states = [_of_rank(checkpoint, rank, cards) for rank in range(count)]
    # pickle names a class only after importing it. Protocol 3 has the name once, as two lines with no length.
    data = pickle.dumps(states[0] if count == 1 else states, protocol=3)
    data = data.replace(f"{__name__}\n{_Generator.__name__}\n".encode(), b"paddle.base.libpaddle\nGeneratorState\n", 1)
    (folder / file_names.generators(count)).write_bytes(data)


def _of_rank(checkpoint: Checkpoint, rank: int, cards: int | None) -> dict[str, Any]:
    saved = {
        name.removeprefix(_PREFIX): contents.decoded(checkpoint, piece)
        for name, piece in contents.value_pieces(checkpoint, rank).items()
        if name.startswith(_PREFIX)
    }
    own = next((name for name in saved if name.startswith("paddle/") and name != "paddle/cpu"), None)
    if own and cards is None:
        raise UnsupportedError(
            f"{checkpoint.path} was saved on {own.removeprefix('paddle/')} cards. The stock Trainer wants a generator "
            "for each card that a process can see, so pass that number with --visible-cards."
        )

    def on_each_device(name: str) -> list[_Generator]:
        # A rank draws only from its own card's generator, and may come back on another card.
        return [_Generator(device, saved[name]) for device in (range(cards) if own and cards else [-1])]

    streams = {name.split("/", 2)[2]: on_each_device(name) for name in saved if name.startswith("tracker/")}
    return {
        "python": saved["python"],
        "numpy": saved["numpy"],
        "cpu": _Generator(-1, saved["paddle/cpu"]),
        "cuda": on_each_device(own or "paddle/cpu"),
        values.TRACKER: streams,
    }
