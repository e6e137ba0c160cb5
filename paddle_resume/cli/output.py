"""This module prints all of the command's output, and sees to it that text from a checkpoint stays text."""

import contextlib
import dataclasses
import json
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from paddle_resume.core.user_input import Url

FINE, DAMAGED_OR_DIFFERENT, WRONG_USE, CRASHED = 0, 1, 2, 3


class Report(NamedTuple):
    """A command's result, for programs and for people."""

    data: dict[str, Any] | None
    lines: Sequence[str | os.PathLike[str]]  # a path is printed for a script to use
    status: int = FINE


def printable(text: object) -> str:
    """Escape control characters, line breaks and changes of writing direction."""
    text = str(text)
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def plain(value: Any) -> Any:
    """Return the value as strict JSON can hold it. NaN and infinity become "nan", "inf" and "-inf"."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return plain(vars(value)) if dataclasses.is_dataclass(value) and not isinstance(value, Url) else str(value)


def show(report: Report, *, as_json: bool) -> None:
    if sys.stdout is None:
        return
    if as_json and report.data is not None:
        print(json.dumps(plain(report.data), indent=2, allow_nan=False))
    for line in () if as_json else report.lines:
        if isinstance(line, os.PathLike) and not sys.stdout.isatty() and hasattr(sys.stdout, "buffer"):
            # A script needs the very bytes of the name, whatever the locale.
            sys.stdout.buffer.write(os.fsencode(line) + b"\n")
        else:
            print(printable(line))
    sys.stdout.flush()


def tell(message: str) -> None:
    if sys.stderr is not None:
        with contextlib.suppress(OSError):
            print(printable(message), file=sys.stderr, flush=True)


@contextlib.contextmanager
def meter(label: str, total: int) -> Iterator[Callable[[int], object]]:
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda count: None
        return
    from tqdm import tqdm

    with tqdm(desc=printable(label), total=total, unit="B", unit_scale=True, leave=False, file=sys.stderr) as bar:
        yield bar.update


def table(rows: Sequence[Sequence[object]], *, right: Sequence[int] = (), indent: str = "") -> list[str]:
    """Return the rows in aligned columns. The columns in `right` hold numbers."""
    cells = [["-" if cell is None else printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]

    def padded(column: int, cell: str) -> str:
        return cell.rjust(widths[column]) if column in right else cell.ljust(widths[column])

    return [(indent + "  ".join(map(padded, range(len(row)), row))).rstrip() for row in cells]


def number(value: object) -> str | None:
    return None if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.6g}"


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.5 or unit == "TB":
            break
        count /= 1000
    return f"{count:.0f} {unit}" if unit == "B" or count >= 99.95 else f"{count:.1f} {unit}"


def duration(seconds: float) -> str:
    units = (("d", 86400), ("h", 3600), ("min", 60))
    return next((f"{seconds // each:.0f} {unit}" for unit, each in units if seconds >= 2 * each), f"{seconds:.0f} s")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
