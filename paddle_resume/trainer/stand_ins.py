"""A script imports these two classes in place of the host's. Only this module has to choose a host."""

from dataclasses import dataclass
from typing import Any

from paddle_resume.trainer.arguments import ResumeArguments
from paddle_resume.trainer.hosts import default_module
from paddle_resume.trainer.mixin import ResumeMixin

_stock: Any = default_module()
_StockTrainer: Any = _stock.Trainer
_StockArguments: Any = _stock.TrainingArguments


class Trainer(ResumeMixin, _StockTrainer):
    """This is the host's Trainer with `ResumeMixin`."""


@dataclass
class TrainingArguments(ResumeArguments, _StockArguments):
    """These are the host's TrainingArguments with the flags of `ResumeArguments`."""
