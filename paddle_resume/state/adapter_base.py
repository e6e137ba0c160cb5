"""Recognising the frozen base model of an adapter, which checkpoints leave out."""

from typing import Any

import xxhash

from paddle_resume.core.layout import Layout
from paddle_resume.errors import listed
from paddle_resume.log import logger
from paddle_resume.state.model import ModelState
from paddle_resume.state.places import Places
from paddle_resume.state.sharding import Sharding
from paddle_resume.state.tensors import code_of, digest, elements, host_bytes


class AdapterBase:
    def __init__(self, model: ModelState, sharding: Sharding, places: Places) -> None:
        self._model = model
        self._sharding = sharding
        self._places = places
        self._known: dict[str, tuple[str, list[Any]]] = {}

    def describe(self) -> dict[str, list[Any]] | None:
        """Return the whole shape of each base tensor, and the label and the hash of this rank's shard of it.

        A tensor is hashed once, since it is frozen.
        """
        if not self._model.adapter_only:
            return None
        base = {name: tensor for name, tensor in self._model.tensors().items() if self._model.is_base(tensor)}
        for name in base.keys() - self._known.keys():
            tensor, member = self._sharding.weight(base[name])
            place = self._places.of(name, base[name])
            piece = place.piece("model", code_of(tensor, name), span=member.span)
            shard = elements(tensor, member.offset, piece) if member.span and piece.nbytes else tensor
            hashed = digest([shard] if piece.nbytes else [])
            self._known[name] = str(piece.key), [list(piece.shape), place.shard(piece.span), hashed]
        return dict(self._known[name] for name in base)

    def compare(self, saved: Any, was: Layout, layout: Layout) -> None:
        """Warn if the script has loaded another base. On another layout, `saved` describes rank 0's shards."""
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
            which = "" if comparable and saved != self._first_rows() else None
        if which is not None:
            logger.warning(
                f"The frozen base model is not the one that this adapter was trained on.{which} "
                "The checkpoint holds only the adapter, so the script must load the same base weights."
            )

    def _first_rows(self) -> str | None:
        """Return the hash that earlier releases saved, of the first row of each matrix."""
        if not self._model.adapter_only:
            return None
        hashed = xxhash.xxh3_64()
        for parameter in filter(self._model.is_base, self._model.tensors().values()):
            tensor, member = self._sharding.weight(parameter)
            hashed.update(host_bytes(tensor.detach()[: parameter.shape[-1] if member.span else 1]).data)
        return hashed.hexdigest()


def _differs(saved: list[Any], now: list[Any]) -> bool:
    return bool(saved[0] != now[0] or (saved[1] == now[1] and saved[2] != now[2]))


def _has_whole_weights(layout: Layout) -> bool:
    return max(layout.tensor_parallel, layout.pipeline_parallel) == 1 and layout.sharding_stage < 3
