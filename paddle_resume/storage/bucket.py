"""This module makes the requests to an S3 server. Every failure becomes a `MirrorError` without credentials."""

import logging
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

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


class Missing(MirrorError):
    """The store answered, and has no such object or bucket."""


class Object(NamedTuple):
    size: int
    tag: str  # changes with the content


class Bucket:
    """A run's folder in a store. Names are relative to it. A request that fails is repeated for `patience` seconds."""

    def __init__(self, address: Url, patience: float = 0) -> None:
        self.address = address
        self._patience = patience
        try:
            import fsspec

            kind = fsspec.get_filesystem_class("s3")
        except ImportError as error:
            raise MirrorError(f'{address} needs s3fs. Install it with pip install "paddle_resume[s3]".') from error
        # At DEBUG these loggers print each request's headers. A script that wants that must set their level itself.
        for chatty in map(logging.getLogger, ("botocore", "aiobotocore")):
            if chatty.level == logging.NOTSET:
                chatty.setLevel(logging.WARNING)
        # botocore draws the pauses between its retries from `random`, which would shift the run's own numbers.
        config = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        config = config | {"retries": {"mode": "standard", "total_max_attempts": 1}}
        self._fs = kind(skip_instance_cache=True, use_listings_cache=False, config_kwargs=config)

    def objects(self) -> dict[str, Object]:
        """Return all objects by name, except those whose name would lead out of a folder on a disk."""
        root = f"{self.address.path}/"
        found = self._request("list", "", lambda path: self._fs.find(path, detail=True))
        named = {path.removeprefix(root): info for path, info in found.items() if path.startswith(root)}
        return {name: Object(info["size"], info.get("ETag", "")) for name, info in named.items() if stays_inside(name)}

    def read(self, name: str) -> bytes:
        return bytes(self._request("read", name, self._fs.cat_file))

    def write(self, name: str, data: bytes) -> None:
        self._request("write", name, lambda path: self._fs.pipe_file(path, data, timeout=_limit(len(data))))

    def get(self, name: str, file: Path) -> None:
        # A disk that cannot take the file must not look like a store that lacks it.
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
        self._request("download", name, lambda path: self._fs.get_file(path, str(file)))

    def put(self, file: Path, name: str) -> None:
        limit = _limit(file.stat().st_size)
        self._request("write", name, lambda path: self._fs.put_file(str(file), path, timeout=limit))

    def delete(self, name: str) -> None:
        # `rm` would take the name for a pattern, and would not report an object that it failed to delete.
        self._request("delete", name, self._fs.rm_file)

    def _request(self, verb: str, name: str, call: Callable[[str], T]) -> T:
        address, pause = self.address / name if name else self.address, 0.1
        deadline = None
        while True:
            try:
                return call(address.path)
            except Exception as error:  # botocore, aiohttp and s3fs have no error in common
                kind, cause = type(error), self._without_credentials(f"{type(error).__name__}: {error}")
            # Raising outside the handler keeps the original error, and its credentials, out of tracebacks.
            message = f"Cannot {verb} {address}: {cause.rstrip(' .:')}."
            if issubclass(kind, FileNotFoundError):
                raise Missing(message)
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


def _limit(size: int) -> float:
    return _LEAST_SECONDS + size / _LEAST_BYTES_PER_SECOND
