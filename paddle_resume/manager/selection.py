"""This module turns a path that a user gave into the checkpoints to try: those of a run, or the one that it names."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar, cast

from paddle_resume import formats
from paddle_resume.core.info import CheckpointInfo
from paddle_resume.core.user_input import parse_path
from paddle_resume.errors import CheckpointNotFoundError, DamagedCheckpointError, UnreadableCheckpointError, listed
from paddle_resume.formats.base import Meter, silent
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.manager.manager import CheckpointManager, RotatedError
from paddle_resume.storage.base import Store
from paddle_resume.storage.folder import READER_ADVICE, FolderStore

T = TypeVar("T")


@dataclass(frozen=True)
class Selection:
    """The checkpoints that a path stands for, in the order in which they are tried."""

    manager: CheckpointManager
    candidates: list[CheckpointInfo]
    is_run: bool = True  # if not, the user named the one candidate, and no other may take its place

    def choose(self, attempt: Callable[[CheckpointInfo], T | None]) -> T | None:
        """Act as `CheckpointManager.choose` does, but pass over no checkpoint that the user named."""
        if self.is_run:
            return self.manager.choose(attempt, self.candidates)
        return self.manager.try_one(attempt, self.candidates[0])

    def newest(self, *, thorough: bool = False, listings: int = 5) -> CheckpointInfo:
        """Return the checkpoint that a resume would take. Beside a job that rotates, that may take more `listings`."""
        try:
            info = self.choose(lambda each: self.manager.verify(each, thorough=thorough))
        except RotatedError:
            if not (self.is_run and listings > 1):
                raise
            again = Selection(self.manager, self.manager.candidates(strict=False))
            return again.newest(thorough=thorough, listings=listings - 1)
        if info is None:
            raise self.manager.store.not_found()
        return info

    def find(self, *, thorough: bool = False) -> CheckpointInfo:
        """Return the checkpoint that was named, whatever its state, or else the run's newest intact one."""
        return self.newest(thorough=thorough) if self.is_run else self.candidates[0]

    def open(self, *, weights_only: bool = False) -> Checkpoint:
        """Open what `find` returns. With `weights_only`, optimizer state that cannot be resumed is no error."""
        # A download reads every byte anyway, so it may as well pass over a flipped bit.
        folder = self.manager.store.open(info := self.find(thorough=self.manager.store.downloads))
        if (its_format := formats.detect(folder)) is None:
            raise DamagedCheckpointError(f"{info.fault} Pass another checkpoint.")
        return its_format.open(folder, weights_only=weights_only)


@dataclass(frozen=True, kw_only=True)
class ResumeSelection(Selection):
    """A selection from which all ranks of a job will load."""

    store: FolderStore

    @property
    def expected(self) -> CheckpointInfo | None:
        """The first candidate whose description can be read. Only the load shows whether its tensors are intact."""
        return next((info for info in self.candidates if info.identity or not info.fault), None)

    def store_of(self, info: CheckpointInfo) -> FolderStore:
        """Return the store of a candidate, which for a snapshot is not the run's."""
        return cast(FolderStore, self.manager.store_of(info))

    def resume(self, load: Callable[[CheckpointInfo], T], *, reads_all: bool) -> T | None:
        """Choose with `load`, and bring the damage notes up to date. Call on all ranks."""

        def attempt(info: CheckpointInfo) -> T:
            result = load(info)
            if reads_all:
                self.store_of(info).note_damage(info, None)
            for other, fault in self.manager.passed_over:
                self.store_of(other).note_passed_over(other, fault)
            return result

        try:
            return self.choose(attempt)
        except DamagedCheckpointError as fault:
            if self.is_run:
                raise
            advice = f'Pass another checkpoint, or {self.store.location} or "auto" to take the newest intact one.'
            raise DamagedCheckpointError(f"{fault} {advice}") from fault


def select_for_resume(
    store: FolderStore, *, weights_only: bool = False, missing_ok: bool = False, hint: Path | None = None
) -> ResumeSelection:
    """Return what to load from the store's folder, or raise an error that lists what is near it and in `hint`.

    With `missing_ok`, a folder that holds no checkpoint gives no candidate. Call on all ranks.
    """
    path, manager, parent = store.location, CheckpointManager(store), store.at(store.location.parent)
    named = parent.get(path.name, report=True)
    if named and named.format is None and isinstance(named.fault, UnreadableCheckpointError):
        raise named.fault
    if (missing_ok or not (named and named.has_manifest)) and (found := manager.candidates()):
        return ResumeSelection(manager, found, store=store)
    if not (named and named.has_manifest):
        with store.coordinator.together():
            if store.reads_own_folder:
                _check_other_folder(store, named, weights_only=weights_only, missing_ok=missing_ok, hint=hint)
    if named and (named.has_manifest or not missing_ok):
        return ResumeSelection(CheckpointManager(parent), [named], is_run=False, store=parent)
    return ResumeSelection(manager, [], store=store)


def _check_other_folder(
    store: FolderStore, named: CheckpointInfo | None, *, weights_only: bool, missing_ok: bool, hint: Path | None
) -> None:
    """Raise unless a folder that is neither a run nor a checkpoint of ours can be loaded, or may be left alone."""
    path = store.location
    if os.path.isfile(path):
        raise CheckpointNotFoundError(f"{path} is a file. {READER_ADVICE}")
    is_uncommitted = named is not None and named.format is None
    if is_uncommitted or not (named or missing_ok):
        raise CheckpointNotFoundError(f"{path} {store.explain_absence()}. {_suggest(path.parent, hint)}")
    if named and store.exists() and not (weights_only or missing_ok or formats.has_more_than_weights(path)):
        raise formats.only_weights(path)


def _suggest(*runs: Path | None) -> str:
    for run in filter(None, runs):
        if found := sorted(FolderStore(run).list_checkpoints(), key=lambda info: info.step or 0):
            names = [info.name for info in found]
            return f'{run} holds {listed(names if len(names) <= 8 else reversed(names))}; pass one of them, or "auto".'
    return 'Check the path, or pass "auto", which starts fresh when output_dir holds no checkpoint.'


def find_named(store: Store, parent: Store) -> CheckpointInfo | None:
    """Return the checkpoint at the store's location, or None if that is a run's. `parent` is the store above it."""
    named = parent.get(store.location.name)
    # A run's folder may also hold the weights of its final save_model().
    if named and not named.has_manifest and (store.list_checkpoints() or store.list_unfinished()):
        return None
    return named


def select_for_reading(store: Store, parent: Store, meter: Meter = silent) -> Selection:
    """Return what the store's location stands for to a reader, who changes nothing there."""
    if named := find_named(store, parent):
        return Selection(CheckpointManager(parent, read_only=True, meter=meter), [named], is_run=False)
    return select_run(store, meter)


def select_run(store: Store, meter: Meter = silent) -> Selection:
    manager = CheckpointManager(store, read_only=True, meter=meter)
    return Selection(manager, manager.candidates())


def get_last_checkpoint(
    folder: str | os.PathLike[str], signal_folder: object = None, uc_async_save: bool = False, *, verify: bool = False
) -> str | None:
    """Return the path of the newest intact checkpoint in a run's folder, or None if there is no checkpoint at all.

    It checks the manifest and the size of every tensor file. With `verify`, or where damage was found before, it
    checks every byte. Of a stock checkpoint, it checks that the save finished, or with `verify` that every file parses.
    `signal_folder` and `uc_async_save` are accepted as by PaddleNLP's function, and not needed.
    """
    manager = CheckpointManager(FolderStore(parse_path(folder)))
    # Scripts call this even when they are then given a path, so it must not refuse on their behalf.
    selection = Selection(manager, manager.candidates(strict=False))
    return str(selection.newest(thorough=verify).path) if selection.candidates else None
