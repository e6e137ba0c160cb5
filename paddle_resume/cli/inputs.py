"""This module holds the types of the command's arguments, which take paths, sizes and words as people type them."""

import contextlib
import functools
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

import click

from paddle_resume.cli.output import Report
from paddle_resume.core.user_input import is_url, parse_path, parse_url, parse_word

_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})\s*(?:([kmgt])(i?))?(b?)")


def parse_size(text: str) -> int:
    """Return a size in bytes. As in PaddleNLP, a GB has 10**9 of them and a GiB 2**30."""
    if not (match := _SIZE.fullmatch(parse_word(text))):
        raise ValueError(f"{text!r} is not a size. Write one such as 5GB, 1.5 GB or 500MiB.")
    number, prefix, binary, _ = match.groups()
    size = int(Fraction(number) * (1024 if binary else 1000) ** (" kmgt".index(prefix or " ")))
    if size < 1:
        raise ValueError(f"{text!r} is less than one byte.")
    return size


def _folder(text: str) -> Path:
    if not text.strip() or "\0" in text:
        raise ValueError(f"{text!r} is not a path.")
    if is_url(text):
        # It may hold a password, so it is not repeated.
        raise ValueError("this must be a folder on a disk, and not a URL.")
    return parse_path(text)


def _source(text: str) -> object:
    from paddle_resume.cli.sources import Source

    return Source(parse_url(text, "The path") if is_url(text) else _folder(text))


def with_sources(command: Callable[..., Report]) -> Callable[..., Report]:
    """Wrap a command that has arguments of the type SOURCE, so that they are closed after it."""

    @functools.wraps(command)
    def run(**options: Any) -> Report:
        from paddle_resume.cli.sources import Source, run_with

        values = (each for value in options.values() for each in (value if isinstance(value, tuple) else [value]))
        return run_with([each for each in values if isinstance(each, Source)], lambda: command(**options))

    return run


def _tolerance(text: str) -> float:
    if not 0 <= (value := float(text)) < float("inf"):
        raise ValueError(f"{text!r} is not a number from 0 on.")
    return value


def _weights(text: str) -> tuple[float, ...]:
    with contextlib.suppress(ValueError):
        weights = tuple(map(float, re.split(r"\s*,\s*|\s+", text.strip().strip("[]()").strip().removesuffix(","))))
        if all(0 < weight < float("inf") for weight in weights):
            return weights
    raise ValueError(f"{text!r} is not a list of numbers above 0. Write one such as 1,2,1.")


class Word(click.Choice):  # type: ignore[type-arg]
    """This type takes one of some words, in any letter case, or a short form of one."""

    def __init__(self, *words: str, short: Mapping[str, str] | None = None) -> None:
        super().__init__(words)
        self._short = short or {}

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        word = parse_word(value)
        return super().convert(self._short.get(word, word), param, ctx)


class _Parsed(click.ParamType):  # type: ignore[type-arg]
    """This type calls a parser. Given a bare function, click would repeat the value and drop the reason."""

    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> object:
        try:
            return self._parse(str(value))
        except ValueError as error:
            self.fail(f"{str(error).removesuffix('.')}.", param, ctx)


FOLDER, SIZE, TOLERANCE = _Parsed("folder", _folder), _Parsed("size", parse_size), _Parsed("number", _tolerance)
SOURCE, WEIGHTS = _Parsed("folder or URL", _source), _Parsed("numbers", _weights)
