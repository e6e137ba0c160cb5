"""Prompts and answers from a JSON Lines file."""

import io
import json
from pathlib import Path

import msgspec

MAX_BYTES = 256 << 20
_FORM = 'Write each sample on one line, as {"src": "a prompt", "tgt": "its answer"}, or delete the line.'


class Pair(msgspec.Struct):
    src: str
    tgt: str


def read_pairs(path: str) -> dict[int, Pair]:
    """By line number. Blank lines and other keys are passed over."""
    file = Path(path).expanduser()
    try:
        with file.open("rb") as stream:
            raw = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise SystemExit(f"Cannot read the data {file}: {error.strerror}.") from error
    if len(raw) > MAX_BYTES:
        raise SystemExit(f"{file} has over {MAX_BYTES >> 20} MiB, and each rank holds all of it. Pass a part of it.")
    # Unlike str.splitlines, this leaves U+2028 and its like, which a JSON string may hold, inside their line.
    lines = enumerate(io.StringIO(_decoded(raw, file), newline=None), 1)
    pairs = {number: _pair(line, f"{file}, line {number}") for number, line in lines if line.strip()}
    if not pairs:
        raise SystemExit(f"{file} holds no sample.")
    return pairs


def _decoded(raw: bytes, file: Path) -> str:
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, errors="replace")
        number = io.StringIO(before, newline=None).read().count("\n") + 1
        raise SystemExit(f"{file}, line {number}: not valid {error.encoding}. Save the file as UTF-8.") from error


def _pair(line: str, where: str) -> Pair:
    try:
        pair = msgspec.json.decode(line, type=Pair)
    except (msgspec.DecodeError, RecursionError) as error:
        raise SystemExit(f"{where}: {error}. {_FORM}") from error
    if not (pair.src.strip() and pair.tgt.strip()):
        raise SystemExit(f"{where}: the prompt or the answer is empty. {_FORM}")
    return pair
