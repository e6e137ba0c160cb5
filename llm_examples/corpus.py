"""This module reads a text to train on. Its bytes are the tokens, so no tokenizer needs downloading."""

import codecs
from pathlib import Path
from pydoc_data.topics import topics

MAX_BYTES = 64 << 20


def read_text(path: str | None) -> bytes:
    """Return the start of a UTF-8 text file, or without a path the English reference topics that ship with Python."""
    if not path:
        return "\n".join(topics[name] for name in sorted(topics)).encode()
    file = Path(path).expanduser()
    if not file.exists():
        file = Path(path.strip()).expanduser()
    try:
        with file.open("rb") as stream:
            raw = stream.read(MAX_BYTES)
        # The limit may cut a character in two, which only an incremental decoder allows.
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(raw, final=len(raw) < MAX_BYTES)
    except OSError as error:
        raise SystemExit(f"Cannot read the text {file}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise SystemExit(f"{file} is not valid UTF-8. Save the file as UTF-8.") from error
    if "\0" in text[:100]:  # English in UTF-16 without a BOM is valid UTF-8, with a NUL beside each letter
        raise SystemExit(f"{file} has NUL bytes at its start. Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n").encode()
