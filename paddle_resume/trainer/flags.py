"""This module interprets the stock flags, and records all flags in a checkpoint."""

import dataclasses
import math
import os
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import Any

from paddle_resume.core.info import LAUNCH_FLAGS
from paddle_resume.core.user_input import is_url, parse_path, parse_word
from paddle_resume.errors import CheckpointError, listed, unsupported
from paddle_resume.formats.stock.values import split_flag
from paddle_resume.log import logger
from paddle_resume.redaction import redact
from paddle_resume.state.optimizer import refuse_scaled_moments
from paddle_resume.trainer import hosts
from paddle_resume.trainer.hosts.protocols import Arguments, Trainer

_ONE_FORMAT = "checkpoints have one format, which any supported layout reads; save_model() still follows the flag"
_INERT = {
    "unified_checkpoint": _ONE_FORMAT,
    "save_sharded_model": _ONE_FORMAT,
    "save_sharding_stage1_model_include_freeze_params": "frozen parameters are always saved, but for an adapter's base",
    "load_sharded_model": "every checkpoint is resharded as it is loaded",
    "force_reshard_pp": "every checkpoint is resharded as it is loaded",
    "ordered_save_group_size": "all ranks write at once",
    "pdc_download_ckpt": "nothing is downloaded",
    "auto_parallel_resume_form_hybrid_parallel": "auto parallel is not supported",
}


def watches(args: Arguments) -> bool:
    """Return True if anything but the step number may ask for a save."""
    return any(getattr(args, name, 0) for name in ("save_on_signal", "save_minutes", "time_limit_minutes"))


def is_never(strategy: object) -> bool:
    """Return True if --save_strategy or --evaluation_strategy, as an enum or a string, is "no"."""
    return bool(getattr(strategy, "value", strategy) == "no")


def saves(args: Arguments) -> bool:
    """Return True if the run may save a checkpoint or take a snapshot."""
    return not is_never(args.save_strategy) or watches(args) or snapshot_flags(args)[0] is not None


def snapshot_flags(args: object) -> tuple[Path | None, int]:
    """Return the folder for snapshots, if any, and the steps between them."""
    folder, steps = getattr(args, "snapshot_dir", ""), getattr(args, "snapshot_steps", 0)
    if not isinstance(steps, int) or steps < 0:
        raise CheckpointError(f"--snapshot_steps must be a positive whole number, not {steps!r}.")
    if is_url(folder):
        raise CheckpointError("--snapshot_dir must be a folder on the node, such as /dev/shm, and not a URL.")
    if parse_word(folder) not in ("", "none", "false"):
        return parse_path(folder), steps or 1
    if steps:
        raise CheckpointError("--snapshot_steps needs --snapshot_dir, such as /dev/shm.")
    return None, 0


def wants_background(args: Arguments) -> bool:
    return bool(hosts.flag(args, "use_async_save")) or "async_save" in split_flag(
        vars(args), "unified_checkpoint_config"
    )


def refuse_unsupported(trainer: Trainer) -> None:
    """Raise if the run uses a feature whose state cannot be saved."""
    args, adapter = trainer.args, hosts.of(trainer)
    used: dict[str, object] = {
        "auto parallel": args.enable_auto_parallel,
        '--sharding "offload"': any(option.value == "offload" for option in args.sharding),
        "enable_fuse_optimizer_states": "enable_fuse_optimizer_states"
        in split_flag(vars(args), "sharding_parallel_config"),
        "--flatten_param_grads": args.flatten_param_grads,
    }
    used |= {f"{name} on {adapter.name} {adapter.tested}": on for name, on in adapter.refused(trainer).items()}
    for name, is_used in used.items():
        if is_used:
            raise unsupported(name)
    if saves(args) and not args.ignore_save_lr_and_optim:
        refuse_scaled_moments()


def warn_bypassed(trainer: Trainer) -> None:
    """Warn if the script overrides a method that only the stock Trainer's checkpoints call."""
    if bypassed := [name for name in hosts.of(trainer).bypassed if hosts.overrides(trainer, name)]:
        logger.warning(
            f"{type(trainer).__name__} overrides {listed(bypassed, most=len(bypassed))}, which paddle_resume's "
            "checkpoints do not go through. To add files, override _save_checkpoint; to save and restore state, "
            "give the Trainer or a callback state_dict and load_state_dict."
        )


def warn_inert(args: Arguments) -> None:
    """Name, in one warning, every stock checkpoint flag that is set and has no effect."""
    reasons = {f"--{name}": reason for name, reason in _INERT.items() if getattr(args, name, None)}
    if options := [word for word in split_flag(vars(args), "unified_checkpoint_config") if word != "async_save"]:
        reasons[f'--unified_checkpoint_config "{" ".join(options)}"'] = "weights and optimizer state are saved whole"
    if hosts.flag(args, "ckpt_quant_stage", "O0") != "O0":
        reasons["--ckpt_quant_stage"] = "a quantized checkpoint could not resume exactly"
    if hosts.flag(args, "output_signal_dir", args.output_dir) != args.output_dir:
        reasons["--output_signal_dir"] = "a checkpoint is complete when it has its manifest.json"
    if reasons := reasons | hosts.of(args).inert(args):
        lines = (f"{flag}: {reason}" for flag, reason in reasons.items())
        logger.warning("\n  ".join(["These flags have no effect on checkpoints:", *lines]))


def _plain(value: Any, depth: int = 0) -> Any:
    """Return a flag's value as JSON. What JSON cannot hold is replaced by the name of its type."""
    if isinstance(value, Enum):
        value = value.value
    if value is None or type(value) in (bool, int) or (type(value) is float and math.isfinite(value)):
        return value
    if isinstance(value, str | float | os.PathLike):
        return str(value).encode(errors="backslashreplace").decode()
    if depth < 8 and isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    if depth < 8 and isinstance(value, Mapping):
        return {str(key): _plain(item, depth + 1) for key, item in value.items()}
    return f"<{type(value).__name__}>"


def recorded(args: Any) -> dict[str, Any]:
    """Return the flags as JSON, without credentials."""
    return as_json({field.name: getattr(args, field.name, None) for field in dataclasses.fields(args)})


def as_json(flags: Mapping[str, Any]) -> dict[str, Any]:
    plain: dict[str, Any] = _plain(redact(flags))
    return plain


def changed(saved: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """Describe each flag that differs, by its name. A checkpoint of an earlier release may hold credentials."""
    saved = redact(saved)
    names = [name for name in now if name in saved and name not in LAUNCH_FLAGS]
    return {name: f"--{name}: {saved[name]!r} -> {now[name]!r}" for name in names if saved[name] != now[name]}
