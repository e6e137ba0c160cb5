"""This module saves and restores the state that a script's own objects keep beside the host's loop.

Those are its callbacks, its subclass of Trainer, its criterion, and an evaluation iterator that it holds on to.
"""

import contextlib
import copy
import inspect
import itertools
from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated, Any, NamedTuple

import msgspec
import paddle

from paddle_resume import lineage
from paddle_resume.data.samplers import has_length
from paddle_resume.distributed.fleet import ranks
from paddle_resume.errors import DamagedCheckpointError, listed
from paddle_resume.log import logger
from paddle_resume.state.objects import has_state
from paddle_resume.trainer.hosts.protocols import Trainer

EPOCH_EVENTS = ("on_epoch_begin", "on_epoch_end")
_PREFIX, _EPOCH_COUNTERS, _KEPT_ITERATOR = "callback/", "trainer/epoch_counters", "trainer/kept_iterator"
_WITHIN_COPY = ("on_save", "on_log", "on_step_begin", "on_load_data_end", "on_substep_end")
_STOPPER, _PATIENCE = "EarlyStoppingCallback", "early_stopping_patience_counter"
_EVALUATED = "_batches_evaluated"  # an attribute of the kept iterator, so that a new one starts at 0

_Numbers = dict[tuple[str, str], int | None]  # by the names of the callback and of its attribute


class ScriptState:
    """This captures and restores the script's objects that have state, and the counters of its epoch callbacks.

    A counter is a whole number that a callback changes in an epoch event, such as the epoch that it passes to a
    stream. The stock Trainer counts these up again as it replays a stream's epochs, but our resume replays none.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._counters: set[tuple[str, str]] = set()
        self._at_epoch_begin: _Numbers = {}
        self._at_start: _Numbers = {}  # each counter before its first change in this process

    def capture(self) -> dict[str, Any]:
        """Return the values to save."""
        values = {name: accessor.get() for name, accessor in _accessors(self._trainer).items()}
        if (kept := _kept_iterator(self._trainer)) is not None:
            values[_KEPT_ITERATOR] = msgspec.to_builtins(_evaluation_place(self._trainer, getattr(kept, _EVALUATED, 0)))
        moments = {"at_begin": self._at_epoch_begin, "at_save": self._numbers()}
        counters = {at: {key: each[key] for key in each if key in self._counters} for at, each in moments.items()}
        return values | {_EPOCH_COUNTERS: counters}

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Restore all but the kept iterator, which draws random numbers. This may be called again."""
        for name, accessor in _accessors(self._trainer).items():
            if name in saved:
                # A callback may keep what it is given and change it, and we may restore it a second time.
                accessor.set(copy.deepcopy(saved[name]))
        self.restore_counters(saved, "at_save")

    def restore_counters(self, saved: Mapping[str, Any], moment: str) -> None:
        """Set the counters as they were "at_save", or "at_begin" of the saved epoch."""
        if (counters := saved.get(_EPOCH_COUNTERS)) is None:
            return
        owners, present = self._epoch_callbacks(), self._numbers()
        self._counters, self._at_epoch_begin = set(counters["at_save"]), counters["at_begin"]
        for (name, attribute), value in (self._at_start | counters[moment]).items():
            if (name, attribute) in present or (name in owners and not hasattr(owners[name], attribute)):
                setattr(owners[name], attribute, value)

    @contextlib.contextmanager
    def watching_counters(self, event: str) -> Iterator[None]:
        """Take each whole number that changes during an epoch event for a counter."""
        before = self._numbers()
        yield
        changed = [key for key, value in self._numbers().items() if before.get(key) != value]
        # A rollback may go back to a checkpoint that does not know of a counter yet.
        self._at_start |= {key: before.get(key) for key in changed if key not in self._counters}
        self._counters.update(changed)
        if event == "on_epoch_begin":
            self._at_epoch_begin = before

    def _epoch_callbacks(self) -> dict[str, Any]:
        return by_name(callbacks_taking(self._trainer, *EPOCH_EVENTS))

    def _numbers(self) -> _Numbers:
        return {
            (name, attribute): value
            for name, callback in self._epoch_callbacks().items()
            for attribute, value in ChainMap(vars(callback), *map(dict, map(vars, type(callback).__mro__))).items()
            if value is None or type(value) is int
        }


# Callbacks, the Trainer and the criterion.


class _Accessor(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


def callbacks_taking(trainer: Trainer, *events: str) -> list[Any]:
    """Return the callbacks that take any of these events in code that is not the host's."""
    everyone = trainer.callback_handler.callbacks
    return [each for each in everyone if any(not lineage.package_of(getattr(each, event)) for event in events)]


def may_change_optimizer(trainer: Trainer, event: str) -> bool:
    """Return True if a callback may change the optimizer's state in this event, so that a copy of it must be complete.

    Between a save and the next update, each wait costs a pause. So there a callback must mention an optimizer.
    """
    takers = callbacks_taking(trainer, event)
    if event not in _WITHIN_COPY:
        return bool(takers)
    codes = (getattr(inspect.unwrap(getattr(each, event)), "__code__", None) for each in takers)
    return any(code is None or "optim" in repr((code.co_varnames, code.co_names, code.co_consts)) for code in codes)


def by_name(callbacks: Iterable[Any]) -> dict[str, Any]:
    """Return the callbacks by class name, numbered from the second of a class on."""
    found = {}
    seen: Counter[str] = Counter()
    for callback in callbacks:
        seen[name := type(callback).__name__] += 1
        found[name if seen[name] == 1 else f"{name}#{seen[name]}"] = callback
    return found


def _accessors(trainer: Trainer) -> dict[str, _Accessor]:
    """Return a getter and a setter for each state. The Trainer's comes first, since a callback's setter may read it."""
    accessors = {}
    if lineage.is_a(trainer, "DPOTrainer", "KTOTrainer"):
        accessors["preference training"] = _preference_accessor(trainer)
    if has_state(trainer):
        accessors["trainer"] = _accessor(trainer)
    stateful = (each for each in trainer.callback_handler.callbacks if has_state(each) or lineage.is_a(each, _STOPPER))
    accessors |= {name: _accessor(callback) for name, callback in by_name(stateful).items()}
    if isinstance(criterion := trainer.criterion, paddle.nn.Layer) and criterion.state_dict():
        accessors["criterion"] = _Accessor(criterion.state_dict, criterion.set_state_dict)
    return {_PREFIX + name: accessor for name, accessor in accessors.items()}


def _accessor(owner: Any) -> _Accessor:
    if has_state(owner):
        return _Accessor(owner.state_dict, owner.load_state_dict)
    return _Accessor(lambda: getattr(owner, _PATIENCE), lambda count: setattr(owner, _PATIENCE, count))


def _preference_accessor(trainer: Any) -> _Accessor:
    """Access the count that times the updates of DPO's reference model, and the metrics of the next log line."""

    def get() -> dict[str, Any]:
        return {"train_step_count": getattr(trainer, "train_step_count", 0), "metrics": trainer._stored_metrics}

    def put(state: dict[str, Any]) -> None:
        trainer.train_step_count = state["train_step_count"]
        trainer._stored_metrics.clear()
        for kind, metrics in state["metrics"].items():
            trainer._stored_metrics[kind].update(metrics)

    return _Accessor(get, put)


def warn_unmatched(trainer: Trainer, saved: Mapping[str, Any]) -> None:
    """Warn of state that only this run or only the checkpoint has. A script may add or remove a callback."""
    have = {name.removeprefix(_PREFIX) for name in saved if name.startswith(_PREFIX)}
    want = {name.removeprefix(_PREFIX) for name in _accessors(trainer)}
    if new := sorted(want - have):
        logger.warning(f"The checkpoint holds no state for {listed(new)}, which will start afresh.")
    if gone := sorted(have - want):
        logger.warning(f"The checkpoint holds state for {listed(gone)}, which this run does not use.")


def patience_is_spent(trainer: Trainer) -> bool:
    """Return True if early stopping had ended the run."""
    stoppers = (each for each in trainer.callback_handler.callbacks if lineage.is_a(each, _STOPPER))
    return any(getattr(stopper, _PATIENCE) >= max(stopper.early_stopping_patience, 1) for stopper in stoppers)


def reference_model(trainer: Any) -> dict[str, Any]:
    """Return DPO's reference model by name, if training changes it. Otherwise the script provides it again."""
    if lineage.is_a(trainer, "DPOTrainer") and getattr(trainer.dpo_config, "ref_model_update_steps", 0) > 0:
        return {} if trainer.ref_model is None else {"ref_model": trainer.ref_model}
    return {}


def declared_models(trainer: Any) -> dict[str, Any]:
    """Call the Trainer's extra_models method, past any attribute that a script has given the same name."""
    return dict(type(trainer).extra_models(trainer))


# PaddleNLP's pretraining scripts keep an iterator in `trainer.eval_dataloader`, so that each evaluation reads on
# where the last one stopped.


class _EvaluationPlace(msgspec.Struct):
    batches: Annotated[int, msgspec.Meta(ge=0, le=2**62)]  # that evaluations took while train() ran
    samples: int | None  # in the dataset, if it has a length
    batch_size: int  # of all ranks together


def _kept_iterator(trainer: Trainer) -> Iterator[Any] | None:
    """Return the kept iterator if it reads eval_dataset, since no other can be made again."""
    kept = vars(trainer).get("eval_dataloader")
    dataset = getattr(kept, "_dataset", getattr(kept, "dataset", None))
    # With --distributed_dataloader, some ranks have no dataset.
    is_known = dataset is not None and (trainer.eval_dataset is None or trainer.eval_dataset is dataset)
    return kept if is_known and isinstance(kept, Iterator) else None


def _evaluation_place(trainer: Trainer, batches: int) -> _EvaluationPlace:
    args, dataset = trainer.args, trainer.eval_dataset
    samples = len(dataset) if has_length(dataset) else None
    return _EvaluationPlace(batches, samples, args.per_device_eval_batch_size * args.dataset_world_size)


def count_evaluated_batch(trainer: Trainer) -> None:
    if (kept := _kept_iterator(trainer)) is not None and kept is trainer.callback_handler.eval_dataloader:
        setattr(kept, _EVALUATED, getattr(kept, _EVALUATED, 0) + 1)


def restore_kept_iterator(trainer: Any, extra: Mapping[str, Any]) -> None:
    """Read the kept iterator forward to its saved place, which may draw random numbers. Call on all ranks."""
    batches = ranks.from_first(lambda: _saved_batches(trainer, extra))
    if getattr(_kept_iterator(trainer), _EVALUATED, 0) > (batches or 0):
        trainer.eval_dataloader = None  # it has read past that place, and cannot go back
    if batches is None:
        return
    if vars(trainer).get("eval_dataloader") is None:
        trainer.eval_dataloader = iter(trainer.get_eval_dataloader(trainer.eval_dataset))
    if (kept := _kept_iterator(trainer)) is not None:
        done = getattr(kept, _EVALUATED, 0)
        setattr(kept, _EVALUATED, done + sum(1 for _ in itertools.islice(kept, max(batches - done, 0))))


def _saved_batches(trainer: Trainer, extra: Mapping[str, Any]) -> int | None:
    if _KEPT_ITERATOR not in extra or trainer.eval_dataset is None:
        return None
    try:
        saved = msgspec.convert(extra[_KEPT_ITERATOR], _EvaluationPlace)
    except msgspec.ValidationError as error:
        raise DamagedCheckpointError(f"The saved place of the evaluation is not valid: {error}.") from error
    if saved == _evaluation_place(trainer, saved.batches):
        return saved.batches
    logger.info("The evaluation's dataset or batch size has changed, so it starts from its first batch again.")
    return None
