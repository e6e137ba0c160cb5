"""This module saves and restores every random number generator that a rank trains with.

Those are Python's, numpy's, Paddle's on the CPU and on the device, and the streams of Fleet's and PaddleFleet's
trackers. After a change of layout, `resume_streams` decides which streams a rank keeps and which it derives anew.
"""

import contextlib
import ctypes
import functools
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import paddle
import xxhash
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

from paddle_resume.core import values
from paddle_resume.core.layout import Layout
from paddle_resume.distributed.fleet import ranks
from paddle_resume.log import logger
from paddle_resume.state import topology

# Scripts seed these alike on all ranks, and may rely on that to take the same branch everywhere.
OFTEN_SHARED = ("python", "numpy")

States = dict[str, Any]  # by the name of the generator
Plain = tuple[int, int, bytes]  # a Paddle generator's seed, its offset, and its CPU engine as text

_WORDS = 312  # in a std::mt19937_64, whose position follows them in memory


def mix(*parts: int | str) -> int:
    """Return a 63-bit seed that depends on all of `parts`."""
    return xxhash.xxh3_64_intdigest(" ".join(map(str, parts)).encode()) >> 1


def mix_each(*parts: int | str, last: Iterable[int]) -> list[int]:
    """Return `mix(*parts, number)` for each number in `last`, spelling out `parts` only once."""
    start = " ".join(map(str, parts))
    return [xxhash.xxh3_64_intdigest(f"{start} {number}".encode()) >> 1 for number in last]


def digest(states: object) -> int:
    """Return a hash of one or several generators' plain states."""
    return xxhash.xxh3_64_intdigest(values.encode(states, "a generator's state"))


def _device() -> tuple[str, int]:
    kind, _, index = paddle.device.get_device().partition(":")
    return kind, int(index or 0)


def _paddle_generators() -> dict[str, Any]:
    """Return Paddle's generators of the CPU and of the current device. A state fits only the kind in its name."""
    core, (kind, index) = paddle.base.core, _device()
    found = {"paddle/cpu": core.default_cpu_generator()}
    if kind == "gpu":
        found["paddle/gpu"] = core.default_cuda_generator(index)
    elif kind == "xpu":
        found["paddle/xpu"] = core.default_xpu_generator(index)
    elif kind != "cpu":
        found[f"paddle/{kind}"] = core.default_custom_device_generator(paddle.CustomPlace(kind, index))
    return found


def _paddlefleet_states() -> dict[str, Any]:
    """Return the live table of PaddleFleet's own tracker, which has one state for each stream."""
    module = sys.modules.get("paddlefleet.tensor_parallel.random")
    return getattr(getattr(module, "_CUDA_RNG_STATE_TRACKER", None), "states_", {})


def snapshot() -> Callable[[], States]:
    """Take all generators' states now, and return a function that does the slow part: making them plain values."""
    kind, index = _device()
    present, tracker = GlobalState(), get_rng_state_tracker().get_states_tracker()
    tracked = {f"tracker/{kind}/{name}": per_device[index] for name, per_device in tracker.items()}
    tracked |= {f"paddlefleet/{kind}/{name}": state for name, state in _paddlefleet_states().items()}
    return lambda: present.plain() | {name: to_plain(state) for name, state in tracked.items()}


def capture() -> States:
    """Return all generators' states as plain values."""
    return snapshot()()


def restore(states: Mapping[str, Any]) -> None:
    """Set the generators that `states` names, if this kind of device has them."""
    kind, index = _device()
    tracker = get_rng_state_tracker()
    prefix = f"tracker/{kind}/"
    tracked = {name.removeprefix(prefix): state for name, state in states.items() if name.startswith(prefix)}
    # This comes first because adding a stream seeds other generators too.
    for name in sorted(tracked.keys() - tracker.states_.keys()):
        tracker.add(name, mix("tracker", name))
    live = tracker.get_states_tracker()
    for name, state in tracked.items():
        live[name][index] = from_plain(state, live[name][index])
    tracker.set_states_tracker(live)
    for name, like in (table := _paddlefleet_states()).items():
        if saved := states.get(f"paddlefleet/{kind}/{name}"):
            table[name] = from_plain(saved, like)
    GlobalState(states).apply()


def seed_all(seed: int) -> None:
    """Seed the global generators. `paddle.seed` would reset those of the other devices too."""
    next(seed_in_turn([seed]))


def seed_in_turn(seeds: Iterable[int]) -> Iterator[None]:
    """Seed the global generators with the next of `seeds` at each iteration, looking the generators up only once."""
    generators = _paddle_generators().values()
    # The third word is there because Python and numpy would give the same stream for the same words.
    words = np.ones(3, np.int64)
    for seed in seeds:
        random.seed(seed)
        words[0], words[1] = seed & 0xFFFFFFFF, seed >> 32
        np.random.seed(words)
        for generator in generators:
            generator.manual_seed(seed)
        yield


class GlobalState:
    """This is the state of Python's, numpy's and Paddle's global generators. It is cheap to take for every batch."""

    def __init__(self, plain: Mapping[str, Any] | None = None) -> None:
        """Take the present states, except for the generators that `plain` has a state for."""
        plain = plain or {}
        self._paddle = _paddle_generators()
        self._states: States = {"python": random.getstate(), "numpy": np.random.get_state()}
        self._states |= {name: generator.get_state() for name, generator in self._paddle.items()}
        for name in self._states.keys() & plain.keys():
            self._states[name] = plain[name] if name in OFTEN_SHARED else from_plain(plain[name], self._states[name])

    def apply(self) -> None:
        """Set the generators to these states."""
        random.setstate(self._states["python"])
        state = self._states["numpy"]
        # numpy copies the key word by word, which is several times faster from a list. Only MT19937 gives a tuple.
        np.random.set_state((state[0], state[1].tolist(), *state[2:]) if isinstance(state, tuple) else state)
        for name, generator in self._paddle.items():
            generator.set_state(self._states[name])

    def plain(self) -> States:
        """Return the states as values that can be saved."""
        return self._states | {name: to_plain(self._states[name]) for name in self._paddle}

    def differing_from(self, other: "GlobalState") -> set[str]:
        """Return the names of the generators that are in another state in `other`."""
        mine, theirs = self.plain(), other.plain()
        for states in (mine, theirs):
            kind, key, *rest = states["numpy"]
            states["numpy"] = (kind, key.tobytes(), *rest)
        return {name for name in mine if mine[name] != theirs.get(name)}


@contextlib.contextmanager
def undoing_draws() -> Iterator[None]:
    """Put the global generators back as they were when the block ends."""
    outside = GlobalState()
    try:
        yield
    finally:
        outside.apply()


class PrivateGenerators:
    """Inside this context, the global generators follow a stream of their own, and training's stays as it is."""

    def __init__(self, state: GlobalState | None = None) -> None:
        self.state = state or GlobalState()

    def __enter__(self) -> None:
        self._outside = GlobalState()
        self.state.apply()

    def __exit__(self, *error: object) -> None:
        self.state = GlobalState()
        self._outside.apply()


def resume_streams(states: States, step: int, saved: Layout, layout: Layout, differed: Callable[[str], bool]) -> None:
    """Set this rank's generators after a load, deriving new streams where the saved ones do not suit it.

    `states` are this rank's own if `keeps_streams` is true, and otherwise those of rank 0. `differed` tells whether a
    generator differed between the saved ranks. Call on all ranks.
    """
    live = capture()
    # The checkpoint may lack a generator, as when the run has moved to another kind of device.
    seeds = dict.fromkeys(live.keys() - states.keys(), ranks.rank())
    if not keeps_streams(saved, layout):
        leaders = _find_leaders(live)
        seeds = {name: leader for name in live | states if (leader := leaders.get(name, ranks.rank())) or name in seeds}
    elif saved.world_size < layout.world_size:
        digests = ranks.gather({name: digest(live[name]) for name in OFTEN_SHARED})
        if ranks.rank() >= saved.world_size:
            alike = (name for name in OFTEN_SHARED if all(each[name] == digests[0][name] for each in digests))
            shared = {name for name in alike if not differed(name)}
            seeds = dict.fromkeys((live.keys() | states.keys()) - shared, ranks.rank())
    restore(states | _derive(seeds, digest(states), step))


def _derive(seeds: Mapping[str, int], base: int, step: int) -> States:
    """Return a new, repeatable state for each generator in `seeds`. Ranks that pass the same number get the same."""
    states, before = {}, GlobalState()
    for name, rank in seeds.items():
        seed_all(mix(mix(base, step, rank), name))
        fresh = GlobalState().plain()
        states[name] = fresh.get(name, fresh["paddle/cpu"])
    before.apply()
    return states


def keeps_streams(saved: Layout, layout: Layout) -> bool:
    """Return True if each saved rank's streams still suit the rank of the same number."""
    return saved.rank_roles == layout.rank_roles or not (saved.splits_model or layout.splits_model)


def _find_leaders(live: States) -> dict[str, int]:
    """Return for each generator the lowest rank whose stream this rank must share, going by the script's seeds.

    Tensor parallel needs the same dropout masks on replicated activations, and different ones on split activations.
    Call on all ranks.
    """
    marks: dict[str, Any] = {name: digest(state) if name in OFTEN_SHARED else state[0] for name, state in live.items()}
    everyone = ranks.gather(marks)
    return {
        name: next(
            rank
            for rank in (range(len(everyone)) if name in OFTEN_SHARED else topology.tensor_peers())
            if everyone[rank].get(name) == mark
        )
        for name, mark in marks.items()
    }


class _StateMemory(ctypes.Structure):
    """This is the C++ layout of a generator's state in Paddle 2.

    Paddle 3 gives out the CPU's engine as text. Paddle 2 leaves it out, which would restart the CPU's stream at a
    resume. There, the engine is read from the state's memory, and saved as the same text.
    """

    _fields_ = (
        ("device", ctypes.c_int64),
        ("seed", ctypes.c_uint64),
        ("offset", ctypes.c_uint64),
        ("engine", ctypes.c_uint64 * (_WORDS + 1)),
    )


def _memory(state: Any) -> _StateMemory:
    # A pybind11 object begins with the address of its C++ value.
    return _StateMemory.from_address(ctypes.c_size_t.from_address(id(state) + object.__basicsize__).value)


def _make_state(like: Any, *values: Any) -> Any:
    """Return a generator state of the same class as `like`, made of `values`."""
    state = like.__new__(type(like))
    state.__setstate__(values)
    return state


@functools.cache
def _is_engine_readable() -> bool:
    """Return True if this build lays out a state as `_StateMemory` does. Warn once if it does not."""
    marks = (3, 0x1234_5678_9ABC_DEF0, 77)
    state = _make_state(paddle.base.core.default_cpu_generator().get_state(), *marks)
    memory = _memory(state)
    if (memory.device, memory.seed, memory.offset) == marks and memory.engine[_WORDS] == _WORDS:
        return True
    logger.warning("This build of Paddle hides its CPU generator. Draws from it will differ after a resume.")
    return False


def to_plain(state: Any) -> Plain:
    """Return a Paddle generator's state as values that can be saved."""
    # The device's number is left out: after a restart, the rank may sit on another device.
    _, seed, offset, *engine = state.__getstate__()
    if engine:
        return seed, offset, bytes(engine[0])
    return seed, offset, " ".join(map(str, _memory(state).engine)).encode() if _is_engine_readable() else b""


def from_plain(saved: Plain, like: Any) -> Any:
    """Return a state for the generator that `like` came from. Without an engine, the stream starts from the seed."""
    seed, offset, engine = saved
    device, _, _, *has_engine = like.__getstate__()
    if has_engine:
        return _make_state(like, device, seed, offset, list(engine or _seeded_engine(seed)))
    state = _make_state(like, device, seed, offset)
    if engine and _is_engine_readable():
        _memory(state).engine[:] = [int(word) for word in engine.split()]
    return state


def is_unused(state: Plain) -> bool:
    """Return True if nothing was drawn since the seeding. A GPU advances the offset, and other devices the engine."""
    seed, offset, engine = state
    return offset == 0 and engine in (b"", _seeded_engine(seed))


@functools.lru_cache
def _seeded_engine(seed: int) -> bytes:
    """Return the engine of a generator that has just been given this seed."""
    generator = paddle.base.core.Generator()
    generator.manual_seed(seed)
    return to_plain(generator.get_state())[2]
