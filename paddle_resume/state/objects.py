"""This module finds the Python objects that a script's object holds, and undoes what a trial run did to them."""

import contextlib
import functools
import gc
import io
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import paddle

from paddle_resume import lineage

MAX_OBJECTS = 20_000
MAX_ITEMS = 1_024  # a container with more is data, and the search does not enter it
MAX_COPIED = 1 << 23  # items and array elements that `snapshot` copies in all

# These built-in types only hold other values.
CONTAINERS = (dict, list, tuple, deque, functools.partial, FunctionType, CellType)
_ATOMS = (type(None), bool, int, float, complex, str, bytes)
_STANDARD = sys.stdlib_module_names - {"__main__"}
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_OPAQUE = (type, io.IOBase, paddle.Tensor, paddle.nn.Layer, paddle.optimizer.Optimizer, *_GENERATORS)


def reachable(
    roots: Mapping[str, object], only: Callable[[object], bool] = lambda value: True, *, into_iterators: bool = False
) -> Iterator[tuple[str, Any]]:
    """Yield each object that the roots hold, the nearest first, with a path that is the same in every process."""
    queue = deque(roots.items())
    seen: dict[int, object] = {}
    while queue and len(seen) < MAX_OBJECTS:
        path, value = queue.popleft()
        if id(value) not in seen and only(value):
            seen[id(value)] = value
            yield path, value
            if len(queue) < MAX_OBJECTS and not _is_list_of_atoms(value):
                inside = [*held(value), *(_held_by_iterator(value) if into_iterators else ())]
                queue.extend((f"{path}.{name}", each) for name, each in inside if type(each) not in _ATOMS)


def _held_by_iterator(value: Any) -> Iterable[tuple[object, Any]]:
    """Return a generator's local variables, or what an iterator such as map() reads from."""
    is_builtin = type(value).__module__ in ("builtins", "itertools") and isinstance(value, Iterator)
    return enumerate(gc.get_referents(value)) if is_builtin else ()


def _is_list_of_atoms(value: object) -> bool:
    """Return True for a list of plain values. Only its ends are checked, since a whole corpus would take seconds."""
    return type(value) is list and len(value) > 2 and type(value[0]) in _ATOMS and type(value[-1]) in _ATOMS


def has_state(value: object) -> bool:
    """Return True if the object offers state_dict and load_state_dict."""
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def held(value: Any) -> Iterable[tuple[object, Any]]:
    """Return what `value` refers to directly, each with a name."""
    if isinstance(value, dict | list | tuple | deque):
        if len(value) > MAX_ITEMS:
            return ()
        if isinstance(value, dict):
            return [(key if type(key) in _ATOMS else at, item) for at, (key, item) in enumerate(dict.items(value))]
        return list(enumerate(value))
    if isinstance(value, functools.partial):
        return [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    if isinstance(value, MethodType | BuiltinMethodType):
        return [("self", value.__self__)]
    if isinstance(value, FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        return [*cells, ("defaults", value.__defaults__), ("module", sys.modules.get(value.__module__))]
    if isinstance(value, CellType):
        with contextlib.suppress(ValueError):  # it is empty
            return [("cell", value.cell_contents)]
    if isinstance(value, ModuleType):
        return [(name, each) for name, each in list(vars(value).items()) if is_own_generator(each)]
    return [("vars", vars(value)), ("module", sys.modules.get(type(value).__module__))] if _is_open(value) else ()


def _is_open(value: object) -> bool:
    """Return True if the search may enter the object's attributes.

    The standard library's objects stand for files, threads and connections, which cannot be put back.
    """
    is_standard = str(type(value).__module__).partition(".")[0] in _STANDARD
    if (is_standard and type(value) is not SimpleNamespace) or isinstance(value, _OPAQUE):
        return False
    return bool(type(value).__dictoffset__) and not lineage.is_a(value, "Trainer")


def is_own_generator(value: object) -> bool:
    """Return True for a random generator that a script made, and not for the global ones."""
    if not issubclass(type(value), _GENERATORS) or isinstance(value, random.SystemRandom):
        return False
    return value is not random.seed.__self__ and value is not np.random.mtrand._rand  # type: ignore[attr-defined]


def generator_state(generator: Any) -> Any:
    """Return the state of one of Python's or numpy's generators."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    is_legacy = isinstance(generator, np.random.RandomState)
    return generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def snapshot(*roots: object, only: Callable[[object], bool] = lambda value: True) -> Callable[[], None]:
    """Return a function that puts the roots, and all that they hold, back as they are now.

    A deep copy would read a memory-mapped corpus, fail on an open file, and share every closure.
    """
    steps: list[Callable[[], object]] = []
    room = MAX_COPIED
    for _, value in reachable({str(at): root for at, root in enumerate(roots)}, only):
        if is_own_generator(value):
            steps.append(functools.partial(set_generator_state, value, generator_state(value)))
        elif isinstance(value, io.IOBase):
            with contextlib.suppress(OSError, ValueError):
                steps.append(functools.partial(_seek, value, value.tell()))
        elif isinstance(value, CellType):
            with contextlib.suppress(ValueError):
                steps.append(functools.partial(setattr, value, "cell_contents", value.cell_contents))
        elif isinstance(value, dict | list | set | deque) and len(value) <= room:
            room -= len(value)
            steps.append(functools.partial(_refill, value, dict(value) if isinstance(value, dict) else list(value)))
        elif (array := _writable_array(value)) is not None and array.size <= room:
            room -= array.size
            steps.append(functools.partial(np.copyto, array, array.copy()))

    def undo() -> None:
        for step in steps:
            step()

    return undo


def _writable_array(value: Any) -> Any:
    """Return a numpy view through which the value can be put back, or None."""
    # With PyTorch installed, a stream of `datasets` keeps its epoch in a tensor.
    if type(value).__module__ == "torch" and type(value).__name__ == "Tensor" and value.ndim == 0 and value.is_cpu:
        return value.detach().numpy() if not value.is_floating_point() else None
    return value if type(value) is np.ndarray and value.flags.writeable and value.flags.owndata else None


def _seek(file: io.IOBase, position: int) -> None:
    with contextlib.suppress(OSError, ValueError):
        if not file.writable():
            file.seek(position)


def _refill(container: Any, contents: Any) -> None:
    """Put a container's earlier contents back into it."""
    # The holder of a file that has been closed since would not know to open it again.
    if any(isinstance(member, io.IOBase) and member.closed for member in _members(contents)):
        return
    # An unchanged container is left alone, since another thread may be reading it.
    if list(map(id, _members(container))) != list(map(id, _members(contents))):
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(contents)


def _members(container: Any) -> Iterable[object]:
    return [*container, *container.values()] if isinstance(container, dict) else container
