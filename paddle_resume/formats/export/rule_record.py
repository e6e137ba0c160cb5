"""This module turns a model's conversion rules into values of a checkpoint, and reads them back."""

import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from paddle_resume.errors import DamagedCheckpointError, UnsupportedError
from paddle_resume.formats.checkpoint import Checkpoint

RULES, FOLDED = "conversion_rules", "conversion_folded"  # keys on disk
MAX_TEXT = 256 << 20


class Record(NamedTuple):
    """A record is what a checkpoint holds for the conversion to Hugging Face's layout."""

    rules: str  # one on each line
    folded: set[str]  # the last two words of the names of tensors that the rules take as matrices


def pack(rules: Iterable[str], folded: Iterable[str]) -> dict[str, Any]:
    """Return the values to save. The rules are equal on all ranks, so one rank writes them."""
    # Many models spell out a rule for each expert of each layer.
    values: dict[str, Any] = {RULES: {"text": zlib.compress("\n".join(rules).encode(), 1)}}
    # This is a value of its own, since it may differ between a pipeline's stages.
    return values | ({FOLDED: names} if (names := sorted(set(folded))) else {})


def pack_obstacle(cause: str) -> dict[str, Any]:
    """Return the values to save for a model whose rules cannot be used."""
    return {RULES: {"obstacle": cause.encode(errors="replace").decode()}}


def read(checkpoint: Checkpoint) -> Record:
    """Return a checkpoint's record, or raise an error that says why it has none."""
    pieces = checkpoint.pieces("state")
    found = [checkpoint.decode(piece) for piece in pieces if piece.name == RULES]
    if not found:
        raise UnsupportedError(
            f"{checkpoint.path} holds no rules for Hugging Face's layout. Only a model of PaddleFormers has them, in "
            "its _gen_inv_aoa_config. If this one does, an earlier release saved it: resume and save once. "
            "Otherwise, export with --format weights."
        )
    try:
        if causes := [str(each["obstacle"]) for each in found if "obstacle" in each]:
            raise unusable(checkpoint, causes[0])
        if any(each != found[0] for each in found):
            raise unusable(checkpoint, "they differed between the ranks")
        inflater = zlib.decompressobj()
        rules = inflater.decompress(found[0]["text"], MAX_TEXT).decode()
        if not inflater.eof:
            raise ValueError(f"the text is cut short, or has over {MAX_TEXT} bytes")
        return Record(rules, {name for piece in pieces if piece.name == FOLDED for name in checkpoint.decode(piece)})
    except (KeyError, IndexError, TypeError, ValueError, zlib.error) as error:
        raise DamagedCheckpointError(f"The conversion rules in {checkpoint.path} are not valid: {error}.") from error


def unusable(checkpoint: Checkpoint, cause: str) -> UnsupportedError:
    """Return the error for rules that cannot convert the checkpoint."""
    return UnsupportedError(
        f"The model's rules cannot convert {checkpoint.path} to Hugging Face's layout: {cause.removesuffix('.')}. "
        "Resume from it and call save_model(), or export with --format weights."
    )
