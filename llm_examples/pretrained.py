"""This module loads a pretrained model and its tokenizer from a folder or from the Hugging Face Hub."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from paddlenlp.transformers import AutoModelForCausalLM, AutoTokenizer
from paddlenlp.transformers.tokenizer_utils_fast import PretrainedTokenizerFast

_FILES = ["*.json", "model*.safetensors", "tokenizer.model"]


def find(name: str) -> Path:
    """Return the model's folder, after a download if need be. PaddleNLP would look a name up on its own servers."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        try:
            folder = Path(snapshot_download(name, allow_patterns=_FILES))
        except (OSError, ValueError) as error:
            raise SystemExit(f"{name} is no folder, and cannot be had from the Hugging Face Hub: {error}") from error
    if not (folder / "config.json").is_file():
        raise SystemExit(f"{folder} has no config.json. Pass the folder of a pretrained model.")
    return folder


def load_model(folder: Path) -> Any:
    config = json.loads((folder / "config.json").read_bytes())
    # PaddleNLP keeps the other keys of a config that it has converted, and adds this one.
    from_torch = "transformers_version" in config and "paddlenlp_version" not in config
    return AutoModelForCausalLM.from_pretrained(str(folder), convert_from_torch=from_torch, dtype="float32")


def load_tokenizer(folder: Path) -> Any:
    # AutoTokenizer knows only the class names of PaddleNLP's own models.
    kind = PretrainedTokenizerFast if (folder / "tokenizer.json").is_file() else AutoTokenizer
    return kind.from_pretrained(str(folder))
