"""How long work tells of its progress."""

import contextlib
from collections.abc import Callable

Advance = Callable[[int], object]
# Called with a label and the bytes to go through.
Meter = Callable[[str, int], contextlib.AbstractContextManager[Advance]]


def silent(label: str, total: int) -> contextlib.AbstractContextManager[Advance]:
    return contextlib.nullcontext(lambda count: None)
