"""This module reads prompts and answers from a JSON Lines file in UTF-8."""

from pathlib import Path

import msgspec

MAX_BYTES = 256 << 20
_FORM = 'Write each sample on one line, as {"src": "a prompt", "tgt": "its answer"}, or delete the line.'
_SAVE_AS = "Save the file as UTF-8."


class Pair(msgspec.Struct):
    """A prompt and its answer."""

    src: str
    tgt: str


def read_pairs(path: str) -> dict[int, Pair]:
    """Return the file's samples by line number. Blank lines and other keys are passed over."""
    file = Path(path).expanduser()
    try:
        with file.open("rb") as stream:
            raw = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise SystemExit(f"Cannot read the data {file}: {error.strerror}.") from error
    if len(raw) > MAX_BYTES:
        raise SystemExit(f"{file} has over {MAX_BYTES >> 20} MiB, and each rank holds all of it. Pass a part of it.")
    # Bytes are split, since str.splitlines would also split at U+2028 and its like, which a JSON string may hold.
    lines = enumerate(raw.splitlines(), 1)
    pairs = {number: pair for number, line in lines if (pair := _parse(line, f"{file}, line {number}"))}
    if not pairs:
        raise SystemExit(f"{file} holds no sample.")
    return pairs


def _parse(line: bytes, where: str) -> Pair | None:
    """Return the sample on a line, or None if the line is blank."""
    try:
        if not (text := line.decode("utf-8-sig")).strip():
            return None
        pair = msgspec.json.decode(text, type=Pair)
    except UnicodeDecodeError as error:
        raise SystemExit(f"{where}: not valid utf-8. {_SAVE_AS}") from error
    except (msgspec.DecodeError, RecursionError) as error:
        # English in UTF-16 without a BOM is valid UTF-8, with a NUL beside each letter.
        raise SystemExit(f"{where}: {error}. {_SAVE_AS if 0 in line else _FORM}") from error
    if not (pair.src.strip() and pair.tgt.strip()):
        raise SystemExit(f"{where}: the prompt or the answer is empty. {_FORM}")
    return pair
