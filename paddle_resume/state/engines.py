"""A Paddle generator's state as plain values: its seed, its offset, and the engine that the CPU draws from.

Paddle 3 gives out the engine as text. Paddle 2 leaves it out, so that its own checkpoints restart the CPU's
stream. There we reach the engine in the state's memory, and write the same text.
"""

import ctypes
import functools
from typing import Any

import paddle

from paddle_resume.log import logger

Plain = tuple[int, int, bytes]

_WORDS = 312  # of a std::mt19937_64. Its position follows them.


class _Memory(ctypes.Structure):
    _fields_ = (
        ("device", ctypes.c_int64),
        ("seed", ctypes.c_uint64),
        ("offset", ctypes.c_uint64),
        ("engine", ctypes.c_uint64 * (_WORDS + 1)),
    )


def _memory(state: Any) -> _Memory:
    # A pybind11 object begins with the address of its C++ value.
    return _Memory.from_address(ctypes.c_size_t.from_address(id(state) + object.__basicsize__).value)


def _made(like: Any, *values: Any) -> Any:
    state = like.__new__(type(like))
    state.__setstate__(values)
    return state


@functools.cache
def _is_within_reach() -> bool:
    """Whether this build lays a state out as we expect. Nothing is written before that is known."""
    marks = (3, 0x1234_5678_9ABC_DEF0, 77)
    state = _made(paddle.base.core.default_cpu_generator().get_state(), *marks)
    memory = _memory(state)
    if (memory.device, memory.seed, memory.offset) == marks and memory.engine[_WORDS] == _WORDS:
        return True
    logger.warning("This build of Paddle hides its CPU generator. Draws from it will differ after a resume.")
    return False


def plain(state: Any) -> Plain:
    # The device's number is left out: after a restart, the rank may sit on another card.
    _, seed, offset, *engine = state.__getstate__()
    if engine:
        return seed, offset, bytes(engine[0])
    return seed, offset, " ".join(map(str, _memory(state).engine)).encode() if _is_within_reach() else b""


def native(saved: Plain, like: Any) -> Any:
    """A state for the generator that `like` came from. Without an engine, the CPU's stream starts from the seed."""
    seed, offset, engine = saved
    device, _, _, *has_engine = like.__getstate__()
    if has_engine:
        return _made(like, device, seed, offset, list(engine or _seeded(seed)))
    state = _made(like, device, seed, offset)
    if engine and _is_within_reach():
        _memory(state).engine[:] = [int(word) for word in engine.split()]
    return state


def _seeded(seed: int) -> bytes:
    generator = paddle.base.core.Generator()
    generator.manual_seed(seed)
    return plain(generator.get_state())[2]
