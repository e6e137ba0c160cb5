"""URLs as people type them. One that is refused may hold a password, so it is never repeated."""

import re
from dataclasses import dataclass

from paddle_resume.errors import MirrorError

_URL = re.compile(r"[\s\ufeff]*([A-Za-z][A-Za-z0-9+.-]+)://(.*)", re.DOTALL)
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_EXAMPLE = "such as s3://bucket/run"


@dataclass(frozen=True)
class Address:
    path: str  # the bucket and the folder in it

    def __str__(self) -> str:
        return f"s3://{self.path}"

    def __truediv__(self, name: str) -> "Address":
        return Address(f"{self.path}/{name}")

    @property
    def name(self) -> str:
        """Empty for a whole bucket."""
        return self.path.rpartition("/")[2] if "/" in self.path else ""

    @property
    def parent(self) -> "Address":
        return Address(self.path.rpartition("/")[0])


def is_url(value: object) -> bool:
    return isinstance(value, str) and bool(_URL.match(value))


def stays_inside(name: str) -> bool:
    """Whether a relative name means the same on a disk and in a store. s3fs reads a version after a question mark."""
    return name.isprintable() and not set(name) & set("\\?") and not set(name.split("/")) & {"", ".", ".."}


def parse(value: object, what: str) -> Address:
    if not (isinstance(value, str) and (match := _URL.fullmatch(value))):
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
    return Address(path)
