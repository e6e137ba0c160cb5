"""Every random number generator that a rank trains with, as plain values."""

import random
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import paddle
import xxhash
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

from paddle_resume.core import values
from paddle_resume.state import engines

# Scripts seed these alike on all ranks, and may rely on that to take the same branch everywhere.
OFTEN_SHARED = ("python", "numpy")
HOST = (*OFTEN_SHARED, "paddle/cpu")

States = dict[str, Any]


def mix(*parts: int | str) -> int:
    """A 63-bit seed that depends on all of `parts`."""
    return xxhash.xxh3_64_intdigest(" ".join(map(str, parts)).encode()) >> 1


def digest(states: object) -> int:
    return xxhash.xxh3_64_intdigest(values.encode(states, "a generator's state"))


def _device() -> tuple[str, int]:
    kind, _, index = paddle.device.get_device().partition(":")
    return kind, int(index or 0)


def _cpu() -> Any:
    return paddle.base.core.default_cpu_generator()


def snapshot() -> Callable[[], States]:
    """Take the states now, and leave the slow part, making them plain, to the function that is returned.

    Paddle's generators are named with the kind of device, since a state fits only that kind.
    """
    kind, index = _device()
    host = HostState()
    native = {} if kind == "cpu" else {f"paddle/{kind}": paddle.get_rng_state()[index]}
    for name, per_device in get_rng_state_tracker().get_states_tracker().items():
        native[f"tracker/{kind}/{name}"] = per_device[index]
    return lambda: host.plain() | {name: engines.plain(state) for name, state in native.items()}


def capture() -> States:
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
        live[name][index] = engines.native(state, live[name][index])
    tracker.set_states_tracker(live)

    if kind != "cpu" and f"paddle/{kind}" in states:
        per_device = paddle.get_rng_state()
        per_device[index] = engines.native(states[f"paddle/{kind}"], per_device[index])
        paddle.set_rng_state(per_device)
    HostState(states).apply()


def derive(names: Iterable[str], seed: int) -> States:
    """A new, repeatable state for each generator named."""
    states = {}
    before = HostState()
    for name in names:
        seed_host(mix(seed, name))
        fresh = HostState().plain()
        states[name] = fresh.get(name, fresh["paddle/cpu"])
    before.apply()
    return states


def seed_host(seed: int) -> None:
    """Seed the generators that data loading draws from. `paddle.seed` would reset the device's too."""
    random.seed(seed)
    # With the same words, Python and numpy would give the same stream.
    np.random.seed([seed & 0xFFFFFFFF, seed >> 32, 1])
    _cpu().manual_seed(seed)


class HostState:
    """The state of Python's, numpy's and Paddle's CPU generator, quick enough to take for every batch."""

    def __init__(self, plain: Mapping[str, Any] | None = None) -> None:
        self._states: States = dict(
            zip(HOST, (random.getstate(), np.random.get_state(), _cpu().get_state()), strict=True)
        )
        for name in HOST:
            if plain and name in plain:
                self._states[name] = (
                    plain[name] if name in OFTEN_SHARED else engines.native(plain[name], self._states[name])
                )

    def apply(self) -> None:
        random.setstate(self._states["python"])
        np.random.set_state(self._states["numpy"])
        _cpu().set_state(self._states["paddle/cpu"])

    def plain(self) -> States:
        return {**self._states, "paddle/cpu": engines.plain(self._states["paddle/cpu"])}

    def equal_to(self, other: "HostState") -> set[str]:
        """The names of the generators that are in the same state in both."""
        mine, theirs = self.plain(), other.plain()
        for states in (mine, theirs):
            kind, key, *rest = states["numpy"]
            states["numpy"] = (kind, key.tobytes(), *rest)
        return {name for name in HOST if mine[name] == theirs[name]}


class Private:
    """Inside `with`, the host's generators follow a stream of their own, and training's stays as it is."""

    def __init__(self, state: HostState | None = None) -> None:
        self.state = state or HostState()

    def __enter__(self) -> None:
        self._outside = HostState()
        self.state.apply()
        # As in a loader's worker. Otherwise a collator's paddle.bernoulli would draw from the model's generator.
        self._device = paddle.device.get_device()
        if self._device != "cpu":
            paddle.device.set_device("cpu")

    def __exit__(self, *error: object) -> None:
        if self._device != "cpu":
            paddle.device.set_device(self._device)
        self.state = HostState()
        self._outside.apply()
