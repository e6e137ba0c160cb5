"""Text as a dataset of byte sequences, so that no tokenizer needs downloading."""

import codecs
from pathlib import Path
from pydoc_data.topics import topics

MAX_BYTES = 64 << 20


def read_text(path: str | None) -> bytes:
    """The start of a text file as UTF-8, or else the English reference topics that ship with Python."""
    if not path:
        return "\n".join(topics[name] for name in sorted(topics)).encode()
    file = Path(path).expanduser()
    if not file.exists():
        file = Path(path.strip()).expanduser()
    try:
        with file.open("rb") as stream:
            raw = stream.read(MAX_BYTES)
    except OSError as error:
        raise SystemExit(f"Cannot read the text {file}: {error.strerror}.") from error
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = raw.decode("utf-16", errors="replace").encode() if wide else raw.removeprefix(codecs.BOM_UTF8)
    return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
