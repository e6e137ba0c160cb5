"""The host's flags about checkpoints, and what a run says to them."""

import dataclasses
import re
from unittest import mock

from paddle_resume import UnsupportedError
from tests.kit import models
from tests.kit.hosted import stock
from tests.kit.runs import build, warnings_into

ABOUT_CHECKPOINTS = re.compile(r"sav(e|ed)(_|$)|(^|_)load_|checkpoint|ckpt|resume|zcc|_hf|_ema|aoa|shard_num|signal")
VALUES = {
    "unified_checkpoint_config": "skip_save_model_weight",
    "save_checkpoint_format": "sharding_io",
    "load_checkpoint_format": "sharding_io",
    "ckpt_quant_stage": "O1",
    "output_signal_dir": "elsewhere",
    "optim_shard_num": 2,
    "save_rng_states": False,
    "load_via_cpu": False,
    "save_to_hf": False,
    "convert_from_hf": False,
}
FLAGS = [field.name for field in dataclasses.fields(stock.TrainingArguments) if ABOUT_CHECKPOINTS.search(field.name)]


def outcome(out, **flags):
    """The refusal, or the warnings. The flags are set past the host's own checks of how they combine."""
    result = build(out, model=models.Smooth, max_steps=1)
    result.trainer.unified_checkpoint_handler = mock.Mock()  # the host makes it only if the flag was set early
    vars(result.trainer.args).update(flags)
    try:
        with warnings_into(result.warnings):
            result.trainer.train()
    except UnsupportedError as error:
        return [str(error)]
    return [message for message in result.warnings if "no effect on checkpoints" in message]
