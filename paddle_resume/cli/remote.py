"""Commands on a URL. They run on a temporary copy of what they need, and print the URL in its place."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from paddle_resume.cli import output
from paddle_resume.cli.output import Report
from paddle_resume.core import names
from paddle_resume.errors import CheckpointError
from paddle_resume.formats.stock.file_names import TRAINER_STATE
from paddle_resume.log import logger
from paddle_resume.mirror import download, restore
from paddle_resume.mirror.address import Address
from paddle_resume.mirror.shelf import Shelf
from paddle_resume.offline import checking

_PATIENCE_SECONDS = 3.0
_DESCRIPTIONS = (names.MANIFEST, TRAINER_STATE)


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
                    shown[str(folder)] = str(address.parent if restore.names_one(address) else address)
                    options[key] = stack.enter_context(_stand_in(name, options, address, folder))
            report = command(**options)
        except CheckpointError as error:
            raise type(error)(_renamed(str(error), shown)) from None
    lines = [_renamed(str(line), shown) for line in report.lines]
    return Report(_renamed(output.plain(report.data), shown), lines, report.status)


@contextlib.contextmanager
def _stand_in(name: str, options: Mapping[str, Any], address: Address, folder: Path) -> Iterator[Path]:
    """A checkpoint that the command deletes in `folder` is deleted in the store."""
    if name in ("diff", "export") or (name == "latest" and not options["quick"]):
        yield restore.bring(address, folder, _PATIENCE_SECONDS, with_best=False)
        return
    bucket, _, meant = restore.named(address, _PATIENCE_SECONDS)
    oldest_first = sorted(meant, key=lambda copy: copy.sequence)
    every_byte, needs_sound_one = name == "verify" or options.get("verify"), name == "prune"
    for copy in sorted({copy.name: copy for copy in oldest_first}.values(), key=lambda copy: -copy.sequence):
        # As on a disk, one in which a resume found damage is read through.
        is_read = every_byte or needs_sound_one or names.DAMAGE_NOTE in copy.objects
        download.fill(bucket, copy, path := folder / copy.name, None if is_read else _DESCRIPTIONS)
        if names.DAMAGE_NOTE in copy.objects:
            (path / names.DAMAGE_NOTE).touch()
        needs_sound_one = needs_sound_one and not (copy.is_sound and checking.check(path).obstacle is None)
    yield folder / meant[0].name if restore.names_one(address) else folder
    if name == "prune" and options["yes"]:
        for copy in oldest_first:
            if copy.is_sound and not (folder / copy.name).exists():
                Shelf(bucket).remove(copy.address.name, copy.objects)


def _renamed(value: Any, shown: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _renamed(item, shown) for key, item in value.items()}
    if isinstance(value, list):
        return [_renamed(item, shown) for item in value]
    if isinstance(value, str):
        for folder, url in shown.items():
            value = value.replace(folder, url)
    return value
