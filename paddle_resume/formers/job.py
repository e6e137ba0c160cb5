"""This module reads a job's settings, and holds the classes that take the place of the host's."""

import dataclasses
import difflib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml
from paddleformers.cli.hparams import FinetuningArguments, parser
from paddleformers.trainer import TrainerCallback

from paddle_resume import lineage
from paddle_resume.core.user_input import parse_word
from paddle_resume.errors import CheckpointError, listed, unsupported
from paddle_resume.formats.export.weights import FUSED_ADAPTERS
from paddle_resume.formers import streams
from paddle_resume.log import logger
from paddle_resume.trainer.arguments import ResumeArguments
from paddle_resume.trainer.hosts import tricks
from paddle_resume.trainer.mixin import ResumeMixin

Settings = dict[str, Any]

CUSTOM_FILE = "custom_register_path"
DEEPSEEK = "dsv3_pretrain"
# The other stages bring training loops or arguments of their own.
_STAGES = ("SFT", "PT", "DPO", "VL-SFT", "VL-PT", "VL-DPO", DEEPSEEK)


@dataclasses.dataclass
class Arguments(ResumeArguments, FinetuningArguments):
    """These are the host's training arguments and our flags."""


class _FirstWeights(TrainerCallback):
    """This callback loads the weights that a job starts from. The host would load them over a resumed run's too."""

    def __init__(self, load: Callable[[], object]) -> None:
        self._load = load

    def on_train_begin(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        if state.global_step == 0:
            self._load()


class RestartingMixin(ResumeMixin):
    """This mixin chooses the checkpoint itself. The host's workflow would name the highest step, even if damaged."""

    _keeps_host_sampler = True  # the job must end on the stock job's model

    def train(self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if load := self.resume_from_custom_func:
            self.resume_from_custom_func = None
            self.add_callback(_FirstWeights(lambda: load(self.model_wrapped)))
        is_split = self.args.tensor_model_parallel_size > 1 and self.is_world_process_zero()
        if is_split and any(name.endswith(FUSED_ADAPTERS) for name in self.model.state_dict()):
            logger.warning(
                "PaddleFormers will write a final adapter that is right only at this tensor-parallel degree. For one "
                "device, take the adapter from `paddle-resume export`."
            )
        asked = self.args.resume_from_checkpoint
        if asked is None and not self.args.overwrite_output_dir:
            asked = "auto"
        return super().train(asked, *args, **kwargs)


class DataMixin:
    """This mixin gives the host's loader a stream that a resume can seek in."""

    train_dataset: Any

    def get_train_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        make_loader, dataset = super().get_train_dataloader, self.train_dataset  # type: ignore[misc]
        # A loader of the user's own may need more of the dataset than its samples.
        if not lineage.is_scripts(make_loader):
            self.train_dataset = streams.make_seekable(dataset)
        try:
            return make_loader(*args, **kwargs)
        finally:
            self.train_dataset = dataset


def argument_classes() -> list[type]:
    """Return the dataclasses that a job's settings fill."""
    return [Arguments if kind is FinetuningArguments else kind for kind in parser._TRAIN_ARGS]


def read_settings() -> Settings:
    """Return the settings in the file that sys.argv names, with the overrides after it, as the host reads them."""
    path = Path(sys.argv[2])
    try:
        # Given bytes, the JSON parser passes over a byte order mark.
        with tricks.wrapped(json, "loads", lambda loads, text: loads(text.encode())):
            settings = parser.read_args()
    except (OSError, ValueError, TypeError, RecursionError, yaml.YAMLError) as error:
        raise CheckpointError(f"Cannot read {path} as a mapping of settings: {error}") from error
    known = {field.name for kind in argument_classes() for field in dataclasses.fields(kind) if field.init}
    if unknown := [str(key) for key in settings if key not in known and key != CUSTOM_FILE]:
        named = (f"{key!r}{_suggest(key, known)}" for key in unknown)
        raise CheckpointError(f"PaddleFormers and paddle_resume have no setting {listed(named)}. Correct or remove it.")
    if settings.get("stage", _STAGES[0]) not in _STAGES:
        raise unsupported(f"the stage {settings['stage']!r}", f"The stages are {listed(_STAGES, most=len(_STAGES))}.")
    return dict(settings)


def _suggest(key: str, known: set[str]) -> str:
    return "".join(f" (did you mean {near!r}?)" for near in difflib.get_close_matches(key.lower(), known, 1))


def is_on_cpu(settings: Settings) -> bool:
    return parse_word(settings.get("device")) == "cpu"
