"""Recognising what save_pretrained and the stock Trainer write."""

from pathlib import Path

from paddle_resume.errors import IncompatibleCheckpointError

WEIGHTS_ONLY_ADVICE = (
    "To start a new run from its weights, open it with from_pretrained, "
    "or pass its path together with --ignore_load_lr_and_optim true."
)


def has_weights(folder: Path) -> bool:
    patterns = ("*model*.pdparams", "*model*.safetensors", "master_weights*.safetensors")
    try:
        return any(any(folder.glob(pattern)) for pattern in patterns)
    except (OSError, ValueError):
        return False


def refusal(folder: Path) -> IncompatibleCheckpointError:
    """Why a run cannot go on from a folder of weights that has no manifest."""
    if any(folder.glob("optimizer*")):
        return IncompatibleCheckpointError(
            f"{folder} was written by the stock Trainer, whose optimizer state paddle_resume does not read. "
            f"Finish that run with the stock Trainer, or use another output_dir. {WEIGHTS_ONLY_ADVICE}"
        )
    return only_weights(folder)


def only_weights(folder: Path) -> IncompatibleCheckpointError:
    return IncompatibleCheckpointError(
        f"{folder} holds only weights, and no optimizer state to resume from. {WEIGHTS_ONLY_ADVICE}"
    )
