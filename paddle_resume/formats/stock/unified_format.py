"""Unified checkpoints: safetensors files, with structural names. Tensors are whole unless a file's name has a rank."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from paddle_resume.errors import listed
from paddle_resume.formats.stock.contents import Contents, Held, named, refusal
from paddle_resume.formats.stock.files import Family

_STATE = re.compile(r"(.+)/(\w+)_[0-9]+")
_SCALES = re.compile(r"@(min_|max_)?scales$")


def optimizer_state(folder: Path, family: Family, contents: Mapping[str, Contents]) -> Iterator[Held]:
    scales = (key for file in family.seats for key in contents[file].arrays if _SCALES.search(key))
    if quantized := sorted({_SCALES.sub("", key) for key in scales}):
        raise refusal(
            folder,
            f"--ckpt_quant_stage has quantized {listed(quantized, most=4)}",
            "Resume with the stock Trainer and save once with --ckpt_quant_stage O0",
        )
    for held in named(folder, family, contents):
        if not (match := _STATE.fullmatch(held.name)):
            raise refusal(folder / held.array.file, f"{held.name} does not name a weight and a slot")
        yield held._replace(name=match[1], slot=match[2])
