"""The one rule for keeping credentials out of logs and files."""

import copy
import dataclasses
import re
from argparse import Namespace
from collections.abc import Mapping
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

HIDDEN = "***"
_MAX_DEPTH = 64

_WORD_BREAK = re.compile(r"[\W_]+|(?<=[a-z0-9])(?=[A-Z])")
# A key may as well be a column of the data, as in text_key, so only these count.
_KEY_KINDS = "access|account|admin|api|app|auth|aws|client|encryption|hf|license|master|openai|private|sign(ing)?|ssh"
_SECRET_NAME = re.compile(
    rf"(^|_)(({_KEY_KINDS}|s3|secret|subscription|swanlab|wandb)_?keys?(_?id)?|(access|api|auth|hf|session)?token"
    r"|authorization|cookies?|credentials?|pass(_?phrase|wd|words?)|prox(y|ies)|pwd|secrets?(_id)?|[as]k)"
    r"(_(b64|json|pem|str|string|value)|_?\d+)?$"
)
# A secret key may hold a slash. A path may hold an @, but then no colon comes before the first slash.
_URL_USER = re.compile(r"(?<=://)([^\s\"'/:]*:[^\s\"']*|[^\s\"'/]*)(?=@)")
_URL_QUERY = re.compile(r"(?<=\?)[\w.%-]+=[^\s\"']*")


def is_secret(name: object) -> bool:
    """Return True if a flag or a variable of this name holds a credential, whatever its letter case."""
    return bool(_SECRET_NAME.search(_WORD_BREAK.sub("_", str(name)).lower()))


def redact_urls(text: str) -> str:
    """Hide the user, the password and the query of every URL in `text`."""
    return _URL_QUERY.sub(HIDDEN, _URL_USER.sub(HIDDEN, text)) if "/" in text else text


def redact(value: Any, holders: tuple[int, ...] = ()) -> Any:
    """Return `value` without credentials, and leave the original as it is.

    A secret entry of a mapping is left out, and a secret attribute of a dataclass or a namespace becomes None.
    """
    if id(value) in holders or len(holders) > _MAX_DEPTH:
        return None
    holders = (*holders, id(value))
    if type(value) is str:
        return redact_urls(value)
    if isinstance(value, PurePath):
        # A path drops one of a URL's two slashes.
        url = str(value).replace(":/", "://", 1)
        return value if redact_urls(url) == url else type(value)(redact_urls(url))
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(redact(item, holders) for item in value)
    if isinstance(value, Mapping):
        kept = {name: redact(item, holders) for name, item in value.items() if not is_secret(name)}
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
