"""This module records each step's samples and loss, so that runs can be compared."""

import json
from pathlib import Path
from typing import Any

from paddlenlp.trainer import TrainerCallback


class Journal(TrainerCallback):
    """A callback that takes the sample numbers out of each batch, and writes them and the losses to a rank's file."""

    def __init__(self, folder: str | None, rank: int) -> None:
        self.path = Path(folder, f"rank-{rank}.jsonl") if folder else None
        if self.path:
            self.path.parent.mkdir(parents=True, exist_ok=True)

    def write(self, **entry: object) -> None:
        if self.path:
            with self.path.open("a") as file:
                print(json.dumps(entry), file=file)

    def on_load_data_end(self, args: Any, state: Any, control: Any, inputs: dict[str, Any], **kwargs: Any) -> None:
        self.write(step=state.global_step + 1, samples=inputs.pop("sample").tolist())

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if "loss" in logs:
            self.write(step=state.global_step, loss=logs["loss"])
