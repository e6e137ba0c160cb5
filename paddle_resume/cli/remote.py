"""Commands on a URL. They run on a temporary copy of what they need, and print the URL in its place."""

import contextlib
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from paddle_resume.cli import output
from paddle_resume.cli.output import Report
from paddle_resume.errors import CheckpointError
from paddle_resume.log import logger
from paddle_resume.mirror import download, restore
from paddle_resume.mirror.address import Address
from paddle_resume.store import names

_PATIENCE_SECONDS = 3.0
_DESCRIPTIONS = (names.MANIFEST, "trainer_state.json")


def run(name: str, command: Callable[..., Report], options: dict[str, Any]) -> Report:
    shown: dict[str, str] = {}

    def as_url(record: Any) -> bool:
        record.msg = _renamed(record.msg, shown)
        return True

    with contextlib.ExitStack() as stack:
        logger.addFilter(as_url)
        stack.callback(logger.removeFilter, as_url)
        try:
            for key, address in list(options.items()):
                if isinstance(address, Address):
                    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="paddle-resume-")))
                    options[key] = _copy(name, options, address, folder, shown)
            report = command(**options)
        except CheckpointError as error:
            raise type(error)(_renamed(str(error), shown)) from None
    lines = [_renamed(str(line), shown) for line in report.lines]
    return Report(_renamed(output.plain(report.data), shown), lines, report.status)


def _copy(name: str, options: Mapping[str, Any], address: Address, folder: Path, shown: dict[str, str]) -> Path:
    is_one = restore.names_one(address)
    shown[str(folder)] = str(address.parent if is_one else address)
    if name in ("diff", "export") or (name == "latest" and not options["quick"]):
        return restore.bring(address, folder, _PATIENCE_SECONDS, with_best=False)
    bucket, _, meant = restore.named(address, _PATIENCE_SECONDS)
    every_byte = name == "verify" or options.get("verify")
    for copy in {copy.name: copy for copy in sorted(meant, key=lambda copy: copy.sequence)}.values():
        # As on a disk, one in which a resume found damage is read through.
        if every_byte or names.DAMAGE_NOTE in copy.objects:
            download.fill(bucket, copy, folder / copy.name)
            if names.DAMAGE_NOTE in copy.objects:
                (folder / copy.name / names.DAMAGE_NOTE).touch()
        else:
            download.fill(bucket, copy, folder / copy.name, _DESCRIPTIONS.__contains__)
    return folder / meant[0].name if is_one else folder


def _renamed(value: Any, shown: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _renamed(item, shown) for key, item in value.items()}
    if isinstance(value, list):
        return [_renamed(item, shown) for item in value]
    if isinstance(value, str):
        for folder, url in shown.items():
            value = value.replace(folder, url)
    return value
