"""The flags that paddle_resume adds."""

from dataclasses import dataclass, field
from typing import Any

import paddle_resume
from paddle_resume import lineage
from paddle_resume.data.cursor import DataResume
from paddle_resume.engine.saving import DEFAULT_TIMEOUT
from paddle_resume.errors import CheckpointError
from paddle_resume.redaction import redact
from paddle_resume.trainer import global_batch, mirroring, request

_ASYNC = "use_async_save"


@dataclass
class ResumeArguments:
    """Put it before a TrainingArguments class among the bases of a dataclass."""

    checkpoint_timeout: float = field(
        default=DEFAULT_TIMEOUT,
        metadata={"help": "Seconds that a save may take, up to its commit, before every rank raises an error."},
    )
    save_on_signal: bool = field(
        default=False, metadata={"help": "On SIGTERM or SIGUSR1 to any rank, save and exit with status 75."}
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
        default=global_batch.NOT_SET,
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

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if lineage.ancestor(cls, "TrainingArguments") and "__repr__" not in vars(cls):
            # The one that @dataclass would generate shows credentials.
            cls.__repr__ = ResumeArguments.__str__  # type: ignore[assignment,method-assign]
        # As a field of this class, it would override the default of a script whose host has the flag.
        if lineage.ancestor(cls, "TrainingArguments") and not hasattr(cls, _ASYNC):
            cls.__annotations__ = cls.__annotations__ | {_ASYNC: bool}
            setattr(cls, _ASYNC, False)

    def __post_init__(self) -> None:
        mirroring.checked(self)
        data_resume(self)
        # Before the rest, because the host hands the accumulation to Fleet.
        global_batch.set_accumulation(self)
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
    """The training_args.bin of earlier checkpoints names this module as the home of its class."""
    if name != "TrainingArguments":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return paddle_resume.TrainingArguments


def check_global_batch(args: Any) -> None:
    """On other arguments, a field of that name is the script's own business."""
    if isinstance(args, ResumeArguments):
        global_batch.check(args)


def data_resume(args: Any) -> DataResume:
    value = getattr(args, "data_resume", None) or DataResume.AUTO.value
    try:
        return DataResume(request.word(str(value)))
    except ValueError:
        raise CheckpointError(f"--data_resume must be auto, replay or state, not {value!r}.") from None


def is_strict(args: Any) -> bool:
    return not getattr(args, "ignore_unmatched_tensors", False)
