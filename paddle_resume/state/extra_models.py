"""A model that a run keeps beside the one that it trains, such as DPO's reference or an average of the weights."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from paddle_resume.core.pieces import EXTRA_MODEL, OWN_VALUE, Key
from paddle_resume.state.model import ModelState, is_parameter
from paddle_resume.state.places import Places
from paddle_resume.state.tensors import Live, code_of, is_small


class ExtraModel:
    """Its tensors are saved with the optimizer's, so that loading or exporting the weights leaves them out."""

    def __init__(self, name: str, model: Any, expert_rank: int) -> None:
        """Call on all ranks."""
        self.prefix = f"{EXTRA_MODEL}{name}/"
        self._model = ModelState(model)
        self._places = Places(self._model, expert_rank)

    def listing(self, holds: Callable[[Key], bool] = lambda key: True) -> list[Live]:
        """For a load, `holds` tells which tensors the checkpoint has."""

        def is_saved(key: Key) -> bool:
            return holds(key._replace(section="optimizer", name=self.prefix + key.name, slot=OWN_VALUE))

        found = []
        for name, tensor in self._model.tensors().items():
            place = self._places.of(name, tensor).as_saved(is_saved)
            piece = replace(place, name=self.prefix + place.name).piece("optimizer", code_of(tensor, name), OWN_VALUE)
            found.append(Live(piece, tensor, is_small(piece) or not is_parameter(tensor)))
        return found
