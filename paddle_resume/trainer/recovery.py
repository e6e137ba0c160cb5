"""This module acts on a divergence, for --on_divergence: it stops the run, or rolls it back and skips some steps."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import msgspec

from paddle_resume.core import order
from paddle_resume.core.history import ResumeNote
from paddle_resume.core.info import IS_SNAPSHOT, ROLLBACKS, CheckpointInfo
from paddle_resume.core.manifest import now
from paddle_resume.core.rollbacks import Rollback, last_trained, skipped_in_vain, steps_to_skip
from paddle_resume.distributed.fleet import ranks
from paddle_resume.errors import (
    CheckpointError,
    DamagedCheckpointError,
    Diverged,
    IncompatibleCheckpointError,
    UnsupportedError,
)
from paddle_resume.log import logger
from paddle_resume.manager.manager import CheckpointManager
from paddle_resume.manager.selection import ResumeSelection
from paddle_resume.storage import FolderStore
from paddle_resume.trainer import flags, hosts, interruptions
from paddle_resume.trainer.divergence import IGNORE, ROLLBACK, Detector, Policy
from paddle_resume.trainer.hosts.protocols import Arguments, Trainer
from paddle_resume.trainer.resume import TrainerIO
from paddle_resume.trainer.snapshots import Snapshots


def check(args: Arguments) -> None:
    """Raise unless the ranks have the same flags about divergence, and this run can follow them. Call on all ranks."""
    policy, *others = set(ranks.gathered(lambda: Policy.from_flags(args)))
    if others:
        raise CheckpointError("The ranks disagree on --on_divergence or its settings. Give all of them the same.")
    if policy.on_divergence == ROLLBACK:
        _check_can_skip(args, "--on_divergence rollback")
        if args.ignore_save_lr_and_optim:
            raise CheckpointError(
                "--on_divergence rollback needs whole checkpoints. Leave out --ignore_save_lr_and_optim."
            )
        if not flags.saves(args) or args.save_total_limit == 1:
            logger.warning(
                "A rollback may need an older checkpoint than this run keeps, and the run then stops. Set "
                "--save_steps, and a --save_total_limit of 2 or more."
            )


def _check_can_skip(args: Arguments, what: str) -> None:
    if not hasattr(args, hosts.SKIP_FLAG):
        adapter = hosts.of(args)
        raise UnsupportedError(
            f"{what} needs --{hosts.SKIP_FLAG}, which {adapter.name} {adapter.tested} lacks. Use a later host. On "
            "this one, a run can only stop at a divergence."
        )


def _describe(event: Rollback) -> str:
    return f"The run diverged at step {event.step}: {event.reason}."


class Recovery:
    """This keeps the rollbacks of one train(), and answers each divergence. Call every method on all ranks.

    `settle` waits for the saves in flight. `restore` puts the running loop back to the first intact candidate.
    """

    def __init__(
        self,
        trainer: Trainer,
        io: TrainerIO,
        run: FolderStore,
        snapshots: Snapshots,
        settle: Callable[[], None],
        restore: Callable[[ResumeSelection], None],
    ) -> None:
        self._trainer, self._io, self._run, self._snapshots = trainer, io, run, snapshots
        self._settle, self._restore = settle, restore
        self._policy = Policy.from_flags(trainer.args)
        self._detector = Detector(trainer, self._policy, io.has_finite_weights)
        self._typed_skips = getattr(trainer.args, hosts.SKIP_FLAG, None)
        self._rollbacks: tuple[Rollback, ...] = ()
        self._origin: tuple[CheckpointInfo, FolderStore] | None = None  # the first checkpoint that was loaded

    @property
    def may_roll_back(self) -> bool:
        return self._policy.on_divergence == ROLLBACK

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the loss within the block. Afterwards, the flags are again as the user gave them."""
        try:
            with contextlib.nullcontext() if self._policy.on_divergence == IGNORE else self._detector.watching():
                yield
        finally:
            if self._rollbacks:
                setattr(self._trainer.args, hosts.SKIP_FLAG, self._typed_skips)

    # Saving and resuming.

    def capture(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the values and the metadata to save."""
        return self._detector.capture(), {ROLLBACKS: msgspec.to_builtins(self._rollbacks)} if self._rollbacks else {}

    def resume(self, source: ResumeSelection, extra: Mapping[str, Any]) -> None:
        """Go on from the first candidate of `source`, which has been loaded, and skip what its rollbacks skip."""
        info = source.candidates[0]
        if IS_SNAPSHOT not in info.metadata:
            self._origin = self._origin or (info, source.store_of(info))
        if self._policy.on_divergence != IGNORE:
            self._detector.restore(extra)
        rollbacks = info.rollbacks
        # The checkpoint's own folder may be another than the run's.
        for store in (source.store, self._run):
            with contextlib.suppress(CheckpointError):  # a run that depends on a bad note has failed before this
                rollbacks = tuple(dict.fromkeys(rollbacks + order.rollbacks_for(store.read_resume_note(), info)))
        if rollbacks or self._rollbacks:
            _check_can_skip(self._trainer.args, f"{info.path} comes from a run that was rolled back. It")
            skips = [*(self._typed_skips or ()), *([each.first, each.last] for each in rollbacks)]
            setattr(self._trainer.args, hosts.SKIP_FLAG, skips or None)
            if ranks.rank() == 0 and rollbacks != self._rollbacks:
                logger.info("\n  ".join(["This run's rollbacks:", *map(str, rollbacks)]))
        self._rollbacks = rollbacks

    # After each step.

    def check_step(self) -> bool:
        """Judge the step that has just ended. Return True if the run was rolled back, and raise if it must stop."""
        if self._policy.on_divergence == IGNORE:
            return False
        state, skips = self._trainer.state, getattr(self._trainer.args, hosts.SKIP_FLAG, None) or ()
        if not (divergence := self._detector.judge(is_last=state.global_step >= last_trained(state.max_steps, skips))):
            return False
        self._settle()
        culprit = state.global_step
        for _ in range(divergence.steps_back):
            culprit = max(last_trained(culprit - 1, skips), 1)
        first, last = steps_to_skip(culprit, self._rollbacks, self._policy.rollback_margin, self._policy.spike_window)
        wanted, good = Rollback(state.global_step, divergence.reason, first, last), self._find_good(culprit)
        if objection := self._find_objection(culprit, wanted):
            self._stop(wanted, good, objection)
        self._roll_back(wanted, good)
        return True

    def _find_objection(self, culprit: int, wanted: Rollback) -> str | None:
        """Return why the run must stop, and not roll back, with the way out."""
        most, advice = self._policy.max_rollbacks, "Mend the data or lower the learning rate"
        if not self.may_roll_back:
            return "To skip such steps and go on, pass --on_divergence rollback."
        if len(self._rollbacks) >= most:
            return f"It has had its {most} rollback(s). {advice}, or raise --max_rollbacks."
        # Such a run would count as finished, although its weights may be ruined.
        if wanted.last >= self._trainer.state.max_steps and skipped_in_vain(culprit, self._rollbacks):
            return f"The last rollback did not help, and another would skip the rest of the run. {advice}."
        return None

    def _roll_back(self, wanted: Rollback, good: ResumeSelection) -> None:
        """Go back to before the steps to skip. If no intact checkpoint is that old, go to the oldest, and skip less."""
        earlier = self._rollbacks
        while good.candidates:
            first = max(wanted.first, min(info.last_step_begun for info in good.candidates) + 1)
            rollback = msgspec.structs.replace(wanted, first=first)
            before = replace(good, candidates=[info for info in good.candidates if info.last_step_begun < first])
            self._record((*earlier, rollback), before)
            if ranks.rank() == 0:
                logger.warning(
                    f"ROLLBACK {len(earlier) + 1} of at most {self._policy.max_rollbacks}. {_describe(rollback)} Going "
                    f"back to step {before.candidates[0].step}, and skipping {rollback.skipped}."
                )
            try:
                self._restore(before)
                return
            except DamagedCheckpointError:
                good = replace(good, candidates=[info for info in good.candidates if info.last_step_begun >= first])
            except IncompatibleCheckpointError as error:
                raise CheckpointError(
                    "The rollback is recorded, but needs a new process, since this one cannot undo all that it has "
                    f'done. Start the same command again, with "auto". The cause: {error}'
                ) from error
        self._stop(wanted, good, "Mend the data or lower the learning rate, and keep more checkpoints.")

    def _find_good(self, culprit: int) -> ResumeSelection:
        """Return the finite checkpoints and snapshots of this run from before the step `culprit`, newest first."""
        run, found = self._run, ResumeSelection(CheckpointManager(self._run), [], store=self._run)
        if flags.saves(self._trainer.args):
            # The folder may also hold another run, or a branch that this one has left.
            history = self._io.store_at(run.location).history
            own = [info for info in found.manager.list_checkpoints() if history.descends_from(info.lineage)]
            found = self._snapshots.offer(replace(found, candidates=own))
        candidates, stores = list(found.candidates), [found.store_of(info) for info in found.candidates]
        if self._origin and all(info.key != self._origin[0].key for info in candidates):
            origin, store = self._origin
            if (still := store.get(origin.path.name)) and still.key == origin.key:
                candidates, stores = [*candidates, still], [*stores, store]
        good = [
            info for info in candidates if info.is_intact and not info.non_finite and info.last_step_begun < culprit
        ]
        return ResumeSelection(CheckpointManager(run, *stores), good, store=run)

    def _record(self, rollbacks: tuple[Rollback, ...], before: ResumeSelection) -> None:
        """Make the decision durable, in one write to each disk, before anything else changes."""
        self._rollbacks = rollbacks
        base = next((info for info in before.candidates if IS_SNAPSHOT not in info.metadata), None)
        is_elsewhere = base is not None and before.store_of(base).location != self._run.location
        store = self._io.store_at(self._run.location)
        store.start_from(store.history)
        key, path = (base.key, str(base.path)) if base else ("", "")
        note = ResumeNote(store.history, now(), key, path, is_optional=not is_elsewhere, rollbacks=rollbacks)
        store.write_resume_note(note)
        self._snapshots.committed(-1 if base is None or is_elsewhere else base.step or 0)

    def _stop(self, event: Rollback, good: ResumeSelection, advice: str) -> NoReturn:
        last = next((str(info.path) for info in good.candidates if IS_SNAPSHOT not in info.metadata), None)
        where = f"The last good checkpoint is {last}." if last else "There is no good checkpoint to go back to."
        message = f"{_describe(event)} {where} {advice} Exit status {Diverged.STATUS}."
        logger.error(message)
        interruptions.prepare_exit()
        raise Diverged(event.step, last, message)
