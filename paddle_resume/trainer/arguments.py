"""This module declares the flags that paddle_resume adds, and checks their values."""

import contextlib
import inspect
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import paddle_resume
from paddle_resume import lineage, watchdog
from paddle_resume.core.user_input import parse_word
from paddle_resume.data.cursor import DataResume
from paddle_resume.distributed.fleet import ranks
from paddle_resume.engine.saving import DEFAULT_TIMEOUT
from paddle_resume.errors import CheckpointError
from paddle_resume.log import logger
from paddle_resume.redaction import redact
from paddle_resume.trainer import flags, hosts, mirroring
from paddle_resume.trainer.divergence import Policy
from paddle_resume.trainer.hosts.protocols import Arguments

_ASYNC = "use_async_save"
_GLOBAL_BATCH, _NOT_SET = "global_batch_size", -1
# Ranks that differ only along these read the same samples.
_SHARING = ("tensor_parallel_degree", "pipeline_parallel_degree", "sep_parallel_degree", "context_parallel_degree")
_LENIENT = ("ignore_data_skip", "ignore_unmatched_tensors")
_PUT_FIRST = "ResumeArguments must come before TrainingArguments among the bases of one dataclass"


@dataclass
class ResumeArguments:
    """This dataclass adds our flags. Put it before a TrainingArguments class among the bases of a dataclass."""

    checkpoint_timeout: float = field(
        default=DEFAULT_TIMEOUT,
        metadata={"help": "Seconds that a save may take, up to its commit, before every rank raises an error."},
    )
    save_on_signal: bool = field(
        default=False, metadata={"help": "On SIGTERM, SIGUSR1 or a first Ctrl-C, save and exit with status 75."}
    )
    save_minutes: float = field(default=0.0, metadata={"help": "Also save once the last save is so many minutes old."})
    time_limit_minutes: float = field(
        default=0.0, metadata={"help": "Save and exit with status 75 before the script has run for so many minutes."}
    )
    save_keep_every: int = field(
        default=0, metadata={"help": "Keep for good every checkpoint whose step is a multiple of this."}
    )
    save_keep_best: int = field(
        default=0, metadata={"help": "Keep this many checkpoints with the best --metric_for_best_model."}
    )
    global_batch_size: int = field(
        default=_NOT_SET,
        metadata={"help": "Samples in one optimizer step. Sets --gradient_accumulation_steps for the ranks at hand."},
    )
    checkpoint_mirror: str = field(
        default="", metadata={"help": "A URL such as s3://bucket/run. Checkpoints go there too, and resume from it."}
    )
    checkpoint_mirror_timeout: float = field(
        default=mirroring.DEFAULT_TIMEOUT,
        metadata={"help": "Seconds that the end of training waits for the last upload."},
    )
    ignore_unmatched_tensors: bool = field(
        default=False,
        metadata={"help": "Resume although the model has tensors that the checkpoint lacks, or the other way round."},
    )
    data_resume: str = field(
        default=DataResume.AUTO.value,
        metadata={
            "help": "How a dataset gets back to its place. auto: by its state, which is checked, or else by a replay. "
            "replay: always by a replay. state: by its state, unchecked."
        },
    )
    snapshot_dir: str = field(
        default="",
        metadata={"help": "A folder on each node, such as /dev/shm, for snapshots that survive a crash of the job."},
    )
    snapshot_steps: int = field(default=0, metadata={"help": "Steps between snapshots. By default, every step."})
    on_divergence: str = field(
        default=Policy.on_divergence,
        metadata={
            "help": "What to do if the loss is not finite, or spikes. ignore: leave it to the host. stop: exit with "
            "status 65. rollback: go back to the last good checkpoint, and skip the offending steps."
        },
    )
    spike_threshold: float = field(
        default=Policy.spike_threshold,
        metadata={"help": "A loss so many standard deviations above the recent mean is a spike. With 0, none is."},
    )
    spike_window: int = field(default=Policy.spike_window, metadata={"help": "So many steps' losses count as recent."})
    max_rollbacks: int = field(
        default=Policy.max_rollbacks, metadata={"help": "After so many rollbacks in a run, a divergence stops it."}
    )
    rollback_margin: int = field(
        default=Policy.rollback_margin,
        metadata={"help": "A rollback also skips so many steps before and after the offending one."},
    )
    hang_timeout: float = field(
        default=0.0, metadata={"help": "A rank that makes no progress for so many seconds prints its stacks and exits."}
    )
    init_from: str = field(
        default="", metadata={"help": "Begin a new run with the weights and the optimizer's state of this checkpoint."}
    )
    allow_grown_tensors: bool = field(
        default=False,
        metadata={"help": "Load tensors that have grown along one axis, as for a larger vocabulary."},
    )

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if lineage.ancestor(cls, "TrainingArguments") and "__repr__" not in vars(cls):
            # The one that @dataclass would generate shows credentials.
            cls.__repr__ = ResumeArguments.__str__  # type: ignore[assignment,method-assign]
        # PaddleNLP 2.8 lacks this flag. As a field of ResumeArguments, it would override a script's own default.
        if lineage.ancestor(cls, "TrainingArguments") and not hasattr(cls, _ASYNC):
            cls.__annotations__ = cls.__annotations__ | {_ASYNC: bool}
            setattr(cls, _ASYNC, False)

    def __post_init__(self) -> None:
        mirroring.parse_flags(self)
        flags.snapshot_flags(self)
        data_resume(self)
        Policy.from_flags(self)
        hang_timeout(self)
        hosts.trim_output_dir(self)
        # Before the rest, because the host hands the accumulation to Fleet.
        _set_accumulation(self)
        if rest := getattr(super(), "__post_init__", None):
            rest()

    def __str__(self) -> str:
        return super(ResumeArguments, redact(self)).__str__()

    def to_dict(self) -> Any:
        """Return the arguments as the reporters record them, without credentials."""
        return super(ResumeArguments, redact(self)).to_dict()  # type: ignore[misc]

    def print_config(self, args: Any = None, key: str = "") -> None:
        super(ResumeArguments, redact(self)).print_config(redact(args), key)  # type: ignore[misc]


def __getattr__(name: str) -> Any:
    """Let pickle find TrainingArguments here, where the training_args.bin of earlier checkpoints looks for it."""
    if name != "TrainingArguments":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return paddle_resume.TrainingArguments


def data_resume(args: object) -> DataResume:
    """Return the value of --data_resume."""
    value = getattr(args, "data_resume", None) or DataResume.AUTO.value
    try:
        return DataResume(parse_word(value))
    except ValueError:
        raise CheckpointError(f"--data_resume must be auto, replay or state, not {value!r}.") from None


def checkpoint_timeout(args: Arguments) -> float:
    return getattr(args, "checkpoint_timeout", DEFAULT_TIMEOUT)


def hang_timeout(args: object) -> float:
    """Return the value of --hang_timeout."""
    value = getattr(args, "hang_timeout", 0)
    if not (isinstance(value, int | float) and 0 <= value <= watchdog.MOST_SECONDS):
        raise CheckpointError(
            f"--hang_timeout must be a number of seconds up to {watchdog.MOST_SECONDS:,}, or 0 for none, not {value!r}."
        )
    return value


def fit_options(args: Arguments) -> dict[str, Any]:
    """Return the arguments of `ShardingIO.load` that say how far the model may differ from the checkpoint's."""
    return {
        "strict": not getattr(args, "ignore_unmatched_tensors", False),
        "allow_grown": bool(getattr(args, "allow_grown_tensors", False)),
    }


@contextlib.contextmanager
def exact_resume(args: Arguments) -> Iterator[None]:
    """Within the block, turn off the flags that let a resume differ from the saved run. They are for a job's start."""
    given = {name: vars(args)[name] for name in _LENIENT if name in vars(args)}
    vars(args).update(dict.fromkeys(given, False))
    try:
        yield
    finally:
        vars(args).update(given)


def check_interruptions(args: Arguments) -> None:
    """Check the flags that ask for a save on a signal or by the clock."""
    for flag in ("save_minutes", "time_limit_minutes"):
        value = getattr(args, flag, 0)
        if not (isinstance(value, int | float) and 0 <= value < math.inf):
            raise CheckpointError(f"--{flag} must be a positive number of minutes, or 0 for none, not {value!r}.")
    stopper = next((flag for flag in ("save_on_signal", "time_limit_minutes") if getattr(args, flag, 0)), None)
    if stopper and args.ignore_save_lr_and_optim:
        raise CheckpointError(
            f"--{stopper} would stop at a checkpoint that cannot be resumed. Leave out --ignore_save_lr_and_optim."
        )


def _set_accumulation(args: Any) -> None:
    """Set --gradient_accumulation_steps so that the ranks at hand make --global_batch_size."""
    if not _has_global_batch(args):
        return
    if not hasattr(args, "per_device_train_batch_size"):
        raise CheckpointError(f"--global_batch_size has no effect on a {type(args).__name__} alone. {_PUT_FIRST}.")
    data_ranks = max(ranks.world_size() // math.prod(max(hosts.flag(args, name, 1), 1) for name in _SHARING), 1)
    # A script with a field of this name may have its own way to make it fit. `check_global_batch` sees the outcome.
    declared = sum(_GLOBAL_BATCH in inspect.get_annotations(kind) for kind in type(args).__mro__)
    with contextlib.suppress(CheckpointError) if declared > 1 else contextlib.nullcontext():
        steps = _accumulation(args.global_batch_size, args.per_device_train_batch_size, data_ranks)
        if args.gradient_accumulation_steps not in (1, steps):
            logger.warning(
                f"--gradient_accumulation_steps {args.gradient_accumulation_steps} is ignored: "
                f"--global_batch_size {args.global_batch_size} takes {steps} on {data_ranks} data rank(s)."
            )
        args.gradient_accumulation_steps = steps


def check_global_batch(args: Arguments) -> None:
    """Check when training starts that the batch still makes --global_batch_size, since a script may change it."""
    # On other arguments, a field of that name is the script's own business.
    if not (isinstance(args, ResumeArguments) and _has_global_batch(args)):
        return
    size, data_ranks = args.per_device_train_batch_size, args.dataset_world_size
    steps, found = _accumulation(args.global_batch_size, size, data_ranks), args.gradient_accumulation_steps
    if steps != found:
        raise CheckpointError(
            f"--global_batch_size is {args.global_batch_size}, but {data_ranks} data rank(s) x {size} samples x "
            f"{found} accumulation step(s) make {data_ranks * size * found}. Set gradient_accumulation_steps to "
            f"{steps}, or leave the batch alone once the arguments are made. {_PUT_FIRST}."
        )


def _accumulation(total: int, size: int, data_ranks: int) -> int:
    """Return the accumulation steps that make `total` samples, or raise with the nearest values that fit."""
    if total <= 0 or size <= 0:
        raise CheckpointError(
            f"--global_batch_size and --per_device_train_batch_size must be positive, and are {total} and {size}. "
            "Leave the first out to set --gradient_accumulation_steps yourself."
        )
    width = size * data_ranks
    steps, rest = divmod(total, width)
    if not rest:
        return steps
    ways = "--global_batch_size " + " or ".join(str(near * width) for near in (steps, steps + 1) if near)
    if total % data_ranks == 0:
        share = total // data_ranks
        below = next(each for each in range(min(size, share), 0, -1) if share % each == 0)
        above = [each for each in range(size, min(share, 2 * size) + 1) if share % each == 0][:1]
        ways += ", or --per_device_train_batch_size " + " or ".join(map(str, [below, *above]))
    raise CheckpointError(
        f"--global_batch_size {total} is not a multiple of {width}, which is {data_ranks} data rank(s) x "
        f"--per_device_train_batch_size {size}. Use {ways}."
    )


def _has_global_batch(args: Any) -> bool:
    """Return True if --global_batch_size is given. A script's own field may default to 0 or None."""
    total = args.global_batch_size
    return total not in (None, _NOT_SET) and (total > 0 or total != getattr(type(args), _GLOBAL_BATCH))
