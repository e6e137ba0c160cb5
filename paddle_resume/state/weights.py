"""This module lists weights as pieces: those of the trained model, of an extra model, and of an adapter's base."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import paddle
import xxhash

from paddle_resume.core.layout import Layout
from paddle_resume.core.pieces import EXTRA_MODEL, OWN_VALUE, Key, Place
from paddle_resume.errors import UnsupportedError, listed
from paddle_resume.log import logger
from paddle_resume.state.model import ModelState, is_parameter
from paddle_resume.state.places import Places
from paddle_resume.state.sharding import Sharding
from paddle_resume.state.tensors import LiveTensor, code_of, cpu_bytes, is_small, view_of


def locate_weight(name: str, parameter: paddle.Tensor, place: Place, sharding: Sharding) -> LiveTensor:
    """Return this rank's piece of a weight or a buffer, with the tensor that holds it. A shard may be empty."""
    tensor, member = sharding.weight(parameter)
    if not tensor._is_initialized() and tensor.size:
        raise UnsupportedError(f"{name} has no value yet. Initialise the model before saving or loading.")
    piece = place.piece("model", code_of(tensor, name), span=member.span)
    if member.span is None:
        return LiveTensor(piece, tensor, is_small(piece) or not is_parameter(tensor), not parameter.stop_gradient)
    view = view_of(tensor, member.offset, piece.stored_shape) if piece.nbytes else tensor
    return LiveTensor(piece, view, is_small(piece), not parameter.stop_gradient)


class ExtraModel:
    """An extra model is kept beside the trained one, such as DPO's reference or an average of the weights.

    Its tensors are saved with the optimizer's, so that loading or exporting the weights leaves them out.
    """

    def __init__(self, name: str, model: Any, expert_rank: int) -> None:
        """Call on all ranks."""
        self.prefix = f"{EXTRA_MODEL}{name}/"
        self.state = ModelState(model)
        self._places = Places(self.state, expert_rank)

    def listing(self, holds: Callable[[Key], bool] = lambda key: True) -> list[LiveTensor]:
        """Return the model's pieces. For a load, `holds` tells which tensors the checkpoint has."""

        def is_saved(key: Key) -> bool:
            return holds(key._replace(section="optimizer", name=self.prefix + key.name, slot=OWN_VALUE))

        found = []
        for name, tensor in self.state.tensors().items():
            place = self._places.of(name, tensor).as_saved(is_saved)
            piece = replace(place, name=self.prefix + place.name).piece("optimizer", code_of(tensor, name), OWN_VALUE)
            found.append(LiveTensor(piece, tensor, is_small(piece) or not is_parameter(tensor)))
        return found


class AdapterBase:
    """This class recognises an adapter's frozen base model by hashes, since checkpoints leave its weights out."""

    def __init__(self, model: ModelState, sharding: Sharding, places: Places) -> None:
        self._model = model
        self._sharding = sharding
        self._places = places
        self._known: dict[str, tuple[str, list[Any]]] = {}
        self._fresh: object = {}  # the last description, if all of it was hashed anew

    def describe(self) -> dict[str, list[Any]] | None:
        """Return the whole shape of each base tensor, and the label and the hash of this rank's shard of it.

        A tensor is hashed once, since it is frozen. Return None if the model is no adapter.
        """
        if not self._model.adapter_only:
            return None
        base = {name: tensor for name, tensor in self._model.tensors().items() if self._model.is_base(tensor)}
        is_fresh = not self._known
        for name in base.keys() - self._known.keys():
            place = self._places.of(name, base[name])
            piece, shard, *_ = locate_weight(name, base[name], place, self._sharding)
            hashed = xxhash.xxh3_64_intdigest(cpu_bytes(shard).data if piece.nbytes else b"")
            self._known[name] = str(piece.key), [list(piece.shape), place.shard(piece.span), hashed]
        description = dict(self._known[name] for name in base)
        self._fresh = description if is_fresh else {}
        return description

    def compare(self, saved: Any, was: Layout, layout: Layout) -> None:
        """Warn if the script has loaded another base. On another layout, `saved` describes rank 0's shards."""
        # A stock checkpoint does not describe its base, so its load passes the description that it has just made.
        if saved is not self._fresh:
            self._known.clear()
        now = self.describe()
        if isinstance(saved, dict) and now is not None:
            differing = [name for name in saved if name in now and _differs(saved[name], now[name])]
            if was == layout or was.pipeline_parallel == layout.pipeline_parallel == 1:
                differing += sorted(name for name in saved.keys() ^ now.keys() if was == layout or "@" not in name)
            if unlike := [name for name in now if name not in saved or saved[name][1] != now[name][1]]:
                logger.info(
                    f"This layout splits the base model otherwise, so {len(unlike)} tensors' bytes go unchecked."
                )
            which = f" It differs in {listed(differing)}." if differing else None
        else:
            comparable = was == layout or all(map(_has_whole_weights, (was, layout)))
            which = "" if comparable and saved != self._hash_first_rows() else None
        if which is not None:
            logger.warning(
                f"The frozen base model is not the one that this adapter was trained on.{which} "
                "The checkpoint holds only the adapter, so the script must load the same base weights."
            )

    def _hash_first_rows(self) -> str | None:
        """Return the hash that earlier releases saved, which covers the first row of each matrix."""
        if not self._model.adapter_only:
            return None
        hashed = xxhash.xxh3_64()
        for parameter in filter(self._model.is_base, self._model.tensors().values()):
            tensor, member = self._sharding.weight(parameter)
            hashed.update(cpu_bytes(tensor.detach()[: parameter.shape[-1] if member.span else 1]).data)
        return hashed.hexdigest()


def _differs(saved: list[Any], now: list[Any]) -> bool:
    """Return True if two descriptions of a tensor differ in shape, or in the hash of the same shard."""
    return bool(saved[0] != now[0] or (saved[1] == now[1] and saved[2] != now[2]))


def _has_whole_weights(layout: Layout) -> bool:
    return max(layout.tensor_parallel, layout.pipeline_parallel) == 1 and layout.sharding_stage < 3
