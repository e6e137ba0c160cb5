"""This module opens the folders and URLs that a command is given, and prints a URL in place of its temporary copy."""

import contextlib
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

from paddle_resume.cli import output
from paddle_resume.cli.output import Report
from paddle_resume.core.info import CheckpointInfo
from paddle_resume.core.user_input import Location
from paddle_resume.errors import CheckpointError
from paddle_resume.log import logger
from paddle_resume.manager.manager import CheckpointManager
from paddle_resume.manager.selection import Selection, find_named, select_for_reading
from paddle_resume.storage import open_store


class Source:
    """The folder or URL of a run, or of one checkpoint."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.store, self.parent = open_store(location), open_store(location.parent)

    @functools.cached_property
    def named(self) -> CheckpointInfo | None:
        """The checkpoint that the location names, or None if it is a run's."""
        return find_named(self.store, self.parent)

    @functools.cached_property
    def manager(self) -> CheckpointManager:
        return CheckpointManager(self.parent if self.named else self.store, read_only=True, meter=output.meter)

    def list_checkpoints(self) -> list[CheckpointInfo]:
        """Return the named checkpoint, or those of the run. Of two saves of one step, only the later one is shown."""
        found = [self.named] if self.named else self.manager.list_checkpoints()
        latest = {info.name: info for info in reversed(found)}
        return [info for info in found if latest[info.name] is info]

    def select(self) -> Selection:
        return select_for_reading(self.store, self.parent, output.meter)


def shown_path(info: CheckpointInfo) -> Location:
    """Return the path by which people know the checkpoint, without the suffix that an object store may have added."""
    return info.path.parent / info.name


def run_with(sources: Sequence[Source], command: Callable[[], Report]) -> Report:
    """Run a command, and remove the temporary copies that it made."""
    stores = [store for source in sources for store in (source.store, source.parent)]

    def show(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: show(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(show, value))
        # A path stays a path unless it changes, because a path is printed byte for byte.
        if isinstance(value, str | Location):
            text = functools.reduce(lambda text, store: store.show(text), stores, str(value))
            return value if text == str(value) else text
        return value

    def show_in_log(record: logging.LogRecord) -> bool:
        record.msg = show(record.msg)
        return True

    with contextlib.ExitStack() as stack:
        for store in stores:
            stack.callback(store.close)
        logger.addFilter(show_in_log)
        stack.callback(logger.removeFilter, show_in_log)
        try:
            data, lines, status = command()
        except CheckpointError as error:
            raise type(error)(show(str(error))) from None
        return Report(show(output.plain(data)), show(list(lines)), status)
