"""This module holds `CheckpointManager`, through which the Trainer, ShardingIO, the mirror and the command decide."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from paddle_resume.core import names, order
from paddle_resume.core.history import ResumeNote
from paddle_resume.core.info import CheckpointInfo
from paddle_resume.core.user_input import Location
from paddle_resume.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    DamagedCheckpointError,
    IncompatibleCheckpointError,
    UnreadableCheckpointError,
    listed,
)
from paddle_resume.formats.base import Meter, silent
from paddle_resume.log import logger, warn_damaged
from paddle_resume.manager.retention import Retention
from paddle_resume.storage.base import Store
from paddle_resume.storage.folder import FolderStore

T = TypeVar("T")

DAMAGED = "damaged"
UNREADABLE = "cannot be read"
LATER_STEP = "a later step than the newest save"


class RotatedError(CheckpointNotFoundError):
    """A checkpoint went away while it was being read."""


def _advise(fault: UnreadableCheckpointError) -> UnreadableCheckpointError:
    return UnreadableCheckpointError(
        f"{fault} That does not prove it damaged, so no older checkpoint is taken in its place. Mend the disk or the "
        "mount and try again, move it away if it is not needed, or pass another checkpoint's path."
    )


def _warn_if_not_finite(info: CheckpointInfo, outcome: str) -> None:
    if info.non_finite:
        logger.warning(f"NOT FINITE: In {info.path}, {listed(info.non_finite)} holds NaN or infinity. {outcome}")


class CheckpointManager:
    """The manager chooses, verifies and rotates the checkpoints of one run.

    Its choice may also range over `more` stores. A manager that is `read_only` leaves no note in a damaged checkpoint.
    If the store has several ranks, call each method on all of them.
    """

    def __init__(self, store: Store, *more: Store, read_only: bool = False, meter: Meter = silent) -> None:
        self.store = store
        self.passed_over: list[tuple[CheckpointInfo, DamagedCheckpointError]] = []  # by the last `choose`
        self._more = more
        self._read_only = read_only
        self._meter = meter
        self._told_of_later = False

    def store_of(self, info: CheckpointInfo) -> Store:
        return next((store for store in self._more if info.path.parent == store.location), self.store)

    # Choosing.

    def list_checkpoints(self) -> list[CheckpointInfo]:
        """Return all checkpoints, newest first. One that a job went back to by hand counts as the newest."""
        found = self.store.list_checkpoints()
        return order.follow_note(self.store.read_resume_note(), found)

    def candidates(self, *, strict: bool = True) -> list[CheckpointInfo]:
        """Return the checkpoints in the order in which a resume tries them, and warn of all that is odd about them.

        Raise if going on from any of them could be wrong. Unless `strict`, only warn of a resume from elsewhere.
        """
        found = self.store.list_checkpoints(report=True)
        if any(isinstance(info.fault, UnreadableCheckpointError) for info in found):
            found = self.store.list_checkpoints()  # A read error may pass.
        for info in found:
            if isinstance(info.fault, IncompatibleCheckpointError):
                raise info.fault
        self._warn_of_copies(found)
        note = self.store.read_resume_note()
        found = self._without_unreadable(self._follow_note(note, self._without_abandoned(note, found), strict))
        # One whose manifest cannot be read may be the newest, and trying it first gets it reported.
        found.sort(key=lambda info: not info.has_manifest or info.sequence is not None)
        return self._finite_first(found)

    def _warn_of_copies(self, found: list[CheckpointInfo]) -> None:
        where = self.store.location
        if renamed := [info.name for info in found if info.is_renamed and not info.name.startswith(".")]:
            logger.warning(
                f"In {where}, the manifest of {listed(renamed)} is that of another step: a copy, or a mix-up."
            )
        if unordered := [info.name for info in order.find_unordered(found)]:
            logger.warning(
                f"In {where}, it is not known whether {listed(unordered[1:])} came before or after {unordered[0]}, as "
                f"with a copy from another run. {unordered[0]} is taken as the newest, and the others are never "
                "deleted. To go on from one of them, pass its path."
            )

    def _without_abandoned(self, note: ResumeNote | None, found: list[CheckpointInfo]) -> list[CheckpointInfo]:
        kept = [info for info in found if not order.is_abandoned(note, info)]
        reached = max((info.step or 0 for info in kept), default=-1)
        if abandoned := [info.name for info in found if (info.step or 0) > reached]:
            where = self.store.location
            logger.warning(f"In {where}, a rollback has abandoned {listed(abandoned)}. To overrule it, pass that path.")
        return kept

    def _follow_note(self, note: ResumeNote | None, found: list[CheckpointInfo], strict: bool) -> list[CheckpointInfo]:
        if note is None or not order.is_pending(note, found):
            return found
        what = f"The last job in {self.store.location} was told to resume from {note.path!r}, and has saved nothing."
        if any(info.key == note.source for info in found):
            if found[0].key != note.source:
                logger.warning(
                    f"{what} As it went back, {found[0].name} is passed over. To return to it, pass its path."
                )
            return order.follow_note(note, found)
        if note.is_optional:
            return found
        advice = f"Pass that path again, or delete {self.store.location / names.RESUME_NOTE} to go on without it."
        if strict:
            raise CheckpointNotFoundError(f"{what} That checkpoint is not in this folder. {advice}")
        logger.warning(f"{what} That checkpoint is not in this folder, and is passed over. {advice}")
        return found

    def _without_unreadable(self, found: list[CheckpointInfo]) -> list[CheckpointInfo]:
        """Pass over a checkpoint that cannot be read only if its step is behind that of one that can."""
        readable = [info for info in found if not isinstance(info.fault, UnreadableCheckpointError)]
        reached = next((info.step or 0 for info in readable if info.fault is None), -1)
        for info in found:
            if isinstance(info.fault, UnreadableCheckpointError):
                if (info.step or 0) > reached:
                    raise _advise(info.fault)
                logger.warning(f"{info.fault} {info.path} is passed over, and is kept.")
        return readable

    def _finite_first(self, found: list[CheckpointInfo]) -> list[CheckpointInfo]:
        if any(info.fault is None and not info.non_finite for info in found):
            for info in itertools.takewhile(lambda info: info.non_finite or not info.is_intact, found):
                _warn_if_not_finite(info, "It is passed over.")
        return sorted(found, key=lambda info: bool(info.non_finite))

    def choose(self, attempt: Callable[[CheckpointInfo], T | None], among: Sequence[CheckpointInfo]) -> T | None:
        """Return the first result of `attempt` that is not None, passing over each checkpoint in which it finds damage.

        If it finds damage and has no result, raise. Going on would start a long run afresh.
        """
        self.passed_over = []
        for info in among:
            try:
                if (result := self.try_one(attempt, info)) is not None:
                    _warn_if_not_finite(info, "No finite checkpoint is left to go back to.")
                    return result
            except DamagedCheckpointError as fault:
                warn_damaged(info.path, fault)
                self.passed_over.append((info, fault))
        if self.passed_over:
            raise DamagedCheckpointError(
                f"Every checkpoint in {self.store_of(self.passed_over[-1][0]).location} is damaged. "
                f"{' '.join(str(fault) for _, fault in self.passed_over)} "
                "Restore one from a backup, or move them away to start fresh."
            )
        return None

    def try_one(self, attempt: Callable[[CheckpointInfo], T], info: CheckpointInfo) -> T:
        """Call `attempt`, and note any damage that it finds, so that rotation no longer counts on the checkpoint.

        After a read error, there is a second attempt. If a job has rotated the checkpoint away, raise `RotatedError`.
        """
        store = self.store_of(info)
        try:
            with contextlib.suppress(UnreadableCheckpointError):
                return attempt(info)
            return attempt(info)
        except (DamagedCheckpointError, UnreadableCheckpointError, CheckpointNotFoundError) as fault:
            self.check_still_there(info)
            if isinstance(fault, UnreadableCheckpointError):
                raise _advise(fault) from fault
            if isinstance(fault, DamagedCheckpointError) and not self._read_only:
                store.note_damage(info, fault)
            raise

    def check_still_there(self, info: CheckpointInfo) -> None:
        """Raise `RotatedError` if a job has deleted or replaced the checkpoint since it was listed."""
        now = self.store_of(info).get(info.path.name)
        if now is None or (info.identity and now.identity and now.key != info.key):
            raise RotatedError(f"{info.path} was deleted while it was being read. A job may be rotating checkpoints.")

    # Verifying.

    def verify(self, info: CheckpointInfo, *, thorough: bool) -> CheckpointInfo:
        """Return the checkpoint, or raise what a resume would find wrong with it.

        Unless the check is `thorough`, tensors are read only if a load has found damage in them before.
        """
        store = self.store_of(info)
        # If the store has several disks, another one may make up for the fault of this folder.
        if info.fault and not store.has_replicas:
            raise info.fault
        if thorough or not info.is_intact:
            store.check_bytes(info, self._meter)
        return info

    def find_damage(self, info: CheckpointInfo, *, thorough: bool) -> CheckpointError | None:
        """Return what `verify` would raise about the checkpoint itself. A failure of the store is still raised."""
        try:
            self.try_one(lambda each: self.verify(each, thorough=thorough), info)
        except (DamagedCheckpointError, IncompatibleCheckpointError, UnreadableCheckpointError) as fault:
            return fault
        return None

    # Rotating.

    def plan_rotation(
        self, found: Sequence[CheckpointInfo], retention: Retention, *, just_saved: bool
    ) -> dict[Location, str]:
        """Return the reason for each of the listed checkpoints that stays, by its path. All others may go.

        Older checkpoints go only in favour of a newest one that is known to be whole. Unless that one was
        `just_saved`, it is read through first, because a flipped bit in it could otherwise cost the last good one.
        """
        reasons: dict[Location, str] = {}
        counted: dict[str, CheckpointInfo] = {}
        pinned, has_finite = set(retention.pinned), False
        for info in found:
            newest = next(iter(counted.values()), None)
            # A resume may fall back as far as the newest finite checkpoint, and will look for that one's best.
            if not has_finite and info.best:
                pinned.add(info.best)
            if reason := self._find_exemption(info, newest, must_check=not (has_finite or just_saved)):
                reasons[info.path] = reason
            else:
                # A bucket may hold two saves of one step. They stay or go together, so the finite one speaks for both.
                if info.name not in counted or counted[info.name].non_finite:
                    counted[info.name] = info
                has_finite |= not info.non_finite
        kept = replace(retention, pinned=pinned).reasons(list(counted.values()))
        return {info.path: kept[info.name] for info in found if info.name in kept} | reasons

    def _find_exemption(self, info: CheckpointInfo, newest: CheckpointInfo | None, must_check: bool) -> str | None:
        """Return why a checkpoint neither counts towards the limit nor goes, if that is so."""
        if isinstance(info.fault, UnreadableCheckpointError):
            return UNREADABLE
        if not info.is_intact:
            return DAMAGED
        if must_check and not self.store.is_whole(info):
            return "needs other nodes' folders"
        if info.is_renamed or info.is_link:
            return "a link or a copy"
        # Without a manifest, nothing proves a checkpoint whole. And the stock Trainer takes no lock.
        if newest is None and not info.has_manifest:
            return "stock, with no newer checkpoint of paddle_resume"
        if must_check and (fault := self.find_damage(info, thorough=True)):
            return UNREADABLE if isinstance(fault, UnreadableCheckpointError) else DAMAGED
        if newest and self.store.keeps_later_steps and (info.step or 0) > (newest.step or 0):
            return LATER_STEP
        if newest and not newest.has_seen(info):
            return "not known to be older than the newest"
        return None

    def delete_others(self, found: Sequence[CheckpointInfo], kept: dict[Location, str]) -> None:
        """Carry out `plan_rotation`. The oldest checkpoint goes first, so that an interruption leaves the newest."""
        for info in reversed(found):
            if info.path not in kept:
                self.store.delete(info)
                logger.info(f"Deleted {info.path}, which no retention rule keeps.")

    def rotate(self, retention: Retention) -> set[str]:
        """Delete what the retention does not keep, after a commit, and return the names of those that stay for good.

        A failure is only a warning: the save is safe.
        """
        if not (retention.deletes or self.store.keeps_later_steps):
            return set()
        try:
            found = self.list_checkpoints()
            kept = self.plan_rotation(found, retention, just_saved=True)
            if not self._told_of_later and (later := [path for path, why in kept.items() if why == LATER_STEP]):
                self._told_of_later = True
                logger.warning(f"This run has not got as far as {listed(later)}. Until it has, they are not deleted.")
            self.delete_others(found, kept)
        except (OSError, CheckpointError) as error:
            logger.warning(f"Could not delete older checkpoints in {self.store.location}: {error}")
            return set()
        return retention.settled([(info.name, kept[info.path]) for info in found if info.path in kept])


class Rotation:
    """This class rotates a job's folder after each save. It does not read again what stays for good."""

    def __init__(self, store: FolderStore) -> None:
        self._store = store.own_folder()
        self._retention, self._highest = Retention(), -1

    def rotate(self, retention: Retention, step: int) -> None:
        """Rotate after the commit of a step. Other rules, or a step that was saved before, may change what stays."""
        is_again = step <= self._highest or names.checkpoint_name(step) in self._store.unlisted
        if is_again or retention != self._retention:
            self._store.unlisted.clear()
        self._store.unlisted |= CheckpointManager(self._store).rotate(retention)
        self._retention, self._highest = retention, max(step, self._highest)
