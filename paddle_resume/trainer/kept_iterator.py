"""An evaluation iterator that a script keeps, so that each evaluation reads on where the last one stopped.

PaddleNLP's pretraining scripts make it at their first evaluation, and hold it in `trainer.eval_dataloader`.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import msgspec

from paddle_resume.data.samplers import has_length
from paddle_resume.distributed import ranks
from paddle_resume.errors import DamagedCheckpointError
from paddle_resume.log import logger

_NAME = "trainer/kept_iterator"
_COUNT = "_batches_evaluated"  # on the iterator itself, so that a new one starts at 0


class _Place(msgspec.Struct):
    batches: Annotated[int, msgspec.Meta(ge=0, le=2**62)]  # that evaluations took while train() ran
    samples: int | None  # in the dataset, if it has a length
    batch_size: int  # of all ranks together


def _kept(trainer: Any) -> Iterator[Any] | None:
    """Only one over eval_dataset can be made again. With --distributed_dataloader, some ranks have no dataset."""
    kept = vars(trainer).get("eval_dataloader")
    dataset = getattr(kept, "_dataset", getattr(kept, "dataset", None))
    is_known = dataset is not None and (trainer.eval_dataset is None or trainer.eval_dataset is dataset)
    return kept if is_known and isinstance(kept, Iterator) else None


def _place(trainer: Any, batches: int) -> _Place:
    args, dataset = trainer.args, trainer.eval_dataset
    samples = len(dataset) if has_length(dataset) else None
    return _Place(batches, samples, args.per_device_eval_batch_size * args.dataset_world_size)


def count_batch(trainer: Any) -> None:
    if (kept := _kept(trainer)) is not None and kept is trainer.callback_handler.eval_dataloader:
        setattr(kept, _COUNT, getattr(kept, _COUNT, 0) + 1)


def capture(trainer: Any) -> dict[str, Any]:
    kept = _kept(trainer)
    return {} if kept is None else {_NAME: msgspec.to_builtins(_place(trainer, getattr(kept, _COUNT, 0)))}


def restore(trainer: Any, extra: Mapping[str, Any]) -> None:
    """Collective. It may draw random numbers."""
    if (batches := ranks.from_first(lambda: _saved_batches(trainer, extra))) is None:
        return
    if vars(trainer).get("eval_dataloader") is None:
        trainer.eval_dataloader = iter(trainer.get_eval_dataloader(trainer.eval_dataset))
    if (kept := _kept(trainer)) is not None:
        done = getattr(kept, _COUNT, 0)
        setattr(kept, _COUNT, done + sum(1 for _ in itertools.islice(kept, max(batches - done, 0))))


def _saved_batches(trainer: Any, extra: Mapping[str, Any]) -> int | None:
    if _NAME not in extra or trainer.eval_dataset is None:
        return None
    try:
        saved = msgspec.convert(extra[_NAME], _Place)
    except msgspec.ValidationError as error:
        raise DamagedCheckpointError(f"The saved place of the evaluation is not valid: {error}.") from error
    if saved == _place(trainer, saved.batches):
        return saved.batches
    logger.info("The evaluation's dataset or batch size has changed, so it starts from its first batch again.")
    return None
