"""Which adapter serves a class, and whether that host has all that the mixin holds on to."""

import contextlib
import functools
import inspect
import re
from collections.abc import Sequence
from importlib import import_module, metadata
from types import ModuleType
from typing import Any

import paddle

from paddle_resume import installed, lineage
from paddle_resume.errors import InstallError, listed
from paddle_resume.log import logger
from paddle_resume.trainer.hosts.adapter import Adapter
from paddle_resume.trainer.hosts.paddleformers import PaddleFormers
from paddle_resume.trainer.hosts.paddlenlp2 import PaddleNLP2
from paddle_resume.trainer.hosts.paddlenlp3 import PaddleNLP3

# Of one package, the newest comes first.
ADAPTERS = (PaddleNLP3(), PaddleNLP2(), PaddleFormers())

_TRAINER_HOOKS = ("_get_train_sampler", "_maybe_log_save_evaluate", "_save_checkpoint", "create_scheduler")
_HANDLER_HOOKS = ("call_event", "on_optimizer_begin")


def _version(package: str) -> str:
    # The hosts append the day of the import to some of their versions.
    return str(getattr(import_module(package), "__version__", "0")).partition(".post")[0]


def adapter_for(package: str, version: str | None = None) -> Adapter:
    major = int(re.sub(r"\D.*", "", version or _version(package)) or 0)
    return next(each for each in ADAPTERS if each.package == package and each.since <= major)


def default_module() -> ModuleType:
    """The `trainer` package of the host that `paddle_resume.Trainer` builds on."""
    package = installed.default_host()
    try:
        module = import_module(f"{package}.trainer")
        module.Trainer  # noqa: B018 (PaddleFormers imports it only now)
    except (ImportError, RuntimeError, AttributeError) as error:
        extra = package
        with contextlib.suppress(metadata.PackageNotFoundError):
            extra = adapter_for(package, metadata.version(package)).extra
        raise InstallError(
            f"{package} is installed, but does not import: {error}. It needs older releases of some packages than it "
            f"asks for, and {installed.command(extra)} brings those. To use another host, set {installed.CHOICE}."
        ) from error
    return module


def require_hooks(trainer: type[Any], loop_arguments: Sequence[str]) -> None:
    handler = getattr(import_module(trainer.__module__), "CallbackHandler", None)
    missing = [f"Trainer.{name}" for name in _TRAINER_HOOKS if not hasattr(trainer, name)]
    missing += [f"CallbackHandler.{name}" for name in _HANDLER_HOOKS if not hasattr(handler, name)]
    loop = getattr(trainer, "_inner_training_loop", None)
    if loop is None or list(inspect.signature(loop).parameters)[1:] != list(loop_arguments):
        missing.append(f"Trainer._inner_training_loop({', '.join(loop_arguments)})")
    if missing:
        adapter = adapter_for(str(lineage.package_of(trainer)))
        raise InstallError(
            f"{adapter.name} {_version(adapter.package)} lacks {listed(missing)}, which paddle_resume needs. "
            f"Install {adapter.package}=={adapter.tested}."
        )


def warn_untested(adapter: Adapter) -> None:
    found = _version(adapter.package), paddle.__version__.partition(".post")[0]
    if found != (adapter.tested, adapter.tested_paddle):
        _warn_once(
            f"paddle_resume is tested with {adapter.name} {adapter.tested} on Paddle {adapter.tested_paddle}, and "
            f"this is {found[0]} on {found[1]}. Before you rely on it, check that a short run resumes exactly."
        )


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)
