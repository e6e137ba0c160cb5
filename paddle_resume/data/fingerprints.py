"""This module hashes samples and batches, so that a resume can tell whether it reads what the saved run read."""

import contextlib
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import paddle
import xxhash

from paddle_resume.log import logger
from paddle_resume.state.tensors import cpu_bytes, try_encode

UNKNOWN = 0
_DATA = (int, float, str, bytes, list, tuple, dict, np.ndarray, np.generic, paddle.Tensor)


def _summarise(value: Any) -> Any:
    """Return plain values that stand for an object which MessagePack cannot encode."""
    if isinstance(value, paddle.Tensor):
        return value.shape, xxhash.xxh3_64_intdigest(cpu_bytes(value).data)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        if array.dtype.hasobject:
            return array.tolist()
        return array.shape, xxhash.xxh3_64_intdigest(np.ascontiguousarray(array).view(np.uint8).data)
    # Other objects among its attributes, such as a tokenizer, are not part of the sample.
    attributes = getattr(value, "__dict__", {}).items()
    return type(value).__name__, {name: held for name, held in attributes if isinstance(held, _DATA)}


# The first encoder sorts sets, whose order differs between processes. The second also takes keys that are not text.
_ENCODERS = [msgspec.msgpack.Encoder(enc_hook=_summarise, order=order) for order in ("deterministic", None)]


def fingerprint(value: object) -> int:
    """Return a hash of nested values that is the same in every process, or UNKNOWN."""
    for encoder in _ENCODERS:
        with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError, msgspec.EncodeError):
            return xxhash.xxh3_64_intdigest(encoder.encode(value))
    # This encoding is slower, and takes integers of any size.
    return xxhash.xxh3_64_intdigest(data) if (data := try_encode(value)) else UNKNOWN


def warn_unrepeatable(what: str) -> None:
    """Warn that the data named by `what` differs from what the saved run read."""
    logger.warning(
        f"DATA ORDER CHANGED: the {what} does not repeat what it gave before the checkpoint, so this epoch may "
        "lose or repeat samples. Give it the same data and a fixed seed, and keep all that it remembers in its "
        "state_dict, or try --data_resume replay. If you meant to go on with other data, "
        "begin a new run with --init_from."
    )
