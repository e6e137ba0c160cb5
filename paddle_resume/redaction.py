"""This module holds the one rule for keeping credentials out of logs and files."""

import copy
import dataclasses
import functools
import re
from argparse import Namespace
from collections.abc import Mapping
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

HIDDEN = "***"
_MAX_DEPTH = 64

_WORD_BREAK = re.compile(r"[\W_]+|(?<=[a-z0-9])(?=[A-Z])")
_KINDS = "access|account|admin|api|app|auth|aws|bearer|client|encryption|hf|hub|license|private|session|sign(ing)?|ssh"
_SECRET_NAME = re.compile(
    rf"passw(or)?d|pass_?phrase|secret|credential|connection_string|(^|_)({_KINDS})_?(key|token)(_|$)"
    r"|(^|_)(token|auth|authorization|cookies?|prox(y|ies)|pwd|sig|signature|[as]k)(_?\d+)?$"
)
# Any other key is a credential unless its value is a plain word, as with text_key="content".
_KEY_NAME = re.compile(r"(^|_)key(_id)?$")
_PLAIN_WORD = re.compile(r"[^\W\d]{0,24}([./][^\W\d]{1,24})*")

# A secret key may hold a slash. A path may hold an @, but then no colon comes before the first slash.
# The bounds keep a long list of URLs from taking quadratic time.
_URL_USER = re.compile(r"""(?<=://)([^\s"'/:]{0,512}:(?:(?![,;]\w+://)[^\s"]){0,512}|[^\s"'/]{0,512})(?=@)""")
_URL_QUERY = re.compile(r"""(://[^\s"'?]{0,2048}\?)(?:[\w.%-]+=[^\s"']*|[\w%-]{4,}(?![^\s"']))""")
_ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]+)(=["']?|["']\s*:\s*["'])([^\s"'&,;]+)""")


@functools.lru_cache(4096)
def _kind_of(name: str) -> tuple[bool, bool]:
    """Return whether the name is that of a credential, and whether it is that of a key. Every save asks again."""
    words = _WORD_BREAK.sub("_", name).lower()
    return bool(_SECRET_NAME.search(words)), bool(_KEY_NAME.search(words))


def is_secret(name: object, value: object = None) -> bool:
    """Return True if a flag or a variable of this name holds a credential, whatever its letter case."""
    is_credential, is_key = _kind_of(str(name))
    return is_credential or (is_key and isinstance(value, str) and not _PLAIN_WORD.fullmatch(value))


def redact_text(text: str) -> str:
    """Hide the user, the password and the query of each URL, and each value that is assigned to a secret name."""

    def assignment(match: re.Match[str]) -> str:
        return match[1] + match[2] + HIDDEN if is_secret(match[1], match[3]) else match[0]

    if ":" not in text and "=" not in text:
        return text
    return _ASSIGNMENT.sub(assignment, _URL_QUERY.sub(rf"\1{HIDDEN}", _URL_USER.sub(HIDDEN, text)))


def redact(value: Any, holders: tuple[int, ...] = ()) -> Any:
    """Return `value` without credentials, and leave the original as it is.

    A secret entry of a mapping is left out, and a secret attribute of a dataclass or a namespace becomes None.
    """
    if value is None or type(value) in (bool, int, float):
        return value
    if id(value) in holders or len(holders) > _MAX_DEPTH:
        return None
    holders = (*holders, id(value))
    if type(value) is str:
        return redact_text(value)
    if isinstance(value, PurePath):
        # A path drops one of a URL's two slashes.
        url = str(value).replace(":/", "://", 1)
        return value if redact_text(url) == url else type(value)(redact_text(url))
    if type(value) is tuple and len(value) == 2 and isinstance(value[0], str) and is_secret(*value):
        return value[0], HIDDEN  # as in a list of headers
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(redact(item, holders) for item in value)
    if isinstance(value, Mapping):
        # A key that is a URL or a path is data, and names no setting.
        items = ((name, item) for name, item in value.items() if "/" in str(name) or not is_secret(name, item))
        kept = {redact_text(name) if type(name) is str else name: redact(item, holders) for name, item in items}
        if not isinstance(value, dict):
            return kept
        clean = copy.copy(value)
        clean.clear()
        clean.update(kept)
        return clean
    if _is_record(value):
        record = copy.copy(value)
        vars(record).update(dict.fromkeys(vars(value)) | redact(vars(value), holders))
        return record
    return value


def _is_record(value: object) -> bool:
    is_dataclass = dataclasses.is_dataclass(type(value)) and hasattr(value, "__dict__")
    return is_dataclass or isinstance(value, Namespace | SimpleNamespace)
