"""This module reads words, paths and URLs as people type them. A URL may hold a password, so no error repeats one."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from paddle_resume.errors import MirrorError

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://(.*)", re.DOTALL)
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_EXAMPLE = "such as s3://bucket/run"


@dataclass(frozen=True)
class Url:
    """A folder in an object store. It has the few methods of a `Path` that name its neighbours."""

    path: str  # the bucket and the folder in it

    def __str__(self) -> str:
        return f"s3://{self.path}"

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self.path}/{name}")

    @property
    def name(self) -> str:
        """The folder's own name, which is empty for a whole bucket."""
        return self.path.rpartition("/")[2] if "/" in self.path else ""

    @property
    def parent(self) -> "Url":
        return Url(self.path.rpartition("/")[0] or self.path)


Location = Path | Url


def trim(text: str) -> str:
    """Remove the spaces, line ends and byte order marks that an editor or a shell adds to a value."""
    # In a script with Windows line ends, "$OUT/run" has its CR in the middle.
    return text.replace("\ufeff", "").replace("\r", "").strip()


def parse_word(value: object) -> str:
    """Return a flag's value trimmed and in lower case."""
    return trim(str(value)).lower()


def parse_path(path: str | os.PathLike[str]) -> Path:
    """Return the path that was meant. Stray spaces count only if the folder's name really has them."""
    text = os.fspath(path)
    return Path(os.path.expanduser(text if os.path.lexists(os.path.expanduser(text)) else trim(text)))


def parse_output_dir(text: str) -> str:
    """Return the run folder that was meant. Stray characters count only if a folder of that name holds checkpoints.

    That such a folder exists says nothing, because scripts create their output_dir as it was typed.
    """
    typed, trimmed = os.path.expanduser(text), os.path.expanduser(trim(text))
    if typed != trimmed and any(Path(typed).glob("checkpoint-*")):
        return typed
    return trimmed


def is_url(value: object) -> bool:
    return isinstance(value, str) and bool(_URL.match(trim(value)))


def stays_inside(name: str) -> bool:
    """Return True if a relative name means the same in a folder and in a store. s3fs reads a version after a "?"."""
    return name.isprintable() and not set(name) & set("\\?") and not set(name.split("/")) & {"", ".", ".."}


def parse_url(value: object, what: str) -> Url:
    """Return the folder that `value` names. Errors call the value `what`."""
    if not (isinstance(value, str) and (match := _URL.fullmatch(trim(value)))):
        raise MirrorError(f"{what} must be a URL, {_EXAMPLE}.")
    if match[1].lower() != "s3":
        raise MirrorError(
            f"{what} is not an s3:// URL. Pass one {_EXAMPLE}, and for another provider's store, set AWS_ENDPOINT_URL."
        )
    path = "/".join(filter(None, match[2].strip().split("/")))
    bucket = path.partition("/")[0]
    # A secret key may hold a slash, so the @ after it can be anywhere.
    if ":" in bucket or "@" in path or "?" in path:
        raise MirrorError(
            f"{what} is a URL with credentials, a port or options. Pass a bare one, {_EXAMPLE}, and set "
            "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL, or AWS_PROFILE."
        )
    if not (_BUCKET.fullmatch(bucket) and stays_inside(path)):
        raise MirrorError(f"{what} is a URL that does not name a bucket and a folder in it. Pass one {_EXAMPLE}.")
    return Url(path)
