"""This module holds `CheckpointManager`, through which the Trainer, ShardingIO, the mirror and the command decide."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from paddle_resume.core.info import CheckpointInfo
from paddle_resume.core.user_input import Location
from paddle_resume.errors import CheckpointError, DamagedCheckpointError, IncompatibleCheckpointError, listed
from paddle_resume.formats.base import Meter, silent
from paddle_resume.log import logger, warn_damaged
from paddle_resume.manager.retention import Retention
from paddle_resume.storage.base import Store

T = TypeVar("T")

DAMAGED = "damaged"
LATER_STEP = "a later step than the newest save"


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

    def candidates(self) -> list[CheckpointInfo]:
        """Return the checkpoints in the order in which a resume tries them. The list is empty only if there is none."""
        found = self.store.list_checkpoints(report=True)
        for info in found:
            if isinstance(info.fault, IncompatibleCheckpointError):
                raise info.fault
        if renamed := [info.name for info in found if info.is_renamed and not info.name.startswith(".")]:
            where = self.store.location
            logger.warning(
                f"In {where}, the manifest of {listed(renamed)} is that of another step: a copy, or a mix-up."
            )
        # One whose manifest cannot be read may be the newest, and trying it first gets it reported.
        return sorted(found, key=lambda info: not info.has_manifest or info.sequence is not None)

    def choose(self, attempt: Callable[[CheckpointInfo], T | None], among: Sequence[CheckpointInfo]) -> T | None:
        """Return the first result of `attempt` that is not None, passing over each checkpoint in which it finds damage.

        If it finds damage and has no result, raise. Going on would start a long run afresh.
        """
        self.passed_over = []
        for info in among:
            try:
                if (result := self.try_one(attempt, info)) is not None:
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
        """Call `attempt`, and note any damage that it finds, so that rotation no longer counts on the checkpoint."""
        try:
            return attempt(info)
        except DamagedCheckpointError as fault:
            if not self._read_only:
                self.store_of(info).note_damage(info, fault)
            raise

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
            self.verify(info, thorough=thorough)
        except (DamagedCheckpointError, IncompatibleCheckpointError) as fault:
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
        pinned = set(retention.pinned)
        for info in found:
            newest = next(iter(counted.values()), None)
            # A resume may fall back as far as the newest counted checkpoint, and will look for that one's best.
            if newest is None and info.best:
                pinned.add(info.best)
            if reason := self._find_exemption(info, newest, just_saved):
                reasons[info.path] = reason
            else:
                counted.setdefault(info.name, info)
        kept = replace(retention, pinned=pinned).reasons(list(counted.values()))
        return {info.path: kept[info.name] for info in found if info.name in kept} | reasons

    def _find_exemption(self, info: CheckpointInfo, newest: CheckpointInfo | None, just_saved: bool) -> str | None:
        """Return why a checkpoint neither counts towards the limit nor goes, if that is so."""
        must_check = newest is None and not just_saved
        if not info.is_intact:
            return DAMAGED
        if must_check and not self.store.is_whole(info):
            return "needs other nodes' folders"
        if info.is_renamed or info.is_link:
            return "a link or a copy"
        # Without a manifest, nothing proves a checkpoint whole. And the stock Trainer takes no lock.
        if newest is None and not info.has_manifest:
            return "stock, with no newer checkpoint of paddle_resume"
        if must_check and self.find_damage(info, thorough=True):
            return DAMAGED
        if newest and self.store.keeps_later_steps and (info.step or 0) > (newest.step or 0):
            return LATER_STEP
        return None

    def delete_others(self, found: Sequence[CheckpointInfo], kept: dict[Location, str]) -> None:
        """Carry out `plan_rotation`. The oldest checkpoint goes first, so that an interruption leaves the newest."""
        for info in reversed(found):
            if info.path not in kept:
                self.store.delete(info)
                logger.info(f"Deleted {info.path}, which no retention rule keeps.")

    def rotate(self, retention: Retention) -> None:
        """Delete what the retention does not keep, after a commit. A failure is only a warning: the save is safe."""
        if not (retention.deletes or self.store.keeps_later_steps):
            return
        try:
            found = self.store.list_checkpoints()
            kept = self.plan_rotation(found, retention, just_saved=True)
            if not self._told_of_later and (later := [path for path, why in kept.items() if why == LATER_STEP]):
                self._told_of_later = True
                logger.warning(f"This run has not got as far as {listed(later)}. Until it has, they are not deleted.")
            self.delete_others(found, kept)
        except (OSError, CheckpointError) as error:
            logger.warning(f"Could not delete older checkpoints in {self.store.location}: {error}")
