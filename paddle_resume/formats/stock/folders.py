"""Recognising what save_pretrained and the stock Trainer write."""

from pathlib import Path

from paddle_resume.errors import IncompatibleCheckpointError

WEIGHTS_ONLY_ADVICE = (
    "To start a new run from its weights, open it with from_pretrained, "
    "or pass its path together with --ignore_load_lr_and_optim true."
)


def _has(folder: Path, *patterns: str) -> bool:
    try:
        return any(any(folder.glob(pattern)) for pattern in patterns)
    except (OSError, ValueError):
        return False


def has_weights(folder: Path) -> bool:
    return _has(folder, "*model*.pdparams", "*model*.safetensors", "master_weights*.safetensors")


def has_more_than_weights(folder: Path) -> bool:
    """Whether the stock Trainer was saving a checkpoint here. save_model and save_state write none of these."""
    return _has(folder, "rng_state*.pth", "optimizer*.pdopt", "optimizer*.safetensors")


def refuse_paddleformers(folder: Path) -> None:
    """Passing over such a checkpoint would start a long run afresh."""
    if _has(folder, "trainer_state.bin"):
        raise IncompatibleCheckpointError(
            f"{folder} was saved by PaddleFormers' own Trainer, whose checkpoints paddle_resume cannot resume. "
            "Finish that run with the stock Trainer, or load its weights with from_pretrained and start a new run "
            "in another output_dir."
        )


def only_weights(folder: Path) -> IncompatibleCheckpointError:
    return IncompatibleCheckpointError(
        f"{folder} holds only weights, and no optimizer state to resume from. {WEIGHTS_ONLY_ADVICE}"
    )
