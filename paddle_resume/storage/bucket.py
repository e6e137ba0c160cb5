"""This module makes the requests to an S3 server. Every failure becomes a `MirrorError` without credentials."""

import functools
import hashlib
import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

from paddle_resume import installed
from paddle_resume.core.user_input import Url, stays_inside
from paddle_resume.errors import MirrorError
from paddle_resume.log import logger
from paddle_resume.redaction import HIDDEN, is_secret, redact_text

T = TypeVar("T")

# Only a write that a store has stopped taking is slower than this. The client has no time limit for that case.
_LEAST_BYTES_PER_SECOND, _LEAST_SECONDS = 100_000, 300
_WRONG_SETTINGS = ("PermissionError", "ValueError", "NoCredentialsError", "PartialCredentialsError", "ProfileNotFound")
_SETTINGS = ("AWS_", "FSSPEC_S3_")  # the environment variables that the client reads
_IN_HEADERS = re.compile(r"(?<=Credential=)\S+|(?<=Signature=)\S+")
_AMAZON = (".amazonaws.com", ".amazonaws.com.cn", ".api.aws")
_ARCHIVES = ("GLACIER", "DEEP_ARCHIVE")  # storage classes
_PART_BYTES = 50 << 20  # s3fs sends a file of two or more parts as a multipart upload
_PART_ATTEMPTS = 5


class Missing(MirrorError):
    """The store answered, and has no such object or bucket."""


class Archived(MirrorError):
    """The store has the object, but will not serve it until somebody restores it."""


class Object(NamedTuple):
    size: int
    tag: str  # changes with the content
    in_archive: bool = False  # this stays set while a restored copy can be read


class Bucket:
    """A run's folder in a store. Names are relative to it. A request that fails is repeated for `patience` seconds."""

    def __init__(self, address: Url, patience: float = 0) -> None:
        self.address = address
        self._patience = patience
        try:
            import fsspec

            kind = fsspec.get_filesystem_class("s3")
        except ImportError as error:
            raise MirrorError(f"{address} needs s3fs. Run {installed.command('s3')}.") from error
        _reset_fsspec_in_forks()
        # At DEBUG these loggers print each request's headers. A script that wants that must set their level itself.
        for chatty in map(logging.getLogger, ("botocore", "aiobotocore")):
            if chatty.level == logging.NOTSET:
                chatty.setLevel(logging.WARNING)
        # botocore draws the pauses between its retries from `random`, which would shift the run's own numbers.
        config = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        config = config | {"retries": {"mode": "standard", "total_max_attempts": 1}}
        self._fs = kind(skip_instance_cache=True, use_listings_cache=False, cache_regions=False, config_kwargs=config)
        self._is_amazon: bool | None = None  # unknown until the first request
        self._own_checksums = (
            "request_checksum_calculation" in config or "AWS_REQUEST_CHECKSUM_CALCULATION" in os.environ
        )

    def _connect(self) -> None:
        """Make the client. Only it knows the endpoint, which may come from a profile."""
        client = self._fs.connect().meta
        for operation in ("UploadPart", "CompleteMultipartUpload"):
            client.events.register(f"needs-retry.s3.{operation}", _pause_before_retry)
        self._is_amazon = (urlsplit(client.endpoint_url).hostname or "").endswith(_AMAZON)
        # Over HTTPS, botocore wraps a body and its checksum in "aws-chunked". Other stores refuse that, or store it.
        if not (self._is_amazon or self._own_checksums):
            client.config.request_checksum_calculation = client.config.response_checksum_validation = "when_required"

    def objects(self) -> dict[str, Object]:
        """Return all objects by name, except those whose name would lead out of a folder on a disk."""
        root, name = f"{self.address.path}/", self.address.name
        # Without a prefix, s3fs asks whether an empty folder is a file, which keys for "folder/*" may not ask.
        prefix = name and f"{name}/"
        found = self._request("list", "", lambda _: self._fs.find(self.address.parent.path, prefix=prefix, detail=True))
        named = {path.removeprefix(root): info for path, info in found.items() if path.startswith(root)}
        return {
            name: Object(info["size"], info.get("ETag", ""), info.get("StorageClass") in _ARCHIVES)
            for name, info in named.items()
            if stays_inside(name)
        }

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        return bytes(self._request("read", name, lambda path: self._fs.cat_file(path, start=start, end=end)))

    def write(self, name: str, data: bytes) -> None:
        self._request("write", name, lambda path: self._fs.pipe_file(path, data, timeout=_limit(len(data))))

    def get(self, name: str, file: Path) -> None:
        # A disk that cannot take the file must not look like a store that lacks it.
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
        self._request("download", name, lambda path: self._fs.get_file(path, str(file)))

    def put(self, file: Path, name: str) -> None:
        limit = _limit(file.stat().st_size)
        self._request(
            "write", name, lambda path: self._fs.put_file(str(file), path, chunksize=_PART_BYTES, timeout=limit)
        )

    def matches(self, file: Path, name: str, found: Object) -> bool:
        """Return True if the listed object has the file's bytes. It is read back only if nothing else proves that."""
        if found.size != file.stat().st_size:
            return False
        # Amazon has checked each request against its checksum. Encryption, for one, makes a tag that is no MD5.
        if self._is_amazon or found.tag.strip('"').lower() == _usual_tag(file):
            return True
        parts = zip(range(0, found.size, _PART_BYTES), _parts(file), strict=False)
        return all(self.read(name, start, start + len(part)) == part for start, part in parts)

    def delete(self, name: str) -> None:
        # `rm` would take the name for a pattern, and would not report an object that it failed to delete.
        self._request("delete", name, self._fs.rm_file)

    def _request(self, verb: str, name: str, call: Callable[[str], T]) -> T:
        address, pause = self.address / name if name else self.address, 0.1
        deadline = None
        while True:
            try:
                if self._is_amazon is None:
                    self._connect()
                return call(address.path)
            except Exception as error:  # botocore, aiohttp and s3fs have no error in common
                kind, cause = type(error), self._without_credentials(f"{type(error).__name__}: {error}")
                answer = getattr(error.__cause__, "response", None)
            # Raising outside the handler keeps the original error, and its credentials, out of tracebacks.
            message = f"Cannot {verb} {address}: {cause.rstrip(' .:')}."
            if issubclass(kind, FileNotFoundError):
                raise Missing(message)
            if isinstance(answer, dict) and answer.get("Error", {}).get("Code") == "InvalidObjectState":
                raise Archived(f"Cannot {verb} {address}, which is archived. Restore its folder in the store first.")
            deadline = deadline or time.monotonic() + self._patience
            if kind.__name__ in _WRONG_SETTINGS or time.monotonic() >= deadline:
                raise MirrorError(message)
            if pause == 0.1:
                logger.warning(f"{message} Trying again for {self._patience:g} s.")
            time.sleep(max(min(pause, deadline - time.monotonic()), 0))
            pause *= 2

    def _without_credentials(self, text: str) -> str:
        """Hide the keys in `text`. A server may quote a refused request, and the client quotes the endpoint."""
        signer = getattr(getattr(self._fs, "_s3", None), "_request_signer", None)
        # Not through the public properties, which would refresh temporary keys.
        held: dict[str, Any] = getattr(getattr(signer, "_credentials", None), "__dict__", {})
        secrets = [value for name, value in held.items() if is_secret(name, value)]
        secrets += [
            value for name, value in os.environ.items() if name.startswith(_SETTINGS) and is_secret(name, value)
        ]
        text = _IN_HEADERS.sub(HIDDEN, redact_text(text))
        for secret in sorted((each.strip() for each in secrets if isinstance(each, str)), key=len, reverse=True):
            text = text.replace(secret, HIDDEN) if secret else text
        return text


@functools.cache
def _reset_fsspec_in_forks() -> None:
    """Let a loader's worker start its own fsspec thread. A fork does not copy ours, so it would hang."""
    import fsspec.asyn

    os.register_at_fork(after_in_child=fsspec.asyn.reset_lock)


def _pause_before_retry(attempts: int, response: tuple[Any, dict[str, Any]] | None, **_: object) -> float | None:
    """Tell botocore when to repeat a request of a multipart upload. One that fails for good costs the whole file."""
    status = response[1]["ResponseMetadata"]["HTTPStatusCode"] if response else None
    may_pass = status is None or status == 429 or status >= 500
    return 0.1 * 2.0**attempts if may_pass and attempts < _PART_ATTEMPTS else None


def _parts(file: Path) -> Iterator[bytes]:
    with file.open("rb") as source:
        yield from iter(lambda: source.read(_PART_BYTES), b"")


def _usual_tag(file: Path) -> str:
    """Return the ETag that S3 gives the file: its MD5, or after a multipart upload the MD5 of its parts' MD5s."""
    md5 = functools.partial(hashlib.md5, usedforsecurity=False)
    if file.stat().st_size < 2 * _PART_BYTES:
        return md5(file.read_bytes()).hexdigest()
    digests = [md5(part).digest() for part in _parts(file)]
    return f"{md5(b''.join(digests)).hexdigest()}-{len(digests)}"


def _limit(size: int) -> float:
    return _LEAST_SECONDS + size / _LEAST_BYTES_PER_SECOND
