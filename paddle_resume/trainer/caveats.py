"""This module notices state that no checkpoint restores, so that a warning can name it."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import paddle

from paddle_resume import lineage
from paddle_resume.data.fingerprints import fingerprint
from paddle_resume.errors import listed
from paddle_resume.log import warn_inexact
from paddle_resume.state import objects, optimizer_extras
from paddle_resume.state.objects import has_state
from paddle_resume.state.tensors import try_encode
from paddle_resume.state.wrappers import core_optimizers
from paddle_resume.trainer import flags, hosts
from paddle_resume.trainer.hosts.protocols import Trainer
from paddle_resume.trainer.script_state import by_name, callbacks_taking

_NAME = "trainer/caveats"
_STOPWATCH = re.compile("time|elapsed|seconds|duration")
_DETERMINISTIC = ("FLAGS_cudnn_deterministic", "FLAGS_embedding_deterministic")
_WEIGHTS_CHANGED = {
    "on_train_begin": "which the resume fired again. To change them at the first start only, look at state.global_step",
    "on_epoch_end": "after batches that made no step, and a resume does those again on the changed weights",
    "on_save": "which comes after the checkpoint's state is taken. Change them in on_step_end",
}


def _deterministic_flags_off() -> list[str]:
    with contextlib.suppress(ValueError):  # only builds for GPUs have these flags
        if paddle.device.get_device().startswith("gpu"):
            return [name for name, value in paddle.get_flags(list(_DETERMINISTIC)).items() if not value]
    return []


@functools.cache
def _script_attributes(kind: type[Any]) -> frozenset[str]:
    """Return the attributes that the script's classes among the bases of `kind` use, and no library's class does."""
    used: dict[bool, set[str]] = {True: set(), False: set()}
    for base in kind.__mro__:
        codes = (getattr(member, "__code__", None) for member in vars(base).values())
        used[lineage.is_scripts(base)].update(name for code in codes if code for name in code.co_names)
    return frozenset(used[True] - used[False])


def _unsaved(owner: Any) -> dict[str, object]:
    """Return the script's numbers, generators and transient buffers on `owner`, in a form that can be compared."""
    found: dict[str, object] = {}
    own = vars(owner)
    # An optimizer's floats are saved as hyperparameters.
    kinds = (bool, int) if isinstance(owner, paddle.optimizer.Optimizer) else (bool, int, float)
    for name in _script_attributes(owner.__class__):
        if type(value := own.get(name)) in kinds:
            if not (type(value) is float and _STOPWATCH.search(name)):
                found[name] = repr(value)
        elif objects.is_own_generator(value):
            found[name] = fingerprint(try_encode(objects.generator_state(value)))
        elif name in own.get("_non_persistable_buffer_names_set", ()) and own["_buffers"].get(name) is not None:
            found[name] = fingerprint(own["_buffers"][name]) if own["_buffers"][name]._is_initialized() else None
    return found


class Caveats:
    """This collects what a run does that a resume will not repeat. A checkpoint records it, and the resume warns."""

    def __init__(self, trainer: Trainer, hash_weights: Callable[[], list[int]]) -> None:
        self._trainer = trainer
        self._hash_weights = hash_weights
        self._causes: list[str] = []
        self._owners: dict[str, Any] = {}
        self._at_start: dict[str, object] = {}
        self._has_watched_a_save = False

    def _attributes(self) -> dict[str, object]:
        found = ((name, _unsaved(owner)) for name, owner in self._owners.items())
        return {f"{name}.{attribute}": value for name, values in found for attribute, value in values.items()}

    def start(self) -> None:
        """Note the script's unsaved attributes as training starts, so that `capture` can tell which changed."""
        trainer = self._trainer
        owners = {f"model.{name}".rstrip("."): each for name, each in trainer.model.named_sublayers("", True)}
        if not has_state(trainer):
            owners[type(trainer).__name__] = trainer
        if optimizer_extras.find_owner(trainer.optimizer) is None:
            owners |= {type(core).__name__: core for core in core_optimizers(trainer.optimizer).values()}
        self._owners = {name: owner for name, owner in owners.items() if _unsaved(owner)}
        self._at_start = self._attributes()

    def capture(self) -> dict[str, Any]:
        """Return the values to save."""
        now, causes = self._attributes(), list(self._causes)
        if changed := sorted(name for name, value in self._at_start.items() if now.get(name) != value):
            causes.append(
                f"the saved run changed {listed(changed)}, which no checkpoint holds. If training depends on that, "
                "make it a persistable buffer, or put it into the state_dict of the Trainer or the optimizer"
            )
        return {_NAME: causes}

    def _note(self, cause: str) -> None:
        if cause not in self._causes:
            self._causes.append(cause)
            warn_inexact(cause)

    @contextlib.contextmanager
    def watching_weights(self, event: str) -> Iterator[None]:
        """Hash the weights around an event, if a callback of the script takes it."""
        suspects = by_name(callbacks_taking(self._trainer, event))
        before = self._hash_weights() if suspects else None
        yield
        if suspects and self._hash_weights() != before:
            cause = f"a callback ({listed(suspects)}) changed the weights in {event}, {_WEIGHTS_CHANGED[event]}"
            (warn_inexact if event == "on_train_begin" else self._note)(cause)

    @contextlib.contextmanager
    def watching_on_save(self) -> Iterator[None]:
        """Notice a callback that changes its own state or the weights in on_save."""
        stateful = by_name(filter(has_state, callbacks_taking(self._trainer, "on_save")))
        before = {name: fingerprint(callback.state_dict()) for name, callback in stateful.items()}
        # The weights are watched at the first save only, since they may have to be copied from a device.
        with contextlib.nullcontext() if self._has_watched_a_save else self.watching_weights("on_save"):
            yield
        self._has_watched_a_save = True
        for name, callback in stateful.items():
            if fingerprint(callback.state_dict()) != before[name]:
                self._note(f"{name} changed its state in on_save, which comes after the checkpoint's state is taken")

    def warn_at_resume(self, saved: Mapping[str, Any]) -> None:
        """Warn of what the saved run recorded, and of this run's settings that keep it from being exact."""
        for cause in saved.get(_NAME, ()):
            warn_inexact("".join(filter(str.isprintable, str(cause))))
        args = self._trainer.args
        if off := _deterministic_flags_off():
            warn_inexact(f"some GPU kernels round differently in each run. For the same bits, set {listed(off)} to 1")
        is_cut_short = hosts.flag(args, "max_evaluate_steps", -1) > 0 and not flags.is_never(args.evaluation_strategy)
        if is_cut_short and not args.dataloader_num_workers:
            warn_inexact(
                "--max_evaluate_steps leaves a thread reading the evaluation's data beside training. If that data "
                "draws random numbers, set --dataloader_num_workers"
            )
