"""This module notices that a run has diverged: its loss is not finite, or spikes above the recent losses."""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np
import paddle
import paddle.distributed as dist

from paddle_resume.core.user_input import parse_word
from paddle_resume.distributed.fleet import ranks
from paddle_resume.errors import CheckpointError, DamagedCheckpointError
from paddle_resume.trainer import hosts
from paddle_resume.trainer.hosts import tricks
from paddle_resume.trainer.hosts.protocols import Trainer

IGNORE, STOP, ROLLBACK = "ignore", "stop", "rollback"
_RECENT, _OVERFLOWS = "trainer/recent_losses", "trainer/overflows"  # keys on disk
_MOST_OVERFLOWS = 50  # a lower scale cannot mend the forward pass, so the scaler would skip such steps for ever
# A flat loss has next to no spread, and would make a spike of any ripple. So the spread counts as at least this much,
# and as at least this share of the mean.
_LEAST_SPREAD = 0.01
_RANGES = {"spike_window": (2, 10_000), "max_rollbacks": (0, 1000), "rollback_margin": (0, 1_000_000)}


@dataclass(frozen=True)
class Policy:
    """These are the flags that say what a divergence is, and what to do about one."""

    on_divergence: str = IGNORE
    spike_threshold: float = 10.0
    spike_window: int = 50
    max_rollbacks: int = 5
    rollback_margin: int = 0

    @classmethod
    def from_flags(cls, args: object) -> "Policy":
        flags = {name: getattr(args, name, default) for name, default in vars(cls()).items()}
        if (action := parse_word(flags["on_divergence"] or IGNORE)) not in (IGNORE, STOP, ROLLBACK):
            raise CheckpointError(f"--on_divergence must be ignore, stop or rollback, not {flags['on_divergence']!r}.")
        if not (isinstance(threshold := flags["spike_threshold"], int | float) and threshold >= 0):
            raise CheckpointError(f"--spike_threshold must be a positive number, or 0 for none, not {threshold!r}.")
        for name, (low, high) in _RANGES.items():
            if not (isinstance(flags[name], int) and low <= flags[name] <= high):
                raise CheckpointError(f"--{name} must be a whole number from {low} to {high:,}, not {flags[name]!r}.")
        flags["on_divergence"] = action
        return cls(**flags)


class Divergence(NamedTuple):
    reason: str
    steps_back: int = 0  # to the trained step that is to blame


def spike_height(loss: float, recent: "deque[float]") -> float:
    """Return by how many standard deviations a loss lies above the mean of the recent ones."""
    mean, spread = float(np.mean(recent)), float(np.std(recent))
    return (loss - mean) / max(spread, _LEAST_SPREAD * max(abs(mean), 1))


class Detector:
    """A detector judges each step by its mean loss over all ranks, so all of them reach the same verdict.

    The loss stays on the device until the place where the host would read its own, and is read there instead.
    """

    def __init__(self, trainer: Trainer, policy: Policy, has_finite_weights: Callable[[], bool]) -> None:
        self._trainer = trainer
        self._policy = policy
        self._has_finite_weights = has_finite_weights
        self._recent: deque[float] = deque(maxlen=policy.spike_window)
        self._losses: list[paddle.Tensor] = []  # of the present step's batches
        self._loss: float | None = None  # their mean, once it is read
        self._was_broken = False  # the weights were not finite before the present step
        self._overflows = 0  # steps in a row that had a bad loss, and that the scaler skipped

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Collect the losses within the block, and keep the host from raising its own error on one rank."""
        with (
            tricks.wrapped(self._trainer, "training_step", self._collect),
            tricks.instead_of_loss_check(self._trainer, self._read),
        ):
            yield

    def _collect(self, training_step: Callable[..., paddle.Tensor], *args: Any, **kwargs: Any) -> paddle.Tensor:
        loss = training_step(*args, **kwargs)
        # A pipeline returns zero for the batches that it only queues.
        if not hosts.queued(self._trainer):
            self._losses.append(loss.detach().astype("float32").sum().reshape([1]))
        return loss

    def _read(self) -> float:
        total = paddle.add_n(self._losses) if self._losses else paddle.zeros([1])
        if ranks.world_size() > 1:
            dist.all_reduce(total)
        # After an epoch with left-over batches, a step has more batches than the others, and its sum would be a spike.
        batches = max(len(self._losses), 1) * ranks.world_size()
        self._loss = loss = float(total.item()) / batches * hosts.loss_divisor(self._trainer)
        self._was_broken = not (math.isfinite(loss) or all(ranks.gather(self._has_finite_weights())))
        return loss

    def judge(self, *, is_last: bool) -> Divergence | None:
        """Return what is wrong with the step that has just ended, if anything. Call on all ranks."""
        loss = self._read() if self._loss is None else self._loss
        self._losses, self._loss = [], None
        if (reason := self._find_fault(loss)) is None:
            self._recent.append(loss)
            self._overflows = 0
            # No later loss would show what the last update has done.
            is_ruined = is_last and not all(ranks.gather(self._has_finite_weights()))
            return Divergence("the last update left the weights not finite") if is_ruined else None
        if self._was_broken:
            return Divergence(f"{reason}, since an earlier update had left the weights not finite", 1)
        # Asking the scaler waits for the device, so only a suspicious step does it.
        if not any(ranks.gather(hosts.scaler_skipped(self._trainer))):
            return Divergence(reason)
        self._overflows += 1
        if self._overflows < _MOST_OVERFLOWS:
            return None
        return Divergence(f"{reason}, and the loss scaler has skipped {self._overflows} such steps", self._overflows)

    def _find_fault(self, loss: float) -> str | None:
        threshold, window = self._policy.spike_threshold, self._policy.spike_window
        if not math.isfinite(loss):
            return f"the loss was {loss}"
        if threshold and len(self._recent) == window and (height := spike_height(loss, self._recent)) > threshold:
            return (
                f"the loss was {loss:.4g}, which is {height:.3g} standard deviations above the last {window} steps' "
                f"mean of {np.mean(self._recent):.4g}"
            )
        return None

    def capture(self) -> dict[str, Any]:
        return {_RECENT: list(self._recent), _OVERFLOWS: self._overflows} if self._recent or self._overflows else {}

    def restore(self, extra: Mapping[str, Any]) -> None:
        saved = extra.get(_RECENT, []), extra.get(_OVERFLOWS, 0)
        try:
            recent, overflows = msgspec.convert(saved, tuple[list[float], int])
        except msgspec.ValidationError as error:
            raise DamagedCheckpointError(f"The saved record of recent losses is not valid: {error}.") from error
        self._recent, self._overflows = deque(recent, maxlen=self._policy.spike_window), min(overflows, _MOST_OVERFLOWS)
