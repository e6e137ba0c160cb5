"""The flags that paddle_resume adds."""

from dataclasses import dataclass, field

from paddlenlp import trainer

from paddle_resume.sharding_io.saving import DEFAULT_TIMEOUT


@dataclass
class ResumeArguments:
    """Put it before a TrainingArguments class among the bases of a dataclass."""

    checkpoint_timeout: float = field(
        default=DEFAULT_TIMEOUT,
        metadata={"help": "Seconds that a save may take, up to its commit, before every rank raises an error."},
    )


@dataclass
class TrainingArguments(ResumeArguments, trainer.TrainingArguments):
    """PaddleNLP's TrainingArguments with the flags of `ResumeArguments`."""

    # The stock text form hides tokens, and a generated one would not.
    __repr__ = trainer.TrainingArguments.__repr__
