"""What PaddleNLP calls the files beside a checkpoint's tensors."""

import re

TRAINER_STATE = "trainer_state.json"
TRAINING_ARGS = "training_args.bin"
SCHEDULER = "scheduler.pdparams"
SCALER = "scaler.pdparams"
CONFIG = "config.json"
LORA_CONFIG = "lora_config.json"
GENERATORS = re.compile(r"rng_state(?:_([1-9][0-9]{0,5}))?\.pth")


def generators(world_size: int) -> str:
    return "rng_state.pth" if world_size == 1 else f"rng_state_{world_size}.pth"
